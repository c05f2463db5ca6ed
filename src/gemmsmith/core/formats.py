"""Formats: the ways in which a matrix can be more than one strided array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from gemmsmith.core.view import View
from gemmsmith.expression import Expression
from gemmsmith.lang.types import Array, DType

Role: TypeAlias = Literal["a", "b", "out", "array"]  # an "array" is one that a user's function reads
Range: TypeAlias = tuple[int, int, int]  # an axis, counted from the end, with a start and a stop


class Format:
    """An operand's layout, encoding or structure, without its arrays. It must be hashable.

    A format describes the matrix as it is stored, before any transposition.
    """

    name: ClassVar[str] = "matrix"  # what errors call a matrix in this format
    can_change_dtype: ClassVar[bool] = False  # converting its data converts the matrix
    takes_others_dtype: ClassVar[bool] = False  # true if it is multiplied in the other operand's type
    # The module of `planner.families` that multiplies it. With None, any kernel can read its elements, and
    # `kernels/elements.py` must know how if it has a Storage.
    family: ClassVar[str | None] = None
    # True if, as b, it sets some rows of the result to zero. Its family then takes K = 0 too.
    leaves_zeros: ClassVar[bool] = False
    takes_transform: ClassVar[bool] = False  # true if its family can apply a transform to it
    needs_contiguous_arrays: ClassVar[bool] = False
    can_slice: ClassVar[bool] = False  # true if `core.pieces` can take some of its rows or columns

    def matrix_shape(self, data_shape: tuple[int, ...], arrays: Sequence[Any]) -> tuple[int, ...]:
        """Return the matrix's shape, given that of its data and the format's other arrays."""
        return data_shape

    def matrix_dtype(self, data: Any, arrays: Sequence[Any]) -> Any:
        return data.dtype

    def rows(self, start: int, stop: int) -> tuple[Format, list[Range | None]] | None:
        """Return the format of some rows, and the part of its data and of each array that they need.

        None means that it can't be cut so. `start` is a multiple of `core.pieces.GRAIN`.
        """
        return None

    def check_role(self, role: Role) -> None:
        """Raise a TypeError if a matrix in this format can't have that role in a call."""

    def storage(self, data: View, arrays: Sequence[View], role: Role, transposed: bool) -> Storage | None:
        """Return what a kernel reads when the matrix has this role, or None if that is just its data."""
        return None

    # The NumPy path calls the rest, with the arrays of `storage`.

    def read(self, arrays: Sequence[Array], dtype: DType) -> Array:
        """Return the dense matrix."""
        raise NotImplementedError

    def write(self, arrays: Sequence[Array], values: Array) -> None:
        raise NotImplementedError

    def product(
        self, arrays: Sequence[Array], dtype: DType, other: Array, *, is_transposed: bool, on_left: bool
    ) -> Array:
        """Multiply by `other`, a matrix or a stack of them, in the type of the accumulators."""
        raise NotImplementedError

    def with_zeros(self, arrays: Sequence[Array], result: Array) -> Array:
        """Return a copy of a result with the zeros that `leaves_zeros` announces."""
        raise NotImplementedError


class Storage(NamedTuple):
    format: Format
    arrays: tuple[View, ...]
    transposed: bool


@dataclass(frozen=True)
class IndexedLayout(Format):
    """The layout of a `gs.Layout`: element (i, j) is `data[index(i, j)]`."""

    name: ClassVar[str] = "Layout"
    can_change_dtype: ClassVar[bool] = True

    shape: tuple[int, int]
    index: Expression

    def matrix_shape(self, data_shape: tuple[int, ...], arrays: Sequence[Any]) -> tuple[int, ...]:
        return self.shape


@dataclass(frozen=True)
class BlockScales(Format):
    """fp8 values with a scale for each 128 of K. The scales' axes are in the same order as the data's."""

    can_slice: ClassVar[bool] = True
