"""A product with everything known about it except the addresses and numbers of one call."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from gemmsmith.backends.interface import Region
from gemmsmith.components.expression import Expression
from gemmsmith.lang import F32, DType

VECTOR_BYTES = 16  # the widest access of a thread, and the copy engine's grain
SCALE_BLOCK = 128  # values along K that share a scale


@dataclass(frozen=True)
class Matrix:
    """A strided stack of matrices, with one or more batch axes. An axis of size 1 has stride 0."""

    slot: int  # which of a launch's values is its address
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    alignment: int = VECTOR_BYTES  # of its address, in bytes

    def __post_init__(self) -> None:
        strides = (0 if size == 1 else step for size, step in zip(self.shape, self.strides, strict=True))
        object.__setattr__(self, "strides", tuple(strides))

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def cols(self) -> int:
        return self.shape[-1]

    @property
    def batches(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def region(self) -> Region:
        return Region(self.slot, self.dtype, self.shape, self.strides)

    @property
    def runs_down(self) -> bool:
        """Whether neighbours in memory lie in a column rather than in a row."""
        down, across = self.strides[-2:]
        return down != 0 and (self.cols == 1 or abs(down) < abs(across))

    @property
    def distinct_bytes(self) -> int:
        sizes = (size for size, step in zip(self.shape, self.strides, strict=True) if step)
        return math.prod(sizes) * self.dtype.itemsize

    def transposed(self) -> Matrix:
        return replace(self, shape=_swap_last(self.shape), strides=_swap_last(self.strides))


def _swap_last(axes: tuple[int, ...]) -> tuple[int, ...]:
    return (*axes[:-2], axes[-1], axes[-2])


@dataclass(frozen=True)
class Result:
    """out = expression(acc, operands, numbers), element by element. All the arrays have one shape."""

    out: Matrix
    expression: Expression
    operands: tuple[Matrix, ...] = ()
    number_slots: tuple[int, ...] = ()
    in_place: bool = False  # an operand is `out` itself, so each element may be computed only once
    acc_dtype: DType = F32  # as the epilogue sees it

    def map(self, change: Callable[[Matrix], Matrix]) -> Result:
        return replace(self, out=change(self.out), operands=tuple(map(change, self.operands)))

    def transposed(self) -> Result:
        return self.map(Matrix.transposed)


class Scales(NamedTuple):
    """Element (i, k) of A, or of B's transpose, counts `matrix[i // rows, k // SCALE_BLOCK]` times."""

    matrix: Matrix  # of F32
    rows: int  # 1 or SCALE_BLOCK


@dataclass(frozen=True)
class Problem:
    """The result's `acc` is a @ b. All the arrays have the same batch axes."""

    a: Matrix
    b: Matrix
    result: Result
    sum_dtype: DType = F32  # the narrowest that the sums may be kept in
    precision: str | None = None  # "split" or "tf32", for F32 operands
    scales: tuple[Scales | None, Scales | None] = (None, None)

    @property
    def m(self) -> int:
        return self.a.rows

    @property
    def n(self) -> int:
        return self.b.cols

    @property
    def k(self) -> int:
        return self.a.cols

    def transposed(self) -> Problem:
        a, b, result = self.b.transposed(), self.a.transposed(), self.result.transposed()
        return replace(self, a=a, b=b, result=result, scales=self.scales[::-1])

    def map_operands(self, change: Callable[[Matrix], Matrix]) -> Problem:
        """Change a, b and their scales."""
        a_scales, b_scales = (x._replace(matrix=change(x.matrix)) if x else None for x in self.scales)
        return replace(self, a=change(self.a), b=change(self.b), scales=(a_scales, b_scales))
