"""What a compiled kernel takes of a multiprocessor, as its code object says."""

from __future__ import annotations

import struct
from typing import Any

from gemmsmith.backends.hip.compiler import code_object_of
from gemmsmith.backends.resources import Resources
from gemmsmith.lang import Program

# An ELF note's type (NT_AMDGPU_METADATA) and owner. Its length comes before them, and its content after.
_NOTE = struct.pack("<I8s", 32, b"AMDGPU")


def metadata(code_object: bytes) -> dict[str, Any]:
    """The compiler's record of the one kernel in a code object."""
    import msgpack

    before, _, after = code_object.partition(_NOTE)
    (length,) = struct.unpack("<I", before[-4:])
    kernel: dict[str, Any] = msgpack.unpackb(after[:length])["amdhsa.kernels"][0]
    return kernel


def resources(program: Program, architecture: str) -> Resources:
    kernel = metadata(code_object_of(program, architecture))
    return Resources(
        registers=kernel[".vgpr_count"],
        spill_bytes=kernel[".private_segment_fixed_size"],
        shared_bytes=kernel[".group_segment_fixed_size"] + program.shared_bytes,
    )
