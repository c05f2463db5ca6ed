"""What all the parts of the Hopper kernel share: a block's threads, its pipeline and its named barriers."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith import lang
from gemmsmith.core.problem import VECTOR_BYTES
from gemmsmith.kernels.sm90.pipeline import Pipeline
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.kernels.wgmma import WarpTile
from gemmsmith.lang import U32, Index, Shared, TensorMap, Value, loop, when

# The named barriers. Barrier 0 is `sync_block`'s, and a kernel has only one scheduler.
SCHEDULER_BARRIERS, TABLE_BARRIER, CLEARED_BARRIER = (1, 2), 3, 4


class Block:
    """The consumer warpgroups are a block's first threads, and the producer is in the warp after them."""

    def __init__(self, tiling: Tiling, stages: Shared, cluster: Index) -> None:
        self.tiling, self.cluster, self.consumer_warps = tiling, cluster, 4 * tiling.consumers
        pitch = tiling.a.stage_bytes if tiling.b_lies_apart else tiling.stage_bytes
        self.pipeline = Pipeline(stages, tiling.stages, pitch, 32 * tiling.gather_warps)
        self.thread, self.warp = lang.thread_index(), lang.warp_index()
        self.warpgroup = lang.lift(0) if tiling.ping_pong else self.warp // 4  # among those that share a tile
        self.rank = lang.block_index() % cluster
        self.first_rank = self.rank - self.rank % tiling.multicast_size  # of the blocks that share its loads
        self.rank_m = self.rank % tiling.cluster_m
        self.rank_n = self.rank // tiling.cluster_m % tiling.cluster_n
        self.warp_tile = WarpTile(
            tiling.types,
            tiling.mma_tiles,
            tiling.columns,
            tiling.b_count,
            self.thread,
            self.warp,
            self.warpgroup,
        )

    def set_up(self, tensor_maps: Sequence[TensorMap], releasers: int) -> None:
        """Set up the pipeline, whose consumers release a stage in groups of `releasers` threads."""
        t = self.tiling
        with when(self.thread == 32 * self.consumer_warps):
            for tensor_map in tensor_maps:
                lang.prefetch_tensor_map(tensor_map)
        self.pipeline.initialise(self.warp, releases=128 // releasers * t.partners * t.multicast_size)
        lang.sync_block()
        if t.multicast_size > 1:  # a neighbour's copy must not reach a barrier that isn't set up
            lang.cluster_arrive_relaxed()
            lang.cluster_wait()

    def clear_unfilled(self, start: int, filled: Index, size: int) -> None:
        """Zero what follows the first `filled` bytes of the tile at `start` in every stage."""
        pipeline, threads = self.pipeline, 32 * self.consumer_warps
        with when((self.warp < self.consumer_warps) & (filled < size)):
            for first in loop(filled, size, threads * VECTOR_BYTES, unroll=1):
                byte = first + self.thread * VECTOR_BYTES
                with when(byte < size):
                    for stage in range(pipeline.stages):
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
        t = self.tiling
        same_rows = sum(1 << j * t.cluster_m for j in range(t.cluster_n)) << self.first_rank + self.rank_m
        same_cols = (1 << t.cluster_m) - 1 << self.rank - self.rank_m
        return (self.rank_n, same_rows), (self.rank_m, same_cols)

    def outlive_neighbours(self) -> None:
        """Hold the producer, and so the block, until its neighbours' last arrivals at its barriers."""
        if self.tiling.multicast_size > 1:
            self.pipeline.wait_until_drained()
