"""CuPy's arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cupy

from gemmsmith.arrays.interface import Description, Library
from gemmsmith.lang.types import DType


class _CuPy:
    name = "CuPy"
    strides_count_bytes = True

    def inspect(self, x: Any) -> tuple[Any, int, Description]:
        return x, *self.inspect_output(x)

    def inspect_output(self, x: Any) -> tuple[int, Description]:
        memory = x.data
        return memory.ptr, (x.dtype, x.shape, x.strides, memory.device_id, memory.ptr & 15)

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Callable[[], tuple[Any, int]]:
        def allocate() -> tuple[Any, int]:
            with cupy.cuda.Device(device):
                x = cupy.empty(shape, dtype)
            return x, x.data.ptr

        return allocate

    def stream(self, device: int) -> int:
        return int(cupy.cuda.get_current_stream(device).ptr)


_LIBRARY = _CuPy()


def library_for(kind: type) -> Library:
    return _LIBRARY
