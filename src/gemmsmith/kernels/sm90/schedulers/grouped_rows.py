"""The scheduler and epilogue for large groups of fp8, whose tokens are A's rows as in a dense product.

A thread has only two rows, so it reads two of the tokens' scales for each K tile. With the operands swapped,
it would read one for each of its columns. The price is that tokens come 64 at a time, and not 16.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from gemmsmith import lang
from gemmsmith.backends.interface import Argument
from gemmsmith.core.problem import Problem
from gemmsmith.kernels.epilogue.output import Arrays
from gemmsmith.kernels.epilogue.store import SUBTILE_ROWS, OutputStore, SpareSlots
from gemmsmith.kernels.epilogue.warp_epilogue import WarpEpilogue
from gemmsmith.kernels.operands.tma import Load
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.sm90.block import Block
from gemmsmith.kernels.sm90.parts import Epilogue, Mainloop, Overlap, Scheduler, Work
from gemmsmith.kernels.sm90.promotion import Fp8Mainloop
from gemmsmith.kernels.sm90.schedulers.group_tiles import ExpertLoads, GroupScheduler, GroupSchedulerSpec
from gemmsmith.kernels.sm90.staged_epilogue import Staged
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.kernels.wgmma import MMA_M
from gemmsmith.lang import Arguments, Registers, Shared, Value, Var, loop, otherwise, when


@dataclass(frozen=True)
class GroupedRows(GroupSchedulerSpec):
    is_swapped: ClassVar[bool] = False

    def kernel_name(self, tiling: Tiling) -> str:
        return f"grouped_rows_{tiling.name}"

    def bind(self, block: Block, args: Arguments, arrays: Arrays, memory: Shared) -> Scheduler:
        return _RowScheduler(self, block, args, arrays, memory)

    def operand_arguments(self, tiling: Tiling, problem: Problem) -> dict[str, Argument]:
        return tiling.arguments(problem) | ({} if tiling.gather else tiling.a.arguments("a", problem.a))


class _RowScheduler(GroupScheduler):
    def __init__(
        self, spec: GroupedRows, block: Block, args: Arguments, arrays: Arrays, memory: Shared
    ) -> None:
        super().__init__(spec, block, args, arrays, memory, MMA_M, MMA_M)
        self.tokens = [] if block.tiling.gather else [args.tensor_map("a", block.tiling.types.a)]
        self.tensor_maps += self.tokens

    def loads_of(self, of_experts: ExpertLoads, start: Value, tokens: Value) -> Iterator[Sequence[Load]]:
        tile, (share, _) = self.block.tiling.a, self.block.shares()
        for k_tile in loop(0, self.k_tiles, unroll=1):
            of_tokens = [Load(tile, x, 0, start, k_tile, tile.stage_bytes, *share) for x in self.tokens]
            yield of_tokens + of_experts(k_tile)

    def multiply(self, mainloop: Mainloop, acc: Sequence[Registers], work: Work, overlap: Overlap) -> None:
        """A warpgroup that has no tokens leaves the tensor cores to the other."""
        assert isinstance(mainloop, Fp8Mainloop)
        assert work.columns is not None
        with when(self.block.warpgroup * MMA_M < work.columns):
            mainloop.multiply(acc, work._replace(columns=None), overlap)
        with otherwise():
            mainloop.skip(work)


@dataclass(frozen=True)
class RowsEpilogue(Staged):
    """The staged epilogue, for tiles that end where their group does."""

    def bind(
        self, scheduler: Scheduler, mainloop: Mainloop, args: Arguments, arrays: Arrays, memory: Shared
    ) -> Epilogue:
        warp = self.for_warp(mainloop, args, arrays.before(row=(end := Var(0))), memory, _EdgeStore)
        return _BoundRowsEpilogue(warp, mainloop, end)


class _EdgeStore(OutputStore):
    """TMA can't stop at a group's end, so the warp whose rows straddle it stores with its own threads."""

    def send(self, number: int, corner: Place, spare: SpareSlots | None = None) -> None:
        with when(corner.row + self.tile.first_row(0) + SUBTILE_ROWS <= self.arrays.rows):
            super().send(number, corner, spare)
        with otherwise():
            self.drain()  # or TMA may still be reading the slot
            by_threads = copy.copy(self)
            by_threads.by_tma = False
            OutputStore.send(by_threads, number, corner)


class _BoundRowsEpilogue(Epilogue):
    def __init__(self, warp: WarpEpilogue, mainloop: Mainloop, end: Var) -> None:
        self.warp, self.mainloop, self.end = warp, mainloop, end

    def begin(self, work: Work) -> Sequence[Registers]:
        assert work.columns is not None
        self.end.set(work.corner().row + work.columns)
        self.warp.expect(work.corner())
        return self.mainloop.accumulators()

    def finish(self, acc: Sequence[Registers], work: Work) -> None:
        with when(work.corner().row + self.warp.store.tile.first_row(0) < self.end):
            self.warp.finish(acc, work.corner())
        with otherwise():
            lang.copy_async_wait(0)  # or the epilogue's arrays may land after the next tile's

    def drain(self) -> None:
        self.warp.store.drain()
