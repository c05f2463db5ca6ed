"""Casts between types. Those of narrow floats are PTX where the GPU has it, and plain C++ elsewhere."""

from __future__ import annotations

from functools import cache

import numpy as np

from gemmsmith.lang.machine import ADA, AMPERE, HOPPER
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.types import (
    BF16,
    BOOL,
    C_NAMES,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I32,
    NARROW_FLOATS,
    Array,
    DType,
    convert,
    rounded_to_tf32,
)

_PTX_TYPES = {F16: ("f16", "h"), BF16: ("bf16", "h"), F32: ("f32", "f"), F64: ("f64", "d")}
# The first NVIDIA architecture that does each in one instruction.
_IN_PTX = {(F16, F32): 0, (F32, F16): 0, (F64, F16): 0, (F32, BF16): AMPERE, (F64, BF16): HOPPER}
# The bits of fraction, the exponent's bias, and the first code that isn't finite. E4M3's is its NaN.
_BYTE_FORMATS = {E4M3: (3, 7, 0x7F), E5M2: (2, 15, 0x7C)}

# A double that is rounded to odd, and then to nearest in fewer bits, is rounded once.
ROUNDED_TO_ODD = """\
  const float near = (float)x;
  const float odd = __uint_as_float((__float_as_uint(near) - (fabs((double)near) > fabs(x))) | (near != x));
"""


def _widening(source: DType) -> str:
    """Return C++ that returns `x` as a float."""
    if source == F16:
        return "  return __builtin_bit_cast(_Float16, x);"
    if source == BF16:
        return "  return __uint_as_float((unsigned)x << 16);"
    fraction, bias, limit = _BYTE_FORMATS[source]
    return f"""\
  const unsigned size = x & 0x7Fu, bits = (x & 0x80u) << 24 | size << {23 - fraction};
  if (size >= {limit:#x}) return __uint_as_float(bits | 0x7F800000u);
  return __uint_as_float(bits) * 0x1p{127 - bias}f;"""


def narrowing(x: str, target: DType, *, saturates: bool = False) -> str:
    """Return C++ that returns the float named `x`, rounded to nearest even. Only fp8 can saturate."""
    if target == F16:
        return f"  return __builtin_bit_cast(f16, (_Float16){x});"
    if target == BF16:
        return f"""\
  const unsigned bits = __float_as_uint({x});
  return {x} != {x} ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;"""
    fraction, bias, limit = _BYTE_FORMATS[target]
    dropped, limit = 23 - fraction, limit - saturates
    return f"""\
  const unsigned bits = __float_as_uint({x}), size = bits & 0x7FFFFFFFu;
  const float whole = 0x1p{dropped + 1 - bias}f;  // its last bit is the smallest subnormal
  const unsigned code = size < {128 - bias}u << 23
      ? __float_as_uint(__uint_as_float(size) + whole) - __float_as_uint(whole)
      : ((size + {2 ** (dropped - 1) - 1:#x} + (size >> {dropped} & 1)) >> {dropped})
          - {(127 - bias) << fraction};
  return (bits >> 24 & 0x80) | ({x} != {x} ? 0x7F : code < {limit:#x} ? code : {limit:#x});"""


def where_available(architecture: int, assembly: str, elsewhere: str) -> str:
    """Return a function's body that is `assembly` on NVIDIA's GPUs from that architecture on."""
    since = f" && __CUDA_ARCH__ >= {architecture}0" if architecture else ""
    return f"#if !defined(__HIP__){since}\n{assembly}\n#else\n{elsewhere}\n#endif"


def converting_function(name: str, source: DType, target: DType) -> str:
    """Return C++ that widens a narrow float to F32, or rounds F32 or F64 to one."""
    if target == F32:
        body = _widening(source)
    else:
        body = narrowing("x", target) if source == F32 else ROUNDED_TO_ODD + narrowing("odd", target)
    if (source, target) in _IN_PTX:
        (ptx_source, reads), (ptx_target, writes) = _PTX_TYPES[source], _PTX_TYPES[target]
        ptx = f"cvt{'' if target == F32 else '.rn'}.{ptx_target}.{ptx_source} %0, %1;"
        assembly = f'  {C_NAMES[target]} y; asm("{ptx}" : "={writes}"(y) : "{reads}"(x)); return y;'
        body = where_available(_IN_PTX[source, target], assembly, body)
    elif source in _BYTE_FORMATS:  # PTX widens these in pairs, and only as far as F16
        ptx = f"{{.reg .f16x2 p; .reg .f16 h; cvt.rn.f16x2.{C_NAMES[source]}x2 p, %1; mov.b32 {{h, _}}, p; "
        ptx += "cvt.f32.f16 %0, h;}"
        body = where_available(
            ADA, f'  float y; asm("{ptx}" : "=f"(y) : "h"((unsigned short)x)); return y;', body
        )
    return f"DEVICE {C_NAMES[target]} {name}({C_NAMES[source]} x) {{\n{body}\n}}"


# An addition has four times the rate of a conversion. The first number is exactly 2**52 + 2**31 + x.
_BY_ADDITION = "  return __hiloint2double(0x43300000, x ^ 0x80000000) - 0x1.000008p52;"
_I32_TO_F64 = f"DEVICE double i32_to_f64(int x) {{\n{where_available(0, _BY_ADDITION, '  return x;')}\n}}"


@cache
def conversion(source: DType, target: DType) -> Instruction:
    """Return the instruction for a cast.

    Narrow floats widen to F32, and round to nearest even from F32 or F64.
    """

    def meaning(x: Array) -> Array:
        return convert(np.asarray(x), target)

    if (source, target) == (I32, F64):
        return Instruction("convert", "i32_to_f64({0})", meaning, pure=True, definition=_I32_TO_F64)
    if source not in NARROW_FLOATS and target not in NARROW_FLOATS:
        cuda = "{0} != 0" if target == BOOL else f"({C_NAMES[target]}){{0}}"
        return Instruction("convert", cuda, meaning, pure=True)
    name = "_to_".join(C_NAMES[x] if x in NARROW_FLOATS else _PTX_TYPES[x][0] for x in (source, target))
    definition = converting_function(name, source, target)
    return Instruction("convert", f"{name}({{0}})", meaning, pure=True, definition=definition)


_BIT_CAST = """\
template <class To, class From> DEVICE To bits_as(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}"""


@cache
def bit_cast(source: DType, target: DType) -> Instruction:
    def meaning(x: Array) -> Array:
        return np.asarray(x).view(target)

    if not {source, target} & {F32, F64}:  # C++ holds all the others as integers
        return Instruction("view", f"({C_NAMES[target]}){{0}}", meaning, pure=True)
    cuda = f"bits_as<{C_NAMES[target]}, {C_NAMES[source]}>({{0}})"
    return Instruction("view", cuda, meaning, pure=True, definition=_BIT_CAST)


_ROUND_TF32 = """\
DEVICE float round_tf32(float x) {
  const unsigned bits = __float_as_uint(x);
  return __uint_as_float((x != x ? 0x7FFFFFFFu : bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000u);
}"""
ROUND_TF32 = Instruction("round_tf32", "round_tf32({0})", rounded_to_tf32, pure=True, definition=_ROUND_TF32)
