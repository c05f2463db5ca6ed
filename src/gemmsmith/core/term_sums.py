"""The sum along K of any function of several matrices, which is the form of a semiring's derivatives.

    result[i, j] = the sum over k of f(of_a[i, k], of_b[k, j], of_result[i, j])

It runs as a product whose operator is a TermSum. `of_a` are the arrays of its `transform_a`, `of_b` are those
of its `transform_b`, and `of_result` are those of its epilogue. So they are checked and batched as in any
other call. Those three functions change nothing, and the operands give only the shape and the type.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gemmsmith.core.call import Call
from gemmsmith.core.operators import PLUS_TIMES, Operator
from gemmsmith.core.semirings import TERMS
from gemmsmith.expression import Expression, evaluate, number_dtypes
from gemmsmith.expression.form import parse
from gemmsmith.lang import DType
from gemmsmith.lang.types import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class TermSumOperator(Operator):
    """A TermSum for one type. It has a kernel of its own, which doesn't call `accumulate`."""

    expression: Expression

    def of_groups(
        self, groups: Sequence[Sequence[Array]], shape: tuple[int, ...], k: int, numbers: Sequence[Any]
    ) -> Array:
        """Return the sums with NumPy. `groups` has the arrays of a, of b and of the result."""
        assert self.on_arrays
        sums: Array = self.on_arrays(groups, shape, k, numbers)
        return sums


@dataclass(frozen=True)
class TermSum:
    expression: Expression  # of the three groups of arrays, each converted to the sums' type

    takes_complex: ClassVar[bool] = False
    zeros: ClassVar[tuple[float]] = (0,)

    def typed(self, sums: DType) -> Operator:
        dtypes = number_dtypes(self.expression, sums, (sums,) * len(parse(self.expression.text).arrays))
        return TermSumOperator(
            PLUS_TIMES.accumulate,
            0.0,
            lambda x, y, *numbers: x + y,
            numbers=(0,) * len(dtypes),
            on_arrays=lambda *arguments: _on_arrays(self.expression, sums, *arguments),
            key=self,
            dtype=sums,
            number_dtypes=dtypes,
            expression=self.expression,
        )


def is_term_sum(operator: Any) -> bool:
    """Return whether `operator`, which is a call's Part or None, holds a TermSum."""
    return operator is not None and type(operator.kind) is TermSum


def arrays_of(call: Call) -> tuple[Any, ...]:
    """Return the arrays of a TermSum's call or spec, in the order of its expression."""
    return tuple([array for x in (*call.transforms, call.epilogue) if x for array in x.arrays])


def _on_arrays(
    expression: Expression,
    sums: DType,
    groups: Sequence[Sequence[Array]],
    shape: tuple[int, ...],
    k: int,
    numbers: Sequence[Any],
) -> Array:
    """Compute the sums with NumPy, in blocks of terms whose last three axes are i, k and j."""
    pairs = [(x, axis) for group, axis in zip(groups, (-1, -3, -2), strict=True) for x in group]
    arrays = [np.expand_dims(x.astype(sums, copy=False), axis) for x, axis in pairs]
    out, (*batch, m, n) = np.zeros(shape, sums), shape
    row_size = math.prod(batch) * n
    block_k = min(k, max(1, TERMS // row_size))
    height = max(1, TERMS // (row_size * block_k))
    for top in range(0, m, height):
        for first in range(0, k, block_k):
            sizes = *batch, min(height, m - top), min(block_k, k - first), n
            parts = [_part(_part(x, -3, top, height), -2, first, block_k) for x in arrays]
            (terms,) = evaluate(expression, [np.broadcast_to(sums.type(0), sizes)], parts, numbers)
            out[..., top : top + height, :] += terms.sum(-2, sums)
    return out


def _part(x: Array, axis: int, start: int, count: int) -> Array:
    return x if x.shape[axis] == 1 else x.swapaxes(0, axis)[start : start + count].swapaxes(0, axis)
