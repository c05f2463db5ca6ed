"""Two warpgroups take alternate tiles. While one multiplies, the other runs its last tile's epilogue."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from gemmsmith import lang
from gemmsmith.kernels.sm90.block import SCHEDULER_BARRIERS, Block
from gemmsmith.kernels.sm90.parts import Overlap
from gemmsmith.lang import Value, loop, when

_BOTH_WARPGROUPS = 256  # threads


class PingPong:
    """The block has the tiles `first`, `first + stride` and so on below `count`, each of `k_tiles`."""

    def __init__(self, block: Block, first: Value, count: Value, stride: Value, k_tiles: Value) -> None:
        self.block, self.first, self.count, self.stride, self.k_tiles = block, first, count, stride, k_tiles
        self.me = block.warp // 4
        self.mine, self.theirs = SCHEDULER_BARRIERS[0] + self.me, SCHEDULER_BARRIERS[1] - self.me

    def start(self) -> None:
        """Pass over the other warpgroup's first tile, if that comes first."""
        self.block.pipeline.skip(self.me * self.k_tiles)

    def tiles(self) -> Iterator[Value]:
        """Start, and loop over this warpgroup's tiles."""
        self.start()
        return loop(self.first + self.me * self.stride, self.count, 2 * self.stride, unroll=1)

    @contextmanager
    def turn(self, tile: Value, overlap: Overlap) -> Iterator[Overlap]:
        """Wait for the turn to run a tile's main loop, and yield the overlap that passes the turn on."""

        def pass_the_turn(k_tile: Value) -> None:
            with when((k_tile == self.k_tiles - 1) & (tile + self.stride < self.count)):
                lang.arrive_threads(self.theirs, _BOTH_WARPGROUPS)
            overlap(k_tile)

        with when(tile > self.first):  # or a wait could pass on a phase that is the other's
            lang.sync_threads(self.mine, _BOTH_WARPGROUPS)
        yield pass_the_turn
        self.block.pipeline.skip(self.k_tiles)
