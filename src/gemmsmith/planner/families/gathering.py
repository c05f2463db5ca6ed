"""Whether a tensor-core kernel gathers A's rows as it loads them. Otherwise they are copied first."""

from __future__ import annotations

from gemmsmith.core.gathers import row_gather
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.kernels.operands.gather import can_gather


def gathers(problem: Problem, pins: Params) -> bool:
    return not (pins.pack or problem.transforms[0]) and can_gather(problem.a)


def as_if_strided(problem: Problem) -> Problem:
    """Return the problem with a strided A in place of the gathered one, to plan and never to run."""
    a, found = problem.a, row_gather(problem.a)
    assert found
    strides = (*a.strides[:-2], found.source.strides[-2] or a.cols, 1)
    return problem.with_matrices(found.source.viewed(a.shape, strides), problem.bs)
