"""From arrays of any rank to a Problem with as few batch axes as their strides allow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from gemmsmith.components.expression import number_dtypes
from gemmsmith.components.problem import SCALE_BLOCK, Matrix, Problem, Result, Scales
from gemmsmith.engine.checks import Call, View

# Coordinates are 32-bit, and a tile may hang over the edge.
MOST_ROWS = 2**31 - 2**12


def problem_of(call: Call) -> Problem:
    """A launch's values are the addresses of a, b, the operands, the scales and out, then the numbers."""
    a, b, out = call.a, call.b, call.out
    has_rows, has_cols = len(a.shape) > 1, len(b.shape) > 1
    m, n, k = a.shape[-2] if has_rows else 1, b.shape[-1] if has_cols else 1, a.shape[-1]
    batch = (1, *out.shape[: len(out.shape) - has_rows - has_cols])
    if max(m, n, k, math.prod(batch)) > MOST_ROWS:
        raise ValueError(f"M, N, K and the number of batches can each be up to {MOST_ROWS:,} on a GPU")

    def matrix(slot: int, x: View, shape: tuple[int, ...], *, rows: bool, cols: bool) -> Matrix:
        strides = [0] * (len(shape) + 1) + [
            0 if size == 1 else s for size, s in zip(x.shape, x.strides, strict=True)
        ]
        across = strides.pop() if cols else 0
        down = strides.pop() if rows else 0
        return Matrix(slot, x.dtype, shape, (*strides[-len(batch) :], down, across), x.alignment)

    out_slot = len(call.inputs)
    matrices = [
        matrix(0, a, (*batch, m, k), rows=has_rows, cols=True),
        matrix(1, b, (*batch, k, n), rows=True, cols=has_cols),
        *(
            matrix(slot, x, (*batch, m, n), rows=has_rows, cols=has_cols)
            for slot, x in (*enumerate(call.operands, start=2), (out_slot, out))
        ),
    ]
    left, right, *operands, result = _join_batch_axes(matrices)
    numbers = len(number_dtypes(call.expression, call.acc_dtype, tuple(x.dtype for x in operands)))
    slots = tuple(range(out_slot + 1, out_slot + 1 + numbers))
    epilogue = Result(result, call.expression, tuple(operands), slots, acc_dtype=call.acc_dtype)
    problem = Problem(left, right, epilogue, call.sum_dtype, call.precision)
    if any(call.scales):  # they count rows within one matrix, so the batches stay apart

        def scales(x: View, slot: int, size: int, turn: int) -> Scales:
            shape, strides = (
                (*left.shape[:-2], *x.shape[::turn]),
                (0,) * (len(left.shape) - 2) + x.strides[::turn],
            )
            return Scales(
                Matrix(slot, x.dtype, shape, strides, x.alignment), 1 if shape[-2] == size else SCALE_BLOCK
            )

        of_a, of_b = call.scales
        return replace(
            problem,
            scales=(
                scales(of_a, 2 + len(operands), m, 1) if of_a else None,
                scales(of_b, out_slot - 1, n, -1) if of_b else None,
            ),
        )
    return _batch_into_rows(_batch_into_rows(problem).transposed()).transposed()


def _continues(x: Matrix, outer: int, inner: int) -> bool:
    """Whether two axes of `x` can be walked as one."""
    return 1 in (x.shape[outer], x.shape[inner]) or x.strides[outer] == x.strides[inner] * x.shape[inner]


def _joined(x: Matrix, outer: int, inner: int) -> Matrix:
    """`x` with the axis `outer` moved into `inner`, and left with size 1."""
    shape, strides = list(x.shape), list(x.strides)
    if shape[inner] == 1:
        strides[inner] = strides[outer]
    shape[outer], shape[inner] = 1, shape[outer] * shape[inner]
    return replace(x, shape=tuple(shape), strides=tuple(strides))


def _without(x: Matrix, axis: int) -> Matrix:
    return replace(
        x, shape=x.shape[:axis] + x.shape[axis + 1 :], strides=x.strides[:axis] + x.strides[axis + 1 :]
    )


def _join_batch_axes(matrices: Sequence[Matrix]) -> Sequence[Matrix]:
    for axis in reversed(range(len(matrices[0].shape) - 3)):
        if all(_continues(x, axis, axis + 1) for x in matrices):
            matrices = [_without(_joined(x, axis, axis + 1), axis) for x in matrices]
    return matrices


def _batch_into_rows(problem: Problem) -> Problem:
    """Many matrices times the same B are one tall matrix times B, which wastes less of each tile."""
    a, b, result = problem.a, problem.b, problem.result
    tall = (a, result.out, *result.operands)
    if b.strides[-3] or a.shape[-3] * a.rows > MOST_ROWS or not all(_continues(x, -3, -2) for x in tall):
        return problem
    b = replace(b, shape=(*b.shape[:-3], 1, b.rows, b.cols))
    return replace(problem, a=_joined(a, -3, -2), b=b, result=result.map(lambda x: _joined(x, -3, -2)))
