"""The kernel that reduces the rows of a product with a short K, such as the nearest centre in 3 dimensions.

A thread keeps a few whole rows of A in registers, with their running reductions, and walks along the columns
of B, which the block copies into shared memory. Where there are few rows, up to 32 *lanes* share each row and
take its columns in turn. With no K, it reduces an elementwise function of the epilogue's arrays.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.core.operators import working_dtype
from gemmsmith.core.problem import VECTOR_BYTES, Matrix, Problem
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.epilogue.output import Arrays, Cursor, Output
from gemmsmith.kernels.epilogue.tile_reduction import ROWS, RunningRows, TileReduction, WarpLayout
from gemmsmith.kernels.operands.strided import Operand, Window
from gemmsmith.kernels.runs import load_run, load_shared_run
from gemmsmith.kernels.schedulers.tile_order import Place, place_row_by_row, row_by_row
from gemmsmith.kernels.simt.thread_tile import widest_vector
from gemmsmith.lang import I32, Arguments, DType, Shared, Value, Var, lift, loop, otherwise, when
from gemmsmith.lang.deferred import program_of

THREADS = 128
RUN = 8  # columns that a thread takes together
MOST_LANES = THREADS // RUN  # Shared memory holds one column for each thread.
_LAYOUT = WarpLayout(1, RUN, ())


class _Side(NamedTuple):
    """How the rows of A, or of B's transpose, are loaded."""

    dtype: DType
    vector: int  # values of K in one load

    @classmethod
    def of(cls, x: Matrix) -> _Side:
        return cls(x.dtype, math.gcd(x.cols, widest_vector(x)) if x.cols else 1)


class _Kernel(NamedTuple):
    height: int  # a thread's rows
    k: int
    dtype: DType  # of the arithmetic
    a: _Side
    b: _Side
    output: Output


def launch(height: int, lanes: int, span: int, problem: Problem) -> Launch:
    """Each block reduces `span` columns of its rows."""
    down, across = ceil_div(problem.m, height * THREADS // lanes), ceil_div(problem.n, span)
    a, b, output = problem.a, problem.b.transposed(), Output.of(problem.result, reads=RUN, writes=1)
    arguments = {**Output.arguments(problem.result), **row_by_row(down, across)}
    arguments |= {"span": span, "lane_bits": lanes.bit_length() - 1}
    if problem.k:
        arguments |= Operand.arguments("a", a) | Operand.arguments("b", b)
    kernel = _Kernel(height, problem.k, working_dtype(problem.sum_dtype), _Side.of(a), _Side.of(b), output)
    name = f"short_k_{a.dtype.name}_{height}x{problem.k}"
    program = program_of(reduce_rows, kernel, name=name, threads=THREADS)
    return Launch(program, problem.a.batches * down * across, arguments)


def reduce_rows(kernel: _Kernel, args: Arguments) -> None:
    arrays, thread = Arrays(kernel.output, args), lang.thread_index()
    span, bits = args.scalar("span", I32), args.scalar("lane_bits", I32)
    matrix, down, part = place_row_by_row(args)
    lane, first = thread & (1 << bits) - 1, part * span
    # Neighbouring threads take neighbouring rows, so that their loads and stores coalesce.
    rows = [(down * kernel.height + i) * (THREADS >> bits) + (thread >> bits) for i in range(kernel.height)]
    corner, length = (
        Place(arrays.batch.indices(matrix), rows[0], first),
        lang.minimum(span, arrays.cols - first),
    )
    window = Window(arrays, corner, arrays.rows, arrays.cols, lift(0), lift(kernel.k))
    a, b = _Loader("a", kernel.a, kernel, args, window), _Loader("b", kernel.b, kernel, args, window)
    states = [RunningRows(kernel.output.reductions, (0,)) for _ in rows]
    columns = lang.shared(max(kernel.k, 1) * THREADS, kernel.dtype, align=VECTOR_BYTES)
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()

    a_rows = [a.row(row, row < arrays.rows) for row in rows]
    for start in loop(0, length, THREADS, unroll=1):
        if kernel.k:
            column = b.row(first + start + thread, thread < length - start)
            lang.sync_block()  # or these columns replace those that another thread has yet to read
            for k, value in enumerate(column):
                columns[k * THREADS + thread] = value
            lang.sync_block()
        for offset in loop(lane * RUN, lang.minimum(THREADS, length - start), RUN << bits, unroll=1):
            acc = _products(a_rows, columns + offset, kernel.dtype)
            places = [Place(corner.batch, row, first + start + offset) for row in rows]
            with when(length - start - offset >= RUN):
                _add_runs(arrays, places, acc, states, has_all_columns=True)
            with otherwise():
                _add_runs(arrays, places, acc, states, has_all_columns=False)
    _store(arrays, [Place(corner.batch, row, part) for row in rows], states, bits, lane == 0)


class _Loader:
    """Loads whole rows of A, or of B's transpose. With no K there is no operand."""

    def __init__(self, name: str, side: _Side, kernel: _Kernel, args: Arguments, window: Window) -> None:
        self.vector, self.k, self.dtype = side.vector, kernel.k, kernel.dtype
        if kernel.k:
            self.source = Operand(name, side.dtype, args, window, unit="along" if side.vector > 1 else None)

    def row(self, row: Value, is_inside: Value) -> list[Value]:
        starts = (self.source.index(row, k) for k in range(0, self.k, self.vector))
        return [
            x.to(self.dtype) for i in starts for x in load_run(self.source.data, i, self.vector, is_inside)
        ]


def _products(a_rows: Sequence[Sequence[Value]], columns: Shared, dtype: DType) -> list[list[Value]]:
    """Return each row's accumulators for a run of columns."""
    acc = [[lift(0, dtype)] * RUN for _ in a_rows]
    for k, a_column in enumerate(zip(*a_rows, strict=True)):
        b_row = load_shared_run(columns, k * THREADS, RUN)
        acc = [
            [lang.fma(x, y, z) for y, z in zip(b_row, run, strict=True)]
            for x, run in zip(a_column, acc, strict=True)
        ]
    return acc


def _add_runs(
    arrays: Arrays,
    places: Sequence[Place],
    acc: Sequence[Sequence[Value]],
    states: Sequence[RunningRows],
    *,
    has_all_columns: bool,
) -> None:
    """Apply the epilogue to a run of each row, and add its values to the row's states."""
    cursors = [Cursor(arrays, place) for place in places]
    for cursor, run, running in zip(cursors, acc, states, strict=True):
        if has_all_columns:
            cursor.cols_left = lift(RUN)  # which spares its loads their checks
        for x in arrays.inputs:
            if not x.access.varies_down:  # the rows share it
                cursor.supply(x, 0, 0, cursors[0].run(x, 0, 0, RUN))
        reduction = TileReduction(cursor, _LAYOUT, running, has_all_columns=has_all_columns)
        reduction.take({(0, 0): cursor.finish([run])})
        reduction.store(ROWS)


def _store(
    arrays: Arrays, places: Sequence[Place], states: Sequence[RunningRows], bits: Value, leads: Value
) -> None:
    """Combine the lanes' states of each row, and store them. A place's column is the number of the part."""
    found = [[[Var(x) for x in each[0].state()] for each in row.states] for row in states]
    for level in loop(0, bits, unroll=1):
        other = lang.thread_index() ^ 1 << level
        for row in found:
            for partials, state in zip(arrays.partials, row, strict=True):
                partials.monoid.combine_into(state, [lang.shuffle(x, other) for x in state])
    for place, row in zip(places, found, strict=True):
        for partials, state in zip(arrays.partials, row, strict=True):
            partials.store(place, 0, 0, leads & (place.row < arrays.rows), list(state))
