"""An expression's integer outputs, such as ids and positions, which the product's type might not hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gemmsmith.expression.form import POSITION, Expression
from gemmsmith.expression.operations import CASTS, REDUCTIONS, base_of
from gemmsmith.expression.promotion import assign_types
from gemmsmith.lang import F32, I32, U32, DType


class IntegerOutput(NamedTuple):
    dtype: DType  # the type that it is computed in
    dtype_32: DType  # the type that it has in a library with no 64-bit types
    is_reduced: bool  # true for an index or a sum, which even a product of integers might not hold


def integer_outputs(
    expression: Expression, acc: DType, array_dtypes: Sequence[DType]
) -> list[IntegerOutput | None]:
    """Describe each integer output, and return None for the others.

    Floats, casts, and integers made only of booleans and Python numbers get None. With integer accumulators,
    only positions count, since the product's type widens to hold the arrays.
    """
    typed = assign_types(expression.text, acc, tuple(array_dtypes))
    parsed, has_float_acc = typed.parsed, acc.kind not in "biu"
    sources = {name: {I32} for name in POSITION}  # the integer types that each value is computed from
    if has_float_acc:
        dtypes = {name: array_dtypes[i] for name, i in parsed.arrays.items()}
        sources |= {name: {dtype} for name, dtype in dtypes.items() if dtype.kind in "iu"}
    reduced = set[str]()
    for (target, operation, operands), taken in zip(parsed.written, typed.operand_dtypes, strict=True):
        is_integer = typed.dtypes[target].kind in "iu" or target in typed.wide_integers
        if not is_integer or operation == "positive.weak":
            continue
        values = operands[operation.startswith("where") :]
        found = {dtype for name in values for dtype in sources.get(name, ())}
        if operation in CASTS and (found or (has_float_acc and taken[0].kind == "f")):
            found = {CASTS[operation]}
        if (base := base_of(operation)) in REDUCTIONS and base not in ("max", "min"):
            found = found if found and base == "sum" else {I32}
            reduced.add(target)
        elif reduced.intersection(values):
            reduced.add(target)
        if found:
            sources[target] = found

    def output(name: str, dtype: DType) -> IntegerOutput:
        is_unsigned = np.result_type(*sources[name]) == U32
        return IntegerOutput(
            dtype, F32 if dtype.kind == "f" else U32 if is_unsigned else I32, name in reduced
        )

    return [
        output(name, dtype) if name in sources and cast is None else None
        for name, dtype, cast in zip(parsed.results, typed.result_dtypes, parsed.casts, strict=True)
    ]
