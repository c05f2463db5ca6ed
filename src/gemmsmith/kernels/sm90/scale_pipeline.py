"""A second pipeline, in which one warp brings the scales of each 128 of K to the consumers.

TMA would need the scales in one layout, and aligned. This warp copies single elements, so any strides will
do. It runs ahead into the next tile, as the producer does.

The product of two scales can overflow or underflow where the scaled sum wouldn't. So the warp flags a table
that holds an extreme scale, and the consumers then take a slower branch.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from gemmsmith import lang
from gemmsmith.kernels.batches import Batches
from gemmsmith.kernels.operands.block_scales import Factors, ScaleMatrix
from gemmsmith.kernels.sm90.block import Block
from gemmsmith.kernels.sm90.parts import Work
from gemmsmith.kernels.sm90.pipeline import Pipeline
from gemmsmith.kernels.sm90.scale_table import TABLES, ScaleTable, TileScales
from gemmsmith.kernels.wgmma import MMA_M
from gemmsmith.lang import (
    F32,
    I32,
    U32,
    Arguments,
    Index,
    Registers,
    Shared,
    Value,
    Var,
    loop,
    otherwise,
    when,
)

# The bits of 2 ** -63 and 2 ** 63, shifted past the sign. Any two numbers between have a normal product.
_LEAST, _MOST = (127 - 63) << 24, (127 + 63) << 24


class ScalePipeline(Pipeline):
    def __init__(self, block: Block, table: ScaleTable, args: Arguments, batch: Batches) -> None:
        super().__init__(lang.shared(TABLES * table.table_bytes), TABLES, table.table_bytes)
        self.block, self.table, self.lane = block, table, block.thread % 32
        self.sources = [
            (
                name,
                side,
                start + i * side.entries,
                ScaleMatrix(f"{name}{i or ''}", side.sharing, args, batch, I32),
            )
            for name, side, start in (("a", table.a, 0), ("b", table.b, table.b_start))
            if side
            for i in range(side.operands)
        ]
        self.initialise(block.warp, releases=block.consumer_warps)

    def fill(self, work: Work) -> None:
        """Fill a tile's tables. The whole warp must call this."""
        table, corner, k = self.table, work.corner(), self.lane % self.table.k_tiles
        for first in loop(0, work.k_tiles, table.k_tiles, unroll=1):
            filled = self.filled + self.stage
            lang.barrier_wait(self.drained + self.stage, self.phase ^ 1)
            data = self._advance().view(F32)
            own = data + k * table.pitch
            for name, side, start, source in self.sources:
                column = source.column(corner.batch, first + k + work.first_k_tile)
                for entry in self._own_entries(side):
                    row = (corner.row if name == "a" else corner.col) + entry * side.run
                    lang.copy_element_async(own + (start + entry), source.data, source.index(column, row))
            lang.copy_async_commit()
            if table.a and table.b:
                self._flag_extremes(data.view(I32) + table.flag, own)
            else:
                lang.copy_async_wait(0)
            lang.sync_warp()  # so that the arrival publishes every lane's copies
            with when(self.lane == 0):
                lang.barrier_arrive(filled)

    def _own_entries(self, side: TileScales) -> Iterator[Value]:
        """Loop over the entries that this lane copies, in its own row of the table."""
        step, own = self.table.step, self.lane // self.table.k_tiles
        if whole := side.entries // step * step:
            for first in loop(0, whole, step, unroll=4):
                yield first + own
        if whole < side.entries:
            with when(whole + own < side.entries):
                yield whole + own

    def _flag_extremes(self, flag: Shared, own: Shared) -> None:
        """Wait for the copies. Set the flag if a scale is neither zero nor between _LEAST and _MOST."""
        flag[0] = 0
        lang.sync_warp()
        lang.copy_async_wait(0)
        least, most = Var(_LEAST, U32), Var(0, U32)
        for _, side, start, _ in self.sources:
            for entry in self._own_entries(side):
                size = own.view(U32)[start + entry] << 1
                least.set(lang.minimum(least, size - 1))  # zero wraps round
                most.set(lang.maximum(most, size))
        with when((least < _LEAST - 1) | (most > _MOST)):
            flag[0] = 1

    def k_tiles(self, work: Work) -> Iterator[tuple[Value, KTileScales]]:
        """Loop, in the consumers, over a tile's K tiles and their scales."""
        table = self.table
        for first in loop(0, work.k_tiles, table.k_tiles, unroll=1):
            data, drained = self.next_full()
            is_extreme = data.view(I32)[table.flag] != 0 if table.a and table.b else None
            for k_tile in loop(first, lang.minimum(first + table.k_tiles, work.k_tiles), unroll=1):
                row = data.view(F32) + (k_tile - first) * table.pitch
                yield k_tile, KTileScales(self.block, table, row, is_extreme)
            lang.sync_warp()  # or the table is refilled before another lane has read it
            with when(self.lane == 0):
                lang.barrier_arrive(drained)


class KTileScales:
    """One row of a table, as a consumer thread reads it for its own sums."""

    def __init__(self, block: Block, table: ScaleTable, row: Shared, is_extreme: Value | None) -> None:
        self.tiling, self.table, self.row, self.is_extreme = block.tiling, table, row, is_extreme
        self.tile, self.lane = block.warp_tile, block.thread % 32
        self.places: list[tuple[int | None, int | None]] = []
        self.factors: dict[tuple[int | None, int | None], tuple[Registers, int]] = {}

    def load(self, accumulator: int, count: int) -> None:
        """Read the scales for the `count` sums of an MMA tile, unless the last one had the same."""
        if (places := [self._place(accumulator, i) for i in range(count)]) != self.places:
            self.places, self.factors = places, {}
            self.scales = self._read()

    def multiply(self) -> None:
        """Multiply A's scales by B's, under the MMAs, if the products fit in the same registers."""
        distinct = dict.fromkeys(self.places)
        if self.factors or len(distinct) > max(8, len(self.places) // 2):
            return
        held = Registers.filled(len(distinct), 0.0, F32)
        for i, place in enumerate(distinct):
            held[i] = _product(self.scales[place])
        self.factors = {place: (held, i) for i, place in enumerate(distinct)}
        lang.wgmma_wait(1, held)  # or the compiler multiplies only after the MMAs have ended

    def add(self, sums: Registers, part: Registers) -> None:
        """Add an MMA tile's scaled sums. Where the scales' product is normal, both branches round alike."""
        if self.is_extreme is None:
            self._add_by_products(sums, part)
            return
        with when(~self.is_extreme):
            self._add_by_products(sums, part)
        with otherwise():
            scales = self._read()  # keeping them would cost the other branch registers
            factors = cache(lambda place: Factors.of(*scales[place]))
            for i, place in enumerate(self.places):
                sums[i] = factors(place).add(sums[i], part[i])

    def _add_by_products(self, sums: Registers, part: Registers) -> None:
        for i, place in enumerate(self.places):
            if self.factors:
                held, at = self.factors[place]
                sums[i] = lang.fma(part[i], held[at], sums[i])
            else:
                sums[i] = lang.fma(part[i], _product(self.scales[place]), sums[i])

    def _place(self, accumulator: int, i: int) -> tuple[int | None, int | None]:
        """Return the entries of A and of B for sum `i`, counted from those of the thread's first sum."""
        (a, b), (down, across) = self.table, self.tile.offset(i)
        left, mma_tile = divmod(accumulator, self.tiling.mma_tiles)
        right, across = divmod(across, self.tiling.columns)
        return (
            left * a.entries + (mma_tile * MMA_M + down) // a.run if a else None,
            right * b.entries + across // b.run if b else None,
        )

    def _read(self) -> dict[tuple[int | None, int | None], list[Value]]:
        (a, b), tile, row = self.table, self.tile, self.row
        first_row: Index = (tile.first_row(0) + tile.lane_row(self.lane)) // a.run if a else 0
        of_a = cache(lambda entry: (row + first_row)[entry])
        of_b = cache(lambda entry: row[self.table.b_start + entry])
        if b and b.run == 1:
            own = row + (self.table.b_start + tile.lane_col(self.lane))
            pair = cache(lambda entry: own.load_vector(entry, 2))
            of_b = cache(lambda entry: pair(entry - entry % 2)[entry % 2])
        return {
            place: [read(entry) for read, entry in zip((of_a, of_b), place, strict=True) if entry is not None]
            for place in self.places
        }


def _product(scales: list[Value]) -> Value:
    return scales[0] if len(scales) == 1 else scales[0] * scales[1]
