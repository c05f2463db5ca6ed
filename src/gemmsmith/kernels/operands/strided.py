"""A strided operand, as the kernels whose threads load for themselves see it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gemmsmith import lang
from gemmsmith.backends.interface import Argument
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.kernels import batches
from gemmsmith.kernels.epilogue.output import Arrays
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.lang import I64, Arguments, DType, Value


def planes_of(dtype: DType) -> int:
    """Return the number of real values in an element."""
    return 2 if dtype.kind == "c" else 1


def real_dtype(dtype: DType) -> DType:
    """Return the type of those values, which is the type of a kernel's pointer to the elements."""
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


@dataclass
class Window:
    """A block's tile, from `corner`, of a result of `m` by `n`, and its part of K, which isn't empty."""

    arrays: Arrays
    corner: Place
    m: Value
    n: Value
    first: Value
    stop: Value
    has_tile: Value | None = None  # false in a block that has nothing to multiply, if there can be one
    operand_batch: list[Value] | None = None  # which matrix of a strided operand, if not the result's batch


class Operand:
    """A, or B's transpose, in one block's batch. (row, k) is at `start + row * down + k * along`."""

    def __init__(
        self, name: str, dtype: DType, args: Arguments, window: Window, *, unit: str | None = None
    ) -> None:
        """`unit` names the stride, "down" or "along", that is known to be 1."""
        self.data = args.pointer(name, dtype)
        batch = window.operand_batch or window.corner.batch
        self.start = batches.offset(batch, window.arrays.batch.strides(name, I64))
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


def operand_arguments(problem: Problem) -> dict[str, Argument]:
    """Return the arguments of both operands, and K."""
    return (
        Operand.arguments("a", problem.a) | Operand.arguments("b", problem.b.transposed()) | {"k": problem.k}
    )
