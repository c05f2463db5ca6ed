"""Hopper's matrix instruction: the types that it multiplies, and the coordinates of its accumulators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.core.problem import Problem
from gemmsmith.lang import BF16, E4M3, E5M2, F16, F32, I32, U32, DType, Index, Registers, Value

MMA_M = 64  # the rows of one wgmma, which make an MMA tile
WIDEST_MMA = 256  # columns
MMA_K_BYTES = 32  # what one wgmma takes of K, in every type
ROW_BYTES = 128  # of a stage. A K tile fills one such row.


class Types(NamedTuple):
    a: DType
    b: DType
    sum_dtype: DType = F32
    in_halves: bool = False  # true if each pair of fp16 is a float32. See `copies/halves.py`.
    scale_rows: tuple[int, int] = (0, 0)  # rows of A and columns of B that share a scale; 0 with no scales

    @classmethod
    def of(cls, problem: Problem) -> Types:
        a_rows, b_rows = (x.rows if x else 0 for x in problem.scales)
        return cls(
            problem.a.dtype,
            problem.b.dtype,
            problem.sum_dtype,
            problem.precision == "halves",
            (a_rows, b_rows),
        )

    @property
    def block_k(self) -> int:
        """The values of K in a stage."""
        return ROW_BYTES // self.a.itemsize

    @property
    def products(self) -> float:
        """The MMAs of a K tile, over the usual number. Two halves of A and of B make three products."""
        return 1.5 if self.in_halves else 1

    @property
    def promotes(self) -> bool:
        """Whether the tensor cores sum only a few K tiles at a time, and the threads add those up."""
        return self.in_halves or self.is_fp8

    @property
    def is_fp8(self) -> bool:
        return self.a in (E4M3, E5M2)

    @property
    def is_plain(self) -> bool:
        """Whether 16-bit floats go straight into float32 accumulators."""
        return self.a in (F16, BF16) and self.sum_dtype == F32 and not self.in_halves

    @property
    def unpacked(self) -> DType:
        """The type of an accumulator's values, once they are unpacked from its registers."""
        return I32 if self.sum_dtype == I32 else F32

    @property
    def name(self) -> str:
        parts = [x.name for x in dict.fromkeys((self.a, self.b))]
        parts += ["halves"] * self.in_halves + ["scaled"] * any(self.scale_rows)
        return "_".join(parts + ["short_sums"] * (self.sum_dtype == F16))

    def registers(self, columns: int) -> int:
        """Return the registers that each thread needs for the accumulators of one wgmma."""
        return columns * self.sum_dtype.itemsize // 8

    def accumulator(self, columns: int) -> Registers:
        return Registers.filled(self.registers(columns), 0, U32 if self.sum_dtype == F16 else self.sum_dtype)

    def pair(self, acc: Registers, i: int) -> Sequence[Value]:
        """Return the accumulators `i` and `i + 1`, for an even `i`. They are neighbours in a row."""
        if self.sum_dtype == F16:
            return [x.to(F32) for x in lang.unpack_pair(acc[i // 2], F16)]
        return [acc[i], acc[i + 1]]


class WarpTile(NamedTuple):
    """The accumulators that one warp holds, and where they lie in its block's tile.

    A warp has 16 rows of each of its warpgroup's MMA tiles. Of every 8 columns, a thread has two neighbours
    in one row, and the two that lie 8 rows below them.
    """

    types: Types
    mma_tiles: int  # of this warpgroup, one below the other
    columns: int  # of the result
    b_count: int  # right operands, whose accumulators lie side by side
    thread: Value
    warp: Value
    warpgroup: Value  # counted among those that share the tile

    def first_row(self, mma_tile: Index) -> Value:
        """Return the first of the 16 rows that this warp holds of an MMA tile."""
        return (self.warpgroup * self.mma_tiles + mma_tile) * MMA_M + self.warp % 4 * 16

    @staticmethod
    def lane_row(lane: Value) -> Value:
        """Return the row of a lane's first accumulator, counted from `first_row`."""
        return lane // 4

    @staticmethod
    def lane_col(lane: Value) -> Value:
        """Return the column of a lane's first accumulator."""
        return lane % 4 * 2

    @staticmethod
    def offset(i: int) -> tuple[int, int]:
        """Return how many rows and columns a thread's accumulator `i` lies from its first."""
        return i // 2 % 2 * 8, i // 4 * 8 + i % 2
