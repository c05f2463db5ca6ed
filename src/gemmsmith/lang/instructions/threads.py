"""Who a thread is, and how threads wait for each other. Grids and blocks have one axis."""

from __future__ import annotations

from gemmsmith.lang.instructions.ptx import ptx, unspecified
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.types import BOOL, I32
from gemmsmith.lang.values import Index, Value, compute, execute, lift


def thread_index() -> Value:
    return compute(Instruction("thread_index", "(int)threadIdx.x", unspecified), I32)


def block_index() -> Value:
    """Blocks of a cluster are neighbours, so `block_index() % size` is a block's rank in its cluster."""
    return compute(Instruction("block_index", "(int)blockIdx.x", unspecified), I32)


def block_count() -> Value:
    return compute(Instruction("block_count", "(int)gridDim.x", unspecified), I32)


def shuffle(value: Value, lane: Index) -> Value:
    """`value` as another lane of the warp has it. The whole warp must call this."""
    instruction = Instruction("shuffle", "__shfl_sync(~0u, {0}, {1})", unspecified)
    return compute(instruction, value.dtype, value, lift(lane, I32))


def warp_index() -> Value:
    # The shuffle tells the compiler that the value is the same across the warp.
    return shuffle(thread_index() // 32, 0)


def elect_one() -> Value:
    """True in one lane of the warp, the same one each time. The whole warp must call this."""
    definition = """\
DEVICE bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}"""
    return compute(Instruction("elect_one", "elect_one()", unspecified, definition=definition), BOOL)


def sync_warp() -> None:
    execute(Instruction("sync_warp", "__syncwarp()", unspecified))


def sync_block() -> None:
    execute(Instruction("sync_block", "__syncthreads()", unspecified))


def sync_threads(barrier: Index, threads: int) -> None:
    """Wait until `threads` threads, in whole warps, have come to the numbered barrier (1 to 15)."""
    instruction = ptx(
        "sync_threads", "bar.sync $barrier, $threads;", unspecified, barrier="int", threads="int"
    )
    execute(instruction, lift(barrier, I32), lift(threads, I32))


def cluster_arrive() -> None:
    """Tell the cluster that this thread has come this far, and publish what it has written."""
    execute(ptx("cluster_arrive", "barrier.cluster.arrive.release;", unspecified))


def cluster_arrive_relaxed() -> None:
    """`cluster_arrive` without the memory fence. It publishes only what `fence_barrier_init` covers."""
    execute(ptx("cluster_arrive_relaxed", "barrier.cluster.arrive.relaxed;", unspecified))


def cluster_wait() -> None:
    """Wait until every thread of the cluster that is still running has arrived."""
    execute(ptx("cluster_wait", "barrier.cluster.wait.acquire;", unspecified))


def release_registers(keep: int) -> None:
    """Shrink each thread of this warpgroup to `keep` registers."""
    execute(ptx(f"release_registers_{keep}", f"setmaxnreg.dec.sync.aligned.u32 {keep};", unspecified))


def claim_registers(total: int) -> None:
    """Grow each thread of this warpgroup to `total` registers. It waits until others have released them."""
    execute(ptx(f"claim_registers_{total}", f"setmaxnreg.inc.sync.aligned.u32 {total};", unspecified))


def wait_for_previous_kernel() -> None:
    """A kernel that has this starts while the one before it still runs.

    Until here, a thread may prefetch global memory but not read or write it.
    """
    execute(ptx("wait_for_previous_kernel", "griddepcontrol.wait;", unspecified))


def allow_next_kernel() -> None:
    """Let the next kernel start, up to its own `wait_for_previous_kernel`."""
    execute(ptx("allow_next_kernel", "griddepcontrol.launch_dependents;", unspecified))
