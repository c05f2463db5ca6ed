"""Cut a product whose result has unaligned rows into ones whose tiles TMA can store.

Every `period`-th row is out of line by the same amount. So those rows make a batch of their own, whose
columns start where its rows are aligned. Thin products do the columns and rows that this leaves out, and
some of the others again.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from gemmsmith.core.problem import VECTOR_BYTES, Matrix, Problem
from gemmsmith.kernels import round_up
from gemmsmith.kernels.batches import fits_tma
from gemmsmith.kernels.epilogue.store import store_mode_for

_FEWEST_COLUMNS = 256


def pieces(problem: Problem) -> list[Problem]:
    """Return the pieces with the main one last, or none if it can't be cut. TMA can read the operands."""
    result, grain = problem.result, VECTOR_BYTES // problem.result.out.dtype.itemsize
    shift = -result.out.strides[-2] % grain  # how many columns later each row's first aligned one is
    if not shift or result.reductions or result.symmetry:
        return []
    period = grain // math.gcd(shift, grain)
    is_free = not (
        result.only_once or result.knows_position or problem.batch_invariant or any(problem.scales)
    )
    if not (is_free and problem.m >= period and problem.n >= _FEWEST_COLUMNS):
        return []
    if problem.reads_through or not _can_read(problem):
        return []
    rows, spare_rows = divmod(problem.m, period)
    cols = (problem.n - (period - 1) * shift) // grain * grain
    main = _batches(problem, period, (1, shift), (rows, cols), period)
    if store_mode_for(main.result.outs) != "tma":
        return []
    width = round_up(problem.n - cols, 8)
    sides = _batches(problem, 2, (0, problem.n - width), (problem.m, width))
    ends = _batches(problem, 2, (problem.m - spare_rows, 0), (spare_rows, problem.n))
    found = [ends, sides, main] if spare_rows else [sides, main]
    return found if all(map(_can_read, found)) else []


def _can_read(problem: Problem) -> bool:
    """Return whether TMA can read the operands along K. A piece may need more layers than a map has."""
    return all(map(fits_tma, (problem.a, *(x.transposed() for x in problem.bs))))


def _batches(
    problem: Problem, count: int, step: tuple[int, int], size: tuple[int, int], spacing: int = 1
) -> Problem:
    """Return a batch of parts of the result, which start `step` apart and have rows `spacing` apart."""

    def cutting(by_rows: bool, by_cols: bool) -> Callable[[Matrix], Matrix]:
        def cut(x: Matrix) -> Matrix:
            *outer, down, across = x.strides
            shape = (*x.shape[:-2], count, size[0] if by_rows else x.rows, size[1] if by_cols else x.cols)
            distance = by_rows * step[0] * down + by_cols * step[1] * across
            strides = (*outer, distance, down * spacing if by_rows else down, across)
            first = int(x.shape[:-2] == (1,))
            return replace(x, shape=shape[first:], strides=strides[first:])

        return cut

    bs = tuple(map(cutting(False, True), problem.bs))
    a, result = cutting(True, False)(problem.a), problem.result.map(cutting(True, True))
    return replace(problem, a=a, bs=bs, result=result)
