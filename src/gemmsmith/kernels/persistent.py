"""The kernel for large products. Each block stays on its multiprocessor and takes tile after tile.

The producer runs ahead into the next tile while the consumers finish this one. Where registers allow,
the consumers hold a finished tile, rounded, and store it under the next tile's first MMAs. Where they
allow only part of that, the consumers store the rest at once.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.components.problem import Problem
from gemmsmith.kernels.output import Arrays, Output
from gemmsmith.kernels.pipeline import Pipeline, Tiling
from gemmsmith.kernels.promotion import pipeline_for
from gemmsmith.kernels.staging import PATCH_BYTES, Patches, Staging
from gemmsmith.kernels.warps import Warps
from gemmsmith.lang import I32, Arguments, Program, Value, Var, loop, otherwise, when

_SPARE_REGISTERS = 40  # for addresses, counters and the epilogue
_OPERAND_REGISTERS = 8  # more, where an epilogue reads arrays and rounding frees no registers


@dataclass(frozen=True)
class Persistent:
    tiling: Tiling
    output: Output
    stores_by_copy_engine: bool
    slots: int  # patches that each warp can have on their way out
    blocks_per_multiprocessor: int = 1

    @property
    def patches(self) -> Patches:
        t = self.tiling
        return Patches(self.output.out.dtype, t.block_n, t.slabs, self.stores_by_copy_engine)

    @property
    def first_held(self) -> int:
        """The patches from this one on wait in registers."""
        count = len(self.patches.corners)
        choices = [0] if self.tiling.types.is_plain else range(count)
        return next((first for first in choices if self._warps(first).fit), count)

    @property
    def defers_store(self) -> bool:
        return self.first_held < len(self.patches.corners)

    @property
    def warps(self) -> Warps:
        return self._warps(self.first_held)

    def _warps(self, first_held: int) -> Warps:
        p = self.patches
        columns = sum(min(p.width, p.block_n - col) for _, col in p.corners[first_held:])
        held = columns * p.dtype.itemsize // 8
        is_crowded = not self.tiling.types.is_plain and p.dtype.itemsize == 4 and self.output.operands
        return self.tiling.warps(held + _SPARE_REGISTERS + (_OPERAND_REGISTERS if is_crowded else 0))

    @property
    def cluster(self) -> int:
        return self.tiling.sharers

    @property
    def data_bytes(self) -> int:
        return self.tiling.ring_bytes + 4 * self.tiling.consumers * self.slots * PATCH_BYTES

    def launch(self, problem: Problem, group: int, most_clusters: int) -> Launch:
        tiles = self.tiling.tile_count(problem)
        waves = -(-tiles // most_clusters)
        clusters = -(-tiles // waves)  # the fewest that need no extra wave: idle ones leave power to the rest
        arguments = {
            **self.tiling.arguments(problem, group),
            **self.output.arguments(problem.result),
            **self.patches.arguments(problem.result.out),
            "tiles": tiles,
        }
        return Launch(_program(self), clusters * self.cluster, arguments, self.cluster)


@cache
def _program(kernel: Persistent) -> Program:
    return lang.trace(
        lambda args: gemm(kernel, args),
        f"persistent_{kernel.tiling.name}",
        threads=kernel.warps.threads,
        blocks_per_multiprocessor=kernel.blocks_per_multiprocessor,
    )


def gemm(kernel: Persistent, args: Arguments) -> None:
    memory = lang.shared(kernel.data_bytes, align=1024)
    arrays = Arrays(kernel.output, args)
    pipeline = pipeline_for(kernel.tiling)(kernel.tiling, args, arrays.batch, memory, kernel.cluster)
    tiles = (
        lang.block_index() // kernel.cluster,
        args.scalar("tiles", I32),
        lang.block_count() // kernel.cluster,
    )
    pipeline.set_up()
    with when(pipeline.warp < 4 * kernel.tiling.consumers):
        kernel.warps.become_consumer()
        staging = Staging(
            kernel.patches, args, arrays, pipeline, memory + kernel.tiling.ring_bytes, kernel.slots
        )
        if kernel.defers_store:
            consume_deferring(pipeline, staging, tiles, kernel.first_held)
        else:
            consume(pipeline, staging, tiles)
        staging.drain()
    with otherwise():
        kernel.warps.become_producer()
        with when(pipeline.warp == 4 * kernel.tiling.consumers):
            with when(lang.elect_one()):
                produce(pipeline, tiles)


Tiles = tuple[Value, Value, Value]  # this block's, as a range


def produce(pipeline: Pipeline, tiles: Tiles) -> None:
    for tile in loop(*tiles, unroll=1):
        pipeline.produce(pipeline.corner(tile), 0)
    if pipeline.cluster > 1:  # the block must outlive its neighbours' last arrivals at its barriers
        pipeline.ring.wait_until_drained()


def consume(pipeline: Pipeline, staging: Staging, tiles: Tiles) -> None:
    for tile in loop(*tiles, unroll=1):
        corner, acc = pipeline.corner(tile), pipeline.accumulators()
        pipeline.multiply(acc, tile)
        for patch in staging.all_patches:
            staging.hold(patch, acc, corner)
            staging.send(patch, corner)


def consume_deferring(pipeline: Pipeline, staging: Staging, tiles: Tiles, first_held: int) -> None:
    held_tile, acc = Var(-1), pipeline.accumulators()
    held_patches = staging.all_patches[first_held:]

    def send_a_patch(step: Value) -> None:
        with when((held_tile >= 0) & (step < len(staging.all_patches))):
            corner = pipeline.corner(held_tile)
            for patch in held_patches:
                with when(step == lang.minimum(patch, pipeline.steps - 1)):
                    staging.send(patch, corner)

    for tile in loop(*tiles, unroll=1):
        pipeline.multiply(acc, tile, meanwhile=send_a_patch)
        corner = pipeline.corner(tile)
        for patch in staging.all_patches:
            staging.hold(patch, acc, corner)
            if patch < first_held:
                staging.send(patch, corner)
        held_tile.set(tile)
        if staging.arrays.operands:  # shows the compiler that it can load them into these registers
            for sums in acc:
                sums.fill(0)
    corner = pipeline.corner(held_tile)
    for patch in held_patches:
        staging.send(patch, corner)
