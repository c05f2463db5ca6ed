"""From a Program to a code object, by hipRTC. It needs no GPU."""

from __future__ import annotations

import re

from gemmsmith.backends import cache
from gemmsmith.backends.hip import runtime
from gemmsmith.backends.hip.runtime import check
from gemmsmith.lang import Program
from gemmsmith.lang.printer import to_hip


def _options(architecture: str) -> list[str]:
    if not re.fullmatch(r"gfx[0-9a-f]{3,4}", architecture):
        raise ValueError(f"an AMD architecture is a name such as gfx942 or gfx1100, not {architecture!r}")
    # With no fused multiply-add but those written, a kernel gives the same bits as on NVIDIA's GPUs.
    return [f"--offload-arch={architecture}", "-ffp-contract=off", "-std=c++17", "-O3"]


def compile_source(source: str, architecture: str) -> bytes:
    options, hiprtc = [option.encode() for option in _options(architecture)], runtime.bindings().hiprtc
    text = bytearray(source.encode() + b"\0")  # the bindings would keep `bytes` for ever
    program = check(hiprtc.hiprtcCreateProgram(text, b"gemmsmith.hip", 0, [], []))
    try:
        (error,) = hiprtc.hiprtcCompileProgram(program, len(options), options)
        if error:
            log = bytearray(check(hiprtc.hiprtcGetProgramLogSize(program)) + 1)
            hiprtc.hiprtcGetProgramLog(program, log)
            reasons = log.rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(
                f"hipRTC couldn't compile a kernel for {architecture} ({error.name}):\n{reasons}"
            )
        code = bytearray(check(hiprtc.hiprtcGetCodeSize(program)))
        check(hiprtc.hiprtcGetCode(program, code))
        return bytes(code)
    finally:
        hiprtc.hiprtcDestroyProgram(program.createRef())


def code_object_of(program: Program, architecture: str) -> bytes:
    source = to_hip(program)
    key = "\n".join([runtime.version(), *_options(architecture), source])
    code = cache.read(key)
    if code is None:
        code = compile_source(source, architecture)
        cache.write(key, code)
    return code
