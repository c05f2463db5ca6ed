"""What all the parts of the Hopper kernel share: a block's threads, its pipeline and its named barriers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

from gemmsmith import lang
from gemmsmith.core.problem import VECTOR_BYTES
from gemmsmith.kernels.sm90.multicast import Multicast
from gemmsmith.kernels.sm90.pipeline import Pipeline
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.kernels.wgmma import WarpTile
from gemmsmith.lang import I32, U32, Arguments, Index, Shared, TensorMap, Value, loop, when

# The named barriers. Barrier 0 is `sync_block`'s, and a kernel has only one scheduler.
SCHEDULER_BARRIERS, TABLE_BARRIER, CLEARED_BARRIER = (1, 2), 3, 4
FIRST_WARPGROUP_BARRIER = 5  # and one more for each further warpgroup


def sync_warpgroup(warp: Value) -> None:
    lang.sync_threads(FIRST_WARPGROUP_BARRIER + warp // 4, 128)


class Block:
    """The consumer warpgroups are a block's first threads, and the producer is in the warp after them."""

    def __init__(self, tiling: Tiling, stages: Shared, args: Arguments, split: Index) -> None:
        """A cluster has `split` blocks for each of its tiles."""
        self.tiling, self.split, self.consumer_warps = tiling, split, 4 * tiling.consumers
        self.multicast = Multicast.of(tiling.cluster_m, tiling.cluster_n)
        self.columns: Index = tiling.columns
        if tiling.widths:
            self.multicast, self.columns = Multicast.declare(args), args.scalar("tile_columns", I32)
        self.cluster = self.multicast.size * split
        pitch = tiling.a.stage_bytes if tiling.b_lies_apart else tiling.stage_bytes
        self.pipeline = Pipeline(stages, tiling.stages, pitch, 32 * tiling.gather_warps)
        self.thread, self.warp = lang.thread_index(), lang.warp_index()
        self.warpgroup = lang.lift(0) if tiling.ping_pong else self.warp // 4  # among those that share a tile
        self.rank = self._rank()
        self.first_rank = self.rank - self.multicast.member(self.rank)  # of those that share its loads
        self.rank_m, self.rank_n = self.multicast.place(self.rank)
        self.warp_tile = WarpTile(
            tiling.types,
            tiling.mma_tiles,
            tiling.columns,
            tiling.b_count,
            self.thread,
            self.warp,
            self.warpgroup,
        )

    def _rank(self) -> Value:
        index = lang.block_index()
        if not self.tiling.widths:
            return index % self.cluster
        assert isinstance(self.split, int)
        is_power_of_two = self.split.bit_count() == 1
        return index & self.cluster - 1 if is_power_of_two else index - self.clusters_in(index) * self.cluster

    def clusters_in(self, blocks: Value) -> Value:
        """Return how many whole clusters that many blocks make."""
        if self.tiling.widths:
            return self.multicast.whole(blocks) // self.split
        return blocks // self.cluster

    def if_multicast(self) -> Iterator[None]:
        """Yield once, in the branch where blocks share their loads. A kernel that can't has no branch."""
        if not isinstance(self.multicast.size, int):
            with when(self.multicast.size > 1):
                yield
        elif self.multicast.size > 1:
            yield

    def set_up(self, tensor_maps: Sequence[TensorMap], releasers: int) -> None:
        """Set up the pipeline, whose consumers release a stage in groups of `releasers` threads."""
        t = self.tiling
        with when(self.thread == 32 * self.consumer_warps):
            for tensor_map in tensor_maps:
                lang.prefetch_tensor_map(tensor_map)
        self.pipeline.initialise(self.warp, releases=128 // releasers * t.partners * self.multicast.size)
        lang.sync_block()
        for _ in self.if_multicast():  # a neighbour's copy must not reach a barrier that isn't set up
            lang.cluster_arrive_relaxed()
            lang.cluster_wait()

    def clear_unfilled(self, starts: Sequence[int], filled: Index, size: Index) -> None:
        """Zero all but the first `filled` of the `size` bytes at each of `starts`, in every stage."""
        pipeline, threads = self.pipeline, 32 * self.consumer_warps
        with when((self.warp < self.consumer_warps) & (filled < size)):
            for first in loop(filled, size, threads * VECTOR_BYTES, unroll=1):
                byte = first + self.thread * VECTOR_BYTES
                with when(byte < size):
                    for stage, start in product(range(pipeline.stages), starts):
                        chunk = pipeline.data + (stage * pipeline.stage_bytes + start + byte)
                        chunk.view(U32).store_vector(0, [0] * 4)
            lang.fence_async_proxy()  # or wgmma may not see them
            lang.sync_threads(CLEARED_BARRIER, threads)

    def b_tiles(self, stage: Shared) -> Shared:
        """Return where a stage's tiles of B start."""
        t, first = self.tiling, self.pipeline.data
        if not t.b_lies_apart:
            return stage + t.a_count * t.left.stage_bytes
        ratio = t.a.stage_bytes // t.b.stage_bytes
        return first + (t.stages * t.a.stage_bytes + (stage.address - first.address) // ratio)

    def shares(self) -> tuple[tuple[Value, Value], tuple[Value, Value]]:
        """Return, for A's tile and for B's, the share that this block fetches and the ranks that get it."""
        same_rows = self.multicast.row_mask << self.first_rank + self.rank_m
        same_cols = (1 << self.multicast.down) - 1 << self.rank - self.rank_m
        return (self.rank_n, same_rows), (self.rank_m, same_cols)

    def outlive_neighbours(self) -> None:
        """Hold the producer, and so the block, until its neighbours' last arrivals at its barriers."""
        for _ in self.if_multicast():
            self.pipeline.wait_until_drained()
