"""The real and imaginary parts of an array, as real views and as rearranged copies.

A complex array is *interleaved* if each imaginary part follows its real part in memory, as in NumPy. A
*plane* is a real array that has only the real parts, or only the imaginary ones.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from gemmsmith.arrays import is_complex
from gemmsmith.backends.device import Device
from gemmsmith.core.call import Call, Operand
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.core.view import View
from gemmsmith.expression import Recording
from gemmsmith.formats.structures import SplitComplex
from gemmsmith.kernels.epilogue import interleaved
from gemmsmith.lowering.passes import elementwise
from gemmsmith.lowering.program import Program
from gemmsmith.lowering.terms import Term, returning
from gemmsmith.lowering.values import as_column, is_column_major, part_dtype
from gemmsmith.planner.launches import Launches, Overlap, Recipe
from gemmsmith.planner.schedule import Plan

Block: TypeAlias = Sequence[Sequence[Term]]  # the small real matrix that replaces each element
REAL, IMAG = "array0", "array1"  # these name an element's stored parts in a Block


class Parts:
    """A real array, an interleaved one or a SplitComplex, seen as real arrays."""

    def __init__(self, x: Any) -> None:
        self.shape, self.dtype = tuple(x.shape), part_dtype(x.dtype)
        self.conjugated = False
        self.whole: View | None = None  # the array, if it is interleaved
        self.strides: tuple[int, ...] = ()  # that array's strides, counted in real numbers
        self._planes: tuple[Any, ...] = ()
        self.is_complex = type(x) is SplitComplex or is_complex(x.dtype)
        if not self.is_complex:
            self._planes = (x,)
        elif type(x) is SplitComplex:
            self._planes, self.conjugated = x.parts, x.conjugated
        elif type(x) is Operand:
            data = Parts(x.data)
            self._planes, self.conjugated = tuple(x._replace(data=y) for y in data.planes), data.conjugated
        else:
            self.whole, self.conjugated = x._replace(conjugated=False), x.conjugated
            self.strides = tuple([2 * step for step in x.strides])

    def _view(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Any:
        assert self.whole
        return self.whole.strided(shape, strides, offset, self.dtype)

    @property
    def planes(self) -> tuple[Any, ...]:
        """The real part, and the imaginary part as it is stored if there is one."""
        self._planes = self._planes or tuple(self._view(self.shape, self.strides, part) for part in (0, 1))
        return self._planes

    @property
    def has_pairs_in_rows(self) -> bool:
        """True if it is also a real array with rows twice as long."""
        return bool(self.strides) and (self.strides[-1] == 2 or self.shape[-1] == 1)

    @property
    def long_rows(self) -> Any:
        return self._view((*self.shape[:-1], 2 * self.shape[-1]), (*self.strides[:-1], 1))

    @property
    def is_column_major(self) -> bool:
        if self.whole is None:
            return is_column_major(self.planes[0])
        return (
            len(self.shape) > 1
            and 1 not in self.shape[-2:]
            and 0 < abs(self.strides[-2]) < abs(self.strides[-1])
        )

    def transposed(self) -> Parts:
        """Return the array as the transposed product sees it. A vector was a row, and becomes a column."""
        other = copy.copy(self)
        if self.shape:
            shape, strides = (1, *self.shape), (0, *self.strides)
            other.shape = (*self.shape[:-2], shape[-1], shape[-2])
            other.strides = self.strides and (*self.strides[:-2], strides[-1], strides[-2])
            other._planes = tuple(map(as_column, self._planes)) if self.whole is None else ()
        return other


@dataclass(frozen=True)
class InPairs(Recipe):
    """Choose the elementwise kernel that moves both parts of a complex number in one access.

    `arrays` and `outs` list the planes that are interleaved with the plane after them.
    """

    arrays: tuple[int, ...]
    outs: tuple[int, ...]

    def launches(
        self, problem: Problem, device: Device, overlap: Overlap, gpu: str | None = None
    ) -> Launches:
        general = Plan(problem, device, Params(), overlap)  # it also checks the types
        if overlap != "none" or not general.launches:
            return general
        launches = Launches(problem)
        launch = interleaved.launch(problem.result, self.arrays, self.outs, len(problem.bs))
        launches.add(launch, "move the parts of complex numbers")
        return launches


def in_pairs(call: Call, arrays: tuple[int, ...], outs: tuple[int, ...]) -> Call:
    return call.with_options(params=InPairs(arrays, outs)) if arrays or outs else call


def pair_places(values: Sequence[Parts]) -> tuple[int, ...]:
    """Number all the values' planes in order, and return the numbers of the interleaved real ones."""
    return tuple(
        [i + sum(y.is_complex for y in values[:i]) for i, x in enumerate(values) if x.whole is not None]
    )


def expanded(program: Program, x: Parts, blocks: Sequence[Block]) -> list[Any]:
    """Return a real copy of `x` for each block, in which that block replaces every element."""
    copies: list[Any] = []
    outs: list[Any] = []
    terms: list[Term] = []
    pairs, column_major, rank = [], x.is_column_major, min(len(x.shape), 2)
    for block in blocks:
        height, width = len(block), len(block[0])
        factors = (1,) * (len(x.shape) - rank) + ((height, width) if rank == 2 else (height * width,))
        shape = tuple(size * factor for size, factor in zip(x.shape, factors, strict=True))
        copies.append(program.temporary(shape, x.dtype, column_major=column_major))
        strides = copies[-1].strides
        steps = tuple(step * factor for step, factor in zip(strides, factors, strict=True))
        placed = {
            i * strides[-rank] + j * strides[-1]: y for i, row in enumerate(block) for j, y in enumerate(row)
        }
        for offset in sorted(placed):
            pairs += [len(outs)] * (offset + 1 in placed)
            outs.append(copies[-1].strided(x.shape, steps, offset))
            terms.append(placed[offset])
    call = elementwise(program, Recording(returning(tuple(terms)), x.planes, ()), tuple(outs), x.dtype)
    program.multiply(in_pairs(call, pair_places([x]), tuple(pairs)))
    return copies
