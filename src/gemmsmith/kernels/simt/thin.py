"""The kernel for products that use each element only a few times: dot products, a matrix times a vector,
outer products, and a few rows and columns with a long K.

Such a product waits for memory, so its operands go straight from there into registers. A thread owns a small
tile of the result. Several threads, the tile's *lanes*, may share it and take the steps of K in turn.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, partial

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import Problem
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.epilogue.output import Arrays, Cursor, Output
from gemmsmith.kernels.operands.strided import Operand, Window
from gemmsmith.kernels.runs import load_run
from gemmsmith.kernels.schedulers.tile_order import Place, TileOrder
from gemmsmith.kernels.simt.lane_sums import THREADS, Lanes
from gemmsmith.kernels.simt.thread_tile import Accumulators, Reading, Rows, ThreadTile
from gemmsmith.lang import I32, Arguments, Program, Value, loop, when
from gemmsmith.lang.deferred import defer


@dataclass(frozen=True)
class Thin:
    height: int  # of a thread's tile
    width: int
    step_k: int  # how much of K one step takes
    unroll: int  # steps whose loads are in flight together
    blocks_per_multiprocessor: int

    def launch(self, problem: Problem, lanes: int, are_lanes_adjacent: bool, span: int, band: int) -> Launch:
        """Each tile takes `span` of K. Tiles are numbered across a band of `band` columns, and then down."""
        down, across = ceil_div(problem.m, self.height), ceil_div(problem.n, self.width)
        blocks, sharing = Lanes.grid(problem.a.batches * down * across, lanes, are_lanes_adjacent)
        arguments = {
            **Output.arguments(problem.result),
            **TileOrder.arguments(across, down, band),
            **Operand.arguments("a", problem.a),
            **Operand.arguments("b", problem.b.transposed()),
            "k": problem.k,
            "span": span,
            "part_step": span if span < problem.k else 0,
            **sharing,
        }
        tile = ThreadTile.of(problem, self.height, self.width, self.step_k)
        output = Output.of(problem.result, reads=self.width, writes=self.width)
        program = _program(self, tile, output, problem.k % self.step_k != 0)
        return Launch(program, blocks, arguments)


@cache
def _program(kernel: Thin, tile: ThreadTile, output: Output, is_k_ragged: bool) -> Program:
    return defer(
        partial(gemm, tile, kernel.unroll, output, is_k_ragged),
        f"thin_{tile.a.dtype.name}_{tile.height}x{tile.width}",
        threads=THREADS,
        blocks_per_multiprocessor=kernel.blocks_per_multiprocessor,
    )


def _window(args: Arguments, output: Output, tile: ThreadTile, lanes: Lanes) -> Window:
    """Return a thread's tile, and the tile's part of K. That is empty in a thread with no tile."""
    arrays = Arrays(output, args)
    batch, col, row = TileOrder(args, arrays.batch, tile.width, tile.height).corner(lanes.task)
    first = batch[0] * args.scalar("part_step", I32)
    length = lang.minimum(args.scalar("span", I32), args.scalar("k", I32) - first)
    stop = first + lang.where(lanes.has_task, length, 0)
    return Window(arrays, Place(batch, row, col), arrays.rows, arrays.cols, first, stop)


def gemm(tile: ThreadTile, unroll: int, output: Output, is_k_ragged: bool, args: Arguments) -> None:
    lanes = Lanes(args)
    window, step_k = _window(args, output, tile, lanes), tile.step_k
    a = _rows("a", tile.a, range(tile.height), window.corner.row, window.m, args, window)
    b = _rows("b", tile.b, range(tile.width), window.corner.col, window.n, args, window)
    sums = Accumulators(tile)
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()

    # The loop counts up to zero from below, since a K near 2 ** 31 would overflow a count from `first`.
    stop, apart = window.stop - window.stop % step_k, lanes.count * step_k
    for before in loop(window.first - stop + lanes.own * step_k, 0, apart * unroll, unroll=1):
        offsets = [before + apart * i for i in range(unroll)]
        sums.add_steps(a, b, [(stop + x, x < 0 if i else True) for i, x in enumerate(offsets)], step_k)
    if is_k_ragged:
        for extra in loop(
            lanes.own, lang.where(lanes.has_task, window.stop % step_k, 0), lanes.count, unroll=1
        ):
            sums.add_steps(a, b, [(stop + extra, True)], 1)

    lanes.add([[x for element in row for x in element] for row in sums.rows])
    with when(lanes.leads):
        cursor = Cursor(window.arrays, window.corner)
        for y in range(tile.height):
            cursor.store_each(cursor.finish(sums.runs(y), y), y)


def _rows(
    name: str, reading: Reading, rows: range, top: Value, edge: Value, args: Arguments, window: Window
) -> Rows:
    source = Operand(name, reading.real_dtype, args, window, unit=reading.unit)

    read = partial(load_run, source.data)
    return Rows(reading, read, lambda row: source.index(row, 0), source.along, rows, top, edge)
