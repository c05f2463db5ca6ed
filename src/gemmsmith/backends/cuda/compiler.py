"""Compilation of a Program to machine code with NVRTC. It needs no GPU."""

from __future__ import annotations

import functools
from typing import NamedTuple

from cuda import bindings

from gemmsmith.backends import cache
from gemmsmith.backends.errors import NoGpuError
from gemmsmith.lang import Program, to_cuda


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # ptxas reports registers, spills and serialised wgmmas here


def _options(architecture: str) -> list[str]:
    target = "sm_90a" if architecture == "sm_90" else architecture  # only sm_90a has wgmma
    # The compiler must not fuse multiplies and adds, or an epilogue's bits would differ between kernels.
    return [f"--gpu-architecture={target}", "--fmad=false", "--std=c++17", "--ptxas-options=--verbose"]


def _nvrtc_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as reason:
        extra = f"gemmsmith[cu{bindings.__version__.split('.')[0]}]"
        raise NoGpuError(f"NVIDIA's compiler, NVRTC, can't be loaded. Install {extra}.") from reason
    return major, minor


def _require_nvrtc_for(architecture: str) -> None:
    from cuda.bindings import nvrtc

    major, minor = _nvrtc_version()
    known, capability = nvrtc.nvrtcGetSupportedArchs()[1], int(architecture.removeprefix("sm_").rstrip("af"))
    if capability in known:
        return
    if capability < min(known):
        remedy = "Install gemmsmith[cu12]." if major > 12 else "No supported toolchain has it."
    elif major < 13:
        remedy = "Install gemmsmith[cu13], with NVIDIA's driver 580 or later."
    else:
        remedy = "Get a newer one with `pip install --upgrade nvidia-cuda-nvrtc`."
    raise NoGpuError(f"NVRTC {major}.{minor} can't compile for this GPU, which is {architecture}. {remedy}")


def compile_source(source: str, architecture: str) -> Compiled:
    from cuda.bindings import nvrtc

    _require_nvrtc_for(architecture)
    options = [option.encode() for option in _options(architecture)]
    if tuple(nvrtc.nvrtcVersion()[1:]) >= (12, 9):
        options.append(b"--no-cache")  # a hit in the driver's own cache leaves the log empty
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"gemmsmith.cu", 0, [], [])
    try:
        (error,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.rstrip(b"\0").decode(errors="replace")
        if error:
            raise RuntimeError(f"NVRTC couldn't compile a kernel ({error.name}):\n{text}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return Compiled(bytes(cubin), text)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def toolchain_key(architecture: str) -> str:
    """Return everything besides the source that affects the machine code."""
    return "\n".join(["NVRTC {}.{}".format(*_nvrtc_version()), bindings.__version__, *_options(architecture)])


def source_key(source: str, architecture: str) -> str:
    return f"{toolchain_key(architecture)}\n{source}"


def cubin_of_source(source: str, architecture: str) -> bytes:
    cubin = cache.read(key := source_key(source, architecture))
    if cubin is None:
        cubin = compile_source(source, architecture).cubin
        cache.write(key, cubin)
    return cubin


def cubin_of(program: Program, architecture: str) -> bytes:
    return cubin_of_source(to_cuda(program), architecture)
