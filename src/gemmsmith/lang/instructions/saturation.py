"""Conversions from floats to one-byte types, which clamp to the type's finite range."""

from __future__ import annotations

from functools import cache

import numpy as np

from gemmsmith.lang.conversions import ROUNDED_TO_ODD, narrowing, where_available
from gemmsmith.lang.machine import ADA, TURING
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.recorder import mistake
from gemmsmith.lang.types import (
    BYTE_FLOATS,
    C_NAMES,
    F32,
    F64,
    I8,
    U8,
    U32,
    Array,
    DType,
    rounded_to_odd,
    saturated,
)
from gemmsmith.lang.values import Value, compute, lift


def saturate(x: Value, dtype: DType) -> Value:
    """Convert a value as `saturate_pair` does. A value that has the type already stays as it is."""
    return x if x.dtype == dtype else saturate_pair(x, lift(0, x.dtype), dtype).to(U8).view(dtype)


def saturate_pair(low: Value, high: Value, dtype: DType) -> Value:
    """Return two values as E4M3, E5M2, I8 or U8, in the two low bytes of a U32.

    A value past the type's range, even an infinite one, becomes the nearest finite value. Floats round to
    nearest even and keep NaN. Integers round toward zero, and NaN becomes 0.
    """
    if dtype not in (*BYTE_FLOATS, I8, U8):
        raise mistake(f"a saturated pair is of E4M3, E5M2, I8 or U8, not {dtype}")
    # An integer that float32 can't hold is far past every one-byte type's range.
    source = F64 if F64 in (low.dtype, high.dtype) else F32
    low, high = low.to(source), high.to(source)
    if source == F64 and dtype in BYTE_FLOATS:
        low, high, source = compute(_ROUND_TO_ODD, F32, low), compute(_ROUND_TO_ODD, F32, high), F32
    return compute(_saturate_pair(source, dtype), U32, low, high)


_ROUND_TO_ODD = Instruction(
    "round_to_odd",
    "round_to_odd({0})",
    rounded_to_odd,
    pure=True,
    definition=f"DEVICE float round_to_odd(double x) {{\n{ROUNDED_TO_ODD}  return odd;\n}}",
)


@cache
def _saturate_pair(source: DType, dtype: DType) -> Instruction:
    def meaning(low: Array, high: Array) -> Array:
        low_bits, high_bits = (saturated(np.asarray(x), dtype).view(U8).astype(U32) for x in (low, high))
        pair: Array = low_bits | high_bits << np.uint32(8)
        return pair

    name, real = f"saturate_{source.name}_to_{dtype.name}_pair", C_NAMES[source]
    if dtype in BYTE_FLOATS:
        assembly = f"""\
  unsigned short pair;
  asm("cvt.rn.satfinite.{C_NAMES[dtype]}x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;"""
        architecture, one = ADA, narrowing("x", dtype, saturates=True)
    else:
        kind, least, most = "s8" if dtype == I8 else "u8", np.iinfo(dtype).min, np.iinfo(dtype).max
        # These conversions saturate. A float's NaN becomes 0, but a double's becomes the least integer.
        whole = "__float2int_rz({0})" if source == F32 else "{0} != {0} ? 0 : __double2int_rz({0})"
        assembly = f"""\
  unsigned pair;
  asm("cvt.pack.sat.{kind}.s32.b32 %0, %2, %1, 0;"
      : "=r"(pair) : "r"({whole.format("low")}), "r"({whole.format("high")}));
  return pair;"""
        architecture = TURING
        one = f"  return x != x ? 0 : x < {least} ? {least & 0xFF} : x > {most} ? {most} : (int)x & 0xFF;"
    definition = f"""\
DEVICE unsigned {name}_byte({real} x) {{
{one}
}}
DEVICE unsigned {name}({real} low, {real} high) {{
{where_available(architecture, assembly, f"  return {name}_byte(low) | {name}_byte(high) << 8;")}
}}"""
    return Instruction("saturate_pair", f"{name}({{0}}, {{1}})", meaning, pure=True, definition=definition)
