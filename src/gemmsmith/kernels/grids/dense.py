"""The grid of a dense product: a block for each tile and part of K.

Where K is split, the problem's first batch axis counts the parts, and `out` holds each part's sums.
"""

from __future__ import annotations

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch
from gemmsmith.core.problem import Problem
from gemmsmith.kernels.epilogue.output import Arrays, Output
from gemmsmith.kernels.grids.parts import Tile
from gemmsmith.kernels.operands.strided import Window, operand_arguments
from gemmsmith.kernels.schedulers.tile_order import RasterOrder, Tiles
from gemmsmith.lang import I32, Arguments, Program, Value


def span_arguments(problem: Problem, span: int) -> dict[str, Argument]:
    return {"span": span, "part_step": span if span < problem.k else 0}


def span_of(batch: list[Value], args: Arguments) -> tuple[Value, Value]:
    """Return the start and the length of the part of K that these batch indices stand for."""
    first = batch[0] * args.scalar("part_step", I32)
    return first, lang.minimum(args.scalar("span", I32), args.scalar("k", I32) - first)


def grid(args: Arguments, output: Output, tile: Tile) -> Window:
    arrays = Arrays(output, args)
    order = RasterOrder(args, arrays.batch, tile.block_m, tile.block_n, output.triangle)
    corner = order.corner(lang.block_index())
    first, length = span_of(corner.batch, args)
    stop = first + length
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    return Window(arrays, corner, arrays.rows, arrays.cols, first, stop)


def launch(
    program: Program, kernel: Tile, problem: Problem, span: int, group: int, **more: Argument
) -> Launch:
    tiles = Tiles(problem.m, problem.n, kernel.block_m, kernel.block_n, problem.result.triangle)
    arguments = {
        **Output.arguments(problem.result),
        **tiles.arguments(group),
        **operand_arguments(problem),
        **span_arguments(problem, span),
    }
    return Launch(program, problem.a.batches * tiles.count, arguments | more)
