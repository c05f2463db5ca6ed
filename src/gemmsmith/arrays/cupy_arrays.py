"""CuPy's arrays."""

from __future__ import annotations

import math
from typing import Any

import cupy
import numpy as np

from gemmsmith.arrays.interface import Allocator, Description, Library
from gemmsmith.backends.cuda.memory import StreamMemory
from gemmsmith.lang.types import Array, DType

_current_device, _current_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream


def _allocated(size: int, device: int) -> Any:
    if _current_device() == device:
        return cupy.cuda.alloc(size)
    with cupy.cuda.Device(device):
        return cupy.cuda.alloc(size)


class _CuPy(Library):
    name = "CuPy"
    strides_count_bytes = True

    def inspect(self, x: Any) -> tuple[Any, int, Description]:
        memory = x.data
        return x, memory.ptr, (x.dtype, x.shape, x.strides, memory.device_id, memory.ptr & 15)

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Allocator:
        size = math.prod(shape) * dtype.itemsize

        def allocate() -> tuple[Any, int]:
            memory = _allocated(size, device)
            return cupy.ndarray(shape, dtype, memory), memory.ptr  # `cupy.empty` refuses fp8

        return allocate

    def scratch_allocator(self, size: int, device: int) -> Allocator:
        def allocate() -> tuple[Any, int]:
            stream = _current_stream(device)
            if stream.ptr and stream.is_capturing():  # the default stream can't be captured
                # CuPy's pool knows nothing of graphs, and would give these bytes to an array between replays.
                return (memory := StreamMemory(size, device, stream.ptr)), memory.address
            return (pooled := _allocated(size, device)), pooled.ptr

        return allocate

    def view(
        self, x: Any, shape: tuple[int, ...], strides: tuple[int, ...], *, offset: int = 0, dtype: Any = None
    ) -> Any:
        dtype = x.dtype if dtype is None else dtype
        size = dtype.itemsize
        if min(strides, default=0) >= 0:
            return cupy.ndarray(
                shape, dtype, x.data + offset * size, tuple([step * size for step in strides])
            )
        # The constructor refuses a negative stride, which only a slice can make.
        offset += sum(max(count - 1, 0) * min(step, 0) for count, step in zip(shape, strides, strict=True))
        forward = self.view(x, shape, tuple(map(abs, strides)), offset=offset, dtype=dtype)
        return forward[tuple(slice(None, None, -1 if step < 0 else 1) for step in strides)]

    def stream(self, device: int) -> int:
        return int(_current_stream(device).ptr)

    def to_host(self, x: Any) -> Array:
        values: Array = x.view(f"u{x.itemsize}").get().view(x.dtype) if x.itemsize <= 2 else x.get()
        return values

    def from_host(self, values: Array, device: int) -> Any:
        values = np.asarray(values, order="C")
        with cupy.cuda.Device(device):
            x, stream = cupy.empty(values.shape, values.dtype), cupy.cuda.get_current_stream()
            x.data.copy_from_host_async(values.ctypes.data, values.nbytes, stream)
            stream.synchronize()
        return x


_LIBRARY = _CuPy()


def library_for(kind: type) -> Library:
    return _LIBRARY
