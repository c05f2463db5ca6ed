"""NumPy's arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmsmith.arrays.interface import CPU, Allocator, Description, HostLibrary
from gemmsmith.lang.types import Array, DType


class _NumPy(HostLibrary):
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

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Allocator:
        def allocate() -> tuple[Any, int]:
            x = np.empty(shape, dtype)
            return x, x.ctypes.data

        return allocate

    def stream(self, device: int) -> int:
        return 0

    def as_numpy(self, x: Array) -> Array:
        return np.asarray(x)


def _describe(x: Array) -> tuple[int, Description]:
    address = x.ctypes.data
    return address, (x.dtype, x.shape, x.strides, CPU, address & 15)


_LIBRARY = _NumPy()


def library_for(kind: type) -> HostLibrary:
    if hasattr(kind, "mask"):
        raise TypeError("a product would ignore a masked array's mask. Pass `x.filled(0)`.")
    return _LIBRARY
