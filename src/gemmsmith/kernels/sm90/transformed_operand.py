"""The loader that applies a user's transform to A, on its way from a stage into registers."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith import lang
from gemmsmith.core.problem import Result
from gemmsmith.kernels.batches import Batches
from gemmsmith.kernels.epilogue.access import Strided
from gemmsmith.kernels.epilogue.output import Arrays, Cursor
from gemmsmith.kernels.epilogue.store import swizzled
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.sm90.block import Block
from gemmsmith.kernels.sm90.parts import Work
from gemmsmith.kernels.sm90.register_mainloop import Fragments, RegisterOperand
from gemmsmith.kernels.sm90.tiles import Transform
from gemmsmith.kernels.wgmma import MMA_M
from gemmsmith.lang import BF16, F16, F32, Arguments, Index, Registers, Shared, Value, Var, where

_BLOCK_K = 64
_PLACES = (0, 0), (8, 0), (0, 8), (8, 8)  # of the pairs in a fragment's four registers


def can_apply(transform: Result) -> bool:
    """A transform's arrays may vary down the rows or along K. One that did both would need a pipeline."""
    along_k = [x for x in transform.operands if x.strides[-1]]
    return transform.out.dtype in (F16, BF16) and not (
        any(x.indexing for x in transform.operands)
        or any(x.strides[-2] or x.dtype not in (F16, BF16, F32) for x in along_k)
    )


class _AlongK:
    """An array's values for a K tile. Each lane loads two a K tile ahead, and shuffles share them out."""

    def __init__(self, arrays: Arrays, x: Strided, corner: Place, first: Index) -> None:
        self.arrays, self.x, self.corner, self.lane = arrays, x, corner, lang.thread_index() % 32
        self.coming = [Var(value) for value in self._load(first)]

    def _load(self, k_tile: Index) -> list[Value]:
        cursor = Cursor(self.arrays, self.corner._replace(col=k_tile * _BLOCK_K + self.lane))
        return [cursor.load(self.x, 0, across, 1)[0] for across in (0, 32)]

    def advance(self, k_tile: Index) -> None:
        self.now = [Var(value.to(F32)) for value in self.coming]
        for register, value in zip(self.coming, self._load(k_tile + 1), strict=True):
            register.set(value)

    def pair(self, across: int) -> list[Value]:
        return [lang.shuffle(self.now[across // 32], self.lane % 4 * 2 + (across % 32 + i)) for i in range(2)]


class TransformedOperand(RegisterOperand):
    def __init__(self, block: Block, transform: Transform, args: Arguments, batch: Batches) -> None:
        self.tiling, self.tile, self.masks_k = block.tiling, block.warp_tile, transform.masks_k
        self.arrays = Arrays(transform.output, args, "a_", batch)

    def fragments(self, top: Place, work: Work) -> Fragments:
        return _Transformer(self, top, work.first_k_tile)


class _Transformer(Fragments):
    def __init__(self, operand: TransformedOperand, top: Place, first: Index) -> None:
        self.operand, self.top, arrays = operand, top, operand.arrays
        downs = [mma_tile * MMA_M + i for mma_tile in range(operand.tiling.mma_tiles) for i in (0, 8)]
        steady, at_top = [x for x in arrays.operands if x.access.across == "same"], Cursor(arrays, top)
        self.by_row = {(x, down): at_top.run(x, down, 0, 2) for x in steady for down in downs}
        self.along_k = [_AlongK(arrays, x, top, first) for x in arrays.operands if x not in steady]

    def advance(self, k_tile: Value) -> None:
        col = k_tile * _BLOCK_K + self.operand.tile.thread % 4 * 2
        self.cursor = Cursor(self.operand.arrays, self.top._replace(col=col))
        for (x, down), values in self.by_row.items():
            self.cursor.supply(x, down, 0, values)
        for source in self.along_k:
            source.advance(k_tile)

    def fill(self, fragments: Sequence[Registers], stage: Shared, mma_tile: int, k: int) -> None:
        for source in self.along_k if mma_tile == 0 else ():
            for across in range(k, k + 32, 8):
                self.cursor.supply(source.x, 0, across, source.pair(across))
        loaded = [self._load(stage, mma_tile, k + 16 * i) for i in range(2)]
        for first, fragment, words in zip((k, k + 16), fragments, loaded, strict=True):
            for i, (down, across) in enumerate(_PLACES):
                fragment[i] = self._transformed(words[i], mma_tile * MMA_M + down, first + across)

    def _load(self, stage: Shared, mma_tile: int, k: int) -> Registers:
        t, tile = self.operand.tiling, self.operand.tile
        lane, row = tile.thread % 32, tile.first_row(mma_tile)
        if t.a_k_major:
            line = swizzled(stage.view(t.types.a), _BLOCK_K, row + lane % 16, lane // 16 * 8 + k)
        else:  # each MMA tile is a box, whose lines run across K
            box_line = row // MMA_M * _BLOCK_K + lane // 16 * 8 + lane % 8 + k
            line = swizzled(stage.view(t.types.a), MMA_M, box_line, row % MMA_M + (lane & 8))
        return lang.load_matrices(line, transposed=not t.a_k_major)

    def _transformed(self, word: Value, down: int, across: int) -> Value:
        dtype, cursor = self.operand.tiling.types.a, self.cursor
        (pair,) = cursor.finish([lang.unpack_pair(word, dtype)], down, across)
        if self.operand.masks_k:  # the transform of a zero may be NaN, which B's zeros wouldn't cancel
            pair = [
                where(cursor.cols_left > across + i, x, lang.lift(0, x.dtype)) for i, x in enumerate(pair)
            ]
        return lang.round_pair(pair[0], pair[1], dtype)
