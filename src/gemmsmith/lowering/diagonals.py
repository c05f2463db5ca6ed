"""A product with a Diagonal or Zeros has nothing to sum, so it becomes part of the epilogue."""

from __future__ import annotations

import math
from typing import Any

from gemmsmith.core.call import Call, for_transpose
from gemmsmith.core.dtypes import Types
from gemmsmith.core.semirings import RecordedSemiring
from gemmsmith.core.shapes import checked_shape
from gemmsmith.core.view import View
from gemmsmith.expression import Expression, Recording
from gemmsmith.expression.form import parse
from gemmsmith.expression.integer_semirings import saturating
from gemmsmith.formats.structures import Diagonal, Dual, SplitComplex, Zeros, transposed
from gemmsmith.lowering import diagonal_outs
from gemmsmith.lowering.passes import after_transforms, kind_of
from gemmsmith.lowering.program import Program
from gemmsmith.lowering.terms import Term, rewired
from gemmsmith.lowering.values import (
    dense_only,
    has_block_scales,
    is_column_major,
    real_types,
    viewed,
)

_ON_DIAGONAL = "equal", "row", "column"


def multiply(program: Program, call: Call) -> tuple[Any, ...]:
    if any(call.transforms):
        has_structured = any(map(_is_structured, call.operands))
        sides = [has_structured or any(map(_is_structured, x.arrays if x else ())) for x in call.transforms]
        call = after_transforms(program, call, sides)
    if any(map(_is_structured, call.outs)):
        return diagonal_outs.multiply(program, call)
    if not any(map(_is_structured, call.operands)):
        return program.lower(_with_dense_arrays(call))
    checked_shape(call)
    a, b, types = call.a, call.bs[0], real_types(call)
    plain = _as_elementwise(program, _with_dense_arrays(call), types)
    dense = b if type(a) is Diagonal else a if type(b) is Diagonal else None
    if call.outs or call.tile_epilogue or len(call.bs) > 1 or not is_column_major(dense):
        return program.lower(plain)
    # The result is column-major like the dense operand, so that both loads and stores are coalesced.
    epilogue = for_transpose(plain.epilogue)
    swapped = plain._replace(a=transposed(plain.bs[0]), bs=(transposed(plain.a),), epilogue=epilogue)
    return tuple(map(transposed, program.lower(swapped)))


def _is_structured(x: Any) -> bool:
    return type(x) is Diagonal or type(x) is Zeros


def _as_row(x: Diagonal) -> Any:
    return viewed(x.values, lambda v: v.with_new_axis(-2) if len(v.shape) > 1 else v)


def _as_column(x: Diagonal) -> Any:
    return viewed(x.values, lambda v: View.with_new_axis(v, -1))


def _with_dense_arrays(call: Call) -> Call:
    """Return the call with an epilogue that reads each Diagonal and Zeros as the dense matrix."""
    expression, arrays, numbers = call.epilogue
    if not any(map(_is_structured, arrays)):
        return call
    shape = checked_shape(call)
    kept: list[Any] = []
    terms: list[Term] = []
    for x in arrays:
        name = f"array{len(kept)}"
        if type(x) is Zeros:
            terms.append("#False" if x.dtype.kind == "b" else "#0")
        elif type(x) is not Diagonal:
            terms.append(name)
            kept.append(x)
        elif min(len(call.a.shape), len(call.bs[0].shape)) == 1:
            raise ValueError(
                f"a vector's product, here of shape {shape}, has no diagonal to match a gs.Diagonal"
            )
        else:
            terms.append(name if x.shape[-1] == 1 else ("where", _ON_DIAGONAL, name, "#False"))
            kept.append(_as_row(x))
    return call._replace(epilogue=Recording(rewired(expression, (), tuple(terms)), tuple(kept), numbers))


def _unread(program: Program, x: Any) -> Any:
    """Return a placeholder for `x`. It is never read, but it decides the result's shape, type and kind."""
    array, kind = program.unread(x.shape, x.dtype), kind_of(x)
    return kind(array, array) if kind in (SplitComplex, Dual) else array


def _as_elementwise(program: Program, call: Call, types: Types) -> Call:
    a, bs, (expression, given, numbers) = call[:3]
    operator = call.operator and call.operator.kind
    if not call.options.reads_operands or type(a) is Zeros or all(type(x) is Zeros for x in bs):
        unread = tuple([_unread(program, x) for x in bs])
        return call._replace(a=_unread(program, a), bs=unread).with_options(reads_operands=False)
    if not isinstance(operator, RecordedSemiring | None) or has_block_scales(call):
        raise dense_only("scales by blocks" if has_block_scales(call) else "a gs.Operator or gs.MmaOperator")
    arrays, empty_sum = list(given), operator.typed(types.sum_dtype).zero if operator else 0

    def as_sum(term: Term) -> Term:
        return (f"cast_{types.acc.name}", term) if operator else term

    def times(x: Any, y: Any) -> Term:
        arrays.extend((x, y))
        term = "times", as_sum(f"array{len(arrays) - 2}"), as_sum(f"array{len(arrays) - 1}")
        # A last cast would be taken for the type that the caller wants.
        return ("where", "#True", as_sum(term), "acc0") if operator else term

    summed = [x for x in bs if type(a) is not Diagonal and not _is_structured(x)]
    zero: Term = ("where", "#False", "acc0", f"#{empty_sum!r}") if summed else "acc0"
    accs: list[Term] = []
    for i, b in enumerate(bs):
        if type(b) is Zeros:
            accs.append(zero)
        elif type(a) is Diagonal and type(b) is Diagonal:
            accs.append(("where", _ON_DIAGONAL, times(_as_row(a), _as_row(b)), zero))
        elif type(a) is Diagonal:
            accs.append(times(_as_column(a) if len(b.shape) > 1 else a.values, b))
        elif type(b) is Diagonal:
            accs.append(times(a, _as_row(b) if len(a.shape) > 1 else b.values))
        else:
            accs.append(f"acc{sum(not _is_structured(x) for x in bs[:i])}")

    product, own = _multiplication(call, types, empty_sum)
    epilogue = Recording(rewired(expression, tuple(accs), times=product), tuple(arrays), (*own, *numbers))
    if summed:
        return call._replace(bs=tuple(summed), epilogue=epilogue)
    b = next((x for x in bs if kind_of(x) in (SplitComplex, Dual)), bs[0])
    call = call._replace(a=_unread(program, a), bs=(_unread(program, b),), epilogue=epilogue)
    return call.with_options(reads_operands=False)


def _multiplication(call: Call, types: Types, empty_sum: Any) -> tuple[Expression, tuple[Any, ...]]:
    """Return the function that multiplies two elements, and its numbers."""
    if call.operator is None:
        return Expression("t0 = multiply acc0 acc1; return t0"), ()
    semiring, _, numbers = call.operator
    multiply = semiring.multiply
    if types.acc.kind in "iu" and math.isinf(semiring.zero):
        multiply = saturating(multiply, types.acc, int(empty_sum))
    return multiply, numbers[len(parse(semiring.add.text).numbers) :]
