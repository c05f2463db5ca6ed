"""What a product does with two elements, for the kernels that are generic over it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gemmsmith.lang import F32, U32, U64, DType, Value, fma


class Operator(NamedTuple):
    name: str
    zero: int  # what a sum starts from. As both operands, it must leave a sum unchanged.
    accumulate: Callable[[Value, Value, Value], Value]  # of the sum so far, and an element of A and of B


def _multiply_add(total: Value, a: Value, b: Value) -> Value:
    return fma(a, b, total) if total.dtype.kind == "f" else total + a * b


PLUS_TIMES = Operator("plus_times", 0, _multiply_add)


def working_dtype(sums: DType) -> DType:
    """Integers work unsigned, which in C++ is what wraps."""
    if sums.kind in "iu":
        return U64 if sums.itemsize == 8 else U32
    return sums if sums.itemsize == 8 else F32
