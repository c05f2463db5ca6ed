"""The type of everything in a call. Types don't depend on sizes, so they are worked out once for every M."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays import CPU, is_complex, numpy_dtype
from gemmsmith.core import arithmetic
from gemmsmith.core.arithmetic import rank
from gemmsmith.core.call import Call, Operand, Spec, formats_of
from gemmsmith.core.combinations import check_combination
from gemmsmith.core.formats import BlockScales, IndexedLayout
from gemmsmith.core.semirings import has_indices, with_room_for_indices
from gemmsmith.core.view import View
from gemmsmith.expression import Recording, integer_outputs, number_dtypes, result_dtypes, widest_integer
from gemmsmith.expression.reductions import is_reduced
from gemmsmith.lang import BF16, F16, F32, I64, DType


class Types(NamedTuple):
    operands: tuple[DType, DType]  # of a and of the right operands, as they are read
    multiplied: tuple[DType, DType]  # of the same, after their transforms
    sum_dtype: DType  # the narrowest type that the accumulators may have
    acc: DType  # of the accumulators, as the epilogue sees them
    computed: tuple[DType, ...]  # of the epilogue's values, before they are rounded
    results: tuple[DType, ...]
    # The type of each number, by its index. An operator chooses the types of its own numbers.
    numbers: dict[int, DType]


@lru_cache(maxsize=4096)
def types_of(spec: Spec, dtypes: tuple[Any, ...]) -> Types:
    """Return the types of a call whose arrays have these dtypes, or refuse the call."""
    check_combination(spec)
    call = spec.bind([View(numpy_dtype(x), (), (), CPU) for x in dtypes])
    numbers: dict[int, DType] = {}

    def typed(function: Recording, acc: DType) -> tuple[DType, ...]:
        given = [x.dtype for x in function.arrays]
        numbers.update(zip(function.numbers, number_dtypes(function.expression, acc, given), strict=True))
        return result_dtypes(function.expression, acc, given)

    for x in call.matrices:
        if type(x) is Operand and x.layout:
            _check_index(typed(Recording(x.layout.kind.index, *x.layout[1:]), I64))
    a, b = _operand_dtypes(call)
    of_a, of_b = call.transforms
    multiplied = (
        _transformed(a, of_a, typed(of_a, a), b, of_b) if of_a else a,
        _transformed(b, of_b, typed(of_b, b), a, of_a) if of_b else b,
    )
    operator, options = call.operator and call.operator.kind, call.options
    has_layout = any(type(form) is IndexedLayout for x in call.operands for form in formats_of(x))
    if operator and operator.takes_complex and (of_a or of_b or has_layout):
        raise TypeError("an operator on complex numbers takes no transform or Layout. Apply it first.")
    sum_dtype, usual = arithmetic.types(*multiplied, options.acc_dtype, options.precision, operator)
    _check_scales(call)
    acc = (
        F32 if sum_dtype == F16 else with_room_for_indices(sum_dtype) if has_indices(operator) else sum_dtype
    )
    computed = typed(call.epilogue, acc)
    return Types((a, b), multiplied, sum_dtype, acc, computed, _results(call, acc, computed, usual), numbers)


def types_of_any(spec: Spec, dtypes: tuple[Any, ...]) -> Types:
    """Return the types of a real or complex call.

    A complex product's `precision` and `acc_dtype` apply to its real parts, and change no type here.
    """
    if any(map(is_complex, dtypes)):
        spec = spec.with_options(precision=None, acc_dtype=None)
    return types_of(spec, dtypes)


def types_for(spec: Spec, arrays: Sequence[Any]) -> Types:
    return types_of(spec, tuple([x.dtype for x in arrays]))


def asked_dtypes(call: Call) -> tuple[Any, ...]:
    """Return `out_dtype` for each result."""
    count, asked = call.epilogue.expression.outputs, call.options.out_dtype
    dtypes = asked if isinstance(asked, tuple) else (asked,) * count
    for name, given in (("out", len(call.outs) or count), ("out_dtype", len(dtypes))):
        if given != count:
            raise ValueError(f"the epilogue has {count} outputs, and {name} is for {given}")
    return dtypes


def _operand_dtypes(call: Call) -> tuple[DType, DType]:
    def read_as(x: Any, other: DType) -> DType:
        adapts = other in (F16, BF16, F32) and any(form.takes_others_dtype for form in formats_of(x))
        adapts |= any(form.family == "row_sums" for form in formats_of(x))  # float64 too
        return other if adapts else numpy_dtype(x.dtype)

    b, *others = [read_as(x, numpy_dtype(call.a.dtype)) for x in call.bs or (call.a,)]
    if call.options.subscripts is None and (other := next((x for x in others if x != b), None)) is not None:
        raise ValueError(f"the right operands must be alike, not {b} and {other}")
    return read_as(call.a, b), b


def _check_index(dtypes: Sequence[DType]) -> None:
    for dtype in dtypes:
        if dtype.kind not in "iu":
            raise TypeError(f"a Layout's index must give integers, not {dtype}. Write `//` for `/`.")


def _check_scales(call: Call) -> None:
    for place, x in enumerate(call.operands):
        encoding = x.encoding if type(x) is Operand else None
        if encoding and type(encoding.kind) is BlockScales and (dtype := encoding.arrays[0].dtype) != F32:
            raise TypeError(f"scales by blocks must be float32, and scale_{'b' if place else 'a'} is {dtype}")


def _transformed(
    own: DType, transform: Recording, computed: Sequence[DType], other: DType, of_other: Recording | None
) -> DType:
    if transform.expression.returns_tuple:
        raise TypeError("a transform must return one value, and this one returned a tuple")
    cast, other_cast = transform.expression.casts[0], of_other and of_other.expression.casts[0]
    beside = other if other_cast is None else other_cast
    return arithmetic.transformed(own, computed[0], beside) if cast is None else cast


def _results(call: Call, acc: DType, computed: Sequence[DType], usual: DType) -> tuple[DType, ...]:
    asked, casts = asked_dtypes(call), call.epilogue.expression.casts
    if usual.kind in "iu":  # widen it, so that a wider c or bias doesn't wrap
        usual = widest_integer(call.epilogue.expression, usual, [x.dtype for x in call.epilogue.arrays])
    integers = integer_outputs(call.epilogue.expression, acc, [x.dtype for x in call.epilogue.arrays])
    results = []
    for i, (dtype, cast) in enumerate(zip(computed, casts, strict=True)):
        if call.outs:
            is_encoded = any(form.takes_others_dtype for form in formats_of(call.outs[i]))
            chosen = F32 if is_encoded else call.outs[i].dtype
        elif asked[i] is not None:
            chosen = numpy_dtype(asked[i])
        elif (whole := integers[i]) and (whole.is_reduced or usual.kind not in "iu" or usual.itemsize < 4):
            chosen = dtype
        else:
            chosen = cast if cast is not None else usual if rank(dtype) <= rank(usual) else dtype
            if chosen.kind == "c" and cast is None and is_reduced(call.epilogue.expression, i):
                chosen = np.finfo(chosen).dtype if dtype.kind != "c" else chosen
        if dtype.kind == "c" and chosen.kind != "c":
            raise TypeError(f"the result is {dtype}, and {chosen} would drop its imaginary part")
        results.append(chosen)
    return tuple(results)
