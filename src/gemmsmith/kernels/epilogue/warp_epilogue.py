"""Turn a warp's accumulators into results on Hopper, one epilogue subtile at a time."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith.kernels.epilogue.loader import EPILOGUE_COLS, EpilogueLoader
from gemmsmith.kernels.epilogue.output import Cursor
from gemmsmith.kernels.epilogue.store import SUBTILE_ROWS, OutputStore, SpareSlots
from gemmsmith.kernels.epilogue.tile_reduction import COLUMNS, ROWS, RunningRows, TileReduction, WarpLayout
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.lang import Registers


def warp_layout(columns: int) -> WarpLayout:
    """Return how a warp holds its part of one MMA tile."""
    return WarpLayout(SUBTILE_ROWS, columns, (1, 2))


class WarpEpilogue:
    def __init__(self, store: OutputStore, loader: EpilogueLoader) -> None:
        self.store, self.loader = store, loader

    def expect(self, corner: Place) -> None:
        """Start to load the epilogue's arrays for a tile. Call this before the tile's MMAs."""
        self.loader.start(corner)

    def cursor(self, corner: Place, mma_tile: int) -> Cursor:
        """Return a cursor at this thread's first accumulator of an MMA tile."""
        tile, lane = self.store.tile, self.store.lane
        row = corner.row + tile.first_row(mma_tile) + tile.lane_row(lane)
        return Cursor(self.store.arrays, Place(corner.batch, row, corner.col + tile.lane_col(lane)))

    def finish(
        self,
        acc: Sequence[Registers],
        corner: Place,
        first_held: int | None = None,
        *,
        running: Sequence[RunningRows] = (),
        has_all_columns: bool | None = None,
        spare: SpareSlots | None = None,
    ) -> None:
        """Apply the epilogue and store the tile. Store subtiles from `first_held` on stay in registers.

        With `running` states for each MMA tile, the reduced rows are added to those, and not stored.
        """
        store, tile = self.store, self.store.tile
        sent = store.subtiles.in_order[:first_held]
        for mma_tile, values in enumerate(acc):
            cursor = self.cursor(corner, mma_tile)
            rows = running[mma_tile] if running else None
            reduction = TileReduction(
                cursor, warp_layout(tile.columns), rows, has_all_columns=has_all_columns
            )
            for start in range(0, tile.columns, EPILOGUE_COLS):
                stop = min(start + EPILOGUE_COLS, tile.columns)
                self.loader.supply(cursor, corner, mma_tile, start)
                places = {i: tile.offset(i) for i in range(start // 2, stop // 2, 2)}
                runs = {
                    place: cursor.finish(
                        [tile.types.pair(values, i + j * tile.columns // 2) for j in range(tile.b_count)],
                        *place,
                    )
                    for i, place in places.items()
                }
                cursor.finish_fragment(runs, lanes=(1, 2))
                reduction.take(runs)
                reduction.store(COLUMNS)
                for i, place in places.items():
                    store.hold(mma_tile, i, runs[place])
                for number, subtile in enumerate(sent):
                    if (subtile.mma_tile, subtile.stop) == (mma_tile, stop):
                        store.send(number, corner, spare)
            reduction.store(ROWS)
