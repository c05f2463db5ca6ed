"""Which types a product is summed in and returned in, and the keywords that change that."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from gemmsmith.arrays import numpy_dtype
from gemmsmith.lang import BF16, F16, F32, F64, I32, DType
from gemmsmith.lang.types import C_NAMES, NARROW_FLOATS


@cache  # since NumPy works a name out slowly
def is_fp8(dtype: DType) -> bool:
    return dtype.name.startswith("float8")


def _is_byte(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 1


def rank(dtype: DType) -> int:
    """Order the kinds of type as promotion does: boolean, integer, float, complex."""
    return {"b": 0, "i": 1, "u": 1, "c": 3}.get(dtype.kind, 2)


def go_together(a: DType, b: DType) -> bool:
    """Return whether kernels multiply these two types as they are."""
    return a == b or (is_fp8(a) and is_fp8(b)) or (_is_byte(a) and _is_byte(b))


def types(
    a: DType, b: DType, acc_dtype: Any = None, precision: str | None = None, operator: Any = None
) -> tuple[DType, DType]:
    """Return the type of the accumulators, and that of the result unless the caller asks for another."""
    if not go_together(a, b):
        raise TypeError(f"a is {a} and b is {b}. Convert one of them to the other's dtype.")
    if precision not in (None, "split", "tf32"):
        raise ValueError(f"precision must be None, 'split' or 'tf32', not {precision!r}")
    if precision and a not in (takers := (F32, F64) if precision == "split" else (F32,)):
        names = " or ".join(map(str, takers))
        raise TypeError(f"precision={precision!r} is for {names} operands, and these are {a}")
    if _is_byte(a):
        sum_dtype, result = I32, I32
    elif rank(a) == rank(F32) and a.itemsize < 4:
        sum_dtype, result = F32, BF16 if is_fp8(a) else a
    else:
        sum_dtype, result = a, a
    if operator:
        return _with_operator(a, b, sum_dtype, result, acc_dtype, operator)
    asked = sum_dtype if acc_dtype is None else numpy_dtype(acc_dtype)
    allowed = [sum_dtype] if precision else [sum_dtype, *{F16: [F16], F32: [F64]}.get(a, [])]
    if asked not in allowed:
        raise TypeError(f"this product of {a} can be summed in {' or '.join(map(str, allowed))}, not {asked}")
    return asked, result


def _with_operator(
    a: DType, b: DType, sum_dtype: DType, result: DType, acc_dtype: Any, operator: Any
) -> tuple[DType, DType]:
    """Return an operator's accumulator and result types, given those of the plain product."""
    if operator.takes_complex:
        if a not in (np.complex64, np.complex128):
            raise TypeError(f"this operator takes complex64 or complex128 operands, not {a}")
        sum_dtype = result = np.finfo(a).dtype
    elif sum_dtype not in C_NAMES:
        raise TypeError(f"this operator takes booleans, integers and real floats, not {a}")
    # the extreme of their type stands for infinity
    elif _is_byte(a) and any(map(math.isinf, operator.zeros)):
        sum_dtype = result = np.promote_types(a, b)
    if acc_dtype is None:
        return sum_dtype, result
    asked = numpy_dtype(acc_dtype)
    if asked not in C_NAMES or asked in NARROW_FLOATS or not np.can_cast(sum_dtype, asked):
        raise TypeError(f"with an operator, {a} can be summed in {sum_dtype} or a wider type, not {asked}")
    return asked, result if rank(a) >= rank(F32) else asked


def transformed(own: DType, computed: DType, other: DType) -> DType:
    """Return the type in which an operand is multiplied, if its transform gives `computed` with no cast."""
    if _is_wide_float(own) or rank(computed) > rank(F32):
        return own if rank(computed) <= rank(own) else computed
    if _is_wide_float(other):  # the transform decodes it
        return other
    return own if is_fp8(own) or computed.kind == "b" else computed


def _is_wide_float(dtype: DType) -> bool:
    return rank(dtype) >= rank(F32) and not is_fp8(dtype)
