"""A second pipeline, in which a spare warp brings the scales of each 128 of K to the consumers.

TMA would need the scales in one layout, and aligned. This warp copies 16 bytes at a time where it can, which
is as fast, and single elements otherwise. It runs ahead into the next tile, as the producer does.

The product of two scales can overflow or underflow where the scaled sum wouldn't. So the warp flags a table
that holds an extreme scale, and the consumers then run a slower loop for that table.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.core.problem import VECTOR_BYTES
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
    Registers,
    Shared,
    Value,
    Var,
    loop,
    otherwise,
    when,
    where,
)

# The bits of 2 ** -63 and 2 ** 63. Any two numbers between have a normal product.
_LEAST, _MOST = (127 - 63) << 23, (127 + 63) << 23
_VECTOR = VECTOR_BYTES // F32.itemsize
_FEW_ENTRIES = 8  # are as quick to copy by elements

_Place = tuple[int | None, int | None]  # a sum's entries of A and of B, counted from the thread's first


class _Source(NamedTuple):
    """One operand's scales, and its entries in the table."""

    is_a: bool
    side: TileScales
    start: int
    matrix: ScaleMatrix
    is_aligned: Value  # 1 if vectors can be read along K


class _Copy(NamedTuple):
    """A lane's part in copying one operand's scales into a table."""

    table: Shared
    k_tiles: int  # in an entry
    source: _Source
    batch: list[Value]
    top: Value  # the tile's first row of the operand
    first: Value  # the table's first K tile
    lane: Value

    def by_vectors(self) -> None:
        """Past the end of K, the scales are zeros."""
        side, matrix, lanes = self.source.side, self.source.matrix, self.k_tiles // _VECTOR
        own, k_tile, at_once = self.lane // lanes, self.lane % lanes * _VECTOR, 32 // lanes
        size = lang.minimum(lang.maximum(matrix.cols - (self.first + k_tile), 0), _VECTOR) * F32.itemsize
        to = self._at(self.source.start + own, k_tile)
        column = matrix.column(self.batch, self.first + k_tile)
        for entry in range(0, side.entries, at_once):
            with when(own < min(at_once, side.entries - entry)):
                index = matrix.index(column, self.top + (own + entry) * side.run)
                lang.copy_async(to + entry * self.k_tiles, matrix.data, index, size)

    def by_elements(self, k_bits: Value) -> None:
        """The low `k_bits` of a lane's number go along K. Fewer suit column-major scales."""
        side, matrix = self.source.side, self.source.matrix
        unroll = 4 if side.entries > _FEW_ENTRIES else 1
        for k_tile in loop(self.lane & (1 << k_bits) - 1, self.k_tiles, 1 << k_bits, unroll=1):
            column = matrix.column(self.batch, self.first + k_tile)
            for entry in loop(self.lane >> k_bits, side.entries, 32 >> k_bits, unroll=unroll):
                to = self._at(self.source.start + entry, k_tile)
                lang.copy_element_async(to, matrix.data, matrix.index(column, self.top + entry * side.run))

    def _at(self, entry: Value, k_tile: Value) -> Shared:
        return self.table.view(F32) + k_tile + entry * self.k_tiles


class ScalePipeline(Pipeline):
    def __init__(self, block: Block, table: ScaleTable, args: Arguments, batch: Batches) -> None:
        super().__init__(
            lang.shared(TABLES * table.table_bytes, align=VECTOR_BYTES), TABLES, table.table_bytes
        )
        self.block, self.table, self.lane, self.sources = block, table, block.thread % 32, list[_Source]()
        for letter, side, start in (("a", table.a, 0), ("b", table.b, table.b_start)):
            for i in range(side.operands if side else 0):
                assert side
                name = f"{letter}{i or ''}"
                matrix = ScaleMatrix(name, side.sharing, args, batch, I32)
                is_aligned = args.scalar(f"{name}_scales_aligned", I32)
                self.sources.append(
                    _Source(letter == "a", side, start + i * side.entries, matrix, is_aligned)
                )
        self.has_waited = Var(0)  # for the previous kernel
        self.initialise(block.warp, releases=block.consumer_warps)

    def fill(self, work: Work) -> None:
        """Fill a tile's tables, in the loader warp. This waits for the previous kernel."""
        corner, k_bits = work.corner(), lang.lift((self.table.k_tiles - 1).bit_length())
        tops = [(x, corner.row if x.is_a else corner.col) for x in self.sources]
        with when(self.has_waited == 0):
            for source, top in tops:
                self._prefetch(source, source.matrix.column(corner.batch, work.first_k_tile), top)
            lang.wait_for_previous_kernel()
            self.has_waited.set(1)
        for first in loop(work.first_k_tile, work.first_k_tile + work.k_tiles, self.table.k_tiles, unroll=1):
            table, filled = self.next_drained()
            lane = lang.opaque(self.lane)  # or the compiler keeps every address, and spills
            for source, top in tops:
                copy = _Copy(table, self.table.k_tiles, source, corner.batch, top, first, lane)
                if source.side.entries <= _FEW_ENTRIES:
                    copy.by_elements(k_bits)
                    continue
                with when((source.is_aligned != 0) & (first % _VECTOR == 0)):
                    copy.by_vectors()
                with otherwise():
                    copy.by_elements(where(source.matrix.down == 1, 2, k_bits))
            lang.copy_async_commit()
            if self.table.has_flag:
                self._flag(table)[0] = 0
            lang.copy_async_wait(0)
            lang.sync_warp()  # so that every lane's copies can be read, and the arrival publishes them
            if self.table.has_flag:
                self._flag_extremes(table)
            with when(self.lane == 0):
                lang.barrier_arrive(filled)

    def _prefetch(self, source: _Source, column: Value, top: Value) -> None:
        for first in range(0, source.side.entries, 32):
            row = top + lang.minimum(first + self.lane, source.side.entries - 1) * source.side.run
            lang.prefetch(source.matrix.data, source.matrix.index(column, row))

    def _flag(self, table: Shared) -> Shared:
        return table.view(I32) + self.table.entries * self.table.k_tiles

    def _flag_extremes(self, table: Shared) -> None:
        """Set the flag if a scale is neither zero nor between _LEAST and _MOST."""
        least, most = Var(_LEAST, U32), Var(0, U32)
        for i in loop(self.lane * _VECTOR, self.table.entries * self.table.k_tiles, 32 * _VECTOR, unroll=4):
            for bits in table.view(U32).load_vector(i, _VECTOR):
                least.set(lang.minimum(least, bits - 1))  # zero wraps round
                most.set(lang.maximum(most, bits))
        with when((least < _LEAST - 1) | (most > _MOST)):
            self._flag(table)[0] = 1
        lang.sync_warp()

    def tables(self, work: Work) -> Iterator[tuple[Shared, Value, Value]]:
        """Loop, in a consumer, over a tile's tables. Yield each, its first K tile and its K tiles."""
        for first in loop(0, work.k_tiles, self.table.k_tiles, unroll=1):
            table, drained = self.next_full()
            yield table, first, lang.minimum(work.k_tiles - first, self.table.k_tiles)
            lang.sync_warp()  # or the table is refilled before another lane has read it
            with when(self.lane == 0):
                lang.barrier_arrive(drained)

    def k_tiles(self, work: Work, unroll: int) -> Iterator[tuple[Value, KTileScales]]:
        """Loop over a tile's K tiles, and yield each one's number and scales."""
        for table, first, count in self.tables(work):
            own = work._replace(k_tiles=count)
            for is_extreme in self._cases(table):
                for k_tile in own.each_k_tile(1 if is_extreme else unroll):
                    yield first + k_tile, KTileScales(self, table, k_tile, is_extreme)

    def _cases(self, table: Shared) -> Iterator[bool]:
        """Yield whether the table has an extreme scale, inside the branch where that is so."""
        if not self.table.has_flag:
            yield False
            return
        with when(lang.shuffle(self._flag(table)[0], 0) == 0):  # the shuffle shows that the warp agrees
            yield False
        with otherwise():
            yield True


class KTileScales:
    """A consumer thread's scales for one K tile."""

    def __init__(self, pipeline: ScalePipeline, table: Shared, k_tile: Value, is_extreme: bool) -> None:
        self.sides, self.block, self.is_extreme = pipeline.table, pipeline.block, is_extreme
        (a, b), tile, lane = self.sides, self.block.warp_tile, pipeline.lane
        first_of_a = (tile.first_row(0) + tile.lane_row(lane)) // a.run if a else 0
        first_of_b = self.sides.b_start + (tile.lane_col(lane) if b and b.run == 1 else 0)
        pitch = self.sides.k_tiles
        of_a, of_b = (table.view(F32) + k_tile + first * pitch for first in (first_of_a, first_of_b))
        self.of_a: Callable[[int], Value] = cache(lambda entry: of_a[entry * pitch])
        self.of_b: Callable[[int], Value] = lambda entry: of_b[entry * pitch]  # too many to keep

    def load(self, accumulator: int, registers: range) -> Scales:
        """Read the scales of some of an accumulator's registers."""
        places = [self._place(accumulator, i) for i in registers]
        readers: list[Callable[[int], Value]] = [self.of_a, cache(self.of_b)]
        values = {
            place: [read(entry) for read, entry in zip(readers, place, strict=True) if entry is not None]
            for place in places
        }
        return Scales(places, values, self.is_extreme)

    def _place(self, accumulator: int, i: int) -> _Place:
        (a, b), (down, across), t = self.sides, self.block.warp_tile.offset(i), self.block.tiling
        left, mma_tile = divmod(accumulator, t.mma_tiles)
        right, across = divmod(across, t.columns)
        return (
            left * a.entries + (mma_tile * MMA_M + down) // a.run if a else None,
            right * b.entries + across // b.run if b else None,
        )


class Scales(NamedTuple):
    """The one or two scales of each sum of a wgmma."""

    places: list[_Place]
    values: dict[_Place, list[Value]]
    is_extreme: bool

    def adder(self) -> Callable[[int, Value, Value], Value]:
        """Return a function of `i`, a total and the wgmma's sum `i`, which scales that and adds it.

        Call this while the MMAs run, since it does all that it can at once. Where the scales' product is
        normal, the extreme case rounds as the other does.
        """
        places, values = self.places, self.values
        if self.is_extreme:
            factors = cache(lambda place: Factors.of(*values[place]))
            return lambda i, total, part: factors(places[i]).add(total, part)
        # If both sides vary, their products wouldn't fit in the registers.
        if len(values[places[0]]) == 2 and len(values) <= max(8, len(places) // 2):
            held = Registers.filled(len(values), 0.0, F32)
            for i, pair in enumerate(values.values()):
                held[i] = _product(pair)
            lang.pin_registers(held)  # or the compiler multiplies only after the MMAs have ended
            values = {place: [product] for place, product in zip(values, held, strict=True)}
        return lambda i, total, part: lang.fma(part, _product(values[places[i]]), total)


def _product(scales: list[Value]) -> Value:
    return scales[0] if len(scales) == 1 else scales[0] * scales[1]
