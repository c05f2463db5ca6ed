"""mbarriers: eight bytes of shared memory that count arrivals and bytes, phase after phase."""

from __future__ import annotations

from gemmsmith.lang.instructions.ptx import ptx
from gemmsmith.lang.machine import Machine
from gemmsmith.lang.memory import Shared
from gemmsmith.lang.types import I32, Array
from gemmsmith.lang.values import Index, execute, lift


def barrier_init(barrier: Shared, arrivals: Index) -> None:
    """A phase will end when `arrivals` threads have arrived and every expected byte has landed."""

    def meaning(machine: Machine, addresses: Array, counts: Array) -> None:
        machine.barrier_init(addresses, counts)

    text = "mbarrier.init.shared::cta.b64 [$barrier], $arrivals;"
    instruction = ptx("barrier_init", text, meaning, barrier="shared", arrivals="int")
    execute(instruction, barrier.pointer, lift(arrivals, I32))


def fence_barrier_init() -> None:
    """Publish this thread's calls of `barrier_init` to TMA and the cluster, at the next sync."""
    text = "fence.mbarrier_init.release.cluster;"
    execute(ptx("fence_barrier_init", text, lambda machine: machine.fence_barrier_init()))


def barrier_arrive(barrier: Shared) -> None:
    """Count this thread, and publish what it has done so far to those who wait for the phase."""

    def meaning(machine: Machine, addresses: Array) -> None:
        for part, (address,) in machine.by_value(addresses):
            part.barrier_arrive(machine.rank, address)

    text = "mbarrier.arrive.shared::cta.b64 _, [$barrier];"
    execute(ptx("barrier_arrive", text, meaning, barrier="shared"), barrier.pointer)


def barrier_arrive_after_copies(barrier: Shared) -> None:
    """Count this thread once all its earlier `copy_async` copies have landed. The thread doesn't wait.

    Threads that wait for the phase then see the copies. Don't mix this with pending groups of copies.
    """

    def meaning(machine: Machine, addresses: Array) -> None:
        machine.commit_async_stores()
        machine.wait_for_async_stores(0)
        for part, (address,) in machine.by_value(addresses):
            part.barrier_arrive(machine.rank, address)

    text = "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$barrier];"
    execute(ptx("barrier_arrive_after_copies", text, meaning, barrier="shared"), barrier.pointer)


def barrier_arrive_in(rank: Index, barrier: Shared) -> None:
    """Arrive at the barrier with this address in the cluster's block `rank`."""

    def meaning(machine: Machine, *operands: Array) -> None:
        for part, (target, address) in machine.by_value(*operands):
            part.barrier_arrive(target, address)

    text = (
        "{ .reg .b32 a; mapa.shared::cluster.u32 a, $barrier, $rank; "
        "mbarrier.arrive.shared::cluster.b64 _, [a]; }"
    )
    instruction = ptx("barrier_arrive_in", text, meaning, rank="int", barrier="shared")
    execute(instruction, lift(rank, I32), barrier.pointer)


def barrier_arrive_expect(barrier: Shared, byte_count: Index) -> None:
    """Arrive, and make this phase also wait for `byte_count` bytes of copies."""

    def meaning(machine: Machine, *operands: Array) -> None:
        for part, (address, expected) in machine.by_value(*operands):
            part.barrier_arrive(machine.rank, address, expected)

    text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], $bytes;"
    instruction = ptx("barrier_arrive_expect", text, meaning, barrier="shared", bytes="int")
    execute(instruction, barrier.pointer, lift(byte_count, I32))


def barrier_wait(barrier: Shared, parity: Index) -> None:
    """Wait for the end of the phase with this parity. On a fresh barrier, parity 1 passes at once."""

    def meaning(machine: Machine, *operands: Array) -> None:
        for part, (address, phase) in machine.by_value(*operands):
            part.barrier_wait(address, phase)

    text = "{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [$barrier], $parity; @!p bra W; }"
    instruction = ptx("barrier_wait", text, meaning, barrier="shared", parity="int")
    execute(instruction, barrier.pointer, lift(parity, I32))
