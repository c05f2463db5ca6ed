"""Starting the driver, and turning its codes into errors."""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver

from gemmsmith.backends.cuda import NoGpuError


def check(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, if it has one."""
    error = result[0]
    if error == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise RuntimeError(
            "CUDA can't be used in a process that was forked after its parent had used it. "
            "Start processes by the 'spawn' method."
        )
    if error:
        raise RuntimeError(f"the CUDA driver reported {error.name}")
    return result[1] if len(result) > 1 else None


def gpu_count() -> int:
    try:
        (error,) = driver.cuInit(0)
    except RuntimeError as reason:
        raise NoGpuError("the NVIDIA driver isn't installed") from reason
    if error and error != driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise NoGpuError(f"the NVIDIA driver found no GPU to use ({error.name})")
    return int(check(driver.cuDeviceGetCount()))
