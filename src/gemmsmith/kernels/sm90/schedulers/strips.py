"""The scheduler for rows that are reduced over a short K. A block walks along a *strip* of a row of tiles.

With a short K, the epilogue takes longer than the MMAs. Along a strip, each thread keeps its rows' states in
registers, so it shuffles and stores them once for the strip, and not once for each tile. Two warpgroups each
have a strip of their own, and take turns at the tensor cores, as in the ping-pong scheduler.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import VECTOR_BYTES, Problem
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.epilogue.output import Arrays
from gemmsmith.kernels.operands.tma import Load
from gemmsmith.kernels.schedulers.tile_order import Place, RasterOrder
from gemmsmith.kernels.sm90.block import Block
from gemmsmith.kernels.sm90.gemm import KernelSpec
from gemmsmith.kernels.sm90.parts import Scheduler, SchedulerSpec, Work
from gemmsmith.kernels.sm90.schedulers import dense
from gemmsmith.kernels.sm90.schedulers.ping_pong import PingPong
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.lang import I32, Arguments, Index, Shared, Value, loop, when

WARPGROUPS = 2


@dataclass(frozen=True)
class Strips(SchedulerSpec):
    def kernel_name(self, tiling: Tiling) -> str:
        return f"ping_pong_strips_{tiling.name}"

    def bind(self, block: Block, args: Arguments, arrays: Arrays, memory: Shared) -> Scheduler:
        return StripScheduler(block, args, arrays)


class Division(NamedTuple):
    """How each row of tiles is cut into strips. The last strip's tiles may lie past the edge."""

    strips: int
    length: int  # in tiles

    @classmethod
    def of(cls, tiles_across: int, strips: int) -> Division:
        length = ceil_div(tiles_across, strips)
        return cls(ceil_div(tiles_across, length), length)


def launch(kernel: KernelSpec, division: Division, most_clusters: int, problem: Problem) -> Launch:
    down = kernel.tiling.tiles(problem)[0]
    count = problem.a.batches * down * division.strips
    arguments = {
        **dense.arguments(kernel.tiling, problem, 1),
        **RasterOrder.arguments(down, division.strips, most_clusters),
        "strips": count,
        "strip_tiles": division.length,
    }
    pairs = ceil_div(count, WARPGROUPS)
    return kernel.launch(ceil_div(pairs, ceil_div(pairs, most_clusters)), problem.result, arguments)


class StripScheduler(dense.PingPongScheduler):
    """Cluster i of c takes the pairs of strips i, i + c, i + 2c and so on. Its tiles count from 0."""

    # The epilogue sets this. It takes the strip's corner, and the strip's place in its row.
    end_strip: Callable[[Place, Value], None]

    def __init__(self, block: Block, args: Arguments, arrays: Arrays) -> None:
        super().__init__(block, args, arrays)
        self.end_row = arrays.rows
        if not block.tiling.a.k_major:  # TMA faults unless a box starts at a multiple of 16 bytes
            self.end_row = (arrays.rows + VECTOR_BYTES - 1) & -VECTOR_BYTES

    def set_up(self, releasers: int) -> None:
        self.first_pair = lang.block_index() // self.block.cluster
        self.strips, self.clusters = self.args.scalar("strips", I32), lang.block_count() // self.block.cluster
        self.length, self.pairs = self.args.scalar("strip_tiles", I32), (self.strips + 1) // WARPGROUPS
        own_pairs = (self.pairs - self.first_pair - 1) // self.clusters + 1
        self.first, self.stride, self.count = lang.lift(0), lang.lift(1), own_pairs * WARPGROUPS * self.length
        self.operands.set_up(releasers)

    def _strip(self, pair: Value, warpgroup: Index) -> tuple[Place, Value]:
        """Return a strip's corner and its place in its row. The spare one of a pair lies below the result."""
        strip = pair * WARPGROUPS + warpgroup
        batch, row, col = self.corner(lang.minimum(strip, self.strips - 1))
        row = lang.where(strip < self.strips, row, self.end_row)
        return Place(batch, row, col * self.length), col // self.block.tiling.columns

    def _corner(self, start: Place, i: Value) -> Place:
        return start._replace(col=start.col + i * self.block.tiling.columns)

    def loads(self) -> Iterator[Sequence[Load]]:
        with when(lang.elect_one()):
            for pair in loop(self.first_pair, self.pairs, self.clusters, unroll=1):
                starts = [self._strip(pair, i)[0] for i in range(WARPGROUPS)]
                for i in loop(0, self.length, unroll=1):
                    for start in starts:
                        yield from self.loads_of(self._corner(start, i))
            self.block.outlive_neighbours()

    def tiles(self) -> Iterator[Work]:
        self.ping_pong = PingPong(self.block, self.first, self.count, self.stride, self.k_tiles)
        self.ping_pong.start()
        tile = lang.Var(self.ping_pong.me)
        for pair in loop(self.first_pair, self.pairs, self.clusters, unroll=1):
            start, place = self._strip(pair, self.ping_pong.me)
            for i in loop(0, self.length, unroll=1):
                corner = self._corner(start, i)
                yield Work(tile, lambda _, corner=corner: corner, self.k_tiles)  # type: ignore[misc]
                tile.set(tile + WARPGROUPS)
            self.end_strip(start, place)
