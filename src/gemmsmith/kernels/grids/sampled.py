"""The grid of a sampled product. Each block of the result is a matrix of a batch.

Two more batch axes hold that block's first row of A and its first column of B, so the operands' loaders
find them as they would find any matrix of a batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.kernels.epilogue.output import Output
from gemmsmith.kernels.grids import dense
from gemmsmith.kernels.grids.parts import Tile, TiledKernel, program
from gemmsmith.kernels.operands.strided import Window
from gemmsmith.kernels.schedulers.sampled import Samples
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.lang import I32, Arguments


def grid(args: Arguments, output: Output, tile: Tile) -> Window:
    window = dense.grid(args, output, tile)
    samples, ((entry, _, _), row, col) = Samples(args), window.corner
    top, left = samples.start(entry)
    window.corner = Place([samples.place(entry), top, left], row, col)
    window.m = lang.minimum(window.m, args.scalar("whole_m", I32) - top)
    window.n = lang.minimum(window.n, args.scalar("whole_n", I32) - left)
    return window


def as_batch(problem: Problem) -> Problem:
    """Return a product with the sizes of the work. The operands of `problem` are whole."""
    (count, height, width), a, b = problem.result.out.shape, problem.a, problem.b

    def stack(x: Matrix, rows: int, cols: int) -> Matrix:
        return x.viewed((count, 1, 1, rows, cols), (x.strides[0], 0, 0, *x.strides[1:]))

    result = problem.result.into(stack(problem.result.out, height, width))
    return problem.with_matrices(stack(a, height, a.cols), [stack(b, b.rows, width)], result)


def launch(kernel: TiledKernel, problem: Problem, pattern: Sequence[Matrix]) -> Launch:
    """The operands are whole, and the result is a batch of blocks."""
    batch = as_batch(problem)
    body, more = kernel.body(replace(problem, result=batch.result), "blocks")
    arguments: dict[str, Argument] = {
        **Samples.arguments(pattern, problem.result.out),
        "a": problem.a.region,
        "b": problem.b.transposed().region,
        "a_batch_stride_1": problem.a.strides[-2],
        "b_batch_stride_2": problem.b.strides[-1],
        "whole_m": problem.m,
        "whole_n": problem.n,
    }
    return dense.launch(program(body, "sampled_", grid), kernel, batch, problem.k, 1, **more, **arguments)
