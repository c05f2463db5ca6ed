"""Ampere's tensor cores: one warp multiplies operands that are in its registers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from gemmsmith.lang.instructions.access import side_by_side
from gemmsmith.lang.instructions.matrices import by_warp
from gemmsmith.lang.instructions.ptx import call_of
from gemmsmith.lang.machine import AMPERE, WARP, Handle, Machine
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.recorder import mistake
from gemmsmith.lang.types import C_NAMES, F32, NARROW_FLOATS, U32, Array, DType
from gemmsmith.lang.values import Registers, Value, execute, lift


def mma(acc: Registers, a: Sequence[Value] | Registers, b: Sequence[Value] | Registers, dtype: DType) -> None:
    """The warp does acc += A[16, 16] @ B[16, 8]. Each U32 of `a` and `b` is two neighbours along K.

    With `group = lane // 4` and `pair = lane % 4 * 2`:

    - `a[i]` is A[group + i % 2 * 8, pair + i // 2 * 8] and the next column.
    - `b[i]` is B[pair + i * 8, group] and the next row.
    - `acc[i]` is row `group + i // 2 * 8` and column `pair + i % 2`.
    """
    if (acc.dtype, len(acc), len(a), len(b)) != (F32, 4, 4, 2) or dtype not in NARROW_FLOATS:
        raise mistake(
            "mma multiplies 4 pairs by 2 pairs of F16 or BF16 into 4 F32 registers, "
            f"not {len(a)} by {len(b)} of {dtype} into {len(acc)} {acc.dtype}"
        )
    execute(_mma(dtype), acc, *(lift(pair, U32) for pair in (*a, *b)))


@cache
def _mma(dtype: DType) -> Instruction:
    def meaning(machine: Machine, acc: Handle, *pairs: Array) -> None:
        # [warp, group, pair, register, half]
        held = by_warp(machine, side_by_side(machine, pairs, U32).view(dtype).astype(F32), 6, 2)
        a = held[..., :4, :].reshape(-1, 8, 4, 2, 2, 2).transpose(0, 4, 1, 3, 2, 5).reshape(-1, 16, 16)
        b = held[..., 4:, :].transpose(0, 3, 2, 4, 1).reshape(-1, 16, 8)
        product = (a @ b).reshape(-1, 2, 8, 4, 2).transpose(1, 4, 0, 2, 3).reshape(4, -1)
        machine.mma_add(acc, product, flops=len(a) * 2 * 16 * 8 * 16)

    kind = C_NAMES[dtype]
    name = f"mma_m16n8k16_{kind}"
    definition = f"""\
DEVICE void {name}(
    Registers<float, 4>& acc, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {{
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
      "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}}"""
    return Instruction("mma", call_of(name, 7), meaning, definition=definition, together=WARP, needs=AMPERE)
