"""The main loop of the Hopper kernels: one thread feeds a ring by TMA, and warpgroups drain it by wgmma."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Argument
from gemmsmith.components.problem import SCALE_BLOCK, Matrix, Problem
from gemmsmith.kernels import batches, block_scales, ceil_div, round_up
from gemmsmith.kernels.batches import Batches
from gemmsmith.kernels.ring import Ring
from gemmsmith.kernels.tile_order import Place, TileOrder
from gemmsmith.kernels.warps import Warps
from gemmsmith.kernels.wgmma_types import ROW_BYTES, Types
from gemmsmith.lang import F32, I32, U64, Arguments, Index, Registers, Shared, Value, Var, loop, when

SLAB_ROWS = 64  # of one wgmma
_MMAS = 4  # that a slab takes for a stage

Meanwhile = Callable[[Value], None]  # work that overlaps a step, given its number


class Side(NamedTuple):
    """One operand's part of a stage: `size` rows of A or columns of B, by one step of K."""

    size: int
    k_major: bool  # only 16-bit values may be otherwise
    sharers: int  # blocks that need the same part. Each fetches a share of it for all.

    @property
    def stage_bytes(self) -> int:
        return (self.size if self.k_major else round_up(self.size, 64)) * ROW_BYTES

    @property
    def box_rows(self) -> int:
        return (self.size if self.k_major else 64) // self.sharers

    def boxes(self, share: Value, start: Value, depth: Value) -> Iterator[tuple[Value, Value, Value]]:
        """The byte offset in the stage, the row and the column of each box of this block's share."""
        skipped = share * self.box_rows
        if self.k_major:
            yield skipped * ROW_BYTES, start + skipped, depth
        else:
            for first in range(0, self.size, 64):
                yield (skipped + first) * ROW_BYTES, depth + skipped, start + first

    def descriptors(self, start: Shared) -> list[Value]:
        """One for each 32 bytes of K."""
        first = lang.matrix_descriptor(start, leading=64 * ROW_BYTES, stride=8 * ROW_BYTES, swizzle=128)
        step_bytes = 32 if self.k_major else 16 * ROW_BYTES
        return [first + lang.lift(i * step_bytes // 16, U64) for i in range(_MMAS)]

    def arguments(self, name: str, x: Matrix) -> dict[str, Argument]:
        """`x` has K as its last axis."""
        box = self.box_rows, ROW_BYTES // x.dtype.itemsize
        # wgmma would cut float32 short, so the copy engine rounds it.
        return batches.tensor_map_arguments(
            name, x if self.k_major else x.transposed(), box, tf32=x.dtype == F32
        )


@dataclass(frozen=True)
class Tiling:
    types: Types
    a_k_major: bool
    b_k_major: bool
    block_m: int
    block_n: int
    cluster_m: int
    cluster_n: int
    stages: int

    @property
    def a(self) -> Side:
        return Side(self.block_m, self.a_k_major, self.cluster_n)

    @property
    def b(self) -> Side:
        return Side(self.block_n, self.b_k_major, self.cluster_m)

    @property
    def sharers(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def slabs(self) -> int:
        """Of one consumer warpgroup."""
        return 2 if self.block_m == 256 else 1

    @property
    def consumers(self) -> int:
        return self.block_m // (SLAB_ROWS * self.slabs)

    @property
    def accumulators(self) -> int:
        """Of one thread."""
        return self.slabs * self.types.registers(self.block_n)

    @property
    def registers(self) -> int:
        """That a thread's main loop needs for numbers."""
        step = self.types.registers(self.block_n) if self.types.promotes else 0
        return self.accumulators + step + block_scales.registers(self.types, self.slabs, self.block_n)

    def warps(self, more_registers: int) -> Warps:
        warps = Warps(self.consumers, self.registers + more_registers)
        return warps._replace(producer_registers=24) if self.types.promotes and not warps.fit else warps

    @property
    def stage_bytes(self) -> int:
        return self.a.stage_bytes + self.b.stage_bytes

    @property
    def ring_bytes(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def name(self) -> str:
        majors = ("k" if self.a_k_major else "m") + ("k" if self.b_k_major else "n")
        return f"{self.types.name}_{majors}_{self.block_m}x{self.block_n}"

    def tiles(self, problem: Problem) -> tuple[int, int]:
        """Rows and columns of tiles in one matrix, where a tile is what the sharers cover together."""
        height, width = self.block_m * self.cluster_m, self.block_n * self.cluster_n
        return ceil_div(problem.m, height), ceil_div(problem.n, width)

    def tile_count(self, problem: Problem) -> int:
        return math.prod(self.tiles(problem)) * problem.a.batches

    def steps(self, problem: Problem, split: int = 1) -> int:
        """Of each part of K."""
        return ceil_div(problem.k, self.types.depth * self.types.planes * split)

    def arguments(self, problem: Problem, group: int, split: int = 1) -> dict[str, Argument]:
        # The copy engine takes about three times as long to make a row of zeros as to fetch one. So a tile
        # that would hang over the edge moves back, and stores some of its neighbour's elements again. That
        # is harmless unless the epilogue reads them.
        moves = not problem.result.in_place
        moves_left = moves and self.types.scale_rows[1] != SCALE_BLOCK  # a tile's columns have one scale
        return {
            **self.a.arguments("a", problem.a),
            **self.b.arguments("b", problem.b.transposed()),
            **TileOrder.arguments(*self.tiles(problem), group),
            **block_scales.arguments(problem),
            "steps": self.steps(problem, split),
            "last_row": round_up(max(0, problem.m - self.block_m), 8) if moves else 2**31 - 1,
            "last_col": round_up(max(0, problem.n - self.block_n), 8) if moves_left else 2**31 - 1,
        }


class Pipeline:
    """The consumer warpgroups are a block's first threads, and the producer is in the warp after them."""

    def __init__(self, tiling: Tiling, args: Arguments, batch: Batches, stages: Shared, cluster: int) -> None:
        self.tiling, self.cluster = tiling, cluster
        self.maps = [args.tensor_map("a", tiling.types.a), args.tensor_map("b", tiling.types.b)]
        self.batch_strides = [batch.strides(name) for name in "ab"]
        self.steps = args.scalar("steps", I32)
        self.last_row, self.last_col = args.scalar("last_row", I32), args.scalar("last_col", I32)
        height, width = tiling.block_m * tiling.cluster_m, tiling.block_n * tiling.cluster_n
        self.order = TileOrder(args, batch, height, width)
        self.ring = Ring(stages, tiling.stages, tiling.stage_bytes)
        self.thread, self.warp = lang.thread_index(), lang.warp_index()
        self.rank = lang.block_index() % cluster
        self.first_sharer = self.rank - self.rank % tiling.sharers
        self.rank_m = self.rank % tiling.cluster_m
        self.rank_n = self.rank // tiling.cluster_m % tiling.cluster_n

    def set_up(self) -> None:
        """All but the end of this overlaps the previous kernel, if there is room for both."""
        with when(self.thread == 128 * self.tiling.consumers):
            for tensor_map in self.maps:
                lang.prefetch_tensor_map(tensor_map)
        self.ring.initialise(self.thread, releases=self.tiling.consumers * self.tiling.sharers)
        lang.sync_block()
        if self.tiling.sharers > 1:  # a neighbour's copy must not reach a barrier that isn't set up
            lang.cluster_arrive_relaxed()
            lang.cluster_wait()
        lang.wait_for_previous_kernel()
        lang.allow_next_kernel()

    def corner(self, tile: Value) -> Place:
        """Of this block's part of a tile."""
        batch, row, col = self.order.corner(tile)
        row = lang.minimum(row + self.rank_m * self.tiling.block_m, self.last_row)
        return Place(batch, row, lang.minimum(col + self.rank_n * self.tiling.block_n, self.last_col))

    def produce(self, corner: Place, first: Index) -> None:
        """Fetch `steps` steps of K, from the step `first` on."""
        t = self.tiling
        same_rows = sum(1 << j * t.cluster_m for j in range(t.cluster_n)) << self.first_sharer + self.rank_m
        same_cols = (1 << t.cluster_m) - 1 << self.rank - self.rank_m
        parts = (t.a, self.rank_n, corner.row, same_rows), (t.b, self.rank_m, corner.col, same_cols)
        layers = [batches.offset(corner.batch, strides) for strides in self.batch_strides]
        for step in loop(first * t.types.planes, (first + self.steps) * t.types.planes, unroll=1):
            stage, done = self.ring.next_empty()
            for (side, share, start, sharers), source, layer in zip(parts, self.maps, layers, strict=True):
                for offset, row, col in side.boxes(share, start, step * t.types.depth):
                    if side.sharers == 1:
                        lang.tma_load(stage + offset, source, (layer, row, col), done)
                    else:
                        lang.tma_multicast(stage + offset, source, (layer, row, col), done, sharers)
                stage += side.stage_bytes

    def accumulators(self) -> list[Registers]:
        return [self.tiling.types.accumulator(self.tiling.block_n) for _ in range(self.tiling.slabs)]

    def first_row(self, slab: int) -> Value:
        """Of the 16 that this warp holds of a slab, counted within the block's tile."""
        return (self.warp // 4 * self.tiling.slabs + slab) * SLAB_ROWS + self.warp % 4 * 16

    def each_step(self) -> Iterator[Value]:
        # The bound is `steps`, written so that the compiler sees that it is positive. If there seemed to be
        # a way round the loop, it would serialise the wgmmas to merge the two paths.
        return loop(0, (self.steps - 1 & 2**30 - 1) + 1, unroll=1)

    def a_descriptors(self, stage: Shared, slab: int) -> list[Value]:
        mine = stage + self.warp // 4 * (self.tiling.slabs * SLAB_ROWS * ROW_BYTES)
        return self.tiling.a.descriptors(mine + slab * SLAB_ROWS * ROW_BYTES)

    def b_descriptors(self, stage: Shared) -> list[Value]:
        return self.tiling.b.descriptors(stage + self.tiling.a.stage_bytes)

    def wgmma(self, acc: Registers, a: Value, b: Value, *, accumulate: Value | bool) -> None:
        t = self.tiling
        lang.wgmma(
            acc, a, b, t.types.a,
            b_dtype=t.types.b, accumulate=accumulate, a_k_major=t.a_k_major, b_k_major=t.b_k_major,
        )  # fmt: skip

    def multiply(
        self, acc: Sequence[Registers], tile: Value, first: Index = 0, meanwhile: Meanwhile | None = None
    ) -> None:
        """acc = the product of the next `steps` steps, one or more. They are `tile`'s, from `first` on."""
        slabs = range(self.tiling.slabs)
        previous = Var(0)
        for step in self.each_step():
            stage, drained = self.ring.next_full()
            b, a = self.b_descriptors(stage), [self.a_descriptors(stage, slab) for slab in slabs]
            lang.wgmma_fence()
            for i in range(_MMAS):
                for slab in slabs:
                    self.wgmma(acc[slab], a[slab][i], b[i], accumulate=True if i else step > 0)
            lang.wgmma_commit()
            lang.wgmma_wait(1)  # keep this step in flight; the one before has left its stage
            with when(step > 0):
                self.release(Shared(previous, U64))
            previous.set(drained.address)
            if meanwhile:
                meanwhile(step)
        lang.wgmma_wait(0, *acc)
        self.release(Shared(previous, U64))

    def release(self, drained: Shared) -> None:
        """Tell every block whose copies land in this stage that it may refill it."""
        sharer = self.thread % 128
        with when(sharer < self.tiling.sharers):
            if self.tiling.sharers == 1:
                lang.barrier_arrive(drained)
            else:
                lang.barrier_arrive_in(self.first_sharer + sharer, drained)
