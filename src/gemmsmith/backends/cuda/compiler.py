"""From a Program to machine code, by NVRTC. It needs no GPU."""

from __future__ import annotations

from typing import NamedTuple

from cuda import bindings

from gemmsmith.backends import cache
from gemmsmith.lang import Program, to_cuda


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # has the registers, the spills and any remark on a serialised wgmma


def _options(architecture: str) -> list[str]:
    target = "sm_90a" if architecture == "sm_90" else architecture  # wgmma exists only there
    # With no fused multiply-add but those written, an epilogue gives the same bits in every kernel.
    return [f"--gpu-architecture={target}", "--fmad=false", "--std=c++17", "--ptxas-options=--verbose"]


def compile_source(source: str, architecture: str) -> Compiled:
    from cuda.bindings import nvrtc  # slow to load, and not needed on a warm cache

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


def cubin_of(program: Program, architecture: str) -> bytes:
    source = to_cuda(program)
    key = "\n".join([bindings.__version__, *_options(architecture), source])
    cubin = cache.read(key)
    if cubin is None:
        cubin = compile_source(source, architecture).cubin
        cache.write(key, cubin)
    return cubin
