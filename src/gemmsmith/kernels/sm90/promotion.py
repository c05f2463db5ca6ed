"""Main loops that let the tensor cores sum one K tile, and add the K tiles in float32 themselves.

Tensor cores truncate their sums, and keep only about 14 bits of those of fp8. While one warpgroup waits
for its K tile and adds it, another's MMAs keep the cores busy.
"""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith import lang
from gemmsmith.kernels.sm90.block import Block
from gemmsmith.kernels.sm90.parts import Mainloop, Overlap, Work
from gemmsmith.kernels.sm90.scale_pipeline import ScalePipeline
from gemmsmith.lang import Registers, Shared


class _Promoting(Mainloop):
    def start(self, acc: Sequence[Registers]) -> Registers:
        """Clear the accumulators, and return the registers for a K tile's sums, which they share."""
        for sums in acc:
            sums.fill(0.0)
        return Registers.filled(len(acc[0]), 0, acc[0].dtype)

    def issue(
        self, part: Registers, mma_tile: int, pairs: Sequence[tuple[Shared, Shared]], *, adds: bool
    ) -> None:
        """Issue one group of MMAs: for each pair of stages, the first's A times the second's B."""
        for turn, (left, right) in enumerate(pairs):
            a, b = self.a_descriptors(left, mma_tile), self.b_descriptors(right)
            for i, (x, y) in enumerate(zip(a, b, strict=True)):
                self.wgmma(part, x, y, accumulate=adds or turn + i > 0)
        lang.wgmma_commit()


class Fp8Mainloop(_Promoting):
    """A K tile is 128 of K, which is also what shares a scale."""

    def __init__(self, block: Block, scales: ScalePipeline | None) -> None:
        super().__init__(block)
        self.scales = scales

    def load_for(self, work: Work) -> None:
        assert self.scales
        self.scales.fill(work)

    def multiply(self, acc: Sequence[Registers], work: Work, overlap: Overlap) -> None:
        part, last = self.start(acc), len(acc) - 1
        k_tiles = self.scales.k_tiles(work) if self.scales else ((x, None) for x in work.each_k_tile())
        for k_tile, scales in k_tiles:
            stage, drained = self.block.pipeline.next_full()
            for mma_tile, sums in enumerate(acc):
                lang.wgmma_fence()  # or the MMAs overwrite what the last additions have yet to read
                self.issue(part, mma_tile, [(stage, stage)], adds=False)
                if scales:
                    scales.load(mma_tile, len(part))
                    scales.multiply()
                if mma_tile == 0:
                    overlap(k_tile)
                lang.wgmma_wait(0, part)  # or the additions read unfinished sums
                if mma_tile == last:
                    self.release(drained)
                if scales:
                    scales.add(sums, part)
                else:
                    _add(sums, part)
                if mma_tile < last:
                    lang.wgmma_wait(0, sums)  # or the compiler moves the additions down, and spills


def _add(sums: Registers, part: Registers) -> None:
    for i, value in enumerate(part):
        sums[i] = sums[i] + value


class PlanesMainloop(_Promoting):
    """A K tile is three stages, which hold the planes of 64 of K. A warpgroup has one MMA tile.

    Of the nine products, the three smallest are left out. The rest run from small to large, so that only
    the last one's MMAs truncate at the size of the whole sum.
    """

    def multiply(self, acc: Sequence[Registers], work: Work, overlap: Overlap) -> None:
        part, (sums,) = self.start(acc), acc
        for k_tile in work.each_k_tile():
            (low, low_drained), (high, high_drained) = (
                self.block.pipeline.next_full(),
                self.block.pipeline.next_full(),
            )
            lang.wgmma_fence()  # or the MMAs overwrite what the last additions have yet to read
            self.issue(part, 0, [(low, high), (high, low)], adds=False)
            middle, middle_drained = self.block.pipeline.next_full()
            lang.wgmma_fence()  # or the compiler serialises the MMAs that follow the wait's loop
            self.issue(part, 0, [(middle, middle)], adds=True)
            lang.wgmma_wait(1)  # or the low planes are refilled while MMAs read them
            self.release(low_drained)
            lang.wgmma_fence()  # as above, after the release's branch
            self.issue(part, 0, [(middle, high), (high, middle), (high, high)], adds=True)
            overlap(k_tile)
            lang.wgmma_wait(0, part)  # or the additions read unfinished sums
            self.release(high_drained)
            self.release(middle_drained)
            _add(sums, part)
