"""`gemmsmith info`."""

from __future__ import annotations

import platform
from dataclasses import asdict
from importlib import metadata

import gemmsmith as gs
from gemmsmith.backends import cuda
from gemmsmith.backends.device import Device
from gemmsmith.cli.gpu import usable_gpu
from gemmsmith.cli.options import Json
from gemmsmith.cli.output import print_facts, print_json

PACKAGES = ("numpy", "ml_dtypes", "torch", "cupy", "cupy-cuda12x", "cupy-cuda13x")


def info(as_json: Json = False) -> None:
    """Show the versions, the GPUs and the kernel cache."""
    versions = {
        "gemmsmith": gs.__version__,
        "Python": platform.python_version(),
        **{name: package.version for name in PACKAGES for package in metadata.distributions(name=name)},
        **cuda.toolchain(),
    }
    try:
        gpus = cuda.gpus()
    except cuda.NoGpuError:
        gpus = []
    gpu = usable_gpu()
    why_no_gpu = gpu if isinstance(gpu, str) else None
    cache = str(cuda.cache_folder())
    if as_json:
        devices = [asdict(device) for device in gpus]
        print_json({"versions": versions, "gpus": devices, "why_no_gpu": why_no_gpu, "cache_folder": cache})
        return
    facts = [*versions.items(), *((f"GPU {index}", _describe(device)) for index, device in enumerate(gpus))]
    if why_no_gpu:
        facts.append(("No usable GPU", why_no_gpu))
    print_facts([*facts, ("Kernel cache", cache)])


def _describe(device: Device) -> str:
    return (
        f"{device.name}, {device.architecture}, {device.multiprocessors} multiprocessors, "
        f"{device.l2_bytes / 2**20:g} MiB of L2, {device.memory_bytes_per_s / 1e12:.2f} TB/s"
    )
