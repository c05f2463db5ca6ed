"""One GPU: its context, its facts, and the kernels loaded on it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Any

from cuda.bindings import driver

from gemmsmith import lang
from gemmsmith.backends.cuda.compiler import cubin_of
from gemmsmith.backends.cuda.driver import check, gpu_count
from gemmsmith.backends.cuda.launching import BoundKernel, launch_config, launcher
from gemmsmith.backends.cuda.textures import Textures
from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Launch, Launcher
from gemmsmith.lang import Program
from gemmsmith.lang.machine import HOPPER
from gemmsmith.lang.printer import entry_name


@cache
def open_gpu(index: int) -> Gpu:
    gpu_count()
    return Gpu(index)


class Gpu:
    def __init__(self, index: int) -> None:
        self.handle = check(driver.cuDeviceGet(index))
        self.architecture = "sm_{}{}".format(
            *(self._fact(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        )
        self.shared_bytes = self._fact("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.context = check(driver.cuDevicePrimaryCtxRetain(self.handle))  # the one that frameworks use
        self.functions: dict[Program, Any] = {}
        self.textures = Textures(self.handle)

    def _fact(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(driver.cuDeviceGetAttribute(attribute, self.handle)))

    @cached_property
    def device(self) -> Device:
        multiprocessors = self._fact("MULTIPROCESSOR_COUNT")
        transfers_per_s = 2e3 * self._fact("MEMORY_CLOCK_RATE")
        return Device(
            name=check(driver.cuDeviceGetName(256, self.handle)).split(b"\0")[0].decode(),
            architecture=self.architecture,
            multiprocessors=multiprocessors,
            shared_bytes=self.shared_bytes,
            l2_bytes=self._fact("L2_CACHE_SIZE"),
            memory_bytes_per_s=transfers_per_s * self._fact("GLOBAL_MEMORY_BUS_WIDTH") / 8,
            clusters=(multiprocessors, *self._larger_clusters()),
        )

    def _larger_clusters(self) -> list[int]:
        """A cluster lies within one group of multiprocessors, and the groups differ from card to card."""
        if self.architecture != "sm_90":
            return []
        with self.current():
            probe = self.function(lang.trace(lambda args: lang.sync_block(), "probe", threads=128))
            configs = [launch_config(size, 128, self.shared_bytes, size, False) for size in range(2, 9)]
            return [int(check(driver.cuOccupancyMaxActiveClusters(probe, config))) for config in configs]

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        check(driver.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def function(self, program: Program) -> Any:
        if program not in self.functions:
            module = check(driver.cuModuleLoadData(cubin_of(program, self.architecture)))
            function = check(driver.cuModuleGetFunction(module, entry_name(program).encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(driver.cuFuncSetAttribute(function, limit, self.shared_bytes))
            self.functions[program] = function
        return self.functions[program]

    def bind(self, launches: Sequence[Launch]) -> Launcher:
        early = int(self.architecture.removeprefix("sm_")) >= HOPPER
        with self.current():
            kernels = [
                BoundKernel(self.function(x.program), x, self.textures, can_start_early=early)
                for x in launches
            ]
        return launcher(kernels, int(self.context), self.current)
