"""The kernel for products that use each element only a few times: dot products, a matrix times a vector,
outer products, and a few rows and columns with a long K.

Such a product waits for memory, so its operands go straight from there into registers. A thread owns a small
tile of the result. Several threads, the tile's *lanes*, may share it and take the steps of K in turn.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch
from gemmsmith.core.problem import Problem
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.epilogue.edges import store_together
from gemmsmith.kernels.epilogue.output import Arrays, Cursor, Output
from gemmsmith.kernels.grids.dense import span_arguments, span_of
from gemmsmith.kernels.operands.strided import Operand, Window, operand_arguments, planes_of
from gemmsmith.kernels.runs import load_run
from gemmsmith.kernels.schedulers.tile_order import Place, RasterOrder
from gemmsmith.kernels.simt.lane_sums import MOST_TASKS, THREADS, Lanes
from gemmsmith.kernels.simt.thread_tile import Accumulators, Reading, Rows, ThreadTile
from gemmsmith.lang import I32, I64, Arguments, DType, Index, Program, Value, loop, when
from gemmsmith.lang.deferred import program_of


class Sharing(NamedTuple):
    """How threads share an element's K. With the length of a step, this decides the order of its sum."""

    span: int  # of K, for each tile
    lanes: int = 1
    are_lanes_adjacent: bool = True


@dataclass(frozen=True)
class Thin:
    """A thread's columns come in runs, which lie evenly across the result.

    Neighbouring threads take neighbouring runs, so a warp that stores one run each fills whole sectors.
    """

    block_m: int  # of a thread's tile
    block_n: int
    run: int
    step_k: int  # how much of K one step takes
    unroll: int  # steps whose loads are in flight together
    blocks_per_multiprocessor: int

    def launch(self, problem: Problem, sharing: Sharing, band: int) -> Launch:
        """Tiles are numbered across a band of `band` columns, and then down."""
        tile = ThreadTile.of(problem, self.block_m, self.block_n, self.step_k, self.run)
        output = Output.of(problem.result, reads=self.run, writes=self.run)
        index_dtype = _index_dtype(problem, sharing.lanes * self.step_k * self.unroll)
        settings = self.run, index_dtype, self.unroll, problem.k % self.step_k != 0
        program = _program(gemm, self.blocks_per_multiprocessor, tile, output, *settings)
        blocks, arguments = _grid(problem, tile, sharing, band)
        return Launch(program, blocks, arguments)


def stand_in(problem: Problem, sharing: Sharing, step_k: int) -> Launch | None:
    """Return a launch that adds in the same order, and whose kernel takes any sizes and strides."""
    if problem.a.batches * problem.m * problem.n > MOST_TASKS:
        return None
    a, b = (Reading(x.dtype, None, 1, 1) for x in (problem.a, problem.b))
    tile = ThreadTile.of(problem, 1, 1, 1)._replace(a=a, b=b)
    program = _program(gemm_by_elements, 1, tile, Output.of(problem.result, reads=1, writes=1))
    blocks, arguments = _grid(problem, tile, sharing, THREADS)
    return Launch(program, blocks, arguments | {"step_k": step_k})


def _index_dtype(problem: Problem, overshoot: int) -> DType:
    """Narrow indices take half the instructions. A masked load's may pass the end of K by `overshoot`."""
    for x in (problem.a, problem.b.transposed()):
        sizes = *x.shape[:-1], x.cols + overshoot
        reach = sum(size * abs(step) for size, step in zip(sizes, x.strides, strict=True))
        if reach * planes_of(x.dtype) >= 2**31:
            return I64
    return I32


def _grid(problem: Problem, tile: ThreadTile, sharing: Sharing, band: int) -> tuple[int, dict[str, Argument]]:
    down, across = ceil_div(problem.m, tile.height), ceil_div(problem.n, tile.width)
    blocks, of_lanes = Lanes.grid(
        problem.a.batches * down * across, sharing.lanes, sharing.are_lanes_adjacent
    )
    return blocks, {
        **Output.arguments(problem.result),
        **RasterOrder.arguments(across, down, band),
        **operand_arguments(problem),
        **of_lanes,
        "tiles_across": across,
        **span_arguments(problem, sharing.span),
    }


def _program(kernel: Callable[..., None], blocks: int, tile: ThreadTile, *settings: Any) -> Program:
    name = f"thin_{tile.a.dtype.name}_{tile.height}x{tile.width}"
    return program_of(kernel, tile, *settings, name=name, threads=THREADS, blocks_per_sm=blocks)


class _Thread:
    """A thread's tile, and its share of the tile's part of K. That is empty in a thread with no tile."""

    def __init__(
        self, tile: ThreadTile, output: Output, run: int, index_dtype: DType, args: Arguments
    ) -> None:
        self.tile, self.run, self.index_dtype = tile, run, index_dtype
        self.lanes, arrays = Lanes(args), Arrays(output, args)
        batch, col, row = RasterOrder(args, arrays.batch, run, tile.height).corner(self.lanes.task)
        batch, row, col = list(map(lang.opaque, batch)), lang.opaque(row), lang.opaque(col)
        first, length = span_of(batch, args)
        stop = first + lang.where(self.lanes.has_task, length, 0)
        self.window = Window(arrays, Place(batch, row, col), arrays.rows, arrays.cols, first, stop)
        across = args.scalar("tiles_across", I32)
        self.firsts = range(0, tile.width, run)
        self.cols = [col + across * i for i in self.firsts]  # where the runs start
        self.a = self._rows("a", tile.a, [row], tile.height, arrays.rows, args)
        self.b = self._rows("b", tile.b, self.cols, run, arrays.cols, args)
        self.acc = Accumulators(tile)
        lang.wait_for_previous_kernel()
        lang.allow_next_kernel()

    def _rows(
        self, name: str, reading: Reading, tops: list[Value], count: int, edge: Value, args: Arguments
    ) -> Rows:
        source = Operand(name, reading.real_dtype, args, self.window, unit=reading.unit)
        read, along = partial(load_run, source.data), source.along.to(self.index_dtype)
        return Rows(reading, read, lambda row: source.index(row, 0).to(along.dtype), along, tops, count, edge)

    def whole_steps(self, step_k: Index) -> tuple[Value, Value, Value]:
        """Return where the whole steps end, how far before that this thread's start, and its stride.

        A loop counts up to zero from below, since a K near 2 ** 31 would overflow a count from the start.
        """
        stop = self.window.stop - self._left_over(step_k)
        return stop, self.window.first - stop + self.lanes.own * step_k, self.lanes.count * step_k

    def _left_over(self, step_k: Index) -> Value:
        return (self.window.stop - self.window.first) % step_k

    def add_rest(self, step_k: Index) -> None:
        """Add the terms after the last whole step."""
        count = self._left_over(step_k)
        for i in loop(self.lanes.own, count, self.lanes.count, unroll=1):
            self.acc.add_steps(self.a, self.b, [(self.window.stop - count + i, True)], 1)

    def store(self) -> None:
        self.lanes.add([[x for element in row for x in element] for row in self.acc.rows])
        with when(self.lanes.leads):
            cursors = [Cursor(self.window.arrays, self.window.corner._replace(col=x)) for x in self.cols]
            for y in range(self.tile.height):
                runs = [[x[i : i + self.run] for x in self.acc.runs(y)] for i in self.firsts]
                store_together([(x, x.finish(run, y), y, 0) for x, run in zip(cursors, runs, strict=True)])


def gemm(
    tile: ThreadTile,
    output: Output,
    run: int,
    index_dtype: DType,
    unroll: int,
    is_k_ragged: bool,
    args: Arguments,
) -> None:
    thread = _Thread(tile, output, run, index_dtype, args)
    stop, first, apart = thread.whole_steps(tile.step_k)
    for before in loop(first, 0, apart * unroll, unroll=1):
        offsets = [before + apart * i for i in range(unroll)]
        steps = [(lang.opaque(stop + x), x < 0 if i else True) for i, x in enumerate(offsets)]
        thread.acc.add_steps(thread.a, thread.b, steps, tile.step_k)
    if is_k_ragged:
        thread.add_rest(tile.step_k)
    thread.store()


def gemm_by_elements(tile: ThreadTile, output: Output, args: Arguments) -> None:
    """The stand-in, which takes the length of a step as an argument."""
    thread, step_k = _Thread(tile, output, 1, I64, args), args.scalar("step_k", I32)
    stop, first, apart = thread.whole_steps(step_k)
    for before in loop(first, 0, apart, unroll=1):
        for k in loop(stop + before, stop + before + step_k, unroll=1):
            thread.acc.add_steps(thread.a, thread.b, [(k, True)], 1)
    thread.add_rest(step_k)
    thread.store()
