"""The two passes over a weight that make a QuantizedWeight. A team of lanes takes each block.

`runtime.rounding` has both in NumPy, with the same bits.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from gemmsmith import lang
from gemmsmith.formats.rounding import Rounding, scale_dtype
from gemmsmith.kernels.copies.codebook_fit import TEAM, THREADS, over_team
from gemmsmith.lang import F32, I32, I64, U8, Arguments, DType, Value, Var, loop, when, where

_ARITHMETIC: Any = SimpleNamespace(apply=lang.apply, cast=Value.to)


class _Block:
    """Teams past the last block have no elements, and stay for their warp's shuffles."""

    def __init__(self, args: Arguments, dtype: DType) -> None:
        self.data, self.low, self.high = (
            args.pointer("w", dtype),
            args.pointer("low", F32),
            args.pointer("high", F32),
        )
        names = "matrices", "rows", "cols", "height", "width", "down", "across"
        matrices, self.rows, self.cols, self.height, self.width, down, across = (
            args.scalar(x, I64) for x in names
        )
        self.strides = [args.scalar(f"stride_{axis}", I64) for axis in range(3)]
        thread = lang.block_index().to(I64) * THREADS + lang.thread_index()
        self.number, self.lane = thread // TEAM, thread % TEAM
        self.matrix, self.top = self.number // (down * across), self.number // across % down * self.height
        self.left, self.exists = self.number % across * self.width, self.matrix < matrices

    def elements(self) -> Iterator[tuple[Value, Value]]:
        """Loop over this lane's weights. Yield each with its place in a row-major array."""
        bottom = where(self.exists, lang.minimum(self.top + self.height, self.rows), 0)
        between, down, across = self.strides
        for row in loop(self.top, bottom, unroll=1):
            for col in loop(
                self.left + self.lane, lang.minimum(self.left + self.width, self.cols), TEAM, unroll=4
            ):
                weight = self.data[self.matrix * between + row * down + col * across].to(F32)
                yield weight, (self.matrix * self.rows + row) * self.cols + col


def ranges(args: Arguments, dtype: DType) -> None:
    """Find each block's least and greatest weight, counting zero. A NaN makes both NaN."""
    block, low, high = _Block(args, dtype), Var(0.0), Var(0.0)
    for weight, _ in block.elements():
        low.set(lang.minimum(low, weight))
        high.set(lang.maximum(high, weight))
    least, greatest = over_team("minimum", low), over_team("maximum", high)
    with when(block.exists & (block.lane == 0)):
        block.low[block.number], block.high[block.number] = least, greatest


def round_blocks(args: Arguments, dtype: DType, format: str) -> None:
    block, rounding, codes = (
        _Block(args, dtype),
        Rounding(format, dtype, _ARITHMETIC),
        args.pointer("codes", U8),
    )
    with when(block.exists):
        tensor_scale = args.pointer("tensor_scale", F32)[block.matrix]
        found = rounding.block(block.low[block.number], block.high[block.number], tensor_scale)
        with when(block.lane == 0):
            args.pointer("scales", scale_dtype(format, dtype))[block.number] = found.stored_scale
            if found.zero_point is not None:
                args.pointer("zero_points", U8)[block.number] = found.zero_point.to(I32).to(U8)
        for weight, place in block.elements():
            codes[place] = rounding.code(weight, found)
