"""NumPy's arrays."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from gemmsmith.arrays.interface import CPU, Allocator, Description, Library
from gemmsmith.backends.interface import extent
from gemmsmith.lang.types import Array, DType


class _NumPy(Library):
    name = "NumPy"
    strides_count_bytes = True

    def inspect(self, x: Array) -> tuple[Any, int, Description]:
        if not (x.dtype.isnative and x.flags.aligned):
            x = x.astype(x.dtype.newbyteorder("="))
        return x, *_describe(x)

    def inspect_output(self, x: Array) -> tuple[int, Description]:
        if not x.flags.writeable:
            raise ValueError("out is read-only")
        if not (x.dtype.isnative and x.flags.aligned):
            raise ValueError(
                "out must have the machine's byte order, and elements at multiples of their size"
            )
        return _describe(x)

    def read_only(self, x: Array) -> Array:
        x.flags.writeable = False
        return x

    def as_result(self, x: Array) -> Any:
        return x if x.ndim else x[()]

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Allocator:
        def allocate() -> tuple[Any, int]:
            x = np.empty(shape, dtype)
            return x, x.ctypes.data

        return allocate

    def view(
        self,
        x: Array,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        *,
        offset: int = 0,
        dtype: Any = None,
    ) -> Array:
        dtype = x.dtype if dtype is None else dtype
        address = x.ctypes.data + offset * dtype.itemsize
        return array_at(address, dtype, shape, strides, owner=x, is_read_only=not x.flags.writeable)

    def stream(self, device: int) -> int:
        return 0

    def to_host(self, x: Array) -> Array:
        return np.asarray(self.inspect(x)[0])

    def from_host(self, values: Array, device: int) -> Array:
        return np.array(values, order="C")


def array_at(
    address: int,
    dtype: DType,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    *,
    owner: Any,
    is_read_only: bool = False,
) -> Array:
    """Return a view of host memory, which keeps `owner` alive. The strides count elements."""
    if not address:  # an empty tensor has none
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "data": (address, is_read_only),
        "typestr": f"|V{dtype.itemsize}",  # the interface has no name for ml_dtypes' types
        "shape": shape,
        "strides": tuple([step * dtype.itemsize for step in strides]),
    }
    view: Array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)
    return view


@lru_cache(maxsize=4096)
def viewer(dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Callable[[int], Array]:
    """Return a quick function from an address to a view of the memory there, which keeps nothing alive."""
    low, high = extent(shape, strides, dtype.itemsize)
    if low == high:  # an empty tensor has no address
        return lambda address: np.empty(shape, dtype)
    memory_at: Any = (ctypes.c_char * (high - low)).from_address
    steps = [x * dtype.itemsize for x in strides]
    return lambda address: np.ndarray(shape, dtype, memory_at(address + low), -low, steps)


def _describe(x: Array) -> tuple[int, Description]:
    address = x.ctypes.data
    return address, (x.dtype, x.shape, x.strides, CPU, address & 15)


_LIBRARY = _NumPy()


def library_for(kind: type) -> Library:
    if hasattr(kind, "mask"):
        raise TypeError("a product would ignore a masked array's mask. Pass `x.filled(0)`.")
    return _LIBRARY
