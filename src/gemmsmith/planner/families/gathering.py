"""Whether a tensor-core kernel gathers A's rows as it loads them. Otherwise they are copied first."""

from __future__ import annotations

from dataclasses import replace

from gemmsmith.core.gathers import row_gather
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Indexing, Matrix, Problem
from gemmsmith.kernels.operands.gather import can_gather
from gemmsmith.lang import I32
from gemmsmith.planner.launches import Launches


def gathers(problem: Problem, pins: Params) -> bool:
    return not (pins.pack or problem.transforms[0]) and can_gather(problem.a)


def copy_of_rows(launches: Launches, a: Matrix) -> Matrix:
    """Return a copy of a matrix of bytes that a kernel could have gathered. It is copied as words."""
    assert isinstance(a.indexing, Indexing)
    data, packed = a.indexing.data, launches.scratch_rows(replace(a, indexing=None))
    words = data._replace(dtype=I32, shape=(data.shape[0], a.cols // 4), strides=(data.strides[0] // 4, 1))
    shape = (*a.shape[:-1], a.cols // 4)
    source = replace(a, dtype=I32, shape=shape, indexing=a.indexing._replace(data=words))
    target = replace(packed, dtype=I32, shape=shape, strides=(*(x // 4 for x in packed.strides[:-1]), 1))
    launches.copy(source, target, "gather the tokens, which would slow the fp8 kernel by more")
    return packed


def as_if_strided(problem: Problem) -> Problem:
    """Return the problem with a strided A in place of the gathered one, to plan and never to run."""
    a, found = problem.a, row_gather(problem.a)
    assert found
    strides = (*a.strides[:-2], found.source.strides[-2] or a.cols, 1)
    return problem.with_matrices(found.source.viewed(a.shape, strides), problem.bs)
