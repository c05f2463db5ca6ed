"""These instructions rearrange the bytes or the bits of registers."""

from __future__ import annotations

import numpy as np

from gemmsmith.lang.conversions import where_available
from gemmsmith.lang.instructions.ptx import call_of
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.types import I32, U32, Array
from gemmsmith.lang.values import Index, Value, compute, lift


def permute_bytes(x: Index, y: Index, selector: Index) -> Value:
    """Return a U32 whose byte `i` is picked by hexadecimal digit `i` of `selector`. All three are U32.

    Digits 0 to 3 pick a byte of `x`, lowest first, and 4 to 7 one of `y`. Adding 8 to a digit gives that
    byte's top bit eight times, which extends its sign.
    """
    return compute(_PERMUTE, U32, lift(x, U32), lift(y, U32), lift(selector, U32))


def rotate_right(word: Index, count: Index) -> Value:
    """Return a U32 whose low bits have moved to the top. `count` is an I32, and only its low 5 bits count."""
    return compute(_ROTATE, U32, lift(word, U32), lift(count, I32).view(U32))


def _rotated(word: Array, count: Array) -> Array:
    rotated: Array = word >> (count & 31) | word << (32 - (count & 31) & 31)
    return rotated


_ROTATE = Instruction("rotate_right", "__funnelshift_r({0}, {0}, {1})", _rotated, pure=True)


def _permuted(x: Array, y: Array, selector: Array) -> Array:
    word = np.zeros((), U32)
    for i in range(4):
        digit = selector >> 4 * i
        byte = np.where(digit & 4, y, x) >> (digit & 3) * 8 & 0xFF
        word = word | np.where(digit & 8, (byte >> 7) * 0xFF, byte) << 8 * i
    return word


_ASSEMBLY = '  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(x), "r"(y), "r"(selector));'
_BYTE_BY_BYTE = """\
  for (int i = 0; i < 4; ++i) {
    const unsigned digit = selector >> 4 * i, byte = (digit & 4 ? y : x) >> (digit & 3) * 8 & 0xFF;
    word |= (digit & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }"""
_DEFINITION = f"""\
DEVICE unsigned permute_bytes(unsigned x, unsigned y, unsigned selector) {{
  unsigned word = 0;
{where_available(0, _ASSEMBLY, _BYTE_BY_BYTE)}
  return word;
}}"""
_PERMUTE = Instruction(
    "permute_bytes", call_of("permute_bytes", 3), _permuted, pure=True, definition=_DEFINITION
)
