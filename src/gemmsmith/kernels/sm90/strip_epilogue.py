"""The epilogue for `schedulers/strips.py`, whose reductions of rows go on from one tile to the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gemmsmith.kernels.epilogue.output import Arrays
from gemmsmith.kernels.epilogue.tile_reduction import RunningRows
from gemmsmith.kernels.epilogue.warp_epilogue import WarpEpilogue, warp_layout
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.sm90.parts import Epilogue, Mainloop, Scheduler, Work
from gemmsmith.kernels.sm90.schedulers.strips import StripScheduler
from gemmsmith.kernels.sm90.staged_epilogue import Staged
from gemmsmith.lang import Arguments, Registers, Shared, Value, otherwise, when


@dataclass(frozen=True)
class AlongStrips(Staged):
    def bind(
        self, scheduler: Scheduler, mainloop: Mainloop, args: Arguments, arrays: Arrays, memory: Shared
    ) -> Epilogue:
        assert isinstance(scheduler, StripScheduler)
        return _StripEpilogue(self.for_warp(mainloop, args, arrays, memory), scheduler, mainloop)


class _StripEpilogue(Epilogue):
    def __init__(self, warp: WarpEpilogue, scheduler: StripScheduler, mainloop: Mainloop) -> None:
        self.warp, self.mainloop, scheduler.end_strip = warp, mainloop, self._store_rows
        reductions = warp.store.arrays.output.reductions
        self.rows = [RunningRows(reductions, (0, 8)) for _ in range(mainloop.tiling.mma_tiles)]

    def begin(self, work: Work) -> Sequence[Registers]:
        self.warp.expect(work.corner())
        return self.mainloop.accumulators()

    def finish(self, acc: Sequence[Registers], work: Work) -> None:
        # With no branch inside it, the compiler can interleave all of a tile's arithmetic.
        corner, columns = work.corner(), self.mainloop.tiling.columns
        with when(self.warp.store.arrays.cols - corner.col >= columns):
            self.warp.finish(acc, corner, running=self.rows, has_all_columns=True)
        with otherwise():
            self.warp.finish(acc, corner, running=self.rows, has_all_columns=False)

    def _store_rows(self, corner: Place, part: Value) -> None:
        layout = warp_layout(self.mainloop.tiling.columns)
        for mma_tile, rows in enumerate(self.rows):
            rows.store(self.warp.cursor(corner, mma_tile), layout, part)

    def drain(self) -> None:
        self.warp.store.drain()
