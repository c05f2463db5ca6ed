"""`Threads` implements `lang.machine.Machine`, which says what each method means."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gemmsmith.backends.simulator.accesses import Accesses
from gemmsmith.backends.simulator.global_memory import addresses_of
from gemmsmith.backends.simulator.synchronisation import Synchronisation
from gemmsmith.backends.simulator.tensor_cores import TensorCores
from gemmsmith.backends.simulator.units import Queue
from gemmsmith.lang.machine import MappedArray
from gemmsmith.lang.types import U8, Array


class Threads(Accesses, Synchronisation, TensorCores):
    """The methods here are TMA's copies, which both access memory and complete barriers."""

    __slots__ = ()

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
