"""The store of Hopper's grouped kernel, whose tiles are transposed: a tile's columns are tokens.

It rounds and fills shared memory as the dense store does. But a tile ends where its group does, so the number
of store subtiles is known only at run time, and TMA can't store the last one, whose edge isn't the result's.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from gemmsmith import lang
from gemmsmith.kernels import round_up
from gemmsmith.kernels.epilogue.output import Cursor
from gemmsmith.kernels.epilogue.store import (
    SUBTILE_BYTES,
    SUBTILE_ROWS,
    OutputStore,
    StoreMode,
    Subtiles,
    swizzled,
)
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.wgmma import MMA_M
from gemmsmith.lang import DType, Index, Registers, Shared, Value, Var, loop, otherwise, when, where

_RUN = 8  # A thread stores this many values at once.
_WIDEST = 64  # tokens in a subtile


class Span(NamedTuple):
    """The part of the transposed result that one tile covers."""

    row: Value
    start: Value  # its first token
    tokens: Value
    group: Index = 0  # needed only if the epilogue reads an array with a row for each group


def subtiles_for(dtypes: tuple[DType, ...], tokens: int, mma_tiles: int, store_mode: StoreMode) -> Subtiles:
    """Each subtile must be one box, so the columns are rounded up. The last never holds so many tokens."""
    columns = round_up(tokens, _WIDEST) if tokens > _WIDEST else 1 << (tokens - 1).bit_length()
    return Subtiles(dtypes, columns, mma_tiles, store_mode)


class GroupedStore(OutputStore):
    """Without TMA, threads store straight from registers, which for float32 fills whole sectors."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.slot = Var(0)  # that the next subtile takes

    def finish(self, acc: Sequence[Registers], span: Span, *, holds: bool) -> None:
        """Apply the epilogue and store the tile. With `holds`, it stays in registers for `send_held`."""
        count = self.subtiles.mma_tiles
        for mma_tile in range(count):
            own = span._replace(row=span.row + mma_tile * MMA_M)
            self._finish(acc[mma_tile::count], mma_tile, own, holds)

    def _finish(self, acc: Sequence[Registers], mma_tile: int, span: Span, holds: bool) -> None:
        tile, batch, columns = self.tile, [lang.lift(span.group)], 2 * len(acc[0])
        row, width = span.row + tile.first_row(0) + tile.lane_row(self.lane), self.subtiles.box_width(0)
        arrays = self.arrays.before(col=span.start + span.tokens)
        subtiles = [x for x in self.subtiles.in_order if x.mma_tile == mma_tile]
        for first in range(0, columns, width):
            with when(first < span.tokens):
                for col in range(first, min(first + width, columns), 8):
                    # With one cursor for all, the compiler would keep every column's offset in registers.
                    cursor = Cursor(arrays, Place(batch, row, span.start + tile.lane_col(self.lane) + col))
                    for i, down in ((col // 2, 0), (col // 2 + 2, 8)):
                        runs = cursor.finish([[x[i], x[i + 1]] for x in acc], down)
                        if self.by_tma:
                            self.hold(mma_tile, i, runs)
                        else:
                            cursor.store_each(runs, down)
                for subtile in subtiles:
                    if self.by_tma and not holds and subtile.start == first:
                        with self._sending(subtile.out, lang.lift(first), span) as box:
                            self._write(subtile, first, box)

    def count(self, span: Span) -> Value:
        """Return how many store subtiles hold at least one token. There must be only one output."""
        return (span.tokens - 1) // self.subtiles.box_width(0) + 1

    def send_held(self, first: Value, stop: Value, span: Span) -> None:
        """Store a range of the held subtiles. This is a loop, since each MMA width's main loop repeats it."""
        for number in loop(first, stop, unroll=1):
            with self._sending(0, number * self.subtiles.box_width(0), span) as box:
                for i, subtile in enumerate(self.subtiles.in_order):
                    with when(number == i):
                        self._write(subtile, subtile.start, box)

    @contextmanager
    def _sending(self, out: int, col: Value, span: Span) -> Iterator[Shared]:
        """Yield a box, and store what the caller writes into it."""
        box = (self.memory + self.slot * SUBTILE_BYTES).view(self.subtiles.dtypes[out])
        lang.tma_wait_read(self.slots - 1)  # TMA may still be reading what this slot held last
        self.slot.set((self.slot + 1) % self.slots)
        with self._filling_slot():
            yield box
        row, token, left = span.row + self.tile.first_row(0), span.start + col, span.tokens - col
        with when(left >= self.subtiles.box_width(out)):
            with when(lang.elect_one()):
                lang.tma_store(self.maps[out][0], (lang.lift(0), token, row), box)
        with otherwise():
            self._copy_tokens(out, box, row, token, left)
        lang.tma_commit()

    def _copy_tokens(self, which: int, box: Shared, row: Value, token: Value, count: Value) -> None:
        """Copy the first `count` tokens of a box to the result with the warp's own stores."""
        out, down = self.arrays.outs[which], self.lane % 2 * _RUN
        for first in loop(0, count, 16, unroll=1):  # a whole warp's loop keeps the main loop uniform
            i = first + self.lane // 2
            with when((i < count) & (row + down < self.arrays.rows)):
                values = swizzled(box, SUBTILE_ROWS, i, down).load_vector(0, _RUN)
                out.data.store_vector(out.across * (token + i) + (row + down), [*values])


class InterleavedStore(GroupedStore):
    """A tile's even and odd rows are the two accumulators of one row of the result. Threads store it.

    Lanes in neighbouring rows trade halves. The upper one then has both of their first rows, and the lower
    one has the two that lie 8 rows below.
    """

    def _finish(self, acc: Sequence[Registers], mma_tile: int, span: Span, holds: bool) -> None:
        (tile_acc,), tile, down = acc, self.tile, self.tile.lane_row(self.lane)
        is_lower, row = down % 2 == 1, (span.row + tile.first_row(0) + down + down % 2 * 7) // 2
        arrays = self.arrays.before(col=span.start + span.tokens)
        for col in range(0, 2 * len(tile_acc), 8):
            with when(col < span.tokens):
                pairs = [(tile_acc[col // 2 + i], tile_acc[col // 2 + i + 2]) for i in range(2)]
                traded = [lang.shuffle(where(is_lower, *pair), self.lane ^ 4) for pair in pairs]
                even = [where(is_lower, theirs, own) for (own, _), theirs in zip(pairs, traded, strict=True)]
                odd = [where(is_lower, own, theirs) for (_, own), theirs in zip(pairs, traded, strict=True)]
                token = span.start + tile.lane_col(self.lane) + col
                cursor = Cursor(arrays, Place([lang.lift(span.group)], row, token))
                cursor.store_each(cursor.finish([even, odd]))
