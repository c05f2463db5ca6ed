"""Main loops that let the tensor cores sum one K tile or a few, and add those sums in float32 themselves.

Tensor cores truncate their sums, and keep only about 14 bits of those of fp8. While one warpgroup waits
for its K tile and adds it, another's MMAs keep the cores busy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from gemmsmith import lang
from gemmsmith.kernels.sm90.block import SCHEDULER_BARRIERS, Block
from gemmsmith.kernels.sm90.parts import Mainloop, Overlap, Work
from gemmsmith.kernels.sm90.scale_pipeline import KTileScales, ScalePipeline
from gemmsmith.kernels.wgmma import MMA_K_BYTES, MMA_M, ROW_BYTES
from gemmsmith.lang import I32, U32, U64, Arguments, Registers, Shared, Value, Var, loop, when

_UNROLL = 4  # K tiles. The wait for the next stage then overlaps the additions.


def _start(acc: Sequence[Registers], pieces: int = 1) -> Registers:
    """Clear the accumulators, and return the registers for the tensor cores' sums, which they share."""
    for tile_acc in acc:
        tile_acc.fill(0.0)
    return Registers.filled(len(acc[0]) // pieces, 0, acc[0].dtype)


class Fp8Mainloop(Mainloop):
    """A K tile is 128 of K, which is also what shares a scale.

    A warpgroup has only as long as the other's MMAs take to add its sums and issue its next ones. So every
    instruction in this loop counts.
    """

    def __init__(self, block: Block, scales: ScalePipeline | None) -> None:
        super().__init__(block)
        self.scales = scales

    def load_for(self, work: Work) -> None:
        assert self.scales
        self.scales.fill(work)

    def multiply(self, acc: Sequence[Registers], work: Work, overlap: Overlap) -> None:
        t, part, pipeline = self.tiling, _start(acc, self.tiling.pieces), self.block.pipeline
        pieces = [
            (i, first) for i, tile_acc in enumerate(acc) for first in range(0, len(tile_acc), len(part))
        ]
        a_at = _offset_from(self.a_descriptors(pipeline.data, 0)[0])
        b_at = _offset_from(self.b_descriptors(pipeline.data)[0])
        a_starts = [
            i // t.mma_tiles * t.a.stage_bytes + i % t.mma_tiles * MMA_M * ROW_BYTES for i in range(len(acc))
        ]
        # A kernel whose tiles differ in width has this loop for each width, and would take long to compile.
        for k_tile, of_k_tile in self._k_tiles(work, _UNROLL if work.columns is None else 1):
            offset = (pipeline.stage * (pipeline.stage_bytes // 16)).view(U32)
            for turn, (accumulator, first) in enumerate(pieces):
                scales = of_k_tile and of_k_tile.load(accumulator, range(first, first + len(part)))
                if turn == 0:
                    _, drained = pipeline.next_full()
                lang.pin_registers(part)  # or the compiler gives the next sums other registers
                lang.wgmma_fence()  # or the MMAs overwrite what the last additions have yet to read
                for byte in range(0, ROW_BYTES, MMA_K_BYTES):
                    a, b = (
                        a_at(offset, a_starts[accumulator] + byte),
                        b_at(offset, 2 * first * ROW_BYTES + byte),
                    )
                    self.wgmma(part, a, b, accumulate=byte > 0)
                lang.wgmma_commit()
                if turn == 0:
                    overlap(k_tile)
                add = scales.adder() if scales else lambda _, total, value: total + value
                lang.wgmma_wait(0, part)
                if turn == len(pieces) - 1:
                    self.release(drained)
                tile_acc = acc[accumulator]
                for i, value in enumerate(part):
                    tile_acc[first + i] = add(i, tile_acc[first + i], value)
                lang.pin_registers(tile_acc)  # or the compiler moves the additions down, and spills

    def _k_tiles(self, work: Work, unroll: int) -> Iterator[tuple[Value, KTileScales | None]]:
        if self.scales:
            return self.scales.k_tiles(work, unroll)
        return ((k_tile, None) for k_tile in work.each_k_tile(unroll))

    def skip(self, work: Work) -> None:
        """Release a tile's stages and scales unread."""
        if not self.scales:
            self._skip_stages(work.k_tiles)
            return
        for _, _, count in self.scales.tables(work):
            self._skip_stages(count)

    def _skip_stages(self, count: Value) -> None:
        for _ in loop(0, count, unroll=1):
            _, drained = self.block.pipeline.next_full()
            # With no wgmma to hold the warps together, one could fall a lap behind and miss a phase.
            lang.sync_threads(SCHEDULER_BARRIERS[0] + self.block.warpgroup, 128)
            self.release(drained)


def _offset_from(descriptor: Value) -> Callable[[Value, int], Value]:
    """Return a function that advances a descriptor by units of 16 bytes, and then by a number of bytes.

    That takes one addition of 32 bits, so long as the compiler doesn't make the descriptor anew.
    """
    low, high = lang.opaque(descriptor.to(I32)).view(U32), descriptor >> 32 << 32
    return lambda units, more: (low + units + more // 16).to(U64) | high


class HalvesMainloop(Mainloop):
    """A stage holds the low and the high halves of two runs of 16 of K. A warpgroup has one MMA tile.

    The product of the low halves is left out. The small products go first, while the sums are still small.
    """

    def __init__(self, block: Block, args: Arguments) -> None:
        super().__init__(block)
        self.k_tiles_per_sum = args.scalar("k_tiles_per_sum", I32)

    def multiply(self, acc: Sequence[Registers], work: Work, overlap: Overlap) -> None:
        part, (tile_acc,), previous = _start(acc), acc, Var(0)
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
            for i, value in enumerate(part):
                tile_acc[i] = tile_acc[i] + value
