"""The two passes over a weight that make a QuantizedWeight. A team of lanes takes each block.

`runtime.rounding` has both in NumPy, with the same bits.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from gemmsmith import lang
from gemmsmith.formats.rounding import Rounding, scale_dtype
from gemmsmith.lang import F32, I32, I64, U8, Arguments, DType, Global, Value, Var, loop, when, where

THREADS = 512
TEAM = 16  # neighbouring lanes, which share a block
SIZES = "matrices", "rows", "cols", "height", "width", "down", "across", "stride_0", "stride_1", "stride_2"
_ARITHMETIC: Any = SimpleNamespace(apply=lang.apply, cast=Value.to)


class Block:
    """The weights that share a scale. Teams past the last block have none, and stay for the shuffles."""

    def __init__(self, args: Arguments, dtype: DType) -> None:
        self.data, sizes = args.pointer("w", dtype), [args.scalar(x, I64) for x in SIZES]
        matrices, self.rows, self.cols, self.height, width, down, across, *self.strides = sizes
        thread = lang.block_index().to(I64) * THREADS + lang.thread_index()
        self.number, self.lane = thread // TEAM, thread % TEAM
        self.matrix, self.top = self.number // (down * across), self.number // across % down * self.height
        self.left, self.exists = self.number % across * width, self.matrix < matrices
        self.right = where(self.exists, lang.minimum(self.left + width, self.cols), 0)

    def load(self, row: Value, col: Value, inside: Value | bool = True) -> Value:
        between, down, across = self.strides
        return self.data.load(self.matrix * between + row * down + col * across, inside).to(F32)

    def elements(self) -> Iterator[tuple[Value, Value]]:
        """Loop over this lane's weights. Yield each with its place in a row-major array."""
        for row in loop(self.top, lang.minimum(self.top + self.height, self.rows), unroll=1):
            for col in loop(self.left + self.lane, self.right, TEAM, unroll=4):
                yield self.load(row, col), (self.matrix * self.rows + row) * self.cols + col

    def store(self, array: Global, value: Value) -> None:
        """Store the block's element of an array."""
        with when(self.exists & (self.lane == 0)):
            array[self.number] = value.to(array.dtype)


def over_team(name: str, x: Value) -> Value:
    for bit in (8, 4, 2, 1):
        x = lang.apply(name, x, lang.shuffle(x, lang.thread_index() ^ bit))
    return x


def ranges(dtype: DType, args: Arguments) -> None:
    """Find each block's least and greatest weight, counting zero. A NaN makes both NaN."""
    block, low, high = Block(args, dtype), Var(0.0), Var(0.0)
    for weight, _ in block.elements():
        low.set(lang.minimum(low, weight))
        high.set(lang.maximum(high, weight))
    block.store(args.pointer("low", F32), over_team("minimum", low))
    block.store(args.pointer("high", F32), over_team("maximum", high))


def round_blocks(format: str, dtype: DType, args: Arguments) -> None:
    block, rounding, codes = (
        Block(args, dtype),
        Rounding(format, dtype, _ARITHMETIC),
        args.pointer("codes", U8),
    )
    with when(block.exists):
        low, high = (args.pointer(name, F32)[block.number] for name in ("low", "high"))
        found = rounding.block(low, high, args.pointer("tensor_scale", F32)[block.matrix])
        block.store(args.pointer("scales", scale_dtype(format, dtype)), found.stored_scale)
        if found.zero_point is not None:
            block.store(args.pointer("zero_points", U8), found.zero_point.to(I32))
        for weight, place in block.elements():
            codes[place] = rounding.code(weight, found)
