"""A semiring's product that also returns the k that won each element."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from gemmsmith.core.call import Call
from gemmsmith.core.dtypes import types_for
from gemmsmith.core.semirings import SELECTIONS, RecordedSemiring
from gemmsmith.expression import Expression
from gemmsmith.formats.structures import Diagonal, Zeros
from gemmsmith.lang import F32, DType
from gemmsmith.lowering.terms import rewired

_MOST_FLOAT32_K = 2 ** (np.finfo(F32).nmant + 1)  # an index is kept in an accumulator


def with_indices(call: Call) -> Call:
    """Return the call with one more result for each right operand. The call must have no outs yet."""
    _check(call)
    outputs, asked = call.epilogue.expression.outputs, call.options.out_dtype
    if asked is not None:
        asked = asked if isinstance(asked, tuple) else (asked,) * outputs
        call = call.with_options(out_dtype=asked + (None,) * len(call.bs) * (len(asked) == outputs))
    return also_returning_indices(call)


def also_returning_indices(call: Call) -> Call:
    """Change the epilogue and the operator of a call or a spec. It may return indices already."""
    assert call.operator
    kind, expression = _with_indices(call.operator.kind, call.epilogue.expression, len(call.bs))
    return call._replace(
        epilogue=call.epilogue._replace(expression=expression), operator=call.operator._replace(kind=kind)
    )


@lru_cache(maxsize=256)
def _with_indices(kind: RecordedSemiring, expression: Expression, count: int) -> tuple[Any, Expression]:
    """Each value's accumulator is then followed by one that holds its k plus 1."""
    places = range(0, 2 * count, 2)
    values = () if kind.has_indices else tuple([f"acc{i}" for i in places])
    indices = [("cast_int64", ("subtract", ("cast_int64", f"acc{i + 1}"), "#1")) for i in places]
    return replace(kind, has_indices=True), rewired(
        expression, values, results=(*range(expression.outputs), *indices)
    )


def _check(call: Call) -> None:
    semiring = call.operator and call.operator.kind
    if not isinstance(semiring, RecordedSemiring) or semiring.add_name not in SELECTIONS:
        raise TypeError(
            "return_indices=True needs a semiring whose add is a maximum or a minimum, such as "
            "operator=gs.MIN_PLUS. For the largest element of a row, use `gs.argmax` in an epilogue."
        )
    for x in call.operands:
        if isinstance(x, Diagonal | Zeros):
            raise TypeError(f"return_indices=True takes no gs.{type(x).__name__}. Pass the dense matrix.")
    if (k := (getattr(call.a, "shape", ()) or (0,))[-1]) > _MOST_FLOAT32_K:
        check_k(k, types_for(*call.flatten()[:2]).sum_dtype)


def check_k(k: int, sum_dtype: DType) -> None:
    if k > _MOST_FLOAT32_K and sum_dtype == F32:
        raise ValueError(
            f"with float32 sums, indices and gradients take K up to {_MOST_FLOAT32_K:,}, not {k:,}. "
            "Pass acc_dtype='float64'."
        )
