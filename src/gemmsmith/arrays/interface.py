"""What gemmsmith needs from an array library."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, Protocol, TypeAlias

import ml_dtypes
import numpy as np

from gemmsmith.lang.types import U8, Array, DType

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}

# Two float16, as in torch.complex32. An ml_dtypes that lacks the type leaves a record to stand in for it.
COMPLEX32: DType = np.dtype(getattr(ml_dtypes, "complex32", [("real", np.float16), ("imag", np.float16)]))

CPU = -1  # the device index that stands for the CPU

# The library's own dtype, the shape, the strides, the device's index, and the address modulo 16. A plain
# tuple, since one is made for each array at each call.
Description: TypeAlias = tuple[Any, tuple[int, ...], tuple[int, ...], int, int]


Allocator: TypeAlias = Callable[[], tuple[Any, int]]  # returns the memory's owner and its address


class Library(Protocol):
    name: str
    strides_count_bytes: bool

    def inspect(self, x: Any) -> tuple[Any, int, Description]:
        """Return `x`, its address and its description.

        If its memory doesn't hold its values as they are, as in a lazily negated tensor, a copy replaces `x`.
        """

    def inspect_output(self, x: Any) -> tuple[int, Description]:
        """Return the address and the description of an array that is to be written."""
        _, address, description = self.inspect(x)
        return address, description

    def describe(self, x: Any) -> Description:
        """Return the description of an array whose address isn't needed."""
        return self.inspect(x)[2]

    def note_write(self, x: Any) -> None:
        """Tell the library that `x` is about to change."""
        return

    def read_only(self, x: Any) -> Any:
        """Return a new array in a form that refuses writes, or None if the library has no such form."""
        return None

    def as_result(self, x: Any) -> Any:
        """Return a new array as the library's own functions would."""
        return x

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Allocator:
        """Return a function that allocates row-major arrays on the current stream."""

    def step_allocator(self, size: int, device: int) -> Allocator:
        """Return an allocator for the scratch memory of one step, which the next step may use again."""
        return self.scratch_allocator(size, device)

    def scratch_allocator(self, size: int, device: int) -> Allocator:
        """Return an allocator of bytes that are freed as soon as the kernels that use them are launched."""
        return self.allocator((size,), U8, device)

    def view(
        self, x: Any, shape: tuple[int, ...], strides: tuple[int, ...], *, offset: int = 0, dtype: Any = None
    ) -> Any:
        """Return a view that starts `offset` after the first element of `x`, with `dtype` if that is given.

        The strides and the offset count elements of the view's own type. Nothing checks the bounds.
        """

    def stream(self, device: int) -> int: ...

    def stream_getter(self, device: int) -> Callable[[], int]:
        """Return a quick function that gives the current stream."""
        return partial(self.stream, device)

    def to_host(self, x: Any) -> Array:
        """Wait for the current stream, and return the values. The result may be a view, so don't write it."""

    def from_host(self, values: Array, device: int) -> Any:
        """Return a row-major copy, which any stream can read at once."""


def numpy_dtype(dtype: Any) -> DType:
    """Convert a type's name, or a NumPy, CuPy or PyTorch dtype."""
    return _numpy_dtype(dtype if isinstance(dtype, Hashable) else repr(dtype))


@lru_cache(maxsize=256)
def _numpy_dtype(dtype: Any) -> DType:
    if isinstance(dtype, str):
        dtype = _SHORT_NAMES.get(dtype, dtype)
    name = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    with contextlib.suppress(TypeError):
        known: DType = COMPLEX32 if isinstance(name, str) and name == "complex32" else np.dtype(name)
        if known.kind in "biufc" or known == COMPLEX32 or known.name.startswith(("bfloat16", "float8")):
            return known if known.isnative else known.newbyteorder("=")
    raise TypeError(f"gemmsmith computes with numbers, such as float16, bfloat16 and float32, not {dtype}")


def is_complex(dtype: Any) -> bool:
    """Return whether a dtype, a type's name, or any item in a tuple of those is complex."""
    if type(dtype) is tuple:
        return any(map(is_complex, dtype))
    known = getattr(dtype, "is_complex", None)  # PyTorch's
    if known is not None:
        return known is True
    if isinstance(dtype, np.dtype):
        # Before ml_dtypes 0.7, COMPLEX32 has one of those other kinds.
        return dtype.kind == "c" or (dtype.kind in "VW" and dtype == COMPLEX32)
    return isinstance(dtype, str | type) and _names_complex(dtype)


@lru_cache(maxsize=256)
def _names_complex(name: str | type) -> bool:
    with contextlib.suppress(TypeError):
        return is_complex(numpy_dtype(name))
    return False
