"""The scheduler and epilogue for results with too few tiles to fill the GPU, as in decoding.

The blocks of a cluster share a tile and split K. Each leaves its accumulators in its own shared memory. Then
each takes a share of the tile, and adds all the blocks' sums for it in the order of their ranks.

With the operands swapped, the long side of the result fills wgmma's 64 rows and the short side takes as
few as 8 columns. The sums are transposed back on their way through shared memory.

A tile may use fewer rows than its MMAs have. Memory is read fastest when every SM has the same share, and a
product that waits for memory can spare the MMAs' time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Self

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch
from gemmsmith.core.problem import Problem, Result
from gemmsmith.kernels.epilogue.output import Arrays, Cursor, Output
from gemmsmith.kernels.operands.tma import Load
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.sm90 import mma_widths
from gemmsmith.kernels.sm90.block import SCHEDULER_BARRIERS, Block
from gemmsmith.kernels.sm90.gemm import KernelSpec
from gemmsmith.kernels.sm90.parts import Epilogue, EpilogueSpec, Mainloop, Scheduler, SchedulerSpec, Work
from gemmsmith.kernels.sm90.schedulers import dense
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.kernels.sm90.warps import Warps
from gemmsmith.lang import F32, I32, Arguments, Index, Registers, Shared, Value, Var, loop, when, where

RUN = 4  # neighbours that a thread adds up and stores at once
_SPARE_REGISTERS = 32
_add = partial(lang.apply_wrapping, "add")


@dataclass(frozen=True)
class SplitK(SchedulerSpec):
    split: int = 1
    in_parts: bool = False  # true if the first batch axis counts further parts of K, as in `grids/dense.py`
    any_split: bool = False  # true if `split` is an argument, so one kernel serves every split

    def kernel_name(self, tiling: Tiling) -> str:
        return f"split_k_{tiling.name}_by_{'any' if self.any_split else self.split}"

    def as_compiled(self) -> Self:
        return replace(self, split=2) if self.any_split else self

    def traced_split(self, args: Arguments) -> Index:
        return args.scalar("split", I32) if self.any_split else self.split

    def bind(self, block: Block, args: Arguments, arrays: Arrays, memory: Shared) -> Scheduler:
        return _SplitKScheduler(self, block, args, arrays)


def launch(kernel: KernelSpec, problem: Problem, group: int) -> Launch:
    spec, t = kernel.scheduler, kernel.tiling
    assert isinstance(spec, SplitK)
    arguments = dense.arguments(t, problem, group, spec.split, problem.a.shape[0] if spec.in_parts else 1)
    arguments["split"] = spec.split
    return kernel.launch(t.tile_count(problem), problem.result, arguments)


class _SplitKScheduler(dense.DenseScheduler):
    """A block has one part of one tile. Its K tiles past the end of K are zeros."""

    def __init__(self, spec: SplitK, block: Block, args: Arguments, arrays: Arrays) -> None:
        super().__init__(block, args, arrays)
        self.spec, self.split = spec, block.split

    def set_up(self, releasers: int) -> None:
        tile = self.block.clusters_in(lang.block_index())
        self.top = self.corner(tile)
        self.part = self.block.multicast.whole(self.block.rank)
        first = (
            self.top.batch[0] * self.split + self.part if self.spec.in_parts else self.part
        ) * self.k_tiles
        self.work = self.first_work = Work(tile, self.corner, self.k_tiles, first)
        self.operands.set_up(releasers, self.work)

    def loads(self) -> Iterator[Sequence[Load]]:
        with when(lang.elect_one()):
            yield from self.operands.loads(self.top, self.work.first_k_tile, self.k_tiles)

    def tiles(self) -> Iterator[Work]:
        # Each width has its own accumulators up to shared memory. Merging them would serialise the wgmmas.
        t = self.block.tiling
        for width in mma_widths.narrowest(t.widths or [t.block_n], self.block.columns):
            self.width = width
            yield self.work


@dataclass(frozen=True)
class SplitKEpilogue(EpilogueSpec):
    """The epilogue that first adds up the accumulators of a cluster's blocks."""

    output: Output
    is_transposed: bool  # true if `output` is the transpose of the tiles

    def partial_sums_shape(self, tiling: Tiling) -> tuple[int, int, int]:
        """Return the rows, columns and pitch of a tile's sums. The padding avoids bank conflicts."""
        m, n = tiling.block_m, tiling.block_n
        return (n, m, m + 4) if self.is_transposed else (m, n, n + 8)

    def warps(self, tiling: Tiling) -> Warps:
        return tiling.warps(_SPARE_REGISTERS)

    def shared_bytes(self, tiling: Tiling) -> int:
        rows, _, pitch = self.partial_sums_shape(tiling)
        return max(0, rows * pitch * F32.itemsize - tiling.pipeline_bytes)  # the sums take the stages' place

    def arguments(self, tiling: Tiling, result: Result) -> dict[str, Argument]:
        return self.output.arguments(result.transposed() if self.is_transposed else result)

    def bind(
        self, scheduler: Scheduler, mainloop: Mainloop, args: Arguments, arrays: Arrays, memory: Shared
    ) -> Epilogue:
        assert isinstance(scheduler, _SplitKScheduler)
        return _BoundSplitKEpilogue(self, scheduler, mainloop, arrays)


class _BoundSplitKEpilogue(Epilogue):
    def __init__(
        self, spec: SplitKEpilogue, scheduler: _SplitKScheduler, mainloop: Mainloop, arrays: Arrays
    ) -> None:
        self.scheduler, self.mainloop, self.arrays, self.block = scheduler, mainloop, arrays, mainloop.block
        t = self.block.tiling
        self.is_transposed, self.shape, self.threads = (
            spec.is_transposed,
            spec.partial_sums_shape(t),
            128 * t.consumers,
        )
        self.partial_sums = self.block.pipeline.data.view(t.types.unpacked)
        self.is_clustered = not isinstance(self.block.cluster, int) or self.block.cluster > 1

    def begin(self, work: Work) -> Sequence[Registers]:
        return self.mainloop.accumulators(self.scheduler.width)

    def finish(self, acc: Sequence[Registers], work: Work) -> None:
        # Another warp's MMAs may still read the stages.
        lang.sync_threads(SCHEDULER_BARRIERS[0], self.threads)
        self._write_to_shared(acc)

    def drain(self) -> None:
        self._sync()
        self._add_and_store()
        if self.is_clustered:  # the block's shared memory must outlive its neighbours' reads
            self._sync()

    def _sync(self) -> None:
        """Wait for all the consumers. A cluster's barrier counts the producers' threads as they end."""
        if self.is_clustered:
            lang.cluster_arrive_shared()
            lang.cluster_wait()
        else:
            lang.sync_threads(SCHEDULER_BARRIERS[0], self.threads)

    def _write_to_shared(self, acc: Sequence[Registers]) -> None:
        tile, lane, pitch = self.block.warp_tile, self.block.thread % 32, self.shape[2]
        down, across = (1, pitch) if self.is_transposed else (pitch, 1)
        for mma_tile, values in enumerate(acc):
            mine = self.partial_sums + (
                (tile.first_row(mma_tile) + tile.lane_row(lane)) * down + tile.lane_col(lane) * across
            )
            for i in range(0, self.scheduler.width // 2, 2):
                pair, (row, col) = tile.types.pair(values, i), tile.offset(i)
                at = row * down + col * across
                if self.is_transposed:
                    mine[at], mine[at + across] = pair
                else:
                    mine.store_vector(at, pair)

    def _add_and_store(self) -> None:
        s, block, partial_sums, (rows, cols, pitch) = (
            self.scheduler,
            self.block,
            self.partial_sums,
            self.shape,
        )
        spec, corner, apart = s.spec, s.top, block.multicast.size
        top, left = (corner.col, corner.row) if self.is_transposed else (corner.row, corner.col)
        ends = corner.row + s.rows, corner.col + block.columns if block.tiling.widths else None
        bottom, right = ends[::-1] if self.is_transposed else ends
        bottom = None if bottom is None else lang.minimum(self.arrays.rows, bottom)
        right = None if right is None else lang.minimum(self.arrays.cols, right)
        arrays = self.arrays.before(row=bottom, col=right)
        lowest = block.multicast.member(block.rank)
        ranks, runs = [lowest + i * apart for i in range(spec.split)], rows * cols // RUN
        # The blocks take turns at a warp's worth of runs. A thread loads `together` runs, then stores them.
        first = (block.warp * s.split + s.part) * 32 + block.thread % 32
        stride, together = self.threads * s.split, 1
        if isinstance(stride, int):
            most = 16 // spec.split
            if block.tiling.widths:  # its further addresses would spill
                most = min(most, 4 if arrays.inputs else 8)
            together = max((x for x in range(1, most + 1) if runs % (x * stride) == 0), default=1)
        for start in loop(first, runs, stride * together, unroll=1):
            loaded = []
            for run in (start + i * stride for i in range(together)):
                row, col = run // (cols // RUN), run % (cols // RUN) * RUN
                parts: list[Sequence[Value] | Registers]
                at, sources = row * pitch + col, ranks
                if block.tiling.widths:  # a run outside the tile has no sums, so any that are near will do
                    is_inside = (top + row < arrays.rows) & (left + col < arrays.cols)
                    at, sources = where(is_inside, at, 0), [where(is_inside, x, block.rank) for x in ranks]
                if spec.any_split:
                    parts = [_total(partial_sums, at, s.split)]
                elif spec.split == 1:
                    parts = [partial_sums.load_vector(at, RUN)]
                else:
                    parts = [partial_sums.load_vector_from(rank, at, RUN) for rank in sources]
                loaded.append((Cursor(arrays, Place(corner.batch, top + row, left + col)), parts))
            for cursor, parts in loaded:
                cursor.store_each(cursor.finish([[reduce(_add, x) for x in zip(*parts, strict=True)]]))


def _total(partial_sums: Shared, index: Value, split: Index) -> Sequence[Value]:
    """Add up a run of every block's sums, in the order of their ranks. The cluster has no multicast."""
    totals = [Var(x) for x in partial_sums.load_vector_from(0, index, RUN)]
    for rank in loop(1, split, unroll=1):
        for total, term in zip(totals, partial_sums.load_vector_from(rank, index, RUN), strict=True):
            total.set(_add(total, term))
    return totals
