"""Hopper's tensor cores: four warps multiply asynchronously, with B in shared memory."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from gemmsmith.lang.instructions import formats
from gemmsmith.lang.instructions.ptx import call_of, ptx
from gemmsmith.lang.machine import CHUNK_BYTES, HOPPER, WARPGROUP, Handle, Machine, swizzled
from gemmsmith.lang.memory import Shared
from gemmsmith.lang.program import Instruction
from gemmsmith.lang.recorder import mistake
from gemmsmith.lang.types import BOOL, BYTE_FLOATS, C_NAMES, F16, HALF_FLOATS, I32, U32, U64, Array, DType
from gemmsmith.lang.values import Registers, Value, compute, execute, lift

_SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}
_SWIZZLES = {code: swizzle for swizzle, code in _SWIZZLE_CODES.items()}
_COLUMNS = range(8, 257, 8)
_INTEGER_COLUMNS = (8, 16, 24, *range(32, 257, 16))


def matrix_descriptor(start: Shared, *, leading: int, stride: int, swizzle: int) -> Value:
    """Return the descriptor by which wgmma finds an operand.

    Adding `x` to it moves `start` by `16 * x` bytes.

    `stride` is the bytes between groups of eight rows of shared memory. `leading` matters to an M- or
    N-major operand, where it is the bytes between boxes that are `swizzle` bytes wide. With no swizzle,
    an operand is made of blocks of 8 rows of 16 bytes, `leading` bytes apart along K and `stride` along
    M or N.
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
    """Return the addresses of an operand's chunks, as [M or N, K] if K-major, else as [K, M or N]."""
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
    """Return an operand as [M or N, K]."""
    values = formats.as_multiplied(warpgroup.mma_operand(*_chunks(descriptor, size, k_major)), dtype)
    return values.reshape(size, -1) if k_major else values.reshape(-1, size).T


def _from_registers(registers: Array, dtype: DType) -> Array:
    """Return A as [M, K].

    A register is (16 bytes of K, 8 rows), and a thread is (16 rows, row, 4 bytes of K).
    """
    words = registers.reshape(2, 2, 4, 8, 4).transpose(2, 1, 3, 0, 4).reshape(64, -1)
    return formats.as_multiplied(words, dtype)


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
    a: Value | Registers,
    b: Value,
    dtype: DType,
    *,
    b_dtype: DType | None = None,
    accumulate: Value | bool = True,
    a_k_major: bool = True,
    b_k_major: bool = True,
) -> None:
    """Start acc (+)= A[64, K] @ B[K, 2 * len(acc)], given their descriptors. K is 32 bytes.

    With `t` the thread in its warpgroup, `acc[i]` is row `t // 32 * 16 + t % 32 // 4 + i // 2 % 2 * 8`
    and column `i // 4 * 8 + t % 4 * 2 + i % 2`.

    An `acc` of F32 takes F16, BF16, F32 (which is cut to tf32), or E4M3 and E5M2, which may be mixed and
    whose sums keep only about 14 bits. One of I32 takes I8 and U8, which may be mixed, and wraps.
    Only F16 and BF16 may be M- or N-major.

    An `acc` of U32 holds the same sums as F16, sums `2 * i` and `2 * i + 1` in `acc[i]`. So B has
    `4 * len(acc)` columns, and the operands must be F16.

    `a` may instead be four U32 registers, which hold each warp's 16 rows as `mma` takes them. Write them
    before `wgmma_fence(a)`, and not again until the `wgmma_wait` that covers this wgmma.
    """
    b_dtype = dtype if b_dtype is None else b_dtype
    columns = len(acc) * (4 if acc.dtype == U32 else 2)
    has_shape = columns in (_INTEGER_COLUMNS if acc.dtype == I32 else _COLUMNS)
    if not has_shape or not formats.can_multiply(acc.dtype, dtype, b_dtype):
        raise mistake(
            "wgmma multiplies F16, BF16, F32, or E4M3 and E5M2 into 4 to 128 F32 registers, in steps of 4; "
            "F16 into 2 to 64 U32, in steps of 2; or I8 and U8 into 4, 12, or 8 to 128 I32, in steps of 8; "
            f"not {formats.pair_name(dtype, b_dtype)} into {len(acc)} {acc.dtype}"
        )
    if dtype not in HALF_FLOATS and not (a_k_major and b_k_major):
        raise mistake(f"wgmma takes {dtype} only K-major. Transpose the operand before it is loaded.")
    if isinstance(a, Registers) and ((len(a), a.dtype) != (4, U32) or not a_k_major or a is acc):
        raise mistake("an A in registers is four U32 of its own, with neighbours along K in each")
    a_form = "r" if isinstance(a, Registers) else "k" if a_k_major else "m"
    instruction = _wgmma(len(acc), columns, acc.dtype, dtype, b_dtype, a_form, b_k_major)
    execute(
        instruction,
        acc,
        a if isinstance(a, Registers) else lift(a, U64),
        lift(b, U64),
        lift(accumulate, BOOL),
    )


@cache
def _wgmma(
    count: int, columns: int, held: DType, a_dtype: DType, b_dtype: DType, a_form: str, b_k_major: bool
) -> Instruction:
    """A is in registers ("r"), K-major ("k") or M-major ("m")."""
    mma_k, in_registers = formats.K_BYTES // a_dtype.itemsize, a_form == "r"

    def meaning(machine: Machine, acc: Handle, a: Handle, *others: Array) -> None:
        uniform = others if in_registers else (*others, a)
        for warpgroup, (b, accumulate, *descriptor) in machine.by_group(WARPGROUP, *uniform):
            total = warpgroup.mma_accumulator(acc, _as_matrix, flops=2 * 64 * columns * mma_k)
            if in_registers:
                left = _from_registers(warpgroup.mma_fragment(a), a_dtype)
            else:
                left = _operand(warpgroup, descriptor[0], 64, a_dtype, a_form == "k")
            right = _operand(warpgroup, b, columns, b_dtype, b_k_major)
            if not accumulate:
                total[...] = 0
            if a_dtype in BYTE_FLOATS:
                total[...] = formats.add_fp8_products(total, left, right)
            else:
                total += (left @ right.T).astype(I32) if held == I32 else formats.products(left, right.T)

    shape, kinds = f"m64n{columns}k{mma_k}", formats.PTX_NAMES
    majors = f"{a_form}{'k' if b_k_major else 'n'}"
    name = f"wgmma_{shape}_{formats.pair_name(a_dtype, b_dtype, kinds)}_{majors}"
    registers = ", ".join(f"%{i}" for i in range(count))
    signs = "" if held == I32 else ", 1, 1"
    transposes = f", {int(not b_k_major)}" if a_dtype in HALF_FLOATS else ""
    if in_registers:
        a_type, a_inputs = "Registers<unsigned, 4>&", ", ".join(f'"r"(a[{i}])' for i in range(4))
        a_text, b_at = "{" + ", ".join(f"%{count + i}" for i in range(4)) + "}", count + 4
    else:
        a_type, a_inputs, a_text, b_at = "unsigned long long", '"l"(a)', f"%{count}", count + 1
        transposes = transposes and f", {int(a_form == 'm')}{transposes}"
    text = (
        f"{{ .reg .pred p; setp.ne.b32 p, %{b_at + 1}, 0; "
        f"wgmma.mma_async.sync.aligned.{shape}.{formats.SUMS[held]}.{kinds[a_dtype]}.{kinds[b_dtype]} "
        f"{{{registers}}}, {a_text}, %{b_at}, p{signs}{transposes}; }}"
    )
    quoted = "\n".join(f'      "{line} "' for line in textwrap.wrap(text, 100))
    definition = f"""\
DEVICE void {name}(
    Registers<{C_NAMES[held]}, {count}>& acc, {a_type} a, unsigned long long b, bool accumulate) {{
  asm volatile(
{quoted}
      : {_updates(count, held)}
      : {a_inputs}, "l"(b), "r"((int)accumulate) : "memory");
}}"""
    return Instruction(
        "wgmma", call_of(name, 4), meaning, definition=definition, together=WARPGROUP, needs=HOPPER
    )


def _updates(count: int, held: DType) -> str:
    updates = (f'"{formats.CONSTRAINTS[held]}"(acc[{i}])' for i in range(count))
    return "\n        ".join(textwrap.wrap(", ".join(updates), 100))


def wgmma_fence(*fragments: Registers) -> None:
    """Order this thread's own use of the accumulators and of A's registers before the wgmmas that follow.

    Name the A registers that were just written, or the compiler may compute them after the fence.
    """
    for fragment in fragments:
        if fragment.dtype != U32:
            raise mistake(f"an A in registers is of U32, not {fragment.dtype}")
        execute(_PIN_FRAGMENT, fragment)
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
        pin_registers(acc)


def pin_registers(acc: Registers) -> None:
    """Keep the compiler from moving this warpgroup's work on `acc` across this point. It costs nothing."""
    if acc.dtype not in formats.CONSTRAINTS:
        raise mistake(f"an accumulator is of F32, I32 or U32 registers, not {acc.dtype}")
    execute(_pin(acc.dtype), acc)


@cache
def _pin(held: DType) -> Instruction:
    def meaning(machine: Machine, acc: Handle) -> None:
        machine.collect_accumulator(acc, _as_registers)

    return _pinning(held, meaning)


def _pinning(held: DType, meaning: Callable[[Machine, Handle], None]) -> Instruction:
    definition = f"""\
template <int N> DEVICE void pin_registers(Registers<{C_NAMES[held]}, N>& acc) {{
  #pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "{formats.CONSTRAINTS[held]}"(acc[i]) :: "memory");
}}"""
    return Instruction(
        "pin_registers", "pin_registers({0})", meaning, definition=definition, together=WARPGROUP
    )


_PIN_FRAGMENT = _pinning(U32, lambda machine, fragment: machine.pin_fragment(fragment))
