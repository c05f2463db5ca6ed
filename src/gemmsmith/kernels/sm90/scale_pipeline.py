"""A second pipeline, in which spare warps bring the scales of each 128 of K to the consumers.

TMA would need the scales in one layout, and aligned. These warps copy single elements, so any strides will
do. They run ahead into the next tile, as the producer does.

The product of two scales can overflow or underflow where the scaled sum wouldn't. So the warps flag a table
that holds an extreme scale, and the consumers then take a slower branch.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import cache, reduce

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
    U64,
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


_Place = tuple[int | None, int | None]  # a sum's entries of A and of B, counted from the thread's first


class ScalePipeline(Pipeline):
    def __init__(self, block: Block, table: ScaleTable, args: Arguments, batch: Batches) -> None:
        data, self.warps = lang.shared(TABLES * table.table_bytes), block.tiling.loader_warps
        super().__init__(data, TABLES, table.table_bytes, copiers=self.warps - 1)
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
        """Fill a tile's tables. All the loader warps must call this."""
        table, corner, k = self.table, work.corner(), self.lane % self.table.k_tiles
        warp = self.block.warp - (self.block.consumer_warps + 1) if self.warps > 1 else 0
        for first in loop(0, work.k_tiles, table.k_tiles, unroll=1):
            data, filled = self.next_drained()
            own = data.view(F32) + k * table.pitch
            for name, side, start, source in self.sources:
                column = source.column(corner.batch, first + k + work.first_k_tile)
                for entry in self._own_entries(side, warp):
                    row = (corner.row if name == "a" else corner.col) + entry * side.run
                    lang.copy_element_async(own + (start + entry), source.data, source.index(column, row))
            lang.copy_async_commit()
            if table.has_flags:
                self._flag_extremes(data.view(I32) + (table.flags + warp), own, warp)
            else:
                lang.copy_async_wait(0)
            lang.sync_warp()  # so that the arrival publishes every lane's copies
            with when(self.lane == 0):
                lang.barrier_arrive(filled)

    def _own_entries(self, side: TileScales, warp: Index) -> Iterator[Value]:
        """Loop over the entries that this lane copies, in its own row of the table."""
        step, own = self.table.step * self.warps, self.table.step * warp + self.lane // self.table.k_tiles
        if whole := side.entries // step * step:
            for first in loop(0, whole, step, unroll=4):
                yield first + own
        if whole < side.entries:
            with when(whole + own < side.entries):
                yield whole + own

    def _flag_extremes(self, flag: Shared, own: Shared, warp: Index) -> None:
        """Wait for the copies. Set the flag if a scale is neither zero nor between _LEAST and _MOST."""
        flag[0] = 0
        lang.sync_warp()
        lang.copy_async_wait(0)
        least, most = Var(_LEAST, U32), Var(0, U32)
        for _, side, start, _ in self.sources:
            for entry in self._own_entries(side, warp):
                size = own.view(U32)[start + entry] << 1
                least.set(lang.minimum(least, size - 1))  # zero wraps round
                most.set(lang.maximum(most, size))
        with when((least < _LEAST - 1) | (most > _MOST)):
            flag[0] = 1

    def next_table(self) -> tuple[Shared, Shared]:
        """Wait for a filled table; return it and the barrier that releases it."""
        drained = self.drained + self.stage
        lang.barrier_wait(self.filled + self.stage, self.phase)
        return self._advance(), drained


class ScaleReader:
    """A consumer thread's way through one tile's scales.

    For each MMA tile, call `load` before its MMAs, and `add` while they run.
    """

    def __init__(self, pipeline: ScalePipeline) -> None:
        self.pipeline, self.table, block = pipeline, pipeline.table, pipeline.block
        self.tiling, self.tile, self.lane = block.tiling, block.warp_tile, pipeline.lane
        self.row, self.drained, self.flag = Var(0), Var(0), Var(0)
        self.places: list[_Place] = []
        self._open_table()

    def load(self, accumulator: int, count: int) -> None:
        """Read the scales for the `count` sums of an MMA tile, unless the one before had the same."""
        if (places := [self._place(accumulator, i) for i in range(count)]) != self.places:
            self.places, self.scales = places, self._read(places)

    def add(self, sums: Registers, part: Registers, wait: Callable[[], None]) -> None:
        """Call `wait` for the MMAs, and add their scaled sums. All that can be is done before the wait.

        Where the scales' product is normal, both branches round alike.
        """
        if not self.table.has_flags:
            self._add_by_products(sums, part, wait)
            return
        with when(self.flag != 0):
            scales = self._read(self.places)  # keeping them would cost the other branch registers
            factors = cache(lambda place: Factors.of(*scales[place]))
            wait()
            for i, place in enumerate(self.places):
                sums[i] = factors(place).add(sums[i], part[i])
        with otherwise():
            self._add_by_products(sums, part, wait)

    def advance(self, k_tile: Value, has_next: Value) -> None:
        """Move on from a K tile, whose scales have all been read."""
        self.row.set(self.row + self.table.pitch * F32.itemsize)
        with when(((k_tile + 1) % self.table.k_tiles == 0) | ~has_next):
            lang.sync_warp()  # or the table is refilled before another lane has read it
            with when(self.lane == 0):
                lang.barrier_arrive(Shared(self.drained, U64))
            with when(has_next):
                self._open_table()

    def _open_table(self) -> None:
        data, drained = self.pipeline.next_table()
        self.row.set(data.address)
        self.drained.set(drained.address)
        if self.table.has_flags:
            flags = data.view(I32) + self.table.flags
            self.flag.set(reduce(operator.or_, (flags[i] for i in range(self.pipeline.warps))))

    def _add_by_products(self, sums: Registers, part: Registers, wait: Callable[[], None]) -> None:
        scales = self.scales
        # If both sides vary, their products wouldn't fit in the registers.
        if self.table.has_flags and len(scales) <= max(8, len(part) // 2):
            held = Registers.filled(len(scales), 0.0, F32)
            for i, pair in enumerate(scales.values()):
                held[i] = _product(pair)
            lang.wgmma_wait(1, held)  # or the compiler multiplies only after the MMAs have ended
            scales = {place: [product] for place, product in zip(scales, held, strict=True)}
        wait()
        for i, place in enumerate(self.places):
            sums[i] = lang.fma(part[i], _product(scales[place]), sums[i])

    def _place(self, accumulator: int, i: int) -> _Place:
        (a, b), (down, across) = self.table, self.tile.offset(i)
        left, mma_tile = divmod(accumulator, self.tiling.mma_tiles)
        right, across = divmod(across, self.tiling.columns)
        return (
            left * a.entries + (mma_tile * MMA_M + down) // a.run if a else None,
            right * b.entries + across // b.run if b else None,
        )

    def _read(self, places: list[_Place]) -> dict[_Place, list[Value]]:
        (a, b), tile, row = self.table, self.tile, Shared(self.row, F32)
        first_row: Index = (tile.first_row(0) + tile.lane_row(self.lane)) // a.run if a else 0
        of_a = cache(lambda entry: (row + first_row)[entry])
        of_b = cache(lambda entry: row[self.table.b_start + entry])
        if b and b.run == 1:
            own = row + (self.table.b_start + tile.lane_col(self.lane))
            pair = cache(lambda entry: own.load_vector(entry, 2))
            of_b = cache(lambda entry: pair(entry - entry % 2)[entry % 2])
        return {
            place: [read(entry) for read, entry in zip((of_a, of_b), place, strict=True) if entry is not None]
            for place in places
        }


def _product(scales: list[Value]) -> Value:
    return scales[0] if len(scales) == 1 else scales[0] * scales[1]
