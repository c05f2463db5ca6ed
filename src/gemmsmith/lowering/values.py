"""The matrices that rewrites work on, and the questions that each rewrite asks about them.

A *value* is a View, an Operand of Views, or a SplitComplex, Dual, Diagonal or Zeros of those.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gemmsmith.arrays import COMPLEX32, numpy_dtype
from gemmsmith.core.call import Call, Operand, Options, Part, formats_of
from gemmsmith.core.dtypes import Types, types_of
from gemmsmith.core.formats import BlockScales, IndexedLayout
from gemmsmith.core.gathers import GatheredRows
from gemmsmith.core.semirings import RecordedSemiring
from gemmsmith.core.view import View
from gemmsmith.formats.structures import (
    AllZeros,
    Conjugates,
    Diagonal,
    Dual,
    DualParts,
    OnlyDiagonal,
    SplitComplex,
    SplitParts,
    Zeros,
    transposed,
)
from gemmsmith.lang import F16, F32, F64, DType

COMPLEX_OF: dict[DType, DType] = {F16: COMPLEX32, F32: np.dtype(np.complex64), F64: np.dtype(np.complex128)}
_PART_OF = {whole: part for part, whole in COMPLEX_OF.items()}


def part_dtype(dtype: Any) -> DType:
    """Return the type of a complex type's parts. A real type is its own."""
    known = numpy_dtype(dtype)
    return _PART_OF.get(known, known)


def as_values(call: Call) -> Call:
    return call.with_matrices(_value, a=True, b=True, result=True)._replace(
        outs=tuple(map(_value, call.outs))
    )


def _value(x: Any) -> Any:
    if type(x) is not Operand:
        return x
    value = data = _value(x.data)
    if x.layout:  # a Layout of two parts becomes two Layouts
        if type(data) in (Diagonal, Zeros):
            raise TypeError(f"a Layout's data must have memory, so it can't be a {type(data).__name__}")
        return viewed(data, lambda part: x._replace(data=part))
    match x.structure or x.encoding:
        case Part(SplitParts(conjugated), (imag,)):
            value = SplitComplex(data, _value(imag), conjugated=conjugated)
        case Part(DualParts(), (tangent,)):
            value = Dual(data, _value(tangent))
        case Part(Conjugates()):
            value = data._replace(conjugated=True)
        case Part(OnlyDiagonal()):
            if x.encoding:
                raise dense_only("scales by blocks")
            value = Diagonal(data)
        case Part(AllZeros(shape, dtype)):
            value = Zeros(shape, dtype)
        case Part():
            return x._replace(data=data)
    return as_column(value) if x.transposed else value


def dense_only(what: str) -> TypeError:
    return TypeError(f"a product with {what} takes no gs.Diagonal or gs.Zeros. Pass the dense matrix.")


def refuse_stored_formats(call: Call) -> None:
    for form in (form for x in call.matrices for form in formats_of(x)):
        if type(form) not in (IndexedLayout, GatheredRows, BlockScales):
            raise TypeError(
                f"a {form.name} goes with real, dense arrays, not with complex, dual or diagonal ones"
            )


def refuse_extras(call: Call, what: str) -> None:
    """Refuse the keywords that have a meaning only for real numbers of one part."""
    for name, is_given in (("operator", call.operator), ("tile_epilogue", call.tile_epilogue)):
        if is_given:
            raise TypeError(f"{name}= is for real arrays, and this product has {what}")


def has_block_scales(call: Call) -> bool:
    return any(type(form) is BlockScales for x in call.operands for form in formats_of(x))


def viewed(x: Any, view: Callable[[Any], Any]) -> Any:
    """Apply `view` to a value, or to each of its two parts."""
    return x.map(view) if type(x) in (SplitComplex, Dual) else view(x)


def as_column(x: Any) -> Any:
    """Transpose an array that broadcasts against a result, so a vector becomes a column."""
    if len(x.shape) != 1:
        return transposed(x)
    return Zeros((*x.shape, 1), x.dtype) if type(x) is Zeros else viewed(x, View.transposed)


def is_column_major(x: Any) -> bool:
    x = x.parts[0] if type(x) in (SplitComplex, Dual) else x
    return type(x) is View and x.is_column_major


def real_types(call: Call) -> Types:
    """Return the types of the bare product of real matrices like the operands."""
    a, b = call.a.dtype, call.bs[0].dtype
    parts = part_dtype(a), part_dtype(b)
    for x in call.bs[1:]:
        if part_dtype(x.dtype) != parts[1]:
            raise ValueError(f"the right operands must be alike, not {b} and {x.dtype}")
    if parts[0] != parts[1] and parts != (a, b):
        raise TypeError(f"a is {a} and b is {b}. Convert one of them to the other's precision.")
    sums, operator = call.options.acc_dtype, call.operator and call.operator.kind
    options = Options(acc_dtype=None if sums is None else part_dtype(sums), precision=call.options.precision)
    semiring = Part(operator) if isinstance(operator, RecordedSemiring) else None
    return types_of(Call(0, (1,), options=options, operator=semiring), parts)
