"""The portable and mma kernels for a grouped product: a block for each tile that any offsets could make."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import VECTOR_BYTES, Matrix, Problem
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.epilogue.group_edges import cut_short, zero_the_rest
from gemmsmith.kernels.epilogue.output import Arrays, Output
from gemmsmith.kernels.grid import Grid, Operand
from gemmsmith.kernels.operands import gather
from gemmsmith.kernels.schedulers.groups import Groups, most_pieces
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.simt import operands as simt_operands
from gemmsmith.kernels.simt import portable
from gemmsmith.kernels.simt.portable import Portable
from gemmsmith.kernels.sm80 import mma
from gemmsmith.kernels.sm80 import operands as mma_operands
from gemmsmith.kernels.sm80.mma import Mma
from gemmsmith.lang import I32, Arguments, DType, Program, Var, when
from gemmsmith.lang.deferred import defer


class GroupGrid(Grid):
    """The group is the batch, along which only b moves. The result ends where the group does."""

    def __init__(
        self, args: Arguments, output: Output, block_m: int, block_n: int, dtype: DType, threads: int
    ) -> None:
        arrays, groups = Arrays(output, args), Groups(args, dtype, block_m, block_m)
        lang.wait_for_previous_kernel()
        lang.allow_next_kernel()
        tile, found = lang.block_index(), [Var(0) for _ in range(4)]
        for before in groups.windows():
            with when((before <= tile) & (tile < groups.tiles)):
                for register, value in zip(found, groups.find(tile), strict=True):
                    register.set(value)
        zero_the_rest(arrays, groups.end, threads)
        group, start, stop, across = found
        self.has_tile, self.arrays = tile < groups.tiles, cut_short(arrays, rows=stop)
        self.m, self.n, self.corner = stop, arrays.cols, Place([group], start, across * block_n)
        self.first, self.stop = lang.lift(0), args.scalar("k", I32)


def sides_of(kernel: Portable | Mma, problem: Problem) -> tuple[Any, Any, Output]:
    if isinstance(kernel, Portable):
        run, (a, b) = kernel.run, (simt_operands.Side.of(x, problem, kernel.run)[0] for x in "ab")
        return a, b, Output.of(problem.result, reads=run, writes=run)
    run, side = VECTOR_BYTES // kernel.stored_dtype.itemsize, mma_operands.Side.of
    output = Output.of(problem.result, reads=run, writes=run)
    return side(problem.a, kernel.block_m), side(problem.b.transposed(), kernel.block_n), output


def launch(kernel: Portable | Mma, problem: Problem, offsets: Matrix, band: int) -> Launch:
    """b's batch axis counts the experts."""
    a, b, output = sides_of(kernel, problem)
    if isinstance(kernel, Mma):
        a = a._replace(is_ragged=True)
    elif not a.runs_along_k:  # a group starts at any token, so no vector can run along them
        a = a._replace(by_vector=False)
    across = ceil_div(problem.n, kernel.block_n)
    arguments = {
        **Output.arguments(problem.result),
        **Groups.arguments(offsets, problem.m, across, band),
        **Operand.arguments("a", problem.a),
        **Operand.arguments("b", problem.b.transposed()),
        "k": problem.k,
    }
    if isinstance(kernel, Portable):
        for name in "ab":  # their scales
            arguments |= simt_operands.Side.of(name, problem, kernel.run)[1]
    else:
        arguments |= gather.arguments(problem.a)
    program = traced("grouped", GroupGrid, kernel, a, b, output, offsets.dtype)
    blocks = across * most_pieces(problem.m, offsets.shape[0], kernel.block_m)
    return Launch(program, blocks, arguments)


@cache
def traced(
    prefix: str, grid: Any, kernel: Portable | Mma, a: Any, b: Any, output: Output, dtype: DType
) -> Program:
    """`grid` is a class like GroupGrid."""
    name, threads = (
        ("mma", kernel.tile.threads) if isinstance(kernel, Mma) else ("portable", simt_operands.THREADS)
    )
    return defer(
        partial(_gemm, grid, kernel, a, b, output, dtype, threads),
        f"{prefix}_{name}_{a.dtype.name}_{kernel.block_m}x{kernel.block_n}",
        threads=threads,
        blocks_per_multiprocessor=kernel.blocks_per_multiprocessor,
    )


def _gemm(
    grid: Any,
    kernel: Portable | Mma,
    a: Any,
    b: Any,
    output: Output,
    dtype: DType,
    threads: int,
    args: Arguments,
) -> None:
    block = grid(args, output, kernel.block_m, kernel.block_n, dtype, threads)
    with when(block.has_tile):
        if isinstance(kernel, Mma):
            mma.gemm(kernel, a, b, output, (None, None), args, block)
        else:
            portable.gemm(kernel, a, b, output, False, args, block)
