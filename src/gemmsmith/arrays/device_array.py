"""A bare array on a GPU: for the command line, and for libraries that we know only by DLPack."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from cuda.bindings import driver

from gemmsmith.arrays.dlpack import CUDA, LEGACY_STREAM, Borrowed, capsule_of
from gemmsmith.arrays.interface import Allocator, Description, Library
from gemmsmith.backends import cuda
from gemmsmith.backends.cuda.driver import PER_THREAD_STREAM, check
from gemmsmith.backends.cuda.memory import StreamMemory, wait
from gemmsmith.lang.types import Array, DType


@dataclass(frozen=True, eq=False)
class DeviceArray:
    memory: StreamMemory | Borrowed
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    start: int = 0  # bytes from the memory's address to the first element

    # This stream belongs to the primary context, and a graph can capture it.
    stream: ClassVar[int] = PER_THREAD_STREAM

    @classmethod
    def over(
        cls, memory: StreamMemory | Borrowed, dtype: DType, shape: tuple[int, ...], strides: Any = None
    ) -> DeviceArray:
        """Return an array in that memory. Without `strides`, it is row-major."""
        usual = (dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(memory, dtype, shape, tuple(strides or usual))

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: Any, device: int | None = None) -> DeviceArray:
        """Allocate an array. With no `device`, it is on the first GPU, which this thread makes current."""
        if device is None:
            check(driver.cuCtxSetCurrent(cuda.gpu(0).context().handle))
        memory = StreamMemory(np.dtype(dtype).itemsize * math.prod(shape), device or 0, cls.stream)
        return cls.over(memory, np.dtype(dtype), tuple(shape))

    @classmethod
    def from_host(cls, values: Array, device: int | None = None) -> DeviceArray:
        if values.flags.f_contiguous and not values.flags.c_contiguous:
            return cls.from_host(values.T, device).T
        values = np.asarray(values, order="C")
        x = cls.empty(values.shape, values.dtype, device)
        with cuda.gpu(x.memory.device).current(cls.stream):
            check(driver.cuMemcpyHtoDAsync(x.memory.address, values.ctypes.data, values.nbytes, cls.stream))
            check(driver.cuStreamSynchronize(cls.stream))
        return x

    def to_host(self) -> Array:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        ends = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        raw, low = (
            np.empty(sum(map(abs, ends)) + self.dtype.itemsize, np.uint8),
            sum(x for x in ends if x < 0),
        )
        with cuda.gpu(self.memory.device).current(self.stream):
            first = self.memory.address + self.start + low
            check(driver.cuMemcpyDtoHAsync(raw.ctypes.data, first, raw.size, self.stream))
            check(driver.cuStreamSynchronize(self.stream))
        return np.ndarray(self.shape, self.dtype, raw, -low, self.strides)

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self.memory.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export the array. The consumer's `stream` waits for the products that this thread has started."""
        if stream == 0:
            raise ValueError("DLPack forbids the stream 0. The default stream is 1.")
        if copy or dl_device not in (None, self.__dlpack_device__()) or isinstance(self.memory, Borrowed):
            raise BufferError("a DeviceArray lends only its own memory, where it is, and makes no copy")
        if stream != -1:
            wait(stream or LEGACY_STREAM, self.stream, self.memory.device)
        self.memory.lend()
        return capsule_of(self, self.memory.address + self.start, self.memory.device, max_version)

    @property
    def T(self) -> DeviceArray:  # noqa: N802
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])


class _DeviceArrays(Library):
    name = "DeviceArray"
    strides_count_bytes = True

    def inspect(self, x: DeviceArray) -> tuple[Any, int, Description]:
        address = x.memory.address + x.start
        return x, address, (x.dtype, x.shape, x.strides, x.memory.device, address & 15)

    def inspect_output(self, x: DeviceArray) -> tuple[int, Description]:
        if isinstance(x.memory, Borrowed) and x.memory.is_read_only:
            raise ValueError("out is read-only")
        return self.inspect(x)[1:]

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Allocator:
        def allocate() -> tuple[Any, int]:
            x = DeviceArray.empty(shape, dtype, device)
            return x, x.memory.address

        return allocate

    def view(
        self,
        x: DeviceArray,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        *,
        offset: int = 0,
        dtype: Any = None,
    ) -> DeviceArray:
        dtype = x.dtype if dtype is None else dtype
        size = dtype.itemsize
        return DeviceArray(
            x.memory, dtype, shape, tuple(step * size for step in strides), x.start + offset * size
        )

    def stream(self, device: int) -> int:
        return DeviceArray.stream

    def to_host(self, x: DeviceArray) -> Array:
        return x.to_host()

    def from_host(self, values: Array, device: int) -> DeviceArray:
        return DeviceArray.from_host(np.asarray(values, order="C"), device)


_LIBRARY = _DeviceArrays()


def library_for(kind: type) -> Library:
    return _LIBRARY
