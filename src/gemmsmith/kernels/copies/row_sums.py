"""The kernel whose every row is a weighted sum of a few rows of B, added in a fixed order.

It combines the experts' rows into tokens, and it adds up the gradients of rows that were gathered. A thread
has one run of one row of the result, so no two threads add to the same element. A warp lies within one
row, and its lanes each look up one term for all of them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.core.indexed import Indexed
from gemmsmith.core.problem import VECTOR_BYTES, Problem
from gemmsmith.formats.row_sums import Routing, RowSums
from gemmsmith.kernels.epilogue import access
from gemmsmith.kernels.epilogue.access import Access
from gemmsmith.kernels.epilogue.elementwise import THREADS, spread, thread_cursor
from gemmsmith.kernels.epilogue.output import Output
from gemmsmith.lang import F32, I32, Arguments, DType, Index, Registers, Value, Var, loop, where
from gemmsmith.lang.deferred import program_of

_AT_ONCE = 8  # rows of B that a thread loads before it adds any
_WIDEST_WARP = 64


class _Terms(NamedTuple):
    """The terms of one row of the result."""

    first: Index
    stop: Index
    # It takes a term's number and whether there is such a term, and gives its row of B and its weight.
    find: Callable[[Value, Value], tuple[Value, Value]]


def _of_routing(arrays: list[Indexed], row: Value, *, is_transposed: bool) -> _Terms:
    weights, rows, choices = arrays
    top = weights.shape[1].to(I32)
    if is_transposed:
        choice = choices.load((row,))
        token = choice // top
        return _Terms(0, 1, lambda _, inside: (token, weights.load((token, choice % top), inside)))
    return _Terms(0, top, lambda i, inside: (rows.load((row, i), inside), weights.load((row, i), inside)))


def _of_selection(arrays: list[Indexed], row: Value, *, is_transposed: bool) -> _Terms:
    _, index, rising, places = arrays
    if not is_transposed:
        return _Terms(0, 1, lambda _, inside: (index.load((row,), inside), lang.lift(1.0)))
    # Two binary searches count the indices that are below this row, and those that are below the next.
    counts = Var(0), Var(0)
    size = rising.shape[0].to(I32)
    longest = lang.minimum((size.to(F32).view(I32) >> 23) - 127, 30)  # the logarithm of the first step
    for turn in loop(0, longest + 1, unroll=1):
        step = 1 << longest - turn
        for later, count in enumerate(counts):
            inside = step <= size - count
            is_below = inside & (rising.load((count + step - 1,), inside) < row + later)
            count.set(where(is_below, count + step, count))
    return _Terms(*counts, lambda i, inside: (places.load((i,), inside), lang.lift(1.0)))


def launch(problem: Problem) -> Launch:
    """B is strided."""
    assert problem.a.storage
    (form, arrays), b, result = problem.a.storage, problem.b, problem.result
    # A transpose's threads take long to find their terms, so each takes two vectors of them.
    run = min(8, VECTOR_BYTES // b.dtype.itemsize) * (2 if problem.a.is_transposed else 1)
    blocks, arguments = spread(result.out, max(problem.n, _WIDEST_WARP * run), run, rows=1)
    arguments |= Output.arguments(result) | access.arguments("b", b) | {"b_rows": b.rows}
    for i, x in enumerate(arrays):
        arguments |= Indexed.arguments(f"a{i}", x.region)
    output, described = Output.of(result, reads=run, writes=run), [(x.dtype, len(x.shape)) for x in arrays]
    settings = form, tuple(described), problem.a.is_transposed, Access.of(b, run), output, run
    return Launch(program_of(row_sums, *settings, name="row_sums", threads=THREADS), blocks, arguments)


def row_sums(
    form: RowSums,
    described: tuple[tuple[DType, int], ...],
    is_transposed: bool,
    of_b: Access,
    output: Output,
    run: int,
    args: Arguments,
) -> None:
    cursor, dtype = thread_cursor(output, run, args, rows=1), output.acc_dtype
    arrays = [Indexed(args, f"a{i}", *x) for i, x in enumerate(described)]
    b, b_rows = of_b.declare("b", args, cursor.arrays.batch), args.scalar("b_rows", I32)
    start = b.start(cursor.place._replace(row=lang.lift(0)))
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    terms_of = _of_routing if isinstance(form, Routing) else _of_selection
    first, stop, find = terms_of(arrays, cursor.place.row, is_transposed=is_transposed)
    at_once, sums = stop if isinstance(stop, int) else _AT_ONCE, Registers.filled(run, 0, dtype)
    for term in loop(first + 0, stop, at_once, unroll=1):
        own = term + lang.thread_index() % at_once
        row, weight = find(own, inside := (own < stop) & (cursor.rows_left > 0))
        inside &= (row >= 0) & (row < b_rows)
        row, weight = where(inside, row.to(I32), -1), where(inside, weight.to(dtype), 0)  # it may be NaN
        loaded = []
        for i in range(at_once):
            its_row = lang.shuffle(row, i)
            values = [
                x
                for at in range(0, run, of_b.vector)
                for x in b.load(start, its_row, at, (its_row >= 0) & (cursor.cols_left > at), of_b.vector)
            ]
            loaded.append((lang.shuffle(weight, i), values))
        for weight, values in loaded:
            for i, value in enumerate(values):
                sums[i] = lang.fma(weight, value.to(dtype), sums[i])
    cursor.store_each(cursor.finish([list(sums)]))
