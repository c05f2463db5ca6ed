"""A kernel that runs an epilogue alone. Its accumulators are zeros, or a split-K kernel's partial sums.

With the epilogue `COPY` it is the `pack` kernel, which gives any array the layout that another kernel needs.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache, partial

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch, Number
from gemmsmith.core.fragments import Fragment
from gemmsmith.core.operators import PLUS_TIMES, Operator, working_dtype
from gemmsmith.core.problem import Matrix, Result
from gemmsmith.expression import record
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.epilogue.output import Arrays, Cursor, Output, Runs
from gemmsmith.kernels.schedulers.tile_order import Place, place_row_by_row, row_by_row
from gemmsmith.lang import I32, I64, Arguments, Program, Registers, Value
from gemmsmith.lang.deferred import defer

COPY = record(lambda acc, source: source, extra=1).expression

THREADS = 256
ROWS, _RUN = 4, 4  # Each thread takes this many rows, and this many neighbours in each,
_LONG_RUN = 8  # or half as many rows and twice as many neighbours.
_FEW_PARTS, _FEW_ELEMENTS = 4, 2**15
_LOADED_BYTES = 384  # A thread loads this much of the partial sums before it adds any.


def operator_arguments(slots: Sequence[int]) -> dict[str, Argument]:
    return {f"operator_number_{i}": Number(slot) for i, slot in enumerate(slots)}


def launch(
    result: Result,
    parts: Sequence[Matrix] = (),
    zeros: int = 1,
    operator: Operator = PLUS_TIMES,
    operator_slots: Sequence[int] = (),
    *,
    any_size: bool = False,
) -> Launch:
    """Return the launch. The epilogue's first accumulators are the result's stored ones.

    Each matrix of `parts` gives one more, as the sum over its first axis. Without parts, the operator's zero
    follows `zeros` times. `any_size` chooses a kernel that gives the same bits, and doesn't depend on the
    result's size or the number of parts.
    """
    firsts = [x.viewed(x.shape[1:], x.strides[1:]) for x in parts]
    result = result.with_matrices(result.outs, (*result.operands, *firsts), result.stored)
    if result.out.is_column_major and not result.tile:
        result = result.transposed()
    # Many parts go with a small result, which needs every thread that it can have.
    many = (
        bool(parts) and parts[0].shape[0] > _FEW_PARTS and len(parts) * operator.cost <= 2 and not result.tile
    )
    out, run = result.out, _run(result)
    rows = ROWS * _RUN // run
    if many and not any_size:
        run, rows = 1 if out.batches * out.rows * out.cols <= _FEW_ELEMENTS else _RUN, 1
    width = max(out.cols, Fragment.WIDTH if result.tile else 1)
    blocks, grid = spread(out, width, run, rows)
    if parts:
        grid |= {"parts": parts[0].shape[0], "part_stride": parts[0].strides[0]}
        grid |= {f"x{i}": x.region for i, x in enumerate(parts, start=len(result.operands) - len(parts))}
        grid |= operator_arguments(operator_slots)
    output = Output.of(result, reads=run, writes=run)
    arguments = {**output.arguments(result), **grid}
    program = _program(output, run, rows, 0 if parts else zeros, len(parts), operator)
    return Launch(program, blocks, arguments)


def spread(out: Matrix, width: int, run: int, rows: int = ROWS) -> tuple[int, dict[str, Argument]]:
    """Return how many blocks cover `out`, and their arguments. A block spans up to `width` columns."""
    width_bits = (min(ceil_div(width, run), THREADS) - 1).bit_length()
    across, down = ceil_div(out.cols, run << width_bits), ceil_div(out.rows, rows * (THREADS >> width_bits))
    return out.batches * down * across, row_by_row(down, across) | {"width_bits": width_bits}


def _run(result: Result) -> int:
    """Choose long runs only if every access is then one vector. Scalar accesses would coalesce worse."""
    output = Output.of(result, reads=_LONG_RUN, writes=_LONG_RUN)
    accesses = (*output.outs, *output.stored, *output.operands)
    return _LONG_RUN if all(x.vector == _LONG_RUN or x.across == "same" for x in accesses) else _RUN


@cache
def _program(output: Output, run: int, rows: int, zeros: int, in_parts: int, operator: Operator) -> Program:
    name = "add_parts" if in_parts else "pack" if output.expression == COPY or not zeros else "elementwise"
    return defer(partial(elementwise, output, run, rows, zeros, in_parts, operator), name, threads=THREADS)


def thread_cursor(output: Output, run: int, args: Arguments, rows: int = ROWS) -> Cursor:
    """Return a cursor at the first of this thread's elements."""
    arrays = Arrays(output, args)
    width_bits = args.scalar("width_bits", I32)  # 2 ** width_bits threads lie side by side
    batch, down, across = place_row_by_row(args)
    thread = lang.thread_index()
    row = (down * (THREADS >> width_bits) + (thread >> width_bits)) * rows
    col = ((across << width_bits) + (thread & (1 << width_bits) - 1)) * run
    return Cursor(arrays, Place(arrays.batch.indices(batch), row, col))


def elementwise(
    output: Output, run: int, rows: int, zeros: int, in_parts: int, operator: Operator, args: Arguments
) -> None:
    cursor = thread_cursor(output, run, args, rows)
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    if in_parts:
        accs = _sums(cursor, run, rows, in_parts, operator, args)
    else:
        accs = [[[lang.lift(x, output.acc_dtype)] * run for x in operator.zeros] * zeros] * rows
    # Every load comes before any store, so they are in flight together, and a result may replace an input.
    for down, x in itertools.product(range(rows), cursor.arrays.inputs):
        cursor.run(x, down, 0, run)
    # A tile epilogue takes all the rows together. Otherwise, each row's store frees its registers.
    for downs in [range(rows)] if output.tile else [[i] for i in range(rows)]:
        runs = {(i, 0): cursor.finish(accs[i], i, count=run) for i in downs}
        cursor.finish_fragment(runs, [1, 2, 4][: (Fragment.WIDTH // run - 1).bit_length()])
        for place, values in runs.items():
            cursor.store_each(values, *place)


def _sums(cursor: Cursor, run: int, rows: int, count: int, operator: Operator, args: Arguments) -> list[Runs]:
    """Return each row's accumulators, by adding up the partial sums in the last `count` operands."""
    sources, stride = cursor.arrays.operands[-count:], args.scalar("part_stride", I64)
    dtype = working_dtype(sources[0].access.dtype) if operator.dtype is None else operator.dtype
    numbers, each = operator.declare(args), len(operator.zeros)
    sums = [[Registers.filled(run, x, dtype) for x in operator.zeros * (count // each)] for _ in range(rows)]
    parts = args.scalar("parts", I32)

    def load(part: Value) -> list[Runs]:
        return [[cursor.load(x, down, 0, run, stride * part) for x in sources] for down in range(rows)]

    def add(part: list[Runs]) -> None:
        for (row, loaded), first, i in itertools.product(
            zip(sums, part, strict=True), range(0, count, each), range(run)
        ):
            totals, later = row[first : first + each], [x[i].to(dtype) for x in loaded[first : first + each]]
            combined = operator.combined([x[i] for x in totals], later, numbers)
            for registers, value in zip(totals, combined, strict=True):
                registers[i] = value

    if rows > 1:
        for part in lang.loop(0, parts, unroll=4 if count * operator.cost <= 2 else 1):
            add(load(part))
    else:
        together = _LOADED_BYTES // (count * run * dtype.itemsize)
        for start in lang.loop(0, parts, together, unroll=1):
            ahead = [load(lang.minimum(start + i, parts - 1)) for i in range(together)]
            for i, loaded in enumerate(ahead):
                with lang.when(start + i < parts):
                    add(loaded)
    return [[list(totals) for totals in row] for row in sums]
