"""`Threads` implements `Machine` for some threads of a strand, during one instruction."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gemmsmith.backends.simulator.barriers import Barrier, Meeting
from gemmsmith.backends.simulator.blocks import Block, Strand, Wait
from gemmsmith.backends.simulator.global_memory import Pointer, addresses_of, count_sectors
from gemmsmith.backends.simulator.global_races import Access, Kind
from gemmsmith.backends.simulator.lanes import Lanes
from gemmsmith.backends.simulator.reports import HazardError
from gemmsmith.backends.simulator.shared_memory import BARRIER_BYTES, bank_conflicts, out_of_bounds
from gemmsmith.backends.simulator.units import Accumulator, Queue, RegisterArray
from gemmsmith.backends.simulator.vectors import is_uniform, least, some
from gemmsmith.lang.machine import CHUNK_BYTES, WARPGROUP, MappedArray
from gemmsmith.lang.program import Step
from gemmsmith.lang.types import I32, U8, Array


def as_table(registers: Sequence[Array], threads: int) -> Array:
    """Return an array of registers as [register, thread]."""
    table = np.empty((len(registers), threads), registers[0].dtype)
    for i, value in enumerate(registers):
        table[i] = value
    return table


class Threads:
    """`gemmsmith.lang.machine.Machine` says what each method means."""

    __slots__ = ("block", "lanes", "line", "step", "strand", "waits")

    def __init__(self, strand: Strand, lanes: Lanes, step: Step, waits: list[Wait]) -> None:
        self.strand, self.block, self.lanes, self.waits = strand, strand.block, lanes, waits
        self.step, self.line = step, step.line

    @property
    def threads(self) -> Array:
        return self.lanes.threads

    @property
    def warp_size(self) -> int:
        return self.lanes.warp_size

    @property
    def block_index(self) -> int:
        return self.block.index

    @property
    def block_count(self) -> int:
        return self.block.grid.blocks

    @property
    def rank(self) -> int:
        return self.block.rank

    def error(self, problem: str) -> Exception:
        return self.block.error(str(self.lanes), problem, self.line)

    def by_value(self, *operands: Array) -> Iterator[tuple[Threads, list[int]]]:
        varying = [x for x in operands if x.ndim and not is_uniform(x)]
        if not varying:
            yield self, [int(x[0] if x.ndim else x) for x in operands]
            return
        for value in sorted(set(varying[0].tolist())):
            chosen = varying[0] == value
            part = self._part(self.lanes.where(chosen))
            yield from part.by_value(*(x[chosen] if x.ndim else x for x in operands))

    def by_group(self, size: int, *operands: Array) -> Iterator[tuple[Threads, list[int]]]:
        for _, places, lanes in self.lanes.groups(size):
            part = self if lanes is self.lanes else self._part(lanes)
            if size > 1 and not all(is_uniform(x[places]) for x in operands if x.ndim):
                raise part.error("these threads must all give this instruction the same operands")
            yield part, [int(x[places.start] if x.ndim else x) for x in operands]

    def _part(self, lanes: Lanes) -> Threads:
        return Threads(self.strand, lanes, self.step, self.waits)

    @property
    def _agents(self) -> Array:
        return self.lanes.in_cluster(self.block.rank)

    def _tick(self) -> int:
        return self.block.cluster.clocks.tick(self.line)

    def _spread(self, operand: Array) -> Array:
        return operand if operand.ndim else np.full(self.lanes.count, operand)

    def _wait(self, attempt: Callable[[], bool], describe: Callable[[], str]) -> None:
        if not attempt():
            self.waits.append(Wait(self.lanes, attempt, describe))

    # Ordinary accesses

    def load_global(
        self, pointer: Pointer, index: Array, mask: Array, byte_count: int, *, atomic: bool = False
    ) -> Array:
        index, reading = self._spread(index), np.count_nonzero(mask)
        if reading == mask.size:
            offsets = self._locate(pointer, "reads", index, byte_count)
            if not atomic:
                self._note("read", pointer, offsets, byte_count)
            return pointer.load(offsets, byte_count)
        rows = np.zeros((self.lanes.count, byte_count), U8)
        if reading:
            offsets = self._part(self.lanes.where(mask))._locate(pointer, "reads", index[mask], byte_count)
            self._note("read", pointer, offsets, byte_count)
            rows[mask] = pointer.load(offsets, byte_count)
        return rows

    def store_global(self, pointer: Pointer, index: Array, data: Array, *, atomic: bool = False) -> None:
        width = data.nbytes // self.lanes.count
        offsets = self._locate(pointer, "writes", self._spread(index), width)
        self._note("atomic add" if atomic else "write", pointer, offsets, width, None if atomic else data)
        pointer.store(offsets, data, width)

    def _note(
        self, kind: Kind, pointer: Pointer, offsets: Array, width: int, data: Array | None = None
    ) -> None:
        if pointer.name in self.block.grid.log.watched:
            self._log(kind, pointer.name, pointer.address_of(offsets), width, data)

    def _log(self, kind: Kind, name: str, addresses: Array, width: int, data: Array | None) -> None:
        cluster, time = self.block.cluster, self._tick()
        known = cluster.flags.acquired
        if len(cluster.blocks) > 1:
            clocks = cluster.clocks
            latest = clocks.release(self._agents)[: clocks.threads].reshape(-1, self.block.size).max(axis=1)
            known = known | dict(enumerate(latest.tolist(), cluster.first_block))
        access = Access(kind, name, addresses, width, data, self.block.index, self.line, time, known)
        self.block.grid.log.accesses.append(access)

    def prefetch_global(self, pointer: Pointer, index: Array, mask: Array) -> None:
        if some(wanted := self._spread(mask)):
            pointer.locate("prefetches", self.threads[wanted], self._spread(index)[wanted], pointer.itemsize)

    def _locate(
        self, pointer: Pointer, verb: str, index: Array, width: int, used: Array | None = None
    ) -> Array:
        self._check_previous_kernel()
        offsets, counters = pointer.locate(verb, self.threads, index, width, used), self.block.grid.counters
        counters["global_requests"] += self.lanes.warp_count
        counters["texture_requests"] += self.lanes.warp_count * (self.step.instruction.name == "fetch")
        counters["global_sectors"] += count_sectors(self.lanes.warps, offsets)
        counters["global_bytes"] += self.lanes.count * width if used is None else int(used.sum())
        return offsets

    def _check_previous_kernel(self) -> None:
        cluster = self.block.cluster
        if not (
            self.block.may_touch_global or cluster.clocks.all_know(self._agents, cluster.previous_kernel, 1)
        ):
            raise self.error(
                "this touches global memory while the previous kernel may still be running. "
                "Call `wait_for_previous_kernel` first."
            )

    def load_shared(self, rank: int, addresses: Array, byte_count: int) -> Array:
        self._tick()
        owner = self._reach(rank)
        addresses = self._count_banks(addresses, byte_count)
        return owner.shared.load(self._agents, addresses, byte_count, self.step.arrays[0])

    def store_shared(self, addresses: Array, data: Array) -> None:
        self._tick()
        addresses = self._count_banks(addresses, data.nbytes // self.lanes.count)
        self.block.shared.store(self._agents, addresses, data, self.step.arrays[0])

    def _reach(self, rank: int) -> Block:
        owner = self.block.cluster.block(rank)
        if owner is not self.block:
            owner.visit(self._agents)
        return owner

    def _count_banks(self, addresses: Array, width: int) -> Array:
        addresses, counters = self._spread(addresses), self.block.grid.counters
        counters["shared_requests"] += self.lanes.warp_count
        if least(addresses) >= 0:
            counters["bank_conflicts"] += bank_conflicts(self.lanes, addresses.tobytes(), width)
        return addresses

    # Flags between blocks

    def let_others_run(self) -> None:
        cluster = self.block.cluster
        cluster.is_paused = True
        self._wait(lambda: not cluster.is_paused, lambda: "the other clusters")

    def load_flag(self, pointer: Pointer, index: Array) -> Array:
        offsets = self._locate(pointer, "reads", self._spread(index), 4)
        self.block.cluster.flags.note_load(pointer.address_of(offsets))
        return pointer.load(offsets, 4).view(I32)[:, 0]

    def store_flag(self, pointer: Pointer, index: Array, value: Array) -> None:
        offsets = self._locate(pointer, "writes", self._spread(index), 4)
        self.block.cluster.flags.note_store(pointer.address_of(offsets), self.block.index)
        pointer.store(offsets, self._spread(value), 4)

    def fence_global(self) -> None:
        self.block.cluster.flags.note_fence(self.block.index, self._tick())

    # Threads' own asynchronous copies

    def load_chunk(
        self, pointer: Pointer, index: Array, byte_counts: Array, size: int = CHUNK_BYTES
    ) -> Array:
        rows, used = np.zeros((self.lanes.count, size), U8), self._spread(byte_counts)
        if some(reads := used > 0):
            readers, used = self._part(self.lanes.where(reads)), used[reads]
            offsets = readers._locate(pointer, "reads", self._spread(index)[reads], size, used)
            # This read isn't checked for races: a kernel may copy past its tile and discard the surplus.
            rows[reads] = pointer.load_part(offsets, used, size)
        return rows

    def store_shared_async(self, addresses: Array, data: Array) -> None:
        self._tick()
        addresses = self._count_banks(addresses, data.shape[1])
        self.block.copies.start(self.lanes, addresses, data, self.line, self.step.arrays[0])

    def commit_async_stores(self) -> None:
        self.block.copies.commit(self.lanes)

    def wait_for_async_stores(self, pending: int) -> None:
        self.block.copies.wait(self.lanes, pending)

    # Synchronisation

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

    # TMA

    def copy_in(self, ranks: Sequence[int], chunks: Array, swizzle: int, data: Array, barrier: int) -> None:
        self._check_previous_kernel()
        self.block.grid.counters["tma_bytes"] += data.nbytes
        for rank in ranks:
            owner = self.block.cluster.block(rank)
            self._tick()
            done = self._barrier(owner, barrier)
            if not done.is_fenced:
                raise self.error(
                    f"TMA may not see the barrier {done.name}. "
                    "Call `fence_barrier_init` after `barrier_init`."
                )
            owner.visit(done.unit)
            owner.shared.write_async(self._agents, done.unit, chunks, swizzle, data, self.step.arrays[0])
            done.land(self.block.cluster.clocks.release(self._agents), data.nbytes, self.line)

    def copy_out(self, chunks: Array, swizzle: int) -> Array:
        self._check_previous_kernel()
        if not len(chunks):
            return np.zeros(0, U8)
        stores, thread = self.block.stores, self.lanes.first
        if thread not in stores:
            remedy = (
                f"Thread {thread} must call `tma_commit` and `tma_wait_read`, and then sync with this one."
            )
            stores[thread] = Queue(self.block.cluster.clocks, remedy)
        stores[thread].last_issue = self._tick()
        data = self.block.shared.read_async(
            self._agents, stores[thread].unit, chunks, swizzle, self.step.arrays[0]
        )
        self.block.grid.counters["tma_bytes"] += data.nbytes
        return data

    def note_box(self, tensor: MappedArray, part: Array, *, writes: bool) -> None:
        if part.size and tensor.name in self.block.grid.log.watched:
            data = part.copy() if writes else None
            self._log("write" if writes else "read", tensor.name, *addresses_of(part), data)

    def commit_copies(self) -> None:
        for thread, queue in self.block.stores.items():
            if self.lanes.mask[thread]:
                queue.commit()

    def wait_for_copies(self, pending: int) -> None:
        for thread, queue in self.block.stores.items():
            if self.lanes.mask[thread]:
                queue.wait(np.array([self.block.first_agent + thread]), pending)

    # The tensor cores

    def mma_update(self, acc: RegisterArray, update: Callable[[Array], Array], flops: int) -> None:
        values = self.strand.values
        table = as_table(values[acc.slot], self.block.size)
        table[:, self.lanes.index] = update(table[:, self.lanes.index])
        values[acc.slot] = list(table)
        self.block.grid.counters["mma_flops"] += flops

    def mma_operand(self, chunks: Array, swizzle: int) -> Array:
        cores = self.block.cores(self.lanes.warpgroups[0])
        cores.last_issue = self._tick()
        try:
            # A descriptor is only a number, so the operand belongs to the array in which it starts.
            array = self.block.shared.array_at(chunks.item(0))
            return self.block.shared.read_async(self._agents, cores.unit, chunks, swizzle, array)
        except HazardError as hazard:
            raise self.error(str(hazard)) from None

    def mma_fragment(self, fragment: RegisterArray) -> Array:
        cores = self.block.cores(self.lanes.warpgroups[0])
        if fragment.symbol in cores.unpinned:
            raise self.error(
                "the threads have written this A since its last fence. Name it in `wgmma_fence`."
            )
        cores.fragments[fragment.symbol] = cores.last_issue = self._tick()
        return as_table(self.strand.values[fragment.slot], self.block.size)[:, self.lanes.index]

    def pin_fragment(self, fragment: RegisterArray) -> None:
        for warpgroup in self.lanes.warpgroups:
            self.block.cores(warpgroup).unpinned.discard(fragment.symbol)

    def mma_accumulator(self, acc: RegisterArray, as_matrix: Callable[[Array], Array], flops: int) -> Array:
        if self.lanes.count != WARPGROUP:
            raise self.error(f"wgmma takes a warpgroup of {WARPGROUP} threads, not {self.lanes.count}")
        cores = self.block.cores(self.lanes.warpgroups[0])
        if acc.symbol in cores.unfenced:
            raise self.error(
                "the threads have used this accumulator since the last fence. Call `wgmma_fence` first."
            )
        if acc.symbol not in cores.accumulators:
            table = as_table(self.strand.values[acc.slot], self.block.size)
            cores.accumulators[acc.symbol] = Accumulator(as_matrix(table[:, self.lanes.index]), 0)
        held = cores.accumulators[acc.symbol]
        held.issued_at = self._tick()
        self.block.grid.counters["mma_flops"] += flops
        return held.matrix

    def fence_mmas(self) -> None:
        for warpgroup in self.lanes.warpgroups:
            self.block.cores(warpgroup).unfenced.clear()

    def commit_mmas(self) -> None:
        for warpgroup in self.lanes.warpgroups:
            self.block.cores(warpgroup).commit()

    def wait_for_mmas(self, pending: int) -> None:
        for warpgroup, _, lanes in self.lanes.groups(WARPGROUP):
            self.block.cores(warpgroup).wait(lanes.in_cluster(self.block.rank), pending)

    def collect_accumulator(self, acc: RegisterArray, as_registers: Callable[[Array], Array]) -> None:
        table = as_table(self.strand.values[acc.slot], self.block.size)
        for warpgroup, _, lanes in self.lanes.groups(WARPGROUP):
            cores = self.block.cores(warpgroup)
            held = cores.accumulators.get(acc.symbol)
            if held and held.issued_at <= cores.finished:
                table[:, lanes.index] = as_registers(cores.accumulators.pop(acc.symbol).matrix)
        self.strand.values[acc.slot] = list(table)
