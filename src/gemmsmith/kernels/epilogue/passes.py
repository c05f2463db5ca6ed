"""The epilogue of a product with many right operands, run after every product has stored its accumulators.

Fused into the last product, it would be unrolled for a whole tile, and need a kernel argument for each array.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import count

from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import Matrix, Problem, Result
from gemmsmith.expression.pieces import pieces
from gemmsmith.kernels.epilogue import elementwise

_MOST_FUSED = 8  # right operands
_OUTPUTS_EACH = 4


def are_needed(problem: Problem) -> bool:
    """A grouped product never needs passes: its kernel must zero the rows that no group has."""
    return len(problem.bs) > _MOST_FUSED and not (problem.b.storage and problem.b.storage.format.leaves_zeros)


def split(problem: Problem, scratch_like: Callable[[Matrix], Matrix]) -> tuple[list[Problem], list[Launch]]:
    """Return a bare product for each right operand, and the passes that follow them."""
    result, products, stored = problem.result, list[Problem](), list[Matrix]()
    for i in range(len(problem.bs)):
        sums = [scratch_like(replace(result.out, dtype=result.acc_dtype)) for _ in problem.operator.zeros]
        products.append(problem.with_right_operands(slice(i, i + 1), Result.of_sums(sums)))
        stored += sums
    return products, _passes(replace(result, stored=tuple(stored)))


def _passes(result: Result) -> list[Launch]:
    """Return the passes for a result whose accumulators are all stored. Equal passes share one kernel."""
    found = None if result.only_once else pieces(result.expression, _OUTPUTS_EACH)
    if found is None:
        return [elementwise.launch(result, zeros=0)]
    parts = (
        replace(
            result.into(*result.outs[start : start + _OUTPUTS_EACH]),
            expression=piece.expression,
            stored=tuple(result.stored[i] for i in piece.accs or [0]),  # which gives it its types
            operands=tuple(result.operands[i] for i in piece.arrays),
            number_slots=tuple(result.number_slots[i] for i in piece.numbers),
        )
        for start, piece in zip(count(0, _OUTPUTS_EACH), found, strict=False)
    )
    return [elementwise.launch(part, zeros=0) for part in parts]
