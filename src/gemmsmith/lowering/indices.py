"""A semiring's product that also returns the k that won each element."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from gemmsmith.core.call import Call
from gemmsmith.core.dtypes import types_for
from gemmsmith.core.semirings import SELECTIONS, RecordedSemiring
from gemmsmith.formats.structures import Diagonal, Zeros
from gemmsmith.lang import F32
from gemmsmith.lowering.terms import rewired

_MOST_FLOAT32_K = 2 ** (np.finfo(F32).nmant + 1)  # an index is kept in an accumulator


def with_indices(call: Call) -> Call:
    """Return the call with one more result for each right operand. The call must have no outs yet."""
    _check(call)
    assert call.operator
    expression, places = call.epilogue.expression, range(0, 2 * len(call.bs), 2)
    indices = [("cast_int64", ("subtract", ("cast_int64", f"acc{i + 1}"), "#1")) for i in places]
    results: tuple[Any, ...] = (*range(expression.outputs), *indices)
    asked = call.options.out_dtype
    if asked is not None:
        asked = asked if isinstance(asked, tuple) else (asked,) * expression.outputs
        asked += (None,) * len(indices) * (len(asked) == expression.outputs)
    both = rewired(expression, tuple([f"acc{i}" for i in places]), results=results)
    return call.with_options(out_dtype=asked)._replace(
        epilogue=call.epilogue._replace(expression=both),
        operator=call.operator._replace(kind=replace(call.operator.kind, has_indices=True)),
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
    k = (getattr(call.a, "shape", ()) or (0,))[-1]
    if k > _MOST_FLOAT32_K and types_for(*call.flatten()[:2]).sum_dtype == F32:
        raise ValueError(
            f"with float32 sums, indices and gradients take K up to {_MOST_FLOAT32_K:,}, not {k:,}. "
            "Pass acc_dtype='float64'."
        )
