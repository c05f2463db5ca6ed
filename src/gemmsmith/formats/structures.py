"""Structured matrices: split complex, dual, diagonal and all-zero."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from gemmsmith.arrays import numpy_dtype
from gemmsmith.core.call import Formatted, Operand, Part
from gemmsmith.core.formats import Format
from gemmsmith.core.view import View
from gemmsmith.formats.layouts import Layout
from gemmsmith.lang import BF16, F16, F32, F64, DType

PART_DTYPES = F16, BF16, F32, F64


class Structured(Formatted):
    """A matrix that `lowering` rewrites. Each has `shape`, `dtype` and `T`, which swaps the last two axes."""


class LoweredFormat(Format):
    """A format that `lowering` removes, so that no kernel reads it."""


@dataclass(frozen=True)
class SplitParts(LoweredFormat):
    """The encoding of a SplitComplex. The data is the real part, and its array is the imaginary part."""

    name: ClassVar[str] = "SplitComplex"

    conjugated: bool


@dataclass(frozen=True)
class Conjugates(LoweredFormat):
    """The encoding of complex data whose values are the conjugates of those in memory."""


@dataclass(frozen=True)
class DualParts(LoweredFormat):
    """The encoding of a Dual. The data is the value, and its array is the tangent."""

    name: ClassVar[str] = "Dual"


@dataclass(frozen=True)
class OnlyDiagonal(LoweredFormat):
    """The structure of a Diagonal. The data's last axis is the diagonal."""

    name: ClassVar[str] = "Diagonal"
    can_change_dtype: ClassVar[bool] = True

    def matrix_shape(self, data_shape: tuple[int, ...], arrays: Sequence[Any]) -> tuple[int, ...]:
        return *data_shape, data_shape[-1]


@dataclass(frozen=True)
class AllZeros(LoweredFormat):
    """The structure of Zeros, which has no data."""

    name: ClassVar[str] = "Zeros"

    shape: tuple[int, ...]
    dtype: DType

    def matrix_shape(self, data_shape: tuple[int, ...], arrays: Sequence[Any]) -> tuple[int, ...]:
        return self.shape

    def matrix_dtype(self, data: Any, arrays: Sequence[Any]) -> Any:
        return self.dtype


def transposed(x: Any) -> Any:
    """Swap the last two axes of a matrix or a stack. A vector stays as it is."""
    if len(x.shape) < 2:
        return x
    if type(x) is View:
        return x.transposed()
    if type(x) is Operand:
        return x._replace(transposed=not x.transposed)
    return x.swapaxes(-1, -2) if hasattr(x, "swapaxes") else x.T


def _check_parts(kind: str, first: Any, second: Any) -> None:
    for x in (first, second):
        if isinstance(x, Structured) or not (hasattr(x, "shape") and hasattr(x, "dtype")):
            raise TypeError(f"a {kind}'s parts must be arrays or Layouts, not {type(x).__name__}")
    if first.dtype != second.dtype:
        raise TypeError(f"a {kind}'s parts must have one dtype, not {first.dtype} and {second.dtype}")
    if first.shape != second.shape:
        raise ValueError(
            f"a {kind}'s parts must have one shape, not {tuple(first.shape)} and {tuple(second.shape)}"
        )


@dataclass(frozen=True, eq=False, init=False)
class SplitComplex(Structured):
    """`real + 1j * imag`, from two arrays of floats. Its `dtype` is theirs."""

    parts: tuple[Any, Any]  # as stored, before any conjugation
    conjugated: bool

    def __init__(self, real: Any, imag: Any, *, conjugated: bool = False) -> None:
        _check_parts("SplitComplex", real, imag)
        if numpy_dtype(real.dtype) not in PART_DTYPES:
            raise TypeError(
                f"a SplitComplex's parts must be real floats of 16 bits or more, not {real.dtype}"
            )
        object.__setattr__(self, "parts", (real, imag))
        object.__setattr__(self, "conjugated", conjugated)

    @property
    def real(self) -> Any:
        return self.parts[0]

    @property
    def imag(self) -> Any:
        """After `conj`, this is a negated view in PyTorch, and elsewhere a copy. NumPy's is read-only."""
        if not self.conjugated:
            return self.parts[1]
        if hasattr(self.parts[1], "_neg_view"):
            return self.parts[1]._neg_view()
        negated = -self.parts[1]
        if isinstance(negated, np.ndarray):
            negated.flags.writeable = False
        return negated

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.real.shape)

    @property
    def dtype(self) -> Any:
        return self.real.dtype

    @property
    def T(self) -> SplitComplex:  # noqa: N802
        return self.map(transposed)

    def __getitem__(self, key: Any) -> SplitComplex:
        return self.map(lambda x: x[key])

    def conj(self) -> SplitComplex:
        """Return the conjugate, as a view of the same memory."""
        return SplitComplex(*self.parts, conjugated=not self.conjugated)

    def map(self, view: Callable[[Any], Any]) -> SplitComplex:
        """Return the same view of each part."""
        return SplitComplex(*map(view, self.parts), conjugated=self.conjugated)

    def as_operand(self) -> Operand:
        return Operand(self.parts[0], encoding=Part(SplitParts(self.conjugated), self.parts[1:]))


@dataclass(frozen=True, eq=False)
class Dual(Structured):
    """`value + tangent * e`, where `e * e` is zero. A result's tangent is its derivative."""

    value: Any
    tangent: Any

    def __post_init__(self) -> None:
        _check_parts("Dual", self.value, self.tangent)

    @property
    def parts(self) -> tuple[Any, Any]:
        return self.value, self.tangent

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    @property
    def T(self) -> Dual:  # noqa: N802
        return self.map(transposed)

    def __getitem__(self, key: Any) -> Dual:
        return self.map(lambda x: x[key])

    def map(self, view: Callable[[Any], Any]) -> Dual:
        """Return the same view of each part."""
        return Dual(*map(view, self.parts))

    def as_operand(self) -> Operand:
        return Operand(self.value, encoding=Part(DualParts(), (self.tangent,)))


@dataclass(frozen=True, eq=False)
class Diagonal(Structured):
    """The square matrix whose diagonal is the last axis of `values`. Any other axes are batch axes."""

    values: Any

    def __post_init__(self) -> None:
        parts = self.values.parts if isinstance(self.values, SplitComplex | Dual) else (self.values,)
        for x in parts:
            if isinstance(x, Structured | Layout) or not getattr(x, "shape", ()):
                raise TypeError(f"a Diagonal's values must be an array with an axis, not {type(x).__name__}")

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.values.shape, self.values.shape[-1]

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def T(self) -> Diagonal:  # noqa: N802
        return self

    def as_operand(self) -> Operand:
        return Operand(self.values, structure=Part(OnlyDiagonal()))


@dataclass(frozen=True, eq=False)
class Zeros(Structured):
    """An array of zeros that has no memory, and so no library or device of its own."""

    shape: tuple[int, ...]
    dtype: Any

    def __post_init__(self) -> None:
        given: Any = self.shape
        shape = tuple(map(operator.index, given if hasattr(given, "__iter__") else (given,)))
        if min(shape, default=0) < 0:
            raise ValueError(f"the shape of Zeros can't have a negative size, as {shape} does")
        numpy_dtype(self.dtype)  # refuses what isn't a type of number
        object.__setattr__(self, "shape", shape)

    @property
    def T(self) -> Zeros:  # noqa: N802
        return replace(self, shape=(*self.shape[:-2], *self.shape[-2:][::-1]))

    def as_operand(self) -> Operand:
        return Operand(None, structure=Part(AllZeros(self.shape, numpy_dtype(self.dtype))))
