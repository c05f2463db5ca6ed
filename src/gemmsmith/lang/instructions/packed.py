"""Arithmetic on the parts of a 32-bit word."""

from __future__ import annotations

from functools import cache

import numpy as np

from gemmsmith.lang.instructions.ptx import call_of
from gemmsmith.lang.machine import AMPERE, TURING
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.recorder import mistake
from gemmsmith.lang.types import C_NAMES, F64, HALF_FLOATS, U16, U32, Array, DType, convert
from gemmsmith.lang.values import Index, Value, compute, lift


def dot_bytes(x: Index, y: Index, total: Index) -> Value:
    """Return `total` plus the products of x's and y's four bytes. All three are U32."""
    return compute(_DOT_BYTES, U32, lift(x, U32), lift(y, U32), lift(total, U32))


def _dotted(x: Array, y: Array, total: Array) -> Array:
    return sum(((x >> shift & 0xFF) * (y >> shift & 0xFF) for shift in range(0, 32, 8)), total)


_DOT_BYTES = Instruction(
    "dot_bytes",
    "dot_bytes({0}, {1}, {2})",
    _dotted,
    pure=True,
    definition="""\
DEVICE unsigned dot_bytes(unsigned x, unsigned y, unsigned total) {
  asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(total) : "r"(x), "r"(y));
  return total;
}""",
    needs=TURING,
)


def multiply_pairs(x: Value, y: Value, dtype: DType) -> Value:
    """Return the products of the halves of two U32, as F16 or BF16, each rounded once."""
    return fma_pairs(x, y, lift(0x80008000, U32), dtype)  # adds -0


def fma_pairs(x: Value, y: Value, z: Value, dtype: DType) -> Value:
    """Return `x * y + z` for each half of three U32, as F16 or BF16, rounded once. Subnormals count."""
    if dtype not in HALF_FLOATS:
        raise mistake(f"a pair is of F16 or BF16, not {dtype}")
    return compute(_fma_pairs(dtype), U32, lift(x, U32), lift(y, U32), lift(z, U32))


@cache
def _fma_pairs(dtype: DType) -> Instruction:
    def meaning(*words: Array) -> Array:
        def half(shift: int) -> Array:
            x, y, z = (np.asarray(word >> shift).astype(U16).view(dtype).astype(F64) for word in words)
            bits: Array = convert(np.asarray(x * y + z), dtype).view(U16).astype(U32) << shift
            return bits

        pair: Array = half(0) | half(16)
        return pair

    name = f"fma_{C_NAMES[dtype]}_pairs"
    definition = f"""\
DEVICE unsigned {name}(unsigned x, unsigned y, unsigned z) {{
  asm("fma.rn.{C_NAMES[dtype]}x2 %0, %1, %2, %3;" : "=r"(x) : "r"(x), "r"(y), "r"(z));
  return x;
}}"""
    return Instruction("fma_pairs", call_of(name, 3), meaning, pure=True, definition=definition, needs=AMPERE)


def repeat_half(x: Value, half: int) -> Value:
    """Return a U32 that has the low (0) or the high (1) half of `x` twice."""
    return compute(_repeat_half(half), U32, lift(x, U32))


@cache
def _repeat_half(half: int) -> Instruction:
    def meaning(x: Array) -> Array:
        return (x >> 16 * half & 0xFFFF) * 0x10001

    name, part = f"repeat_half_{half}", ("low", "high")[half]
    definition = f"""\
DEVICE unsigned {name}(unsigned x) {{
  asm("{{.reg .b16 low, high; mov.b32 {{low, high}}, %0; mov.b32 %0, {{{part}, {part}}};}}" : "+r"(x));
  return x;
}}"""
    return Instruction(
        "repeat_half", call_of(name, 1), meaning, pure=True, definition=definition, needs=AMPERE
    )
