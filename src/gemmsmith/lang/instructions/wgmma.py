"""Hopper's tensor cores: four warps multiply operands in shared memory, asynchronously."""

from __future__ import annotations

import textwrap
from functools import cache, lru_cache

import numpy as np

from gemmsmith.lang.instructions.ptx import call_of, ptx
from gemmsmith.lang.machine import CHUNK_BYTES, HOPPER, WARPGROUP, Handle, Machine, swizzled
from gemmsmith.lang.memory import Shared
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.recorder import mistake
from gemmsmith.lang.types import BOOL, C_NAMES, F16, F32, NARROW_FLOATS, U32, U64, Array, DType
from gemmsmith.lang.values import Registers, Value, compute, execute, lift

_SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}
_SWIZZLES = {code: swizzle for swizzle, code in _SWIZZLE_CODES.items()}
_CONSTRAINTS = {F32: "+f", U32: "+r"}  # for each type of accumulator


def matrix_descriptor(start: Shared, *, leading: int, stride: int, swizzle: int) -> Value:
    """How wgmma finds an operand. Adding `x` to it moves `start` by `16 * x` bytes.

    `stride` is the bytes between groups of eight rows of shared memory. `leading` matters to an M- or
    N-major operand, where it is the bytes between boxes that are `swizzle` bytes wide. With no swizzle,
    an operand is made of 8 x 8 matrices, `leading` bytes apart along K and `stride` along M or N.
    """
    if swizzle not in _SWIZZLE_CODES or leading % 16 or stride % 16:
        raise mistake("a descriptor takes a swizzle of 0, 32, 64 or 128 bytes, and distances in steps of 16")
    fields = leading >> 4 << 16 | stride >> 4 << 32 | _SWIZZLE_CODES[swizzle] << 62

    def meaning(address: Array, others: Array) -> Array:
        descriptor: Array = ((address & 0x3FFFF) >> 4).astype(U64) | others
        return descriptor

    definition = """\
DEVICE unsigned long long matrix_descriptor(int start, unsigned long long fields) {
  return (shared_address(start) & 0x3FFFF) >> 4 | fields;
}"""
    instruction = Instruction(
        "matrix_descriptor",
        call_of("matrix_descriptor", 2),
        meaning,
        pure=True,
        definition=definition,
        needs=HOPPER,
    )
    return compute(instruction, U64, start.operand, lift(fields, U64))


@lru_cache(maxsize=1024)
def _chunks(descriptor: int, size: int, k_major: bool) -> tuple[Array, int]:
    """The addresses of an operand's chunks, as [M or N, K] if it is K-major and else as [K, M or N]."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle = _SWIZZLES[descriptor >> 62]
    row, chunk = np.indices((size, 2) if k_major else (16, size // 8)).reshape(2, -1)
    row_bytes = swizzle or CHUNK_BYTES
    if not swizzle and not k_major:
        leading, stride = stride, leading
    box, inside = np.divmod(chunk * CHUNK_BYTES, row_bytes)
    addresses = start + row // 8 * stride + row % 8 * row_bytes + box * leading + inside
    return swizzled(addresses, swizzle), swizzle


def _operand(warpgroup: Machine, descriptor: int, size: int, dtype: DType, k_major: bool) -> Array:
    """An operand as [M or N, K]."""
    values = warpgroup.mma_operand(*_chunks(descriptor, size, k_major)).view(dtype).astype(F32)
    return values.reshape(size, 16) if k_major else values.reshape(16, size).T


def _as_matrix(registers: Array) -> Array:
    if registers.dtype == U32:
        registers = registers.T.copy().view(F16).T
    # A register is (8 columns, 8 rows, column), and a thread is (16 rows, row, 2 columns).
    return registers.reshape(-1, 2, 2, 4, 8, 4).transpose(3, 1, 4, 0, 5, 2).reshape(64, -1)


def _as_registers(matrix: Array) -> Array:
    registers = matrix.reshape(4, 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, WARPGROUP)
    return registers.T.copy().view(U32).T if matrix.dtype == F16 else registers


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

    An `acc` of U32 holds the same sums as F16, sums `2 * i` and `2 * i + 1` in `acc[i]`. So B has
    `4 * len(acc)` columns, and the operands must be F16.
    """
    if acc.dtype == U32:
        if len(acc) not in range(2, 65, 2) or dtype != F16:
            raise mistake(
                "for F16 sums, wgmma multiplies F16 into 2 to 64 U32 registers, in steps of 2, "
                f"not {dtype} into {len(acc)}"
            )
    elif acc.dtype != F32 or len(acc) not in range(4, 129, 4) or dtype not in NARROW_FLOATS:
        raise mistake("wgmma multiplies F16 or BF16 into 4 to 128 F32 registers, in steps of 4")
    instruction = _wgmma(len(acc), acc.dtype, dtype, a_k_major, b_k_major)
    execute(instruction, acc, lift(a, U64), lift(b, U64), lift(accumulate, BOOL))


@cache
def _wgmma(count: int, held: DType, dtype: DType, a_k_major: bool, b_k_major: bool) -> Instruction:
    columns, sums = (4 * count, "f16") if held == U32 else (2 * count, "f32")

    def meaning(machine: Machine, acc: Handle, *operands: Array) -> None:
        for warpgroup, (a, b, accumulate) in machine.by_group(WARPGROUP, *operands):
            total = warpgroup.mma_accumulator(acc, _as_matrix, flops=2 * 64 * columns * 16)
            left = _operand(warpgroup, a, 64, dtype, a_k_major)
            right = _operand(warpgroup, b, columns, dtype, b_k_major)
            if accumulate:
                total += left @ right.T
            else:
                total[...] = left @ right.T

    shape, kind = f"m64n{columns}k16", C_NAMES[dtype]
    name = f"wgmma_{shape}_{kind}_{'k' if a_k_major else 'm'}{'k' if b_k_major else 'n'}"
    registers = ", ".join(f"%{i}" for i in range(count))
    text = (
        f"{{ .reg .pred p; setp.ne.b32 p, %{count + 2}, 0; "
        f"wgmma.mma_async.sync.aligned.{shape}.{sums}.{kind}.{kind} {{{registers}}}, "
        f"%{count}, %{count + 1}, p, 1, 1, {int(not a_k_major)}, {int(not b_k_major)}; }}"
    )
    quoted = "\n".join(f'      "{line} "' for line in textwrap.wrap(text, 100))
    definition = f"""\
DEVICE void {name}(
    Registers<{C_NAMES[held]}, {count}>& acc, unsigned long long a, unsigned long long b, bool accumulate) {{
  asm volatile(
{quoted}
      : {_updates(count, held)}
      : "l"(a), "l"(b), "r"((int)accumulate) : "memory");
}}"""
    return Instruction(
        "wgmma", call_of(name, 4), meaning, definition=definition, together=WARPGROUP, needs=HOPPER
    )


def _updates(count: int, held: DType) -> str:
    updates = (f'"{_CONSTRAINTS[held]}"(acc[{i}])' for i in range(count))
    return "\n        ".join(textwrap.wrap(", ".join(updates), 100))


def wgmma_fence() -> None:
    """Order this thread's own use of the accumulators before the wgmmas that follow."""
    execute(ptx("wgmma_fence", "wgmma.fence.sync.aligned;", lambda machine: machine.fence_mmas(), WARPGROUP))


def wgmma_commit() -> None:
    """Make one group of the wgmmas since the last commit."""
    text = "wgmma.commit_group.sync.aligned;"
    execute(ptx("wgmma_commit", text, lambda machine: machine.commit_mmas(), WARPGROUP))


def wgmma_wait(pending: int, *finished: Registers) -> None:
    """Wait until all but the last `pending` groups are done.

    Name the accumulators that will be read next, or the compiler may read them before the wait.
    """
    text = f"wgmma.wait_group.sync.aligned {pending};"
    execute(ptx(f"wgmma_wait_{pending}", text, lambda machine: machine.wait_for_mmas(pending), WARPGROUP))
    for acc in finished:
        if acc.dtype not in _CONSTRAINTS:
            raise mistake(f"an accumulator is of F32 or U32 registers, not {acc.dtype}")
        execute(_pin(acc.dtype), acc)


@cache
def _pin(held: DType) -> Instruction:
    def meaning(machine: Machine, acc: Handle) -> None:
        machine.collect_accumulator(acc, _as_registers)

    definition = f"""\
template <int N> DEVICE void pin_registers(Registers<{C_NAMES[held]}, N>& acc) {{
  #pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "{_CONSTRAINTS[held]}"(acc[i]) :: "memory");
}}"""
    return Instruction(
        "pin_registers", "pin_registers({0})", meaning, definition=definition, together=WARPGROUP
    )
