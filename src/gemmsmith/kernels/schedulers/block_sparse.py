"""How the tensor-core kernels share out the lines of a block-sparse matrix.

The dense operand's strips of columns, through all its batches, form bands that stay in the L2. A band's
tiles are sorted by length, and shared out back and forth among its own blocks. The GPU starts the next band's
blocks wherever there is room first.
"""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Argument
from gemmsmith.core.problem import Matrix
from gemmsmith.formats.blocks import Blocks
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.batches import Batches
from gemmsmith.kernels.division import divide
from gemmsmith.lang import I32, Arguments, Value, where


class Lists(NamedTuple):
    """The arrays of `Blocks`."""

    values: Matrix
    starts: Matrix
    k_blocks: Matrix
    places: Matrix
    order: Matrix

    def arguments(self) -> dict[str, Argument]:
        return {name: x.region for name, x in zip(INDICES, self[1:], strict=True)}


INDICES = Lists._fields[1:]


def lists_of(a: Matrix) -> Lists:
    assert a.storage
    return Lists(*a.storage.arrays)


def format_of(a: Matrix) -> Blocks:
    assert a.storage
    assert isinstance(a.storage.format, Blocks)
    return a.storage.format


def block_of(a: Matrix) -> tuple[int, int]:
    """Return the shape of a sparse block as the product sees it, after any transposition."""
    rows, cols = format_of(a).block
    return (cols, rows) if a.is_transposed else (rows, cols)


class Bands(NamedTuple):
    """How many tiles there are, and how they form bands. A cluster here may be a single block."""

    lines: int
    strips: int  # of one batch
    batches: int
    group: int  # strips in a band
    clusters: int  # of a band

    @property
    def all_clusters(self) -> int:
        return ceil_div(self.strips * self.batches, self.group) * self.clusters

    def arguments(self, a: Matrix) -> dict[str, Argument]:
        lists = lists_of(a)
        return {**lists.arguments(), **self._asdict(), "last_entry": lists.k_blocks.shape[0] - 1}


class SparseTile(NamedTuple):
    """A tile, and its line's entries."""

    batch: Value
    strip: Value
    line: Value
    start: Value
    length: Value


class LineScheduler:
    """The tile scheduler of a block-sparse product. A line is a row of the sparse matrix's blocks."""

    def __init__(self, args: Arguments, batches: Batches) -> None:
        self.batches, self.last_entry = batches, args.scalar("last_entry", I32)
        self.starts, self.k_blocks, self.places, self.order = (args.pointer(name, I32) for name in INDICES)
        self.sizes = [args.scalar(name, I32) for name in Bands._fields]

    def tile_of(self, cluster: Value, turn: Value) -> tuple[Value, SparseTile]:
        """Return how many tiles a cluster has, and one of them. Past its last, that is some other tile."""
        lines, strips, batches, group, clusters = self.sizes
        band, in_band = divide(cluster, clusters)
        width = lang.minimum(group, strips * batches - band * group)

        def place(turn: Value) -> Value:
            return where(turn % 2 == 0, in_band, clusters - 1 - in_band)

        rounds, rest = divide(lines * width, clusters)
        rank, across = divide(lang.minimum(turn * clusters + place(turn), lines * width - 1), width)
        line = self.order[rank]
        start = self.starts[line]
        work = SparseTile(*divide(band * group + across, strips), line, start, self.starts[line + 1] - start)
        return rounds + where(place(rounds) < rest, 1, 0), work

    def entry(self, number: Value) -> tuple[Value, Value]:
        """Return a block's number along K and its place among the values. `number` may be past the end."""
        number = lang.minimum(number, self.last_entry)
        return self.k_blocks[number], self.places[number]
