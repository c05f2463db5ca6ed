"""How threads use the tensor cores, and the fences and waits that wgmma needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gemmsmith.backends.simulator.reports import HazardError
from gemmsmith.backends.simulator.thread_set import ThreadSet
from gemmsmith.backends.simulator.units import Accumulator, RegisterArray
from gemmsmith.lang.machine import WARPGROUP
from gemmsmith.lang.types import Array


def as_table(registers: Sequence[Array], threads: int) -> Array:
    """Return an array of registers as [register, thread]."""
    table = np.empty((len(registers), threads), registers[0].dtype)
    for i, value in enumerate(registers):
        table[i] = value
    return table


class TensorCores(ThreadSet):
    __slots__ = ()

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
