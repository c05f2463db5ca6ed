"""`precision="split"` for float32: three products of fp16 on the tensor cores, wherever that is faster."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Region
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.expression.rewrites import with_scaled_accumulators
from gemmsmith.kernels import round_up
from gemmsmith.kernels.copies import halves
from gemmsmith.lang import F16, F32, I32
from gemmsmith.planner.costs import copies
from gemmsmith.planner.launches import Launches

_MARGIN = 1.15  # by which the fast way must seem to win, since the cost models err
_CHECKED_ROW_US = 1e-4
_LAUNCHING_US = 30  # The host takes this long for both ways' launches, so an eager call can't be quicker.


def obstacle(problem: Problem) -> str | None:
    return f"for a K below {halves.LEAST_K}" if problem.k < halves.LEAST_K else None


def is_faster(problem: Problem, device: Device, time_of: Callable[[Problem], float]) -> bool:
    fast, _ = in_halves(trial := Launches(problem), problem)
    rows = problem.m * problem.a.batches + problem.n * problem.b.batches
    # Beside the copies and the product there are two more launches: the check, and the skipped plain way.
    time_us = copies.passes_us(trial.copies, [time_of(fast), rows * _CHECKED_ROW_US, 0.0], device)
    return max(_MARGIN * time_us, _LAUNCHING_US) < time_of(problem) < math.inf


def in_halves(launches: Launches, problem: Problem) -> tuple[Problem, Region]:
    """Add the copies and the check. Return the product of the copies, and the flag that allows it."""
    start, result, flag = len(launches.launches), problem.result, launches.scratch_flag()
    a, of_a, a_margins = _halves_of(launches, problem.a, "a")
    bs, of_bs, margins = zip(*(_halves_of(launches, x.transposed(), "b") for x in problem.bs), strict=True)
    launches.join_pair(start)
    launches.add(halves.check_launch([a_margins, *margins], problem.k, flag), "check the halves' accuracy")
    scales = [x.viewed(result.out.shape) for x in (of_a, *(y.transposed() for y in of_bs))]
    expression = with_scaled_accumulators(result.expression, len(result.operands))
    result = replace(result, expression=expression, operands=(*result.operands, *scales))
    fast = problem.with_matrices(a, [x.transposed() for x in bs], result)
    return replace(fast, precision="halves"), flag


def _halves_of(launches: Launches, x: Matrix, name: str) -> tuple[Matrix, Matrix, Region]:
    """Return the halves, the rows' scales as a column, and their margins. `x` has K as its last axis."""
    source, packed_k = x.distinct_matrices(), halves.padded_k(x.cols)
    batch, along_k = source.shape[:-2], not x.is_column_major or x.rows < 32 * halves.RUN
    shape = (x.rows, packed_k) if along_k else (packed_k, round_up(x.rows, halves.RUN))
    packed = launches.scratch_rows(Matrix(0, F16, (*batch, *shape), (0,) * len(x.shape)))
    packed = packed if along_k else packed.transposed()  # it keeps x's orientation, to copy whole lines
    scales, margins = (launches.scratch_vector(source.batches * x.rows, dtype) for dtype in (F32, I32))
    launches.copies.append((packed.distinct_bytes, False))
    launches.add(halves.launch(source, packed, scales, margins), f"split {name} into two halves of fp16")
    steps = [math.prod(source.shape[axis + 1 : -1]) for axis in range(len(batch) + 1)]
    column = Matrix(scales.slot, F32, (*batch, x.rows, 1), (*steps, 0))
    return packed.viewed((*x.shape[:-1], packed_k)), column, margins
