"""The derivatives of a semiring's product.

Each is that of a plain sum over k, in which the product's value or its indices count as constants. The
forward pass saves those, for each right operand.

| The semiring's add | Each term `t` counts as |
|---|---|
| `+` | `t` |
| `logaddexp` | `exp(t - product)` |
| `maximum`, `minimum` | `t` if its k won, and else 0 |
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from gemmsmith.arrays import CPU
from gemmsmith.autodiff.gradients import as_array
from gemmsmith.autodiff.passes import COPY, SUM, Passes
from gemmsmith.autodiff.term_sums import LEFT, OWN, RIGHT, Terms
from gemmsmith.core.call import Call, formats_of
from gemmsmith.core.semirings import SELECTIONS, has_indices
from gemmsmith.core.shapes import Shape, result_shape
from gemmsmith.core.view import View
from gemmsmith.expression import IDENTITY, Recording
from gemmsmith.lowering.indices import check_k
from gemmsmith.lowering.terms import Term, rewired

_TERM = "times", "array0", "array1"
_WEIGHTED: Term = "exp", ("subtract", _TERM, "array2")
_IF_WON: Term = "where", ("equal", "array2", "array3"), _TERM, "#0"


def gradients(
    passes: Passes, saved: Sequence[Any], accs: list[Any], summed: Callable[[Any, Any], Any]
) -> list[Any]:
    """Return each operand's gradient. `summed(x, like)` undoes the broadcasting of `like`."""
    operands, ops = passes.call.operands, passes.ops
    found: list[Any] = [None] * len(operands)
    for place, d in enumerate(accs[:: 1 + has_indices(passes.call.operator)], start=1):
        sides = [(side, i) for side, i in enumerate((0, place)) if passes.derivative.reaches(i)]
        if d is None or not sides:
            continue
        terms = _terms(passes, saved, place)
        for side, i in sides:
            pulled, shape = (
                terms.pulled_back(_reshaped(passes, d, terms.shape), side),
                tuple(operands[i].shape),
            )
            like = View(passes.dtype, tuple(terms.arrays[side].shape), (), CPU)
            x = pulled.summed(passes, passes.dtype if pulled.shape == like.shape else None)
            x = ops.reshape(x if pulled.shape == like.shape else summed(x, like), shape)
            if found[i] is not None:
                x = passes.elementwise(Recording(SUM, (found[i], x), ()), shape, passes.dtype)
            found[i] = x
    return found


def tangents(passes: Passes, saved: Sequence[Any], of_operands: Sequence[Any]) -> list[Any]:
    """Return each accumulator's tangent. None stands for zeros, there and in `of_operands`."""
    accs: list[Any] = []
    for place in range(1, len(of_operands)):
        pair, found = (of_operands[0], of_operands[place]), None
        if any(x is not None for x in pair):
            terms = _terms(passes, saved, place)
            given = [
                x if x is None else _reshaped(passes, x, y.shape)
                for x, y in zip(pair, terms.arrays, strict=False)
            ]
            given += [None] * (len(terms.arrays) - len(given))
            found = passes.ops.reshape(terms.changed_by(given).summed(passes, passes.dtype), passes.shape)
        accs += [found, None] if has_indices(passes.call.operator) else [found]
    return accs


def _terms(passes: Passes, saved: Sequence[Any], place: int) -> Terms:
    """Return the terms of the product with one right operand. Their first two arrays are the operands."""
    a, b = (_strided(passes, passes.multiplied(i)) for i in (0, place))
    if len(b.shape) == 2:  # so that b's gradient needs no copy for each batch
        a = _reshaped(passes, a, (math.prod(a.shape[:-1]), a.shape[-1]))
    operator, k, shape = passes.call.operator, a.shape[-1], result_shape(Call(a, (b,)))
    assert operator
    term: Term = _TERM
    constants: dict[int, Any] = {}  # by their sides
    if operator.kind.add_name != "add":
        term, constants[OWN] = _WEIGHTED, _reshaped(passes, saved[place - 1], shape)
    if operator.kind.add_name in SELECTIONS:
        check_k(k, passes.derivative.types.sum_dtype)
        arange = passes.ops.framework.arange
        ks = passes.ops.apply(lambda x: arange(k, x), passes.like)
        term, constants[LEFT] = _IF_WON, passes.ops.reshape(ks, (1, k))
    expression = rewired(IDENTITY, (term,), times=operator.kind.multiply)
    return Terms(
        expression, (a, b, *constants.values()), (LEFT, RIGHT, *constants), operator.numbers, shape, k
    )


def _strided(passes: Passes, x: Any) -> Any:
    return (
        passes.elementwise(Recording(COPY, (x,), ()), tuple(x.shape), passes.dtype)
        if any(formats_of(x))
        else x
    )


def _reshaped(passes: Passes, x: Any, shape: Shape) -> Any:
    return x if tuple(x.shape) == tuple(shape) else passes.ops.reshape(as_array(passes.ops, x), shape)
