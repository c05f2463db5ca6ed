"""What gemmsmith needs from an array library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np

from gemmsmith.lang.types import Array, DType

CPU = -1  # as a device's index

# The library's own dtype, the shape, the strides, the device's index, and the address modulo 16. A plain
# tuple, since one is made for each array at each call.
Description: TypeAlias = tuple[Any, tuple[int, ...], tuple[int, ...], int, int]


class Library(Protocol):
    name: str
    strides_count_bytes: bool

    def inspect(self, x: Any) -> tuple[Any, int, Description]:
        """`x`, or a copy if its memory doesn't hold its values as they are; then that array's address."""

    def inspect_output(self, x: Any) -> tuple[int, Description]:
        """The same for an array that is about to be written."""

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Callable[[], tuple[Any, int]]:
        """A function that gives a new row-major array and its address, in order with the current stream."""

    def stream(self, device: int) -> int: ...


class HostLibrary(Library, Protocol):
    """One that has arrays on the CPU."""

    def as_numpy(self, x: Any) -> Array:
        """A view of the same memory."""


def numpy_dtype(dtype: Any) -> DType:
    """From a name, or a NumPy, CuPy or PyTorch dtype."""
    try:
        return np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    except TypeError:
        raise TypeError(f"{dtype!r} isn't a dtype that gemmsmith knows") from None
