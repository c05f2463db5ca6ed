"""These instructions give a thread's indices and synchronise threads. Grids and blocks have one axis."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gemmsmith.lang.instructions.ptx import no_effect, ptx
from gemmsmith.lang.machine import HOPPER, TURING, WARP, WARPGROUP, Machine
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.recorder import mistake
from gemmsmith.lang.types import BOOL, I32, Array
from gemmsmith.lang.values import Index, Value, compute, execute, lift


def thread_index() -> Value:
    """Return this thread's number in its block, from 0."""
    return compute(
        Instruction("thread_index", "(int)threadIdx.x", lambda machine: machine.threads.astype(I32)), I32
    )


def block_index() -> Value:
    """Return this block's index in the grid.

    A cluster's blocks are consecutive, so `block_index() % size` is a block's rank in its cluster.
    """
    instruction = Instruction("block_index", "(int)blockIdx.x", lambda machine: np.int32(machine.block_index))
    return compute(instruction, I32)


def block_count() -> Value:
    """Return the number of blocks in the launch."""
    instruction = Instruction("block_count", "(int)gridDim.x", lambda machine: np.int32(machine.block_count))
    return compute(instruction, I32)


def shuffle(value: Value, lane: Index) -> Value:
    """Return `value` as another lane of the warp has it. The whole warp must call this."""

    def meaning(machine: Machine, values: Array, lanes: Array) -> Array:
        size = machine.warp_size
        sources = np.arange(len(machine.threads)) // size * size + lanes % size
        if sources.max() >= len(sources):
            raise machine.error(
                f"shuffle reads lane {sources.max() % size}, which the last warp doesn't have"
            )
        return values[sources] if values.ndim else values

    instruction = Instruction("shuffle", "__shfl_sync(~0u, {0}, {1})", meaning, together=WARP)
    return compute(instruction, value.dtype, value, lift(lane, I32))


def warp_index() -> Value:
    """Return `thread_index()` over the device's warp size, which is 32 or 64.

    The whole warp must call this.
    """

    def meaning(machine: Machine) -> Array:
        return (machine.threads // machine.warp_size).astype(I32)

    # The shuffle tells the compiler that the value is the same across the warp.
    return shuffle(compute(Instruction("warp_index", "(int)threadIdx.x / WARP_SIZE", meaning), I32), 0)


def elect_one() -> Value:
    """Return true in one lane of the warp, the same one each time. The whole warp must call this."""

    def meaning(machine: Machine) -> Array:
        return np.asarray(machine.threads % WARP == 0)

    definition = """\
DEVICE bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}"""
    instruction = Instruction(
        "elect_one", "elect_one()", meaning, definition=definition, together=WARP, needs=HOPPER
    )
    return compute(instruction, BOOL)


def sync_warp() -> None:
    """Order the accesses of a warp's lanes. The whole warp must call this."""

    def meaning(machine: Machine) -> None:
        for warp, _ in machine.by_group(machine.warp_size):
            warp.sync_warp()

    execute(Instruction("sync_warp", "__syncwarp()", meaning, together=WARP))


def sync_block() -> None:
    """Wait until every thread of the block that is still running has come here."""

    def meaning(machine: Machine) -> None:
        machine.sync_threads(0, None)

    execute(Instruction("sync_block", "__syncthreads()", meaning, together=WARP))


def sync_threads(barrier: Index, threads: int) -> None:
    """Wait until `threads` threads, in whole warps, have arrived at the named barrier (1 to 15)."""
    _numbered_barrier("sync", barrier, threads)


def arrive_threads(barrier: Index, threads: int) -> None:
    """Arrive at the named barrier without waiting. `threads` includes the threads that wait.

    The waiting threads see the arriving threads' earlier accesses, but not the other way round.
    """
    _numbered_barrier("arrive", barrier, threads)


def _numbered_barrier(action: str, barrier: Index, threads: int) -> None:
    name = f"{action}_threads"

    def meaning(machine: Machine, *operands: Array) -> None:
        for part, (number, count) in machine.by_value(*operands):
            if not 1 <= number <= 15 or count % WARP:
                raise part.error(
                    f"{name} takes barrier 1 to 15 and whole warps, not {number} and {count} threads"
                )
            (part.sync_threads if action == "sync" else part.arrive_threads)(number, count)

    text = f"bar.{action} $barrier, $threads;"
    instruction = ptx(name, text, meaning, WARP, TURING, barrier="int", threads="int")
    execute(instruction, lift(barrier, I32), lift(threads, I32))


def release_registers(keep: int) -> None:
    """Lower the register limit of each thread of this warpgroup to `keep` (`setmaxnreg.dec`)."""
    _set_registers("release", keep, grow=False)


def claim_registers(total: int) -> None:
    """Raise the register limit of each thread of this warpgroup to `total` (`setmaxnreg.inc`).

    This waits until other warpgroups have released enough registers.
    """
    _set_registers("claim", total, grow=True)


def _set_registers(verb: str, count: int, *, grow: bool) -> None:
    if count not in range(24, 257, 8):
        raise mistake(f"a thread can have 24 to 256 registers, in steps of 8, not {count}")

    def meaning(machine: Machine) -> None:
        for warpgroup, _ in machine.by_group(WARPGROUP):
            warpgroup.set_registers(count, grow=grow)

    text = f"setmaxnreg.{'inc' if grow else 'dec'}.sync.aligned.u32 {count};"
    execute(ptx(f"{verb}_registers_{count}", text, meaning, WARPGROUP))


def wait_for_previous_kernel() -> None:
    """Wait for the previous kernel to finish. Using this turns on programmatic dependent launch.

    The kernel then starts while the previous one still runs. Before this call, a thread may prefetch global
    memory but not read or write it. Only Hopper and later start early: elsewhere this and `allow_next_kernel`
    compile to nothing.
    """
    _control_grids("wait_for_previous_kernel", "wait", lambda machine: machine.wait_for_previous_kernel())


def allow_next_kernel() -> None:
    """Let the next kernel start, up to its own `wait_for_previous_kernel`."""
    _control_grids("allow_next_kernel", "launch_dependents", no_effect)


def _control_grids(name: str, action: str, meaning: Callable[[Machine], None]) -> None:
    definition = f"""\
DEVICE void {name}() {{
#if !defined(__HIP__) && __CUDA_ARCH__ >= {HOPPER}0
  asm volatile("griddepcontrol.{action};" ::: "memory");
#endif
}}"""
    execute(Instruction(name, f"{name}()", meaning, definition=definition))
