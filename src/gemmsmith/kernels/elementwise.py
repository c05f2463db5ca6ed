"""An epilogue with no product before it: `acc` is zero, or the sum of the parts that another kernel left.

With the epilogue `COPY` this is `pack`, which gives any array the layout that another kernel needs.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.components.expression import record
from gemmsmith.components.operators import working_dtype
from gemmsmith.components.problem import Matrix, Result
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.division import Divisor
from gemmsmith.kernels.output import Arrays, Cursor, Output
from gemmsmith.kernels.tile_order import Place
from gemmsmith.lang import I32, I64, Arguments, Program, Registers, Value

COPY = record(lambda acc, source: source, extra=1).expression

THREADS = 256
RUN = 4  # neighbours in a row that one thread takes
ROWS = 4  # that one thread takes


def launch(result: Result, parts: Matrix | None = None) -> Launch:
    """The first axis of `parts` counts them."""
    if parts:
        first = replace(parts, shape=parts.shape[1:], strides=parts.strides[1:])
        result = replace(result, operands=(*result.operands, first))
    if result.out.runs_down:
        result = result.transposed()
    out = result.out
    width_bits = (min(ceil_div(out.cols, RUN), THREADS) - 1).bit_length()
    across, down = ceil_div(out.cols, RUN << width_bits), ceil_div(out.rows, ROWS * (THREADS >> width_bits))
    grid = Divisor.arguments("blocks_across", across) | Divisor.arguments("blocks_down", down)
    grid["width_bits"] = width_bits
    if parts:
        grid |= {
            "parts": parts.shape[0],
            "part_stride": parts.strides[0],
            f"x{len(result.operands) - 1}": parts.region,
        }
    output = Output.of(result, reads=RUN, writes=RUN)
    arguments = {**output.arguments(result), **grid}
    return Launch(_program(output, bool(parts)), out.batches * down * across, arguments)


@cache
def _program(output: Output, adds_parts: bool) -> Program:
    name = "add_parts" if adds_parts else "pack" if output.expression == COPY else "elementwise"
    return lang.trace(lambda args: elementwise(output, adds_parts, args), name, threads=THREADS)


def elementwise(output: Output, adds_parts: bool, args: Arguments) -> None:
    arrays = Arrays(output, args)
    width_bits = args.scalar("width_bits", I32)  # 2 ** width_bits threads lie side by side
    band, across = Divisor.declare(args, "blocks_across").divide(lang.block_index())
    batch, down = Divisor.declare(args, "blocks_down").divide(band)
    thread = lang.thread_index()
    row = (down * (THREADS >> width_bits) + (thread >> width_bits)) * ROWS
    col = ((across << width_bits) + (thread & (1 << width_bits) - 1)) * RUN
    cursor = Cursor(arrays, Place(arrays.batch.indices(batch), row, col))
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    sums = _sums(cursor, args) if adds_parts else [[lang.lift(0, output.acc_dtype)] * RUN] * ROWS
    runs = [cursor.finish(run, i) for i, run in enumerate(sums)]  # every load before any store
    for i, run in enumerate(runs):
        cursor.store(run, i)


def _sums(cursor: Cursor, args: Arguments) -> list[list[Value]]:
    source, stride = cursor.arrays.operands[-1], args.scalar("part_stride", I64)
    dtype = working_dtype(source.access.dtype)
    sums = [Registers.filled(RUN, 0, dtype) for _ in range(ROWS)]
    for part in lang.loop(0, args.scalar("parts", I32), unroll=4):
        for down, run in enumerate(sums):
            for i, value in enumerate(cursor.load(source, down, 0, RUN, stride * part)):
                run[i] = run[i] + value.to(dtype)
    return [list(run) for run in sums]
