"""Load an epilogue's arrays on Hopper ahead of their use, through shared memory, in asynchronous copies.

A warp applies the epilogue to one epilogue subtile at a time, which is 16 rows by 32 columns. Loads in the
accumulators' own layout would be narrow, and the warp would wait for them at every subtile.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from gemmsmith import lang
from gemmsmith.core.fragments import Fragment
from gemmsmith.core.problem import VECTOR_BYTES
from gemmsmith.kernels import round_up
from gemmsmith.kernels.epilogue.access import Access, Strided
from gemmsmith.kernels.epilogue.output import Arrays, Cursor
from gemmsmith.kernels.epilogue.store import SUBTILE_ROWS, swizzled
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.wgmma import MMA_M, WarpTile
from gemmsmith.lang import BF16, F16, Shared, Value, where

EPILOGUE_COLS = Fragment.WIDTH  # the width of an epilogue subtile
_NARROWEST_COPY = 4  # bytes
_LINE_BYTES = 128  # the L2's line


@dataclass(frozen=True)
class EpilogueInputs:
    """The shared memory that a warp needs for the epilogue's arrays.

    A row that is broadcast, such as a bias, is kept whole. A matrix has a pipeline of `load_stages` subtiles.
    """

    inputs: tuple[Access, ...]
    columns: int
    load_stages: int  # with 0, the threads load everything for themselves

    def size(self, x: Access) -> int:
        """Return how many bytes a warp keeps for an array, or 0 if the threads load it directly."""
        itemsize = x.dtype.itemsize
        least = VECTOR_BYTES if x.varies_down else _NARROWEST_COPY
        can_copy = x.by_columns or (x.across == "next" and x.vector * itemsize >= least and not x.lookup)
        if not (self.load_stages and can_copy and (itemsize == 4 or x.dtype in (F16, BF16))):
            return 0
        elements = self.load_stages * SUBTILE_ROWS * EPILOGUE_COLS if x.varies_down else self.columns
        return round_up(elements * itemsize, _LINE_BYTES)

    @property
    def warp_bytes(self) -> int:
        return sum(map(self.size, self.inputs))


class EpilogueLoader:
    def __init__(self, inputs: EpilogueInputs, arrays: Arrays, tile: WarpTile, memory: Shared) -> None:
        self.arrays, self.tile, self.lane = arrays, tile, tile.thread % 32
        self.load_stages, self.columns = inputs.load_stages, inputs.columns
        self.subtiles = [
            (mma_tile, x) for mma_tile in range(tile.mma_tiles) for x in range(0, self.columns, EPILOGUE_COLS)
        ]
        self.rows: dict[Strided, Shared] = {}
        self.matrices: dict[Strided, Shared] = {}
        memory += tile.warp * inputs.warp_bytes
        for x in arrays.inputs:
            if size := inputs.size(x.access):
                (self.matrices if x.access.varies_down else self.rows)[x] = memory.view(x.access.dtype)
                memory += size

    def start(self, corner: Place) -> None:
        """Start the copies of the broadcast rows and of each matrix's first subtiles."""
        if not (self.rows or self.matrices):
            return
        lang.sync_warp()  # or copies replace what another lane has yet to read
        for x, vector in self.rows.items():
            run, width = x.access.vector, round_up(self.columns, EPILOGUE_COLS)
            for first in range(0, width, 32 * run):
                col = first + self.lane * run
                with lang.when(col < width):
                    self._copy(x, vector + col, Place(corner.batch, lang.lift(0), corner.col + col), 0, 0)
        for number in range(min(self.load_stages, len(self.subtiles)) if self.matrices else 1):
            self._load_subtile(corner, number)
        for x in self.matrices:  # prefetch the rest of the tile into the L2
            line = _LINE_BYTES // x.access.dtype.itemsize
            row, col, step = self.lane % SUBTILE_ROWS, self.lane // SUBTILE_ROWS * line, 2 * line
            row, col, step = (lang.lift(0), self.lane, 32) if x.access.by_columns else (row, col, step)
            place = self._place(corner, row, col)
            for down in range(0, MMA_M * self.tile.mma_tiles, MMA_M):
                for across in range(0, self.columns, step):
                    lang.prefetch(
                        x.data, x.index(x.start(place), down, across), self._inside(place, down, across)
                    )

    def supply(self, cursor: Cursor, corner: Place, mma_tile: int, start: int) -> None:
        """Give the cursor a subtile's values, and start to load a later subtile into their place."""
        number, lane = self.subtiles.index((mma_tile, start)), self.lane
        if self.matrices or (self.rows and number == 0):
            lang.copy_async_wait(
                min(self.load_stages, len(self.subtiles) - number) - 1 if self.matrices else 0
            )
            lang.sync_warp()  # a lane's wait covers only its own copies
        for x, vector in self.rows.items():
            if vector.dtype.itemsize == 2:
                pairs = self._pairs(vector + (start + lane // 8 * 8))
            else:
                starts = range(start, start + EPILOGUE_COLS, 8)
                pairs = [[*vector.load_vector(first + lane % 4 * 2, 2)] for first in starts]
            for i, pair in enumerate(pairs):
                cursor.supply(x, 0, start + 8 * i, pair)
        places = [(down, across) for across in range(0, EPILOGUE_COLS, 8) for down in (0, 8)]
        for x in self.matrices:
            element, by_columns = partial(self._element, x, number), x.access.by_columns
            if x.access.dtype.itemsize == 2:
                row, col = (lane & 8, lane % 8) if by_columns else (lane % 16, 0)
                lines = (element(row, col + lane // 16 * 8 + first) for first in (0, 16))
                pairs = [pair for line in lines for pair in self._pairs(line, transposed=by_columns)]
            else:
                spots = [(lane // 4 + down, lane % 4 * 2 + across) for down, across in places]
                if by_columns:
                    pairs = [[element(row, col + i)[0] for i in range(2)] for row, col in spots]
                else:
                    pairs = [[*element(*spot).load_vector(0, 2)] for spot in spots]
            for (down, across), pair in zip(places, pairs, strict=True):
                cursor.supply(x, down, start + across, pair)
        if self.matrices and number + self.load_stages < len(self.subtiles):
            lang.sync_warp()  # or copies replace what another lane has yet to read
            self._load_subtile(corner, number + self.load_stages)

    def _pairs(self, line: Shared, *, transposed: bool = False) -> list[list[Value]]:
        return [[*lang.unpack_pair(x, line.dtype)] for x in lang.load_matrices(line, transposed=transposed)]

    def _element(self, x: Strided, number: int, row: Value, col: Value) -> Shared:
        """Return where an element of a subtile waits. A subtile lies the way that its matrix does."""
        box = self.matrices[x] + number % self.load_stages * SUBTILE_ROWS * EPILOGUE_COLS
        if x.access.by_columns:
            return swizzled(box, SUBTILE_ROWS, col, row)
        return swizzled(box, EPILOGUE_COLS, row, col)

    def _place(self, corner: Place, row: Value, col: Value) -> Place:
        return Place(corner.batch, corner.row + self.tile.first_row(0) + row, corner.col + col)

    def _load_subtile(self, corner: Place, number: int) -> None:
        mma_tile, start = self.subtiles[number]
        for x in self.matrices:
            run, by_columns = VECTOR_BYTES // x.access.dtype.itemsize, x.access.by_columns
            lines, length = (SUBTILE_ROWS, EPILOGUE_COLS)[:: -1 if by_columns else 1]
            line, along = self.lane // (length // run), self.lane % (length // run) * run
            row, col = (along, line) if by_columns else (line, along)
            for skipped in range(0, lines, 32 * run // length):
                down, across = (0, skipped) if by_columns else (skipped, 0)
                to, place = self._element(x, number, row + down, col + across), self._place(corner, row, col)
                # Columns past the tile are another block's, which may be updating them in place.
                is_own = start + across + col < self.columns if start + EPILOGUE_COLS > self.columns else None
                self._copy(x, to, place, mma_tile * MMA_M + down, start + across, is_own)
        lang.copy_async_commit()

    def _inside(self, place: Place, down: int, across: int) -> Value:
        return (self.arrays.rows - place.row > down) & (self.arrays.cols - place.col > across)

    def _copy(
        self, x: Strided, to: Shared, place: Place, down: int, across: int, mask: Value | None = None
    ) -> None:
        inside = self._inside(place, down, across)
        size = VECTOR_BYTES if x.access.by_columns else x.access.vector * x.access.dtype.itemsize
        count = where(inside if mask is None else inside & mask, size, 0)
        lang.copy_async(to, x.data, x.index(x.start(place), down, across), count, size=size)
