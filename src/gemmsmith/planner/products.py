"""Everything about a problem except M, and the tables that hold a product's choices for every M."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, lru_cache
from typing import Any, Generic, TypeVar

import numpy as np

from gemmsmith.core.gathers import row_gather
from gemmsmith.core.problem import ROW_STRIDE, Matrix, Problem, Result
from gemmsmith.kernels.batches import fits_tma
from gemmsmith.kernels.operands.gather import can_gather
from gemmsmith.lang.types import Array

REMEMBERED = 512  # products, and entries of each cache that is keyed by one

_FIRST_PAGE = 4096  # the largest M in it
_PAGE_POINTS = 128  # of each later page
_MOST_ENTRIES = 2048  # of a table

T = TypeVar("T")


class Product:
    """The problems that differ only in M and in their slots. It is compared by identity, which is quick.

    `problem` is any one of them, so nothing that is derived from it may depend on its M.
    """

    problem: Problem
    key: Hashable  # what they have in common
    is_planned = False

    @cached_property
    def may_be_a_layer(self) -> bool:
        """Whether only M is likely to change. In attention and a weight's gradient, N or K does."""
        x = self.problem
        is_batched = x.b.batches > 1 and any(x.b.strides[:-2]) and not x.format_family
        return not (is_batched or (x.a.is_column_major and x.m > 1))


_latest: tuple[Problem | None, Product] = None, Product()  # one plan asks several times about its problem


def product_of(problem: Problem) -> Product:
    global _latest
    known, product = _latest
    if known is problem:
        return product
    result, of_a = problem.result, problem.transforms[0]
    tall = [problem.a, result.out, *result.more_outs, *result.stored, *result.operands]
    if of_a:
        tall += [of_a.out, *of_a.operands]
    m, a_scales = problem.a.shape[-2], problem.scales[0]
    b = problem.b
    key = [
        b.dtype, b.shape, b.strides, b.alignment, b.indexing,
        problem.bs[1:], problem.sum_dtype, problem.precision, a_scales and a_scales.rows,
        problem.scales[1], of_a and _function(of_a), problem.transforms[1], _function(result),
        problem.operator, problem.swapped, problem.batch_invariant, problem.max_sms, min(m, 2),
    ]  # fmt: skip
    for x in tall:
        strides = x.strides
        is_plain = len(strides) == 3 and strides[0] == 0 and strides[2] == 1 and strides[1] != 1
        key += (
            x.dtype,
            x.shape[:-2],
            x.shape[-1],
            strides if is_plain else _layout(x),
            x.alignment,
            x.indexing and _indexing(x),
        )
    product = _interned(tuple(key))
    if not hasattr(product, "problem"):
        product.problem, product.key = problem, tuple(key)
    _latest = problem, product
    return product


def _layout(x: Matrix) -> Hashable:
    """Return all that a choice takes from strides which may grow with M."""
    strides = tuple([step if step in (0, 1) else -math.gcd(step, 128) for step in x.strides])
    grain = math.gcd(x.rows, 16) if x.strides[-2] == 1 else 0  # M then limits the width of a vector
    return strides, grain, x.is_column_major, fits_tma(x), fits_tma(x.transposed())


def _indexing(x: Matrix) -> Hashable:
    """A gathered matrix's index grows with M, and usually so does its source."""
    found = row_gather(x)
    return (found.index.dtype, found.source.strides, can_gather(x)) if found else x.indexing


def _function(x: Result) -> Hashable:
    counts = len(x.more_outs), len(x.stored), len(x.operands), x.reductions, x.symmetry, x.is_paired
    return x.expression.text, counts, x.in_place, x.acc_dtype, x.is_transposed, x.tile and x.tile.function


@lru_cache(maxsize=4 * REMEMBERED)  # a fused product has several, for the ways to run it
def _interned(key: Hashable) -> Product:
    return Product()


def with_rows(problem: Problem, m: int) -> Problem:
    """Return the problem with another M, to plan and never to run. A single row's stride is guessed."""

    def resized(x: Matrix, varies: bool = False) -> Matrix:
        down = x.strides[-2]
        if varies and problem.m == 1:
            down = ROW_STRIDE if row_gather(x) else down if x.indexing else x.shape[-1]
        return x.viewed((*x.shape[:-2], m, x.shape[-1]), (*x.strides[:-2], down, x.strides[-1]))

    result, (of_a, of_b) = problem.result, problem.transforms
    result = result.map(resized).into(*(resized(x, True) for x in result.outs))
    other = problem.with_matrices(resized(problem.a, True), problem.bs, result)
    other.transforms = of_a and of_a.map(resized), of_b
    return other


def bytes_at(matrices: Sequence[Matrix], ms: Any) -> Any:
    """Return the distinct bytes of matrices that have M rows, for each M in `ms`."""
    return sum(x.distinct_bytes // x.rows * ms if x.strides[-2] else x.distinct_bytes for x in matrices)


def _step(m: int) -> int:
    """Tiles are multiples of these, so up to 32,768 rows an M has the same tiles as its point of the grid."""
    return 1 if m <= 8 else 8 if m <= 512 else 16 if m <= 2**15 else 1 << (m - 1).bit_length() - 10


def grid_point(m: int) -> int:
    """Return the M at which `m` is priced. It is never less, so a kernel that suits it suits `m`."""
    step = _step(m)
    return -(-m // step) * step


FIRST_POINTS = sorted({grid_point(m) for m in (*range(2, 8), *range(8, _FIRST_PAGE + 1, 8))})


def _page(point: int) -> Sequence[int]:
    if point <= _FIRST_PAGE:
        return FIRST_POINTS
    step = _step(point)
    start = (point - 1) // (step * _PAGE_POINTS) * step * _PAGE_POINTS
    return range(start + step, start + step * _PAGE_POINTS + 1, step)


class Table(Generic[T]):
    """A product's choice for each point of the grid of Ms.

    The first `singles` look-ups in a page of the grid each price one point, since many products only ever
    have a few Ms. The next prices the whole page. An entry is the same either way.
    """

    def __init__(self, choose: Callable[[Array], Sequence[T]], singles: int = 1) -> None:
        self.choose, self.singles = choose, singles
        self.entries: dict[int, T] = {}
        self.misses = Counter[int]()  # by the first point of each page

    def __getitem__(self, m: int) -> T:
        point = grid_point(m)
        try:
            return self.entries[point]
        except KeyError:
            page = _page(point)
        points = page if self.misses[page[0]] >= self.singles and point > 1 else [point]
        self.misses[page[0]] += 1
        found = dict(zip(points, self.choose(np.array(points, float)), strict=True))
        self.entries = self.entries | found if len(self.entries) < _MOST_ENTRIES else found
        return found[point]
