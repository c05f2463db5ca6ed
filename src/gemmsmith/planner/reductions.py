"""The launches of an epilogue's reductions: in the product's kernel where it can, and else in a pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import Matrix, Problem, Reducing
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.epilogue import reducing_pass
from gemmsmith.kernels.epilogue.monoids import monoid_of
from gemmsmith.kernels.epilogue.tile_reduction import ROWS, WarpLayout
from gemmsmith.lang import DType
from gemmsmith.planner.launches import Launches

# These can reduce their tiles.
KERNELS = "persistent", "ping_pong", "stream_k", "mma", "mma_f64", "portable"

T = TypeVar("T")


def depend_on_tiles(problem: Problem) -> bool:
    """Return whether `batch_invariant` rules out fusing. A tile's width decides the order of a sum."""
    sums = ("sum", "mean", "logsumexp")
    return problem.batch_invariant and any(
        x.kind in sums and x.dtype.kind == "f" for x in problem.result.reductions
    )


def add_fused(
    launches: Launches,
    problem: Problem,
    layout: WarpLayout,
    launch_of: Callable[[Problem], Launch],
) -> Launch:
    """Add a product whose warps each leave a partial state for their lines, and the passes that follow.

    A line has a state for each warp along it. If that is one warp, it writes the result, and no pass follows.
    Another tile would add in another order, so no kernel can stand in for this one.
    """
    result, reductions = problem.result, []
    for reducing, out in _with_outs(problem):
        count = ceil_div(out.cols, layout.side(reducing.axis))
        states = _states(launches, reducing, out, count) if count > 1 else [out.viewed((*out.shape[:-1], 1))]
        reducing = reducing._replace(final_dtypes=() if count > 1 else (out.dtype,))
        reductions.append(reducing._replace(partials=tuple([_by_rows(x, reducing) for x in states])))
    result = replace(result, reductions=tuple(reductions))
    launch = launch_of(problem.with_matrices(problem.a, problem.bs, result))
    launches.add(launch, "the product, its epilogue, and the reductions of each tile")
    unfinished = [
        (x, out) for x, (_, out) in zip(reductions, _with_outs(problem), strict=True) if not x.final_dtypes
    ]
    start = len(launches.launches)
    for reducing, out in unfinished:
        add_passes(
            launches, reducing, [_by_rows(x, reducing) for x in reducing.partials], out, are_states=True
        )
    if len(unfinished) == 2:
        launches.join_pair(start)
    return launch


def scratch_for_values(launches: Launches, problem: Problem, dtype: DType) -> Matrix:
    """Return a row-major buffer of the product's shape."""
    out = problem.result.out
    return launches.scratch_like(out.viewed(out.shape, (*out.strides[:-2], out.cols, 1)), dtype)


def add_unfused(launches: Launches, problem: Problem, add_product: Callable[[Problem], T]) -> T:
    """Add a product that stores the values in scratch memory, and the passes that reduce them."""
    result = problem.result
    values = [scratch_for_values(launches, problem, x.value_dtype) for x in result.reductions]
    storing = replace(result.into(*result.whole_outs, *values), reductions=())
    found = add_product(problem.with_matrices(problem.a, problem.bs, storing))
    for x, (reducing, out) in zip(values, _with_outs(problem), strict=True):
        add_passes(
            launches,
            reducing,
            [_by_rows(x, reducing)],
            out,
            are_states=False,
            is_invariant=problem.batch_invariant,
        )
    return found


def _by_rows(x: Matrix, reducing: Reducing) -> Matrix:
    """Return the matrix or its transpose, so that each row is reduced. Applied again, it undoes itself."""
    return x if reducing.axis == ROWS else x.transposed()


def _with_outs(problem: Problem) -> list[tuple[Reducing, Matrix]]:
    reductions = problem.result.reductions
    return [
        (x, _by_rows(out, x))
        for x, out in zip(reductions, problem.result.outs[-len(reductions) :], strict=True)
    ]


def _states(
    launches: Launches, reducing: Reducing, out: Matrix, count: int, by_columns: bool = True
) -> list[Matrix]:
    """Return scratch memory for `count` states of each row."""
    strides = (1, out.rows + 1) if by_columns else (count, 1)
    like = out.viewed((*out.shape[:-1], count), (*out.strides[:-2], *strides))
    return [launches.scratch_like(like, dtype) for dtype in monoid_of(reducing).fields]


def add_passes(
    launches: Launches,
    reducing: Reducing,
    sources: Sequence[Matrix],
    out: Matrix,
    *,
    are_states: bool,
    is_invariant: bool = False,
) -> None:
    """Reduce each row of `sources` into `out`, which has the shape of the values and the stride 0 across."""
    count, purpose = out.cols, f"the {reducing.kind} of each {'row' if reducing.axis == ROWS else 'column'}"
    span_of = partial(reducing_pass.span_of, for_any_rows=is_invariant)
    while (spans := ceil_div(sources[0].cols, span := span_of(sources[0]))) > 1:
        states = _states(launches, reducing, out, spans, sources[0].is_column_major)
        launch = reducing_pass.launch(reducing, sources, states, count, span, reads_states=are_states)
        launches.add(launch, f"{purpose}, in {spans:,} parts")
        sources, are_states = states, True
    target = out.viewed((*out.shape[:-1], 1))
    launches.add(
        reducing_pass.launch(reducing, sources, [target], count, span, reads_states=are_states), purpose
    )
