"""A small tile of the result that one thread sums by itself, from operands of any strides.

The thin kernel reads the operands from global memory, and the small kernel from a copy in shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from gemmsmith import lang
from gemmsmith.core.operators import Element, Operator, working_dtype
from gemmsmith.core.problem import VECTOR_BYTES, Matrix, Problem
from gemmsmith.kernels.operands.strided import planes_of, real_dtype
from gemmsmith.lang import DType, Index, Value, Var

Read: TypeAlias = Callable[[Value, int, Value | bool], Sequence[Value]]  # takes an index, a count and a mask


class Reading(NamedTuple):
    """How A, or B's transpose, is read. One load takes neighbours either `along` K or `down` the rows."""

    dtype: DType
    unit: str | None  # the axis, "along" or "down", whose stride is 1
    along: int
    down: int

    @classmethod
    def of(cls, x: Matrix, rows: int, step_k: int) -> Reading:
        """Describe `x` for threads that take that many of its rows, and `step_k` of K at a time."""
        if x.strides[-1] == 1:
            return cls(x.dtype, "along", math.gcd(step_k, widest_vector(x)), 1)
        if x.strides[-2] == 1:
            return cls(x.dtype, "down", 1, math.gcd(rows, x.rows, widest_vector(x.transposed())))
        return cls(x.dtype, None, 1, 1)

    @property
    def planes(self) -> int:
        return planes_of(self.dtype)

    @property
    def real_dtype(self) -> DType:
        return real_dtype(self.dtype)


def widest_vector(x: Matrix) -> int:
    """Return how many neighbours in a row one aligned load can take."""
    if x.strides[-1] != 1:
        return 1
    return math.gcd(max(1, min(x.alignment, VECTOR_BYTES) // x.dtype.itemsize), *x.strides[:-1])


class ThreadTile(NamedTuple):
    """What the main loop is compiled for."""

    height: int
    width: int
    step_k: int  # how much of K one step takes
    a: Reading
    b: Reading
    dtype: DType  # of the arithmetic
    operator: Operator  # its terms may be added in any order, and a term of two zeros changes nothing
    swapped: bool
    to_tf32: bool

    @classmethod
    def of(cls, problem: Problem, height: int, width: int, step_k: int, run: int = 0) -> ThreadTile:
        """The tile's columns are neighbours, or else runs of `run` neighbours."""
        a, b = Reading.of(problem.a, height, step_k), Reading.of(problem.b.transposed(), run or width, step_k)
        rest = working_dtype(problem.sum_dtype), problem.operator, problem.swapped
        return cls(height, width, step_k, a, b, *rest, problem.precision == "tf32")


class Rows:
    """A thread's rows of A, or of B's transpose. Those past the edge read the last ones again."""

    def __init__(
        self, reading: Reading, read: Read, row_start: Callable[[Value], Value], along: Value,
        tops: Sequence[Value], count: int, edge: Value,
    ) -> None:  # fmt: skip
        """Take `count` rows from each of `tops` on.

        `row_start` gives the index of a row's first element, and `along` is the stride of K.
        """
        self.reading, self.read, self.along = reading, read, along
        rows = [top + i for top in tops for i in range(0, count, reading.down)]
        self.starts = [row_start(lang.minimum(row, edge - reading.down)) for row in rows]

    def load(self, k: Index, step_k: int, mask: Value | bool) -> list[list[Element]]:
        """Return the rows' elements for each of `step_k` values of K."""
        planes, along = self.reading.planes, min(self.reading.along, step_k)
        found: list[list[Element]] = [[] for _ in range(step_k)]
        for first in range(0, step_k, along):
            for start in self.starts:
                index = (start + self.along * (k + first)) * planes
                values = list(self.read(index, along * self.reading.down * planes, mask))
                for i in range(len(values) // planes):
                    found[first + i % along].append(values[i * planes : (i + 1) * planes])
        return found


class Accumulators:
    """A thread's accumulators. `rows[y][x]` has those of one element."""

    def __init__(self, tile: ThreadTile) -> None:
        self.tile, zeros = tile, tile.operator.zeros
        self.rows = [
            [[Var(x, tile.dtype) for x in zeros] for _ in range(tile.width)] for _ in range(tile.height)
        ]

    def add_steps(self, a: Rows, b: Rows, steps: Sequence[tuple[Index, Value | bool]], step_k: int) -> None:
        """Add the terms of some steps, each given by its first k and whether it exists."""
        # Every load comes before any arithmetic, so that they are all in flight together.
        loaded = [(a.load(k, step_k, exists), b.load(k, step_k, exists)) for k, exists in steps]
        for a_columns, b_columns in loaded:
            for a_column, b_column in zip(a_columns, b_columns, strict=True):
                self._add_terms(self._widened(a_column), self._widened(b_column))

    def _widened(self, column: list[Element]) -> list[Element]:
        widened = [[x.to(self.tile.dtype) for x in element] for element in column]
        return [list(map(lang.round_tf32, x)) if self.tile.to_tf32 else x for x in widened]

    def _add_terms(self, a: list[Element], b: list[Element]) -> None:
        tile = self.tile
        rows = list(zip(*self.rows, strict=True)) if tile.swapped else self.rows
        a, b = (b, a) if tile.swapped else (a, b)
        updated = tile.operator.step([list(row) for row in rows], a, b, ())
        for row, updated_row in zip(rows, updated, strict=True):
            for acc, values in zip(row, updated_row, strict=True):
                for register, value in zip(acc, values, strict=True):
                    register.set(value)

    def runs(self, y: int) -> list[list[Var]]:
        """Return one row of the tile for each of an element's accumulators."""
        return [list(run) for run in zip(*self.rows[y], strict=True)]
