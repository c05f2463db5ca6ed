"""The matrix instruction `mma.sync`: a warp's accumulators, their coordinates, and their way out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.core.fragments import Fragment
from gemmsmith.core.problem import VECTOR_BYTES, Result
from gemmsmith.kernels.epilogue.access import Access
from gemmsmith.kernels.epilogue.edges import store_together
from gemmsmith.kernels.epilogue.output import Cursor
from gemmsmith.kernels.epilogue.tile_reduction import COLUMNS, ROWS, TileReduction, WarpLayout
from gemmsmith.kernels.operands.strided import Window
from gemmsmith.kernels.runs import load_shared_run
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.lang import F16, F32, F64, U32, DType, Registers, Shared, Value

_PADDING = 8  # after each row of a subtile, which puts the rows that are stored together in different banks


class Tile(NamedTuple):
    block_m: int
    block_n: int
    warp_m: int
    warp_n: int

    @property
    def threads(self) -> int:
        return 32 * (self.block_m // self.warp_m) * (self.block_n // self.warp_n)

    def subtile_bytes(self, dtype: DType) -> int:
        """Return the shared memory through which all the warps' accumulators of that type leave."""
        return self.threads // 32 * 16 * (self.warp_n + _PADDING) * dtype.itemsize

    def warp_layout(self, dtype: DType) -> WarpLayout:
        """Return how accumulators of that type lie in a warp once they have passed through shared memory."""
        lanes = self.warp_n * dtype.itemsize // VECTOR_BYTES
        return WarpLayout(self.warp_m, self.warp_n, tuple([x for x in (1, 2, 4, 8, 16) if x < lanes]))

    def warp_corner(self) -> tuple[Value, Value]:
        """Return where this warp's part of the tile starts."""
        warp, warps_across = lang.thread_index() // 32, self.block_n // self.warp_n
        return warp // warps_across * self.warp_m, warp % warps_across * self.warp_n


def stored_dtype(sum_dtype: DType) -> DType:
    """Return the type of the accumulators as they pass through shared memory."""
    return F32 if sum_dtype == F16 else sum_dtype


def stored_run(result: Result, dtype: DType) -> int:
    """Return how many neighbours in a row a thread finishes together, if its accumulators have that type.

    That is only as many as one instruction can store, so that each of a warp's stores fills whole sectors.
    """
    longest, out = VECTOR_BYTES // dtype.itemsize, result.out
    if result.tile or result.reductions or out.indexing or out.is_column_major:
        return longest
    return Access.of(out, longest, written=True).vector


class Accumulators:
    """A warp's part of the tile, with `count` accumulators for each element."""

    def __init__(self, tile: Tile, dtype: DType, a_dtype: DType, b_dtype: DType, count: int = 1) -> None:
        self.tile, self.dtype, self.a_dtype, self.b_dtype = tile, dtype, a_dtype, b_dtype
        self.rows, self.cols = range(0, tile.warp_m, 16), range(0, tile.warp_n, 8)
        self.stored_dtype = stored_dtype(dtype)
        size, held = (2, U32) if dtype == F16 else (4, dtype)
        # They snake, so that each MMA shares an operand with the one before.
        snake = [(y, x) for x in self.cols for y in self.rows[:: -1 if x % 16 else 1]]
        self.parts = [{place: Registers.filled(size, 0, held) for place in snake} for _ in range(count)]

    def words_per_step(self, b: Sequence[Value]) -> int:
        """Return how many words of the fragments belong to each 8 rows or columns."""
        return 8 * len(b) // self.tile.warp_n

    def add_product(self, a: Sequence[Value], b: Sequence[Value], accumulator: int = 0) -> None:
        if self.dtype == F64:
            a, b = ([x.view(self.a_dtype).to(F64) for x in words] for words in (a, b))
        elif self.a_dtype == F32:  # the tensor cores would truncate
            a, b = ([lang.round_tf32(x.view(F32)).view(U32) for x in words] for words in (a, b))
        count = self.words_per_step(b)
        for (y, x), part in self.parts[accumulator].items():
            left, right = a[y // 8 * count :][: 2 * count], b[x // 8 * count :][:count]
            if self.dtype == F64:
                lang.mma_f64(part, left, right)
            else:
                lang.mma(part, left, right, self.a_dtype, b_dtype=self.b_dtype)

    def _pair(self, part: Registers, half: int) -> list[Value]:
        if self.dtype == F16:
            return [value.to(F32) for value in lang.unpack_pair(part[half], F16)]
        return [part[2 * half], part[2 * half + 1]]

    def store(self, window: Window, memory: Shared, row: Value, col: Value, run: int | None = None) -> None:
        """Each warp passes 16 rows at a time through its own subtile of `memory`, and takes them in runs."""
        dtype, width, thread = self.stored_dtype, self.tile.warp_n, lang.thread_index()
        run, lane = run or VECTOR_BYTES // dtype.itemsize, thread % 32
        abreast = min(width // run, 32)  # lanes in a row
        pitch = width + _PADDING
        subtile = memory.view(dtype) + thread // 32 * (16 * pitch)
        down, across = lane // abreast, lane % abreast * run
        into, out_of = subtile + (lane // 4 * pitch + lane % 4 * 2), subtile + (down * pitch + across)
        corner = window.corner
        places = [(i, j) for i in range(0, 16, 32 // abreast) for j in range(0, width, abreast * run)]
        cursor = Cursor(
            window.arrays, Place(corner.batch, corner.row + row + down, corner.col + col + across)
        )
        reduction = TileReduction(cursor, self.tile.warp_layout(dtype))

        def write(parts: dict[tuple[int, int], Registers], y: int) -> None:
            for x in self.cols:
                for half in range(2):
                    into.store_vector(8 * half * pitch + x, self._pair(parts[y, x], half))
            lang.sync_warp()  # or a lane reads accumulators that another hasn't written

        def read(i: int, j: int) -> list[Value]:
            return load_shared_run(out_of, i * pitch + j, run)

        for y in self.rows:
            earlier = []
            for parts in self.parts[:-1]:
                write(parts, y)
                earlier.append({place: read(*place) for place in places})
                lang.sync_warp()
            write(self.parts[-1], y)
            runs = {
                (y + i, j): cursor.finish([*(x[i, j] for x in earlier), read(i, j)], y + i, j)
                for i, j in places
            }
            lang.sync_warp()  # or the next rows replace these before they are read
            cursor.finish_fragment(runs, [bit for bit in (1, 2, 4, 8) if bit * run < Fragment.WIDTH])
            reduction.take(runs)
            reduction.store(ROWS)
            if window.arrays.outs:
                store_together([(cursor, values, *place) for place, values in runs.items()])
        reduction.store(COLUMNS)
