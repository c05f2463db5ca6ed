"""The schedulers for large dense products. Each block stays on its SM and takes tile after tile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch
from gemmsmith.core.problem import Problem
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.epilogue.output import Arrays
from gemmsmith.kernels.operands.tma import Load
from gemmsmith.kernels.schedulers.tile_order import Place, RasterOrder
from gemmsmith.kernels.sm90 import dense_operands, mma_widths
from gemmsmith.kernels.sm90.block import Block
from gemmsmith.kernels.sm90.dense_operands import DenseOperands
from gemmsmith.kernels.sm90.gemm import KernelSpec
from gemmsmith.kernels.sm90.parts import Mainloop, Overlap, Scheduler, SchedulerSpec, Work
from gemmsmith.kernels.sm90.schedulers.ping_pong import PingPong
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.lang import I32, Arguments, Index, Registers, Shared, Value, loop, when


@dataclass(frozen=True)
class Persistent(SchedulerSpec):
    def kernel_name(self, tiling: Tiling) -> str:
        return f"{'ping_pong' if tiling.ping_pong else 'persistent'}_{tiling.name}"

    def bind(self, block: Block, args: Arguments, arrays: Arrays, memory: Shared) -> Scheduler:
        return (PingPongScheduler if block.tiling.ping_pong else PersistentScheduler)(block, args, arrays)


def launch(kernel: KernelSpec, problem: Problem, group: int, most_clusters: int) -> Launch:
    tiles = kernel.tiling.tile_count(problem)
    waves = ceil_div(tiles, most_clusters)
    clusters = ceil_div(tiles, waves)  # the fewest with no extra wave: idle ones leave power to the rest
    return kernel.launch(
        clusters, problem.result, arguments(kernel.tiling, problem, group) | {"tiles": tiles}
    )


def arguments(
    tiling: Tiling, problem: Problem, group: int, split: int = 1, parts: int = 1
) -> dict[str, Argument]:
    """K is cut into `split` parts within a cluster, and `parts` of the batches are further parts of it."""
    return {
        **tiling.computed_tiles(problem).arguments(group),
        **tiling.arguments(problem, split * parts),
        **dense_operands.arguments(tiling, problem, parts),
    }


class DenseScheduler(Scheduler):
    """The base of the schedulers whose tiles are numbered in `RasterOrder`, and whose operands are dense."""

    def __init__(self, block: Block, args: Arguments, arrays: Arrays) -> None:
        self.block, self.args, t = block, args, block.tiling
        self.operands, self.k_tiles = DenseOperands(block, args, arrays.batch), args.scalar("k_tiles", I32)
        self.last_row, self.last_col = args.scalar("last_row", I32), args.scalar("last_col", I32)
        self.rows: Index = args.scalar("tile_rows", I32) if t.trimmed else t.block_m
        height, width = self.rows * block.multicast.down, block.columns * block.multicast.across
        self.order = RasterOrder(args, arrays.batch, height, width, t.triangle)

    def corner(self, tile: Value) -> Place:
        """Return the first element of this block's part of its cluster's tile."""
        (batch, row, col), block = self.order.corner(tile), self.block
        row = lang.minimum(row + block.rank_m * self.rows, self.last_row)
        return Place(batch, row, lang.minimum(col + block.rank_n * block.columns, self.last_col))


class PersistentScheduler(DenseScheduler):
    """Cluster i of c takes the tiles i, i + c, i + 2c and so on."""

    def set_up(self, releasers: int) -> None:
        self.first, self.count = self.block.clusters_in(lang.block_index()), self.args.scalar("tiles", I32)
        self.stride = self.block.clusters_in(lang.block_count())
        self.first_work = None if self.reads_memory else self.work(self.first)
        self.operands.set_up(releasers, self.first_work)

    def work(self, tile: Value) -> Work:
        return Work(tile, self.corner, self.k_tiles)

    def loads_of(self, corner: Place) -> Iterator[Sequence[Load]]:
        return self.operands.loads(corner, 0, self.k_tiles)

    def loads(self) -> Iterator[Sequence[Load]]:
        with when(lang.elect_one()):
            for tile in loop(self.first, self.count, self.stride, unroll=1):
                yield from self.loads_of(self.corner(tile))
            self.block.outlive_neighbours()

    def tiles(self) -> Iterator[Work]:
        for tile in loop(self.first, self.count, self.stride, unroll=1):
            yield self.work(tile)._replace(is_last=tile + self.stride >= self.count)

    def multiply(self, mainloop: Mainloop, acc: Sequence[Registers], work: Work, overlap: Overlap) -> None:
        if widths := self.block.tiling.widths:
            work = work._replace(columns=lang.lift(self.block.columns))
            mma_widths.multiply_narrowest(mainloop, widths, acc, work, overlap)
        else:
            mainloop.multiply(acc, work, overlap)


class PingPongScheduler(PersistentScheduler):
    def gathered_tiles(self) -> Iterator[Work]:
        return super().tiles()

    def tiles(self) -> Iterator[Work]:
        self.ping_pong = PingPong(self.block, self.first, self.count, self.stride, self.k_tiles)
        for tile in self.ping_pong.tiles():
            # With fewer K tiles, some stages may still be the other warpgroup's.
            is_alone = (self.k_tiles >= self.block.tiling.stages) | (tile == self.first)
            yield self.work(tile)._replace(is_last=(tile + self.stride >= self.count) & is_alone)

    def multiply(self, mainloop: Mainloop, acc: Sequence[Registers], work: Work, overlap: Overlap) -> None:
        with self.ping_pong.turn(work.tile, overlap) as passing:
            super().multiply(mainloop, acc, work, passing)
