"""The grid of a batch of products whose K runs over one group of tokens each."""

from __future__ import annotations

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.kernels.epilogue.output import Output
from gemmsmith.kernels.grids import dense
from gemmsmith.kernels.grids.parts import Tile, TiledKernel, program
from gemmsmith.kernels.operands.strided import Window
from gemmsmith.kernels.schedulers.groups import GroupBounds, Groups
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.lang import Arguments, DType, loop, when


def grid(args: Arguments, output: Output, tile: Tile, dtype: DType, threads: int) -> Window:
    """The block of an empty group writes its zeros here."""
    window = dense.grid(args, output, tile)
    bounds, (batch, row, col) = GroupBounds(args, dtype), window.corner
    bounds.move_to(batch[0])
    window.first, window.stop, window.has_tile = bounds.start, bounds.stop, bounds.start < bounds.stop
    with when(bounds.start == bounds.stop):
        for i in loop(lang.thread_index(), tile.block_m * tile.block_n, threads, unroll=1):
            y, x, out = row + i // tile.block_n, col + i % tile.block_n, window.arrays.out
            zero = lang.lift(0.0).to(output.out.dtype)
            out.store(out.start(Place(batch, y, x)), 0, 0, (y < window.m) & (x < window.n), zero)
    return window


def launch(kernel: TiledKernel, problem: Problem, offsets: Matrix, band: int) -> Launch:
    """The batch axis counts the groups, and K all the tokens."""
    body, more = kernel.body(problem)
    whole = program(body, "grouped_outer_", grid, offsets.dtype, body.threads)
    return dense.launch(
        whole, kernel, problem, problem.k, band, **more, **Groups.arguments(offsets, problem.k)
    )
