"""CuPy's arrays."""

from __future__ import annotations

from typing import Any

import cupy

from gemmsmith.arrays.interface import Allocator, Description, Library
from gemmsmith.backends.cuda.memory import StreamMemory
from gemmsmith.lang.types import DType


class _CuPy(Library):
    name = "CuPy"
    strides_count_bytes = True

    def inspect(self, x: Any) -> tuple[Any, int, Description]:
        memory = x.data
        return x, memory.ptr, (x.dtype, x.shape, x.strides, memory.device_id, memory.ptr & 15)

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Allocator:
        def allocate() -> tuple[Any, int]:
            with cupy.cuda.Device(device):
                x = cupy.empty(shape, dtype)
            return x, x.data.ptr

        return allocate

    def scratch_allocator(self, size: int, device: int) -> Allocator:
        from_pool = super().scratch_allocator(size, device)

        def allocate() -> tuple[Any, int]:
            stream = cupy.cuda.get_current_stream(device)
            if not stream.is_capturing():
                return from_pool()
            # CuPy's pool knows nothing of graphs, and would give these bytes to an array between replays.
            memory = StreamMemory(size, device, stream.ptr)
            return memory, memory.address

        return allocate

    def stream(self, device: int) -> int:
        return int(cupy.cuda.get_current_stream(device).ptr)


_LIBRARY = _CuPy()


def library_for(kind: type) -> Library:
    return _LIBRARY
