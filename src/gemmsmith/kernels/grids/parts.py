"""What a grid asks of a kernel, and how the two make a program.

A grid is a function that finds a block's Window. Any grid goes with the body of either kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from gemmsmith.backends.interface import Argument, Launch
from gemmsmith.core.problem import Problem
from gemmsmith.kernels.epilogue.output import Output
from gemmsmith.kernels.epilogue.tile_reduction import WarpLayout
from gemmsmith.kernels.operands.strided import Window
from gemmsmith.lang import Arguments, Program, when
from gemmsmith.lang.deferred import program_of

# Where a tile may end: only at the result's edge, at any row, or at the last row and column of any block.
Edges: TypeAlias = Literal["result", "groups", "blocks"]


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
    def resident_blocks(self) -> int:
        """How many blocks an SM is expected to hold, which may be more than it is compiled for."""

    @property
    def operations_per_us(self) -> float:
        """The rough rate of one SM that is full of these blocks."""

    @property
    def threads(self) -> int: ...

    @property
    def warp_layout(self) -> WarpLayout: ...

    def body(self, problem: Problem, edges: Edges = "result") -> tuple[Body, dict[str, Argument]]:
        """Return the body for a problem, and the arguments that it needs beside the grid's."""

    def launch(self, problem: Problem, span: int, group: int) -> Launch:
        """Each block takes `span` of K. That is all of it, or else a multiple of `block_k`."""


@dataclass(frozen=True)
class Body:
    """All of a kernel but its grid. `gemm(kernel, *parts, args, window)` multiplies and stores a tile."""

    name: str
    threads: int
    output: Output
    gemm: Callable[..., None]
    kernel: TiledKernel
    parts: tuple[Any, ...]


def program(body: Body, prefix: str, grid: Callable[..., Window], *settings: Any) -> Program:
    """`grid` takes the kernel's arguments, its output, its tile, and then the settings."""
    tile, blocks = body.kernel, body.kernel.blocks_per_multiprocessor
    name = f"{prefix}{body.name}_{tile.block_m}x{tile.block_n}"
    return program_of(_kernel, body, grid, settings, name=name, threads=body.threads, blocks_per_sm=blocks)


def _kernel(body: Body, grid: Callable[..., Window], settings: tuple[Any, ...], args: Arguments) -> None:
    window = grid(args, body.output, body.kernel, *settings)
    with nullcontext() if window.has_tile is None else when(window.has_tile):
        body.gemm(body.kernel, *body.parts, args, window)
