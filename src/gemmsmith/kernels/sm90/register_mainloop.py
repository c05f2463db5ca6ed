"""The main loop that passes A through registers, so that the next fragments are made while MMAs run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from gemmsmith import lang
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.sm90.block import Block
from gemmsmith.kernels.sm90.parts import Mainloop, Overlap, Work
from gemmsmith.kernels.wgmma import ROW_BYTES, WIDEST_MMA
from gemmsmith.lang import U32, U64, Index, Registers, Shared, Value, Var, when

UNIT = 32  # of K, in two fragments
_PREFETCHED_K = 1024  # of the first tile. The main loop's own loads are early enough for the rest.
_SHORT = 64  # columns. Such MMAs end so soon that they are issued in larger groups.


class Fragments(Protocol):
    """This makes a thread's fragments of A for one tile."""

    def advance(self, k_tile: Value) -> None:
        """Prepare for a K tile, counted from the start of K, before its stage has arrived."""

    def load_ahead(self, stage: Shared, mma_tile: int, k: int) -> None:
        """Start the loads for that call of `fill`, so that they arrive while MMAs are issued."""
        return

    def fill(self, fragments: Sequence[Registers], stage: Shared, mma_tile: int, k: int) -> None:
        """Fill two fragments, from `k` in the K tile on. `mma_tile` counts through all the left operands."""

    def corrections(self) -> list[Value]:
        """Return what each MMA tile's accumulators must be multiplied by at the end, if by anything."""
        return []


class RegisterOperand(Protocol):
    """A loader that takes A from its stage into registers, and changes it on the way."""

    def begin(self, first_work: Work | None) -> None:
        """Run in every consumer before its first tile."""
        return

    def fragments(self, top: Place, work: Work) -> Fragments:
        """Start a tile. `top` is in this thread's first row."""

    def prefetch(self, work: Work, thread: Value, threads: int) -> None:
        """Bring to the L2 what a coming tile will load. That many threads share the work."""
        return


class _Wide(Registers):
    """The accumulators of two wgmmas side by side, which share each fragment."""

    def __init__(self, count: int) -> None:
        self.halves = [Registers.filled(count // 2, 0.0) for _ in range(2)]

    def __len__(self) -> int:
        return 2 * len(self.halves[0])

    def __getitem__(self, index: Index) -> Value:
        half, place = divmod(int(index), len(self.halves[0]))
        return self.halves[half][place]

    def __setitem__(self, index: Index, value: Index | float) -> None:
        half, place = divmod(int(index), len(self.halves[0]))
        self.halves[half][place] = value


def _halves(acc: Registers) -> list[Registers]:
    return acc.halves if isinstance(acc, _Wide) else [acc]


class RegisterMainloop(Mainloop):
    releasers = 32  # a wgmma's wait doesn't cover another warp's loads

    def __init__(self, block: Block, operand: RegisterOperand) -> None:
        super().__init__(block)
        self.operand = operand

    def begin(self, first_work: Work | None) -> None:
        self.operand.begin(first_work)

    def load_for(self, work: Work) -> None:
        self.operand.prefetch(work, self.block.thread % 32, 32)

    def prefetch(self, work: Work) -> None:
        t = self.tiling
        k_tiles = lang.minimum(work.k_tiles, _PREFETCHED_K // t.block_k)
        self.operand.prefetch(work._replace(k_tiles=k_tiles), self.block.thread, 128 * t.consumers)

    def accumulators(self, columns: int | None = None) -> list[Registers]:
        block_n = self.tiling.block_n
        return [_Wide(block_n // 2)] if block_n > WIDEST_MMA else super().accumulators(columns)

    def multiply(self, acc: Sequence[Registers], work: Work, overlap: Overlap) -> None:
        tile, corner = self.block.warp_tile, work.corner()
        row = corner.row + tile.first_row(0) + tile.lane_row(tile.thread % 32)
        source = self.operand.fragments(Place(corner.batch, row, lang.lift(0)), work)
        self.add_up(acc, source, work, overlap)
        if not work.pauses and (factors := source.corrections()):
            for tile_acc, factor in zip(acc, factors, strict=True):
                for i in range(len(tile_acc)):
                    tile_acc[i] = tile_acc[i] * factor

    def add_up(self, acc: Sequence[Registers], source: Fragments, work: Work, overlap: Overlap) -> None:
        t, first = self.tiling, work.first_k_tile
        units = [(mma_tile, k) for k in range(0, t.block_k, UNIT) for mma_tile in range(len(acc))]
        together = 2 if t.a_count * t.block_n <= _SHORT and len(units) >= 4 else 1
        sets = [[[Registers.filled(4, 0, U32) for _ in range(2)] for _ in range(together)] for _ in range(2)]
        # A grouped kernel, with main loops for so many widths, has no registers to load ahead into.
        ahead, previous = together if work.columns is None or t.widths else 0, Var(0)
        for k_tile in work.each_k_tile():
            source.advance(k_tile + first)
            stage, drained = self.block.pipeline.next_full()
            b = self.b_descriptors(stage)
            for turn in range(len(units) // together):
                group = list(zip(sets[turn % 2], units[turn * together :], strict=False))
                for fragments, (mma_tile, k) in group:
                    source.fill(fragments, stage, mma_tile, k)
                for mma_tile, k in units[(turn + 1) * together :][:ahead]:
                    source.load_ahead(stage, mma_tile, k)
                lang.wgmma_fence(*(x for fragments, _ in group for x in fragments))
                for fragments, (mma_tile, k) in group:
                    for i, a in enumerate(fragments, start=k // 16):
                        adds = True if i else work.adds_at(k_tile)
                        for half, tile_acc in enumerate(_halves(acc[mma_tile])):
                            right = b[i] + half * t.block_n // 2 * ROW_BYTES // 16
                            lang.wgmma(tile_acc, a, right, t.types.a, accumulate=adds, b_k_major=t.b_k_major)
                lang.wgmma_commit()
                lang.wgmma_wait(1)  # frees the other set
                if turn == 0:
                    lang.sync_warp()
                    with when(k_tile > 0):
                        self.release(Shared(previous, U64))
            previous.set(drained.address)
            overlap(k_tile)
        lang.wgmma_wait(0, *(half for tile_acc in acc for half in _halves(tile_acc)))
        lang.sync_warp()
        self.release(Shared(previous, U64))
