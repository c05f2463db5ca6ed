"""Hopper's tensor cores: four warps multiply operands in shared memory, asynchronously."""

from __future__ import annotations

import textwrap
from functools import cache

from gemmsmith.lang.instructions.ptx import call_of, ptx, unspecified
from gemmsmith.lang.memory import Shared
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.recorder import mistake
from gemmsmith.lang.types import BOOL, C_NAMES, F32, NARROW_FLOATS, U64, DType
from gemmsmith.lang.values import Registers, Value, compute, execute, lift

_SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}


def matrix_descriptor(start: Shared, *, leading: int, stride: int, swizzle: int) -> Value:
    """How wgmma finds an operand. Adding `x` to it moves `start` by `16 * x` bytes.

    `stride` is the bytes between groups of eight rows of shared memory. `leading` matters to an M- or
    N-major operand, where it is the bytes between boxes that are `swizzle` bytes wide.
    """
    if swizzle not in _SWIZZLE_CODES or leading % 16 or stride % 16:
        raise mistake("a descriptor takes a swizzle of 0, 32, 64 or 128 bytes, and distances in steps of 16")
    fields = leading >> 4 << 16 | stride >> 4 << 32 | _SWIZZLE_CODES[swizzle] << 62
    definition = """\
DEVICE unsigned long long matrix_descriptor(int start, unsigned long long fields) {
  return (shared_address(start) & 0x3FFFF) >> 4 | fields;
}"""
    instruction = Instruction(
        "matrix_descriptor", call_of("matrix_descriptor", 2), unspecified, pure=True, definition=definition
    )
    return compute(instruction, U64, start.operand, lift(fields, U64))


def wgmma(
    acc: Registers,
    a: Value,
    b: Value,
    dtype: DType,
    *,
    accumulate: Value | bool = True,
    a_k_major: bool = True,
    b_k_major: bool = True,
) -> None:
    """Start acc (+)= A[64, 16] @ B[16, 2 * len(acc)], given their descriptors.

    With `t` the thread in its warpgroup, `acc[i]` is row `t // 32 * 16 + t % 32 // 4 + i // 2 % 2 * 8`
    and column `i // 4 * 8 + t % 4 * 2 + i % 2`.
    """
    if acc.dtype != F32 or len(acc) % 4 or not 4 <= len(acc) <= 128 or dtype not in NARROW_FLOATS:
        raise mistake("wgmma multiplies F16 or BF16 into 4 to 128 F32 registers, in steps of 4")
    instruction = _wgmma(len(acc), dtype, a_k_major, b_k_major)
    execute(instruction, acc, lift(a, U64), lift(b, U64), lift(accumulate, BOOL))


@cache
def _wgmma(count: int, dtype: DType, a_k_major: bool, b_k_major: bool) -> Instruction:
    shape, kind = f"m64n{2 * count}k16", C_NAMES[dtype]
    name = f"wgmma_{shape}_{kind}_{'k' if a_k_major else 'm'}{'k' if b_k_major else 'n'}"
    registers = ", ".join(f"%{i}" for i in range(count))
    text = (
        f"{{ .reg .pred p; setp.ne.b32 p, %{count + 2}, 0; "
        f"wgmma.mma_async.sync.aligned.{shape}.f32.{kind}.{kind} {{{registers}}}, "
        f"%{count}, %{count + 1}, p, 1, 1, {int(not a_k_major)}, {int(not b_k_major)}; }}"
    )
    quoted = "\n".join(f'      "{line} "' for line in textwrap.wrap(text, 100))
    definition = f"""\
DEVICE void {name}(
    Registers<float, {count}>& acc, unsigned long long a, unsigned long long b, bool accumulate) {{
  asm volatile(
{quoted}
      : {_updates(count)}
      : "l"(a), "l"(b), "r"((int)accumulate) : "memory");
}}"""
    return Instruction("wgmma", call_of(name, 4), unspecified, definition=definition)


def _updates(count: int) -> str:
    return "\n        ".join(textwrap.wrap(", ".join(f'"+f"(acc[{i}])' for i in range(count)), 100))


def wgmma_fence() -> None:
    """Order this thread's own use of the accumulators before the wgmmas that follow."""
    execute(ptx("wgmma_fence", "wgmma.fence.sync.aligned;", unspecified))


def wgmma_commit() -> None:
    """Make one group of the wgmmas since the last commit."""
    execute(ptx("wgmma_commit", "wgmma.commit_group.sync.aligned;", unspecified))


def wgmma_wait(pending: int, *finished: Registers) -> None:
    """Wait until all but the last `pending` groups are done.

    Name the accumulators that will be read next, or the compiler may read them before the wait.
    """
    execute(ptx(f"wgmma_wait_{pending}", f"wgmma.wait_group.sync.aligned {pending};", unspecified))
    for acc in finished:
        execute(_PIN, acc)


_PIN = Instruction(
    "pin_registers",
    "pin_registers({0})",
    unspecified,
    definition="""\
template <int N> DEVICE void pin_registers(Registers<float, N>& acc) {
  #pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(acc[i]) :: "memory");
}""",
)
