"""A View is all that gemmsmith knows about an array before it has the array's address."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith.arrays import CPU, Description, Library, numpy_dtype
from gemmsmith.backends.interface import Region
from gemmsmith.lang import DType


class View(NamedTuple):
    """A strided array that starts `offset` bytes after the address in one of a call's slots."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    device: int
    low_bits: int = 0  # the address of the first element, modulo 16
    slot: int = 0
    offset: int = 0
    conjugated: bool = False  # true if its values are the conjugates of those in memory

    @classmethod
    def of(cls, library: Library, description: Description, slot: int = 0) -> View:
        native, shape, strides, device, low_bits = description
        dtype = numpy_dtype(native)
        if library.strides_count_bytes:
            steps = [stride for size, stride in zip(shape, strides, strict=True) if size > 1]
            if device != CPU and any(x % dtype.itemsize for x in (low_bits, *steps)):
                raise ValueError("an array's address and strides must be multiples of its element's size")
            strides = tuple([stride // dtype.itemsize for stride in strides])
        return cls(dtype, tuple(shape), strides, device, low_bits, slot)

    @classmethod
    def row_major(cls, shape: tuple[int, ...], dtype: DType, device: int, slot: int = 0) -> View:
        strides = [1] * len(shape)
        for axis in range(len(shape) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * shape[axis]
        return cls(dtype, shape, tuple(strides), device, 0, slot)

    @property
    def alignment(self) -> int:
        """The largest power of two, up to 16, that divides the address."""
        return self.low_bits & -self.low_bits or 16

    @property
    def is_unaligned(self) -> bool:
        """True for a matrix whose contiguous rows or columns don't start at multiples of 16 bytes."""
        return len(self.shape) == 2 and bool(self.low_bits or max(self.strides) * self.dtype.itemsize % 16)

    @property
    def region(self) -> Region:
        return Region(self.slot, self.dtype, self.shape, self.strides)

    @property
    def is_column_major(self) -> bool:
        """True if it has several rows and columns, and a column's elements are the closer in memory."""
        if len(self.shape) < 2 or 1 in self.shape[-2:]:
            return False
        return 0 < abs(self.strides[-2]) < abs(self.strides[-1])

    @property
    def overlaps_itself(self) -> bool:
        """True if two elements may share memory, or if `as_strided` has made its axes interleave."""
        reach = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride <= reach and 0 not in self.shape:
                return True
            reach += stride * (size - 1)
        return False

    def strided(
        self, shape: Sequence[int], strides: Sequence[int], offset: int = 0, dtype: DType | None = None
    ) -> View:
        """Return another view of the same memory. The strides and the offset count its own elements."""
        dtype = self.dtype if dtype is None else dtype
        offset *= dtype.itemsize
        low_bits, conjugated = (self.low_bits + offset) & 15, self.conjugated and dtype == self.dtype
        return View(
            dtype,
            tuple(shape),
            tuple(strides),
            self.device,
            low_bits,
            self.slot,
            self.offset + offset,
            conjugated,
        )

    def transposed(self) -> View:
        """Swap the last two axes. A vector counts as a row, so it becomes a column."""
        return self.strided(transposed_axes(self.shape, 1), transposed_axes(self.strides, 0))

    def sliced(self, axis: int, start: int, stop: int) -> View:
        shape = list(self.shape)
        shape[axis] = stop - start
        return self.strided(shape, self.strides, start * self.strides[axis])

    def with_new_axis(self, axis: int) -> View:
        """Insert an axis of size 1, so that it is the negative `axis` of the result."""
        place = len(self.shape) + 1 + axis
        return self.strided(
            (*self.shape[:place], 1, *self.shape[place:]), (*self.strides[:place], 0, *self.strides[place:])
        )

    def diagonal(self) -> View:
        return self.strided(self.shape[:-1], (*self.strides[:-2], sum(self.strides[-2:])))


def transposed_axes(axes: tuple[int, ...], missing: int) -> tuple[int, ...]:
    """Swap the last two sizes or strides. `missing` stands for the row axis that a vector lacks."""
    if len(axes) < 2:
        return axes and (axes[0], missing)
    return (*axes[:-2], axes[-1], axes[-2])
