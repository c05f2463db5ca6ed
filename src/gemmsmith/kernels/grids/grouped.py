"""The grid of a grouped product: a block for each tile that any offsets could make."""

from __future__ import annotations

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.epilogue.group_zeros import zero_the_rest
from gemmsmith.kernels.epilogue.output import Arrays, Output
from gemmsmith.kernels.grids.parts import Tile, TiledKernel, program
from gemmsmith.kernels.operands.strided import Window, operand_arguments
from gemmsmith.kernels.schedulers.groups import Groups, most_pieces
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.lang import I32, Arguments, DType, Var, when


def grid(args: Arguments, output: Output, tile: Tile, dtype: DType, threads: int) -> Window:
    """The group is the batch, along which only b moves. The result ends where the group does."""
    arrays, groups = Arrays(output, args), Groups(args, dtype, tile.block_m, tile.block_m)
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    number, found = lang.block_index(), [Var(0) for _ in range(4)]
    for before in groups.windows():
        with when((before <= number) & (number < groups.tiles)):
            for register, value in zip(found, groups.find(number), strict=True):
                register.set(value)
    zero_the_rest(arrays, groups.end, threads)
    group, start, stop, across = found
    has_tile, corner = number < groups.tiles, Place([group], start, across * tile.block_n)
    k = args.scalar("k", I32)
    arrays, expert = arrays.before(row=stop), group - groups.first_chosen
    return Window(arrays, corner, stop, arrays.cols, lang.lift(0), k, has_tile, [expert])


def launch(kernel: TiledKernel, problem: Problem, offsets: Matrix, chosen: range, band: int) -> Launch:
    """b's batch axis counts the experts of the `chosen` groups."""
    (body, more), across = kernel.body(problem, "groups"), ceil_div(problem.n, kernel.block_n)
    arguments = {
        **Output.arguments(problem.result),
        **Groups.arguments(offsets, problem.m, across, band, chosen),
        **operand_arguments(problem),
    }
    blocks = across * most_pieces(problem.m, len(chosen), kernel.block_m)
    return Launch(program(body, "grouped_", grid, offsets.dtype, body.threads), blocks, arguments | more)
