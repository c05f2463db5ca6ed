"""The main loop for codes times a few columns, in which each warp multiplies by `mma.sync`.

Its fragments, its accumulators and its bits are wgmma's, and it is about as fast. It needs fewer registers,
since no fragment waits for an MMA in flight, so a grouped kernel has room for more widths.
"""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith import lang
from gemmsmith.kernels.epilogue.store import swizzled
from gemmsmith.kernels.operands.decoders import kept
from gemmsmith.kernels.sm90.parts import Overlap, Work
from gemmsmith.kernels.sm90.register_mainloop import UNIT, Fragments, RegisterMainloop
from gemmsmith.kernels.wgmma import ROW_BYTES
from gemmsmith.lang import U8, U32, Registers, Shared

_WIDEST = 16  # columns. A wider tile takes wgmma.


class NarrowMainloop(RegisterMainloop):
    def add_up(self, acc: Sequence[Registers], source: Fragments, work: Work, overlap: Overlap) -> None:
        t, lane, columns = self.tiling, self.block.thread % 32, 2 * len(acc[0])
        if columns > _WIDEST or not t.b_k_major or work.resumes is not None:
            return super().add_up(acc, source, work, overlap)
        mma_acc = [{x: Registers.filled(4, 0.0) for x in range(0, columns, 8)} for _ in acc]
        byte = kept(swizzled(Shared(0, U8), ROW_BYTES, lane % 8, lane // 8 * 16).address)
        for k_tile in work.each_k_tile():
            source.advance(k_tile + work.first_k_tile)
            stage, drained = self.block.pipeline.next_full()
            mine = self.block.b_tiles(stage).address + byte
            for k in range(0, t.block_k, UNIT):
                layer, along = divmod(2 * k, ROW_BYTES)
                start = Shared((mine ^ along) + layer * t.b.layer_bytes, U8)
                b = {x: list(lang.load_matrices(start + x * ROW_BYTES)) for x in mma_acc[0]}
                for mma_tile, own in enumerate(mma_acc):
                    fragments = [Registers.filled(4, 0, U32) for _ in range(2)]
                    source.fill(fragments, stage, mma_tile, k)
                    for i, a in enumerate(fragments):
                        for x, values in own.items():
                            lang.mma(values, list(a), b[x][2 * i : 2 * i + 2], t.types.a)
            lang.sync_warp()
            self.release(drained)
            overlap(k_tile)
        for registers, own in zip(acc, mma_acc, strict=True):
            for i, value in enumerate(value for values in own.values() for value in values):
                registers[i] = value
        return None
