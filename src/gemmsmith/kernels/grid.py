"""One block for each tile and part of K: what the kernels that run on any GPU have in common.

Where K is split, the problem's first batch axis counts the parts, and `out` holds each part's sums.
"""

from __future__ import annotations

from typing import Protocol

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.kernels import batches, ceil_div
from gemmsmith.kernels.epilogue.output import Arrays, Output
from gemmsmith.kernels.epilogue.tile_reduction import WarpLayout
from gemmsmith.kernels.schedulers.tile_order import Place, TileOrder
from gemmsmith.lang import I32, I64, Arguments, DType, Program, Value


class Tile(Protocol):
    @property
    def block_m(self) -> int: ...

    @property
    def block_n(self) -> int: ...


class TiledKernel(Tile, Protocol):
    """A kernel's params. It is compiled for a problem's types and layouts when it launches one."""

    @property
    def block_k(self) -> int: ...

    @property
    def stages(self) -> int: ...

    @property
    def blocks_per_multiprocessor(self) -> int: ...

    @property
    def operations_per_us(self) -> float:
        """The rough rate of one SM that is full of these blocks."""

    @property
    def lone_slowdown(self) -> float:
        """How much slower than that a block is when it has the SM to itself."""

    @property
    def warp_layout(self) -> WarpLayout: ...

    def launch(self, problem: Problem, span: int, group: int) -> Launch:
        """Each block takes `span` of K. That is all of it, or else a multiple of `block_k`."""


def launch(
    program: Program, kernel: Tile, problem: Problem, span: int, group: int, **more: Argument
) -> Launch:
    rows, cols = ceil_div(problem.m, kernel.block_m), ceil_div(problem.n, kernel.block_n)
    arguments = {
        **Output.arguments(problem.result),
        **TileOrder.arguments(rows, cols, group),
        **Operand.arguments("a", problem.a),
        **Operand.arguments("b", problem.b.transposed()),
        "k": problem.k,
        "span": span,
        "part_step": span if span < problem.k else 0,
    }
    return Launch(program, problem.a.batches * rows * cols, arguments | more)


class Window(Protocol):
    """What a block knows of its tile, and of its part of K."""

    @property
    def arrays(self) -> Arrays: ...

    @property
    def corner(self) -> Place: ...

    @property
    def m(self) -> Value: ...

    @property
    def n(self) -> Value: ...

    @property
    def first(self) -> Value: ...

    @property
    def stop(self) -> Value: ...


class Operand:
    """A, or B's transpose, in one block's batch. (row, k) is at `start + row * down + k * along`."""

    def __init__(
        self, name: str, dtype: DType, args: Arguments, grid: Window, *, unit: str | None = None
    ) -> None:
        """`unit` names the stride, "down" or "along", that is known to be 1."""
        self.data = args.pointer(name, dtype)
        self.start = batches.offset(grid.corner.batch, grid.arrays.batch.strides(name, I64))
        self.down, self.along = (
            lang.lift(1, I64) if axis == unit else args.scalar(f"{name}_{axis}", I64)
            for axis in ("down", "along")
        )

    @staticmethod
    def arguments(name: str, x: Matrix) -> dict[str, Argument]:
        strides: dict[str, Argument] = {f"{name}_down": x.strides[-2], f"{name}_along": x.strides[-1]}
        return {name: x.region, **strides, **batches.stride_arguments(name, x)}

    def index(self, row: Value | int, k: Value | int) -> Value:
        return self.start + self.down * row + self.along * k


class Grid:
    """This block's tile, from `corner`, and its part of K, from `first` to `stop`. The part isn't empty."""

    def __init__(self, args: Arguments, output: Output, block_m: int, block_n: int) -> None:
        self.arrays = Arrays(output, args)
        self.m, self.n = self.arrays.rows, self.arrays.cols
        self.corner = TileOrder(args, self.arrays.batch, block_m, block_n).corner(lang.block_index())
        self.first = self.corner.batch[0] * args.scalar("part_step", I32)
        self.stop = self.first + lang.minimum(args.scalar("span", I32), args.scalar("k", I32) - self.first)
        lang.wait_for_previous_kernel()
        lang.allow_next_kernel()
