"""How threads wait for each other: the barriers of a warp, a block and a cluster, and mbarriers."""

from __future__ import annotations

import numpy as np

from gemmsmith.backends.simulator.barriers import Barrier, Meeting
from gemmsmith.backends.simulator.blocks import Block
from gemmsmith.backends.simulator.shared_memory import BARRIER_BYTES, out_of_bounds
from gemmsmith.backends.simulator.thread_set import ThreadSet
from gemmsmith.lang.types import Array


class Synchronisation(ThreadSet):
    __slots__ = ()

    def sync_warp(self) -> None:
        clocks, agents = self.block.cluster.clocks, self._agents
        clocks.replace(agents, clocks.release(agents))

    def _come_to(self, barrier: int, threads: int | None, *, waits: bool) -> Meeting:
        block, clocks, agents = self.block, self.block.cluster.clocks, self._agents
        meeting = block.meetings.setdefault(barrier, Meeting(threads, clocks.blank()))
        meeting.arrived += self.lanes.count
        if meeting.expected != threads or meeting.arrived > (threads or block.size):
            raise self.error(
                f"{meeting.arrived} threads have come to barrier {barrier}, which expects {meeting.expected}"
                + f", and these expect {threads}" * (meeting.expected != threads)
            )
        if threads is not None:
            self._tick()
        clock = clocks.release(agents)
        if not meeting.admit(agents, clock, clocks.now, block.last_meetings.get(barrier), waits=waits):
            raise self.error(
                f"with other timing this would count towards the previous use of barrier {barrier}. After "
                "`arrive_threads`, wait for those who waited there before coming to it again."
            )
        if meeting.arrived == threads:
            meeting.is_over = True
            block.last_meetings[barrier] = block.meetings.pop(barrier)
        return meeting

    def arrive_threads(self, barrier: int, threads: int) -> None:
        self._come_to(barrier, threads, waits=False)

    def sync_threads(self, barrier: int, threads: int | None) -> None:
        block, clocks, agents = self.block, self.block.cluster.clocks, self._agents
        meeting = self._come_to(barrier, threads, waits=True)
        block.grid.counters["block_syncs"] += self.lanes.warp_count * (threads is None)

        def attempt() -> bool:
            if not meeting.is_over:
                if meeting.arrived < (threads or block.running):
                    return False
                meeting.is_over = True
                del block.meetings[barrier]
                if len(block.cluster.blocks) == 1:
                    block.shared.forget_reads_by_threads()
            clocks.replace(agents, meeting.clock)
            return True

        self._wait(
            attempt,
            lambda: f"barrier {barrier}, with {meeting.arrived} of {threads or block.running} threads",
        )

    def cluster_arrive(self, *, release: bool) -> None:
        cluster = self.block.cluster
        self._tick()
        for part, _ in self.by_value(cluster.barrier.phase_of[self._agents]):
            clock = cluster.clocks.release(part._agents)
            if not release:
                known, clock = clock, cluster.clocks.blank()
                for barrier in self.block.barriers.values():
                    if barrier.is_fenced and known[barrier.owner] >= barrier.set_up_at:
                        clock[barrier.unit] = barrier.set_up_at
            cluster.barrier.arrive(part._agents, clock)

    def cluster_wait(self) -> None:
        for part, _ in self.by_value(self.block.cluster.barrier.phase_of[self._agents]):
            part._wait_for_cluster()

    def _wait_for_cluster(self) -> None:
        block, cluster, agents = self.block, self.block.cluster, self._agents
        phase = cluster.barrier.begin_wait(agents)

        def attempt() -> bool:
            if cluster.barrier.absent(phase):
                return False
            cluster.clocks.acquire(agents, phase.clock)
            block.met = np.maximum(block.met, phase.arrived_at)
            return True

        self._wait(
            attempt, lambda: f"the cluster's barrier, which lacks {cluster.barrier.absent(phase)} threads"
        )

    def barrier_init(self, addresses: Array, arrivals: Array) -> None:
        block, addresses = self.block, self._spread(addresses)
        self._tick()
        block.shared.reserve_barriers(self._agents, addresses, self.step.arrays[0])
        for owner, address, count in np.stack([self._agents, addresses, self._spread(arrivals)], 1).tolist():
            name = block.shared.name(address)
            if address in block.barriers:
                raise self.error(f"several threads set up the barrier {name}. Pick one.")
            block.barriers[address] = Barrier(block.cluster.clocks, name, count, owner)

    def fence_barrier_init(self) -> None:
        for barrier in self.block.barriers.values():
            barrier.is_fenced = barrier.is_fenced or self.lanes.mask.item(barrier.owner % self.block.size)

    def _barrier(self, owner: Block, address: int) -> Barrier:
        if (array := self.step.arrays[-1]) and not array.start <= address < array.stop:
            raise self.error(out_of_bounds(array, address, BARRIER_BYTES))
        barrier = owner.barriers.get(address)
        if barrier and barrier.is_known_to(self._agents):
            return barrier
        sync = "`sync_block`" if owner is self.block else "`cluster_arrive` and `cluster_wait`"
        raise self.error(
            f"the barrier {owner.shared.name(address)} of block {owner.index} may not be set up yet. "
            f"Put `barrier_init`, `fence_barrier_init` and {sync} before this."
        )

    def barrier_arrive(self, rank: int, address: int, byte_count: int = 0) -> None:
        self._tick()
        barrier, count = self._barrier(self._reach(rank), address), self.lanes.count
        barrier.arrive(self.block.cluster.clocks.release(self._agents), count, count * byte_count, self.line)

    def barrier_wait(self, address: int, parity: int) -> None:
        if parity not in (0, 1):
            raise self.error(f"a parity is 0 or 1, not {parity}")
        barrier, agents = self._barrier(self.block, address), self._agents
        self._wait(lambda: barrier.try_wait(agents, parity), barrier.__str__)

    def fence_async_proxy(self) -> None:
        self.fence_barrier_init()
        self.block.cluster.clocks.fence_async_proxy(self._agents)

    def set_registers(self, count: int, *, grow: bool) -> None:
        pool, lanes = self.block.registers, self.lanes
        held = pool.holding(lanes)
        if count < held if grow else count > held:
            raise self.error(
                f"a thread with {held} registers can't {'grow' if grow else 'shrink'} to {count}"
            )
        self._wait(
            lambda: pool.try_resize(lanes, count),
            lambda: (
                f"an overdrawn register pool: going from {held} to {count} takes {count - held} for each "
                f"thread, and {pool.free(lanes)} are free. Claim at most {held + pool.free(lanes)}."
            ),
        )

    def wait_for_previous_kernel(self) -> None:
        cluster = self.block.cluster
        if self.lanes.count == self.block.size:
            self.block.may_touch_global = True
        else:
            cluster.clocks.learn(self._agents, cluster.previous_kernel, 1)
