"""Main loops that let the tensor cores sum one K tile or a few, and add those sums in float32 themselves.

Tensor cores truncate their sums, and keep only about 14 bits of those of fp8. While one warpgroup waits
for its K tile and adds it, another's MMAs keep the cores busy.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from gemmsmith import lang
from gemmsmith.kernels.sm90.block import Block
from gemmsmith.kernels.sm90.parts import Mainloop, Overlap, Work
from gemmsmith.kernels.sm90.scale_pipeline import ScalePipeline, ScaleReader
from gemmsmith.lang import I32, U64, Arguments, Registers, Shared, Value, Var, loop, when


def _start(acc: Sequence[Registers]) -> Registers:
    """Clear the accumulators, and return the registers for the tensor cores' sums, which they share."""
    for sums in acc:
        sums.fill(0.0)
    return Registers.filled(len(acc[0]), 0, acc[0].dtype)


class Fp8Mainloop(Mainloop):
    """A K tile is 128 of K, which is also what shares a scale."""

    def __init__(self, block: Block, scales: ScalePipeline | None) -> None:
        super().__init__(block)
        self.scales = scales

    def load_for(self, work: Work) -> None:
        assert self.scales
        self.scales.fill(work)

    def multiply(self, acc: Sequence[Registers], work: Work, overlap: Overlap) -> None:
        """A warpgroup has only as long as the other's MMAs take to add its sums and issue its next ones."""
        part, last, scales = _start(acc), len(acc) - 1, self.scales and ScaleReader(self.scales)

        def end_k_tile(k_tile: Value, drained: Shared) -> None:
            if scales:
                scales.advance(k_tile, has_next=k_tile + 1 < work.k_tiles)
            lang.wgmma_wait(0, part)
            self.release(drained)

        for k_tile in work.each_k_tile(unroll=self.tiling.mma_tiles):  # this gains the largest tile 1 to 2%
            stage, drained = self.block.pipeline.next_full()
            for mma_tile, sums in enumerate(acc):
                if scales:
                    scales.load(mma_tile, len(part))
                lang.wgmma_fence()  # or the MMAs overwrite what the last additions have yet to read
                pairs = zip(self.a_descriptors(stage, mma_tile), self.b_descriptors(stage), strict=True)
                for i, (a, b) in enumerate(pairs):
                    self.wgmma(part, a, b, accumulate=i > 0)
                lang.wgmma_commit()
                if mma_tile == 0:
                    overlap(k_tile)
                wait = (
                    partial(end_k_tile, k_tile, drained)
                    if mma_tile == last
                    else partial(lang.wgmma_wait, 0, part)
                )
                if scales:
                    scales.add(sums, part, wait)
                else:
                    wait()
                    _add(sums, part)
                if mma_tile < last:
                    lang.wgmma_wait(0, sums)  # or the compiler moves the additions down, and spills


def _add(sums: Registers, part: Registers) -> None:
    for i, value in enumerate(part):
        sums[i] = sums[i] + value


class HalvesMainloop(Mainloop):
    """A stage holds the low and the high halves of two runs of 16 of K. A warpgroup has one MMA tile.

    The product of the low halves is left out. The small products go first, while the sums are still small.
    """

    def __init__(self, block: Block, args: Arguments) -> None:
        super().__init__(block)
        self.k_tiles_per_sum = args.scalar("k_tiles_per_sum", I32)

    def multiply(self, acc: Sequence[Registers], work: Work, overlap: Overlap) -> None:
        part, (sums,), previous = _start(acc), acc, Var(0)
        for first in loop(0, work.k_tiles, self.k_tiles_per_sum, unroll=1):
            count = lang.minimum(work.k_tiles - first, self.k_tiles_per_sum)
            for turn in work._replace(k_tiles=count).each_k_tile():
                stage, drained = self.block.pipeline.next_full()
                a, b = self.a_descriptors(stage, 0), self.b_descriptors(stage)
                lang.wgmma_fence()  # or the MMAs overwrite what the last additions have yet to read
                for place, (i, j) in enumerate(((0, 1), (1, 0), (2, 3), (3, 2), (1, 1), (3, 3))):
                    self.wgmma(part, a[i], b[j], accumulate=True if place else turn > 0)
                lang.wgmma_commit()
                lang.wgmma_wait(1)  # this K tile stays in flight, and the one before has left its stage
                with when(turn > 0):
                    self.release(Shared(previous, U64))
                previous.set(drained.address)
                overlap(first + turn)
            lang.wgmma_wait(0, part)  # or the additions read unfinished sums
            self.release(Shared(previous, U64))
            _add(sums, part)
