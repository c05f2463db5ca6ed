"""Moving 16-bit values in the tensor cores' register layout."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from gemmsmith.lang.instructions.access import side_by_side
from gemmsmith.lang.instructions.ptx import ptx
from gemmsmith.lang.machine import WARP, Machine
from gemmsmith.lang.memory import Shared
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.types import C_NAMES, F32, U16, U32, Array, DType
from gemmsmith.lang.values import Value, compute, execute, lift


def round_pair(low: Value, high: Value, dtype: DType) -> Value:
    """Two values rounded once to F16 or BF16, in one U32."""
    if low.dtype != F32:  # round it the slow way; the pair's own rounding then changes nothing
        low, high = low.to(dtype).to(F32), high.to(dtype).to(F32)
    return compute(_round_pair(dtype), U32, low, lift(high, F32))


@cache
def _round_pair(dtype: DType) -> Instruction:
    def meaning(low: Array, high: Array) -> Array:
        low_bits, high_bits = (np.asarray(x).astype(dtype).view(U16).astype(U32) for x in (low, high))
        pair: Array = low_bits | high_bits << np.uint32(16)
        return pair

    name = f"round_{C_NAMES[dtype]}_pair"
    definition = f"""\
DEVICE unsigned {name}(float low, float high) {{
  unsigned pair;
  asm("cvt.rn.{C_NAMES[dtype]}x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}}"""
    return Instruction("round_pair", f"{name}({{0}}, {{1}})", meaning, pure=True, definition=definition)


def store_matrices(row: Shared, pairs: Sequence[Value]) -> None:
    """The warp stores four 8 x 8 matrices of 16-bit values.

    Lane `8 * i + r` gives the address of row `r` of matrix `i`. Lane `l` holds in `pairs[i]` columns
    `2 * (l % 4)` and the next of that matrix's row `l // 4`.
    """

    def meaning(machine: Machine, address: Array, *held: Array) -> None:
        by_lane = side_by_side(machine, held, U32).reshape(-1, 8, 4, 4)  # [warp, row, pair, matrix]
        machine.store_shared(address, by_lane.transpose(0, 3, 1, 2).copy().reshape(-1, 4))

    text = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$row], {$a, $b, $c, $d};"
    instruction = ptx("store_matrices", text, meaning, WARP, row="shared", a="u32", b="u32", c="u32", d="u32")
    execute(instruction, row.operand, *(lift(pairs[i], U32) for i in range(4)))
