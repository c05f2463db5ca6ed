"""The scales of each 128 of K: how a kernel finds them, and how it applies two of them to one sum."""

from __future__ import annotations

import math
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Argument
from gemmsmith.core.problem import Problem
from gemmsmith.kernels import batches
from gemmsmith.kernels.batches import Batches
from gemmsmith.lang import F32, I32, Arguments, DType, Index, Value, where

_LEAST_NORMAL = 2.0**-126


def can_index(problem: Problem) -> bool:
    """Return whether 32 bits can index the scales. The Hopper kernel has no registers for more."""
    matrices = (x for scales in problem.scales if scales for x in scales.matrices)
    return all(
        sum(n * abs(step) for n, step in zip(x.shape, x.strides, strict=True)) < 2**31 for x in matrices
    )


def arguments(problem: Problem) -> dict[str, Argument]:
    found: dict[str, Argument] = {}
    for side, scales in zip("ab", problem.scales, strict=True):
        for i, x in enumerate(scales.matrices if scales else ()):
            name = f"{side}{i or ''}_scales"
            found |= {name: x.region, f"{name}_rows": x.rows, f"{name}_cols": x.cols}
            found |= {f"{name}_down": x.strides[-2], f"{name}_across": x.strides[-1]}
            found[f"{name}_aligned"] = int(batches.fits_tma(x) and x.cols > 1)  # or its one column repeats
            found |= batches.stride_arguments(name, x)
    return found


class ScaleMatrix:
    """One operand's scales in global memory. Past the operand's last row or the end of K, they repeat."""

    def __init__(
        self, operand: str, sharing: int, args: Arguments, batch: Batches, index_dtype: DType
    ) -> None:
        name, self.sharing = f"{operand}_scales", sharing
        self.data, self.batch_strides = args.pointer(name, F32), batch.strides(name, index_dtype)
        self.rows, self.cols = args.scalar(f"{name}_rows", I32), args.scalar(f"{name}_cols", I32)
        self.down, self.across = (args.scalar(f"{name}_{x}", index_dtype) for x in ("down", "across"))

    def column(self, batch: list[Value], k_block: Index) -> Value:
        """Return the index of the first row's scale for a block of K."""
        along = lang.minimum(k_block, self.cols - 1)
        return batches.offset(batch, self.batch_strides) + self.across * along

    def index(self, column: Value, row: Value) -> Value:
        """Return the index of the scale that a row of the operand has in that column."""
        return column + self.down * lang.minimum(row // self.sharing, self.rows - 1)


class Factors(NamedTuple):
    """Two numbers that multiply a sum in turn, as two scales would with no limit on the exponent."""

    first: Value
    second: Value

    @classmethod
    def of(cls, a: Value, b: Value) -> Factors:
        """If the scales' product is a normal number, the factors are 1 and that product.

        If it overflows, both scales are above 1, and the sum only grows. If it underflows, the larger scale
        is below 2 ** 23, so that one can go first.
        """
        product, a_is_larger = a * b, abs(a) > abs(b)
        larger, smaller = where(a_is_larger, a, b), where(a_is_larger, b, a)
        is_whole = ((abs(product) >= _LEAST_NORMAL) & (abs(product) < math.inf)) | (smaller == 0)
        return cls(where(is_whole, 1.0, larger), where(is_whole, product, smaller))

    def add(self, total: Value, part: Value) -> Value:
        """Return `total` plus the scaled `part`."""
        return lang.fma(part * self.first, self.second, total)
