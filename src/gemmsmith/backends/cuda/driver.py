"""Initialisation of the CUDA driver, and exceptions for its error codes."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from cuda import bindings
from cuda.bindings import driver

from gemmsmith.backends.errors import NoGpuError

PER_THREAD_STREAM = 2
DEFAULT_STREAMS = frozenset({0, 1, PER_THREAD_STREAM})  # these handles mean a stream of the current context

_DRIVER_ABI = 12000  # CUDA 12.0
_FIRST_DRIVERS = {12: 525, 13: 580}  # the oldest driver that runs each major version of CUDA


def check(result: tuple[Any, ...]) -> Any:
    """Raise the error of a driver call, or return its value if it has one."""
    error = result[0]
    if error == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise RuntimeError(
            "CUDA can't be used in a process that was forked after its parent had used it. "
            "Start processes by the 'spawn' method."
        )
    if error:
        raise RuntimeError(f"the CUDA driver reported {error.name}")
    return result[1] if len(result) > 1 else None


def check_code(error: int) -> None:
    """Raise the error that an `entry_point` returned."""
    check((driver.CUresult(error),))


@cache
def entry_point(name: bytes, types: tuple[Any, ...] = (), may_wait: bool = False) -> Callable[..., int]:
    """Return a driver's function without the bindings' wrapper, which is slow to convert its arguments."""
    flags = driver.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    address = check(driver.cuGetProcAddress(name, _DRIVER_ABI, int(flags)))
    prototype = ctypes.CFUNCTYPE if may_wait else ctypes.PYFUNCTYPE  # PYFUNCTYPE keeps the GIL
    return prototype(ctypes.c_int, *types)(int(address))


@contextlib.contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """Relax this thread's capture mode.

    Otherwise a call such as loading a module would break a graph capture.
    """
    exchange = driver.cuThreadExchangeStreamCaptureMode
    mode = check(exchange(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        exchange(mode)


def gpu_count() -> int:
    try:
        (error,) = driver.cuInit(0)
    except RuntimeError as reason:
        raise NoGpuError("the NVIDIA driver isn't installed") from reason
    if error and error != driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise NoGpuError(f"the NVIDIA driver found no GPU to use ({error.name})")
    count = int(check(driver.cuDeviceGetCount()))
    _require_driver_for_toolchain()
    return count


def driver_version() -> tuple[int, int]:
    """Return the newest version of CUDA that the driver supports."""
    version = int(check(driver.cuDriverGetVersion()))
    return version // 1000, version % 1000 // 10


def _require_driver_for_toolchain() -> None:
    """Raise an error if the driver is too old for the toolchain.

    A driver runs the machine code of every toolchain of its own major version, and of earlier ones.
    """
    (major, minor), needed = driver_version(), int(bindings.__version__.split(".")[0])
    if major < needed:
        newer = f"{_FIRST_DRIVERS[needed]} or later" if needed in _FIRST_DRIVERS else f"for CUDA {needed}"
        extra = f"gemmsmith[cu{major}], or " if major in _FIRST_DRIVERS else ""
        raise NoGpuError(
            f"the NVIDIA driver supports CUDA up to {major}.{minor}, and the installed toolchain is "
            f"CUDA {needed}'s. Install {extra}NVIDIA's driver {newer}."
        )
