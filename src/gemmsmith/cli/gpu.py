"""The GPU that the commands work on."""

from __future__ import annotations

from gemmsmith.backends import NoGpuError, cuda, hip
from gemmsmith.backends.device import Device

ARCHITECTURE = "sm_90"


def usable_gpu() -> Device | str:
    """GPU 0, or the reason why the library's own kernels can't run on one."""
    try:
        device = cuda.gpus()[0]
    except NoGpuError as error:
        try:
            device = hip.gpus()[0]
        except NoGpuError:  # only NVIDIA's reason has a remedy that would help
            return str(error).rstrip(".") + "."
    if device.architecture != ARCHITECTURE:
        return f"{device.name} is {device.architecture}, and the kernels need Hopper ({ARCHITECTURE})."
    return device
