"""The loads, stores and asynchronous copies of threads, in global and shared memory."""

from __future__ import annotations

import numpy as np

from gemmsmith.backends.simulator.global_memory import Pointer, count_sectors
from gemmsmith.backends.simulator.global_races import Access, Kind
from gemmsmith.backends.simulator.shared_memory import bank_conflicts
from gemmsmith.backends.simulator.thread_set import ThreadSet
from gemmsmith.backends.simulator.vectors import least, some
from gemmsmith.lang.machine import CHUNK_BYTES
from gemmsmith.lang.types import I32, U8, Array


class Accesses(ThreadSet):
    __slots__ = ()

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
