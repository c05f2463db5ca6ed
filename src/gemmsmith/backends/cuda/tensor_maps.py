"""A tensor map as a kernel argument. It is encoded once, and later launches only replace its address."""

from __future__ import annotations

import ctypes
import struct
from functools import partial
from typing import Any

from cuda.bindings import driver

from gemmsmith.backends.cuda.driver import check_code, entry_point
from gemmsmith.backends.interface import TensorMapSpec

MAP_BYTES = 128
_BLACKWELL = range(100, 130)  # compute capabilities
_SMALL_TENSOR_BYTES = 128 * 1024


def _constant(kind: Any, name: str) -> int:
    return int(getattr(kind, f"CU_TENSOR_MAP_{name}"))


_TYPES = {x: _constant(driver.CUtensorMapDataType, f"DATA_TYPE_UINT{8 * x}") for x in (1, 2, 4, 8)}
_TF32 = _constant(driver.CUtensorMapDataType, "DATA_TYPE_TFLOAT32")
_SWIZZLES = {x: _constant(driver.CUtensorMapSwizzle, f"SWIZZLE_{x}B") for x in (32, 64, 128)}
_SWIZZLES[0] = _constant(driver.CUtensorMapSwizzle, "SWIZZLE_NONE")
_PROMOTIONS = {x: _constant(driver.CUtensorMapL2promotion, f"L2_PROMOTION_L2_{x}B") for x in (64, 128, 256)}
_NO_INTERLEAVE = _constant(driver.CUtensorMapInterleave, "INTERLEAVE_NONE")
_ZEROS_PAST_THE_EDGE = _constant(driver.CUtensorMapFloatOOBfill, "FLOAT_OOB_FILL_NONE")
_UNIT_STEPS = struct.pack("5I", *[1] * 5)

_POINTER, _ARRAY, _INT = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int
ENCODE_TYPES = _POINTER, _INT, _INT, _POINTER, *[_ARRAY] * 4, *[_INT] * 4


class TensorMapArgument:
    __slots__ = ("cell", "clears_bit_85", "is_encoded", "pointer", "replace_address", "slot", "spec")

    def __init__(self, spec: TensorMapSpec, pointer: int, capability: int) -> None:
        """`pointer` is the map's address in the kernel's argument buffer."""
        self.spec, self.pointer, self.slot, self.is_encoded = spec, pointer, spec.region.slot, False
        self.cell = _POINTER()  # ready-made arguments halve the time that ctypes takes for a call
        self.replace_address = partial(
            entry_point(b"cuTensorMapReplaceAddress"), _POINTER.from_param(pointer), self.cell
        )
        # Drivers set bit 85 for some small tensors with gaps between their rows, and TMA on Blackwell may
        # then fault past the allocation. NVIDIA's release notes for driver 595.71.05 say to clear it.
        self.clears_bit_85 = capability in _BLACKWELL and spec.region.extent[1] < _SMALL_TENSOR_BYTES

    def move(self, address: Any) -> None:
        self.cell.value = address
        if error := self.replace_address() if self.is_encoded else self._encode(address):
            check_code(error)
        if self.clears_bit_85:
            ctypes.c_uint64.from_address(self.pointer + 8).value &= ~(1 << (85 - 64))
        self.is_encoded = True

    def _encode(self, address: int) -> int:
        (_, dtype, shape, strides), box, swizzle, tf32, fetched_bytes = self.spec
        itemsize, rank = dtype.itemsize, len(box)
        return entry_point(b"cuTensorMapEncodeTiled", ENCODE_TYPES)(
            self.pointer,
            _TF32 if tf32 else _TYPES[itemsize],
            rank,
            address,
            struct.pack("Q" * rank, *shape[::-1]),
            # The extra 0 keeps the array from being empty at rank 1.
            struct.pack("Q" * rank, *[x * itemsize for x in strides[-2::-1]], 0),
            struct.pack("I" * rank, *box[::-1]),
            _UNIT_STEPS,
            _NO_INTERLEAVE,
            _SWIZZLES[swizzle],
            _PROMOTIONS[fetched_bytes],
            _ZEROS_PAST_THE_EDGE,
        )
