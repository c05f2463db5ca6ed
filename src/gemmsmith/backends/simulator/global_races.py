"""Find blocks that race on global memory.

A launch logs its accesses to memory that the kernel can write, and one sort checks them when it ends. The
log holds addresses, so it also finds a race through two arguments that overlap.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from gemmsmith.backends.simulator.global_memory import PIECES, Pointer
from gemmsmith.backends.simulator.reports import SimulationError
from gemmsmith.backends.simulator.vectors import some
from gemmsmith.lang.program import Line
from gemmsmith.lang.types import Array

Kind: TypeAlias = Literal["read", "write", "atomic add"]


class Access(NamedTuple):
    """One instruction touches `width` bytes at each of `addresses`."""

    kind: Kind
    name: str  # the argument's name
    addresses: Array
    width: int
    data: Array | None  # what a write stores
    block: int
    line: Line
    time: int
    # Maps a block to the time up to which its accesses happen before this one.
    known: Mapping[int, int]


class Flags:
    """The order that flags have established between one cluster and other blocks.

    For each other block, it holds the time up to which that block's accesses happen before the cluster's.
    """

    def __init__(self, published: dict[int, dict[int, int]]) -> None:
        self.published = published  # by the flag's address. The whole launch shares it.
        self.fenced: dict[int, int] = {}  # when each of the cluster's blocks last passed a fence
        self.seen: dict[int, int] = {}  # what flag loads have observed since the last fence
        self.acquired: dict[int, int] = {}

    def note_store(self, addresses: Array, block: int) -> None:
        self.published |= {x: {block: self.fenced.get(block, -1)} for x in addresses.tolist()}

    def note_load(self, addresses: Array) -> None:
        for address in addresses.tolist():
            self.seen |= self.published.get(address, {})

    def note_fence(self, block: int, time: int) -> None:
        self.fenced[block], self.acquired = time, self.acquired | self.seen


class AccessLog:
    def __init__(self, pointers: Mapping[str, Pointer], written: Collection[str]) -> None:
        self.pointers = pointers
        self.watched = {name for name, x in pointers.items() if any(x.overlaps(pointers[y]) for y in written)}
        self.accesses: list[Access] = []
        self.published: dict[int, dict[int, int]] = {}  # see Flags

    def check(self, kernel: str) -> None:
        """Raise a SimulationError if two blocks touch the same bytes, one writes, and nothing orders them."""
        if not self.accesses:
            return
        cell_bytes = min(8, *(x.width for x in self.accesses))
        parts = [(x.addresses[:, None] + np.arange(0, x.width, cell_bytes)).ravel() for x in self.accesses]
        cells = np.concatenate(parts)
        order = np.argsort(cells, kind="stable")  # so each cell's accesses stay in the order that they ran
        cells = cells[order]
        if not some(cells[1:] == cells[:-1]):
            return
        piece = PIECES[cell_bytes]
        stored = [
            np.zeros(len(part), piece) if x.data is None else x.data.reshape(-1).view(piece)
            for x, part in zip(self.accesses, parts, strict=True)
        ]
        values = np.concatenate(stored)[order]
        owners = np.repeat(np.arange(len(parts)), [len(part) for part in parts])[order]
        kinds = np.array([(x.kind == "read", x.kind == "atomic add") for x in self.accesses])
        reads, adds = kinds[owners].T
        blocks = np.array([x.block for x in self.accesses])[owners]

        first, second = _pairs_with_writes(reads)
        # Atomic adds commute, and so do writes of the same value.
        commute = ~reads[first] & ~reads[second] & (adds[first] == adds[second])
        commute &= values[first] == values[second]
        suspects = (cells[first] == cells[second]) & (blocks[first] != blocks[second]) & ~commute
        first, second = first[suspects], second[suspects]
        _, distinct = np.unique(owners[second] * len(parts) + owners[first], return_index=True)
        for i, j in zip(first[distinct], second[distinct], strict=True):
            earlier, later = self.accesses[owners[i]], self.accesses[owners[j]]
            if later.known.get(earlier.block, -1) < earlier.time:
                raise self._race(kernel, earlier, later, int(cells[j]))

    def _race(self, kernel: str, earlier: Access, later: Access, address: int) -> SimulationError:
        pointer = self.pointers[later.name]
        index = (address - pointer.address) // pointer.itemsize
        alias = f" through `{earlier.name}`" * (earlier.name != later.name)
        return SimulationError(
            f"in {kernel}, block {later.block}: race on `{later.name}`[{index:,}] in global memory: nothing "
            f"orders this {later.kind} after the {earlier.kind}{alias} by block {earlier.block} at "
            f"{earlier.line}. Blocks run in any order, so give each its own elements, and combine them in "
            "a second kernel.",
            later.line,
        )


def _pairs_with_writes(reads: Array) -> tuple[Array, Array]:
    """Pair each access with the write before it, and each read with the write after it, by their places."""
    writes, everything = np.flatnonzero(~reads), np.arange(len(reads))
    writes_before = np.cumsum(~reads) - ~reads
    has_earlier, has_later = writes_before > 0, reads & (writes_before < len(writes))
    first = np.concatenate([writes[writes_before[has_earlier] - 1], everything[has_later]])
    second = np.concatenate([everything[has_earlier], writes[writes_before[has_later]]])
    return first, second
