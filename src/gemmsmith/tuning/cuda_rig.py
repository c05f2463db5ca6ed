"""The tuner's access to an NVIDIA GPU, through the driver and without a framework."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Self

import numpy as np
from cuda.bindings import driver

from gemmsmith.backends import Resources
from gemmsmith.backends.cuda.card import Gpu
from gemmsmith.backends.cuda.driver import check
from gemmsmith.lang import Program
from gemmsmith.lang.types import Array
from gemmsmith.timing import driver_clock
from gemmsmith.tuning.rig import Rig


class CudaRig(Rig):
    backend: Gpu

    def __enter__(self) -> Self:
        self.enter_context(self.backend.current())
        self.stream = int(check(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))))
        self.callback(driver.cuStreamDestroy, self.stream)
        return self

    def allocate(self, size: int) -> int:
        result = driver.cuMemAlloc(size)
        if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError(
                f"the GPU has no room for another {size:,} bytes. The tuner needs two copies or more of the "
                "operands and of the result, outside any framework's pool."
            )
        address = int(check(result))
        self.callback(driver.cuMemFree, address)
        # Callbacks run in reverse, so this precedes the free.
        self.callback(driver.cuStreamSynchronize, self.stream)
        return address

    def upload(self, address: int, values: Array) -> None:
        check(driver.cuMemcpyHtoDAsync(address, values.ctypes.data, values.nbytes, self.stream))
        check(driver.cuStreamSynchronize(self.stream))

    def download(self, address: int, size: int) -> Array:
        raw = np.empty(size, np.uint8)
        check(driver.cuMemcpyDtoHAsync(raw.ctypes.data, address, size, self.stream))
        check(driver.cuStreamSynchronize(self.stream))
        return raw

    def poison(self, address: int, size: int) -> None:
        check(driver.cuMemsetD8Async(address, 0xFF, size, self.stream))

    def resources(self, program: Program) -> Resources:
        """Ask the driver for the kernel's resources. Getting NVRTC's log would take a second compile."""
        names = driver.CUfunction_attribute
        with self.backend.current():
            registers, local_bytes = (
                int(check(driver.cuFuncGetAttribute(name, self.backend.context().function(program).handle)))
                for name in (names.CU_FUNC_ATTRIBUTE_NUM_REGS, names.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)
            )
        return Resources(registers, local_bytes, program.shared_bytes)

    def captured(self, work: Callable[[], object]) -> AbstractContextManager[Callable[[], float]]:
        return driver_clock.captured(work, self.stream)
