"""Give a Problem as few batch axes as its strides allow, which is the form that the planner takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gemmsmith.core.call import Call
from gemmsmith.core.checks import check
from gemmsmith.core.operators import PLUS_TIMES
from gemmsmith.core.problem import Matrix, Problem, Result
from gemmsmith.core.semirings import BOOLEAN
from gemmsmith.formats.layouts import MOST_ROWS


def problem_of(call: Call) -> Problem:
    """Check a call on real Views, and return its problem as the planner takes it."""
    spec, views, _ = call.flatten()
    return for_kernels(check(spec, [x._replace(slot=slot) for slot, x in enumerate(views)]).problem)


def for_kernels(problem: Problem) -> Problem:
    batches = problem.a.batches
    if max(problem.m, problem.n, problem.k, batches) > MOST_ROWS:
        raise ValueError(f"M, N, K and the number of batches can each be up to {MOST_ROWS:,} on a GPU")
    if problem.operator is PLUS_TIMES and problem.sum_dtype.kind == "b":  # as NumPy means it
        problem = replace(problem, operator=BOOLEAN.recorded().typed(problem.sum_dtype))
    if batches == 1:
        return problem
    problem = _join_batch_axes(problem)
    if problem.result.knows_position or problem.result.symmetry:  # these count rows within one matrix
        return problem
    problem = _batch_into_rows(problem)
    if problem.has_several_bs or problem.a.batches == 1:
        return problem
    return _batch_into_rows(problem.transposed()).transposed()


def _continues(x: Matrix, outer: int, inner: int) -> bool:
    """Return whether two axes of `x` can be walked as one."""
    return 1 in (x.shape[outer], x.shape[inner]) or x.strides[outer] == x.strides[inner] * x.shape[inner]


def _joined(x: Matrix, outer: int, inner: int) -> Matrix:
    """Return `x` with the axis `outer` moved into `inner`, and left with size 1."""
    shape, strides = list(x.shape), list(x.strides)
    if shape[inner] == 1:
        strides[inner] = strides[outer]
    shape[outer], shape[inner] = 1, shape[outer] * shape[inner]
    return replace(x, shape=tuple(shape), strides=tuple(strides))


def _joined_with_next(x: Matrix, axis: int) -> Matrix:
    x = _joined(x, axis, axis + 1)
    return replace(
        x, shape=x.shape[:axis] + x.shape[axis + 1 :], strides=x.strides[:axis] + x.strides[axis + 1 :]
    )


def _with_transform(operands: Sequence[Matrix], transform: Result | None) -> list[Matrix]:
    return [*operands, *(transform.operands if transform else ())]


def _tall_and_wide(problem: Problem) -> tuple[list[Matrix], list[Matrix]]:
    """Return the matrices that have M rows, and those that have K rows."""
    (of_a, of_b), result = problem.transforms, problem.result
    tall = _with_transform([problem.a, *result.outs, *result.operands], of_a)
    a_scales, b_scales = (x.matrices if x else () for x in problem.scales)
    return [*tall, *a_scales], [*_with_transform(problem.bs, of_b), *b_scales]


def _join_batch_axes(problem: Problem) -> Problem:
    for axis in reversed(range(len(problem.a.shape) - 3)):
        if all(_continues(x, axis, axis + 1) for matrices in _tall_and_wide(problem) for x in matrices):
            join = partial(_joined_with_next, axis=axis)
            problem = replace(problem.map_operands(join), result=problem.result.map(join))
    return problem


def _batch_into_rows(problem: Problem) -> Problem:
    """Many matrices times the same B are one tall matrix times B, which wastes less of each tile."""
    a, (of_a, of_b), (tall, wide) = problem.a, problem.transforms, _tall_and_wide(problem)
    a_scales, b_scales = problem.scales
    if (
        any(x.strides[-3] for x in wide)
        or any(x.storage for x in tall)
        or any(x.axis == -2 for x in problem.result.reductions)
        or a.shape[-3] * a.rows > MOST_ROWS
        or not all(_continues(x, -3, -2) for x in tall)
        or (of_a and of_a.knows_position)
        or (a_scales and a_scales.rows > 1 and any(a_scales.matrix.strides[-3:-1]))  # a block would straddle
    ):
        return problem

    def join(x: Matrix) -> Matrix:
        return _joined(x, -3, -2)

    def once(x: Matrix) -> Matrix:
        return replace(x, shape=(*x.shape[:-3], 1, x.rows, x.cols))

    bs = tuple(map(once, problem.bs))
    transforms = of_a and of_a.map(join), of_b and of_b.map(once)
    result = problem.result.map(join)
    scales = a_scales and a_scales.map(join), b_scales and b_scales.map(once)
    return replace(problem, a=join(a), bs=bs, transforms=transforms, result=result, scales=scales)
