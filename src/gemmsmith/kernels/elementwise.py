"""An epilogue with no product before it: `acc` is zero.

With the epilogue `COPY` this is `pack`, which gives any array the layout that another kernel needs.
"""

from __future__ import annotations

from functools import cache

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.components.expression import record
from gemmsmith.components.problem import Result
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.division import Divisor
from gemmsmith.kernels.output import Arrays, Cursor, Output
from gemmsmith.kernels.tile_order import Place
from gemmsmith.lang import I32, Arguments, Program

COPY = record(lambda acc, source: source, extra=1).expression

THREADS = 256
RUN = 4  # neighbours in a row that one thread takes
ROWS = 4  # that one thread takes


def launch(result: Result) -> Launch:
    if result.out.runs_down:
        result = result.transposed()
    out = result.out
    width_bits = (min(ceil_div(out.cols, RUN), THREADS) - 1).bit_length()
    across, down = ceil_div(out.cols, RUN << width_bits), ceil_div(out.rows, ROWS * (THREADS >> width_bits))
    grid = Divisor.arguments("blocks_across", across) | Divisor.arguments("blocks_down", down)
    grid["width_bits"] = width_bits
    output = Output.of(result, reads=RUN, writes=RUN)
    return Launch(_program(output), out.batches * down * across, {**output.arguments(result), **grid})


@cache
def _program(output: Output) -> Program:
    name = "pack" if output.expression == COPY else "elementwise"
    return lang.trace(lambda args: elementwise(output, args), name, threads=THREADS)


def elementwise(output: Output, args: Arguments) -> None:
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
    runs = [cursor.finish([lang.lift(0.0)] * RUN, i) for i in range(ROWS)]  # every load before any store
    for i, run in enumerate(runs):
        cursor.store(run, i)
