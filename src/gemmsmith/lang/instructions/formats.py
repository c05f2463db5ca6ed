"""The number formats that the tensor cores multiply, for `mma` and `wgmma` alike."""

from __future__ import annotations

import numpy as np

from gemmsmith.lang.types import BF16, E4M3, E5M2, F16, F32, I8, I32, TF32_BITS, U8, U32, Array, DType

K_BYTES = 32  # the bytes along K that one instruction reads from each row
PTX_NAMES = {F16: "f16", BF16: "bf16", F32: "tf32", E4M3: "e4m3", E5M2: "e5m2", I8: "s8", U8: "u8"}
# For each type of accumulator: its sums in PTX, its registers in inline assembly, and the sets of types
# that it takes. Both operands come from one set.
SUMS = {F32: "f32", U32: "f16", I32: "s32"}
CONSTRAINTS = {F32: "+f", U32: "+r", I32: "+r"}
_OPERANDS = {F32: ({F16}, {BF16}, {F32}, {E4M3, E5M2}), U32: ({F16},), I32: ({I8, U8},)}

_BYTE_VALUES = {dtype: np.arange(256, dtype=U8).view(dtype).astype(F32) for dtype in (E4M3, E5M2)}


def can_multiply(held: DType, a: DType, b: DType) -> bool:
    return any({a, b} <= types for types in _OPERANDS.get(held, ()))


def pair_name(a: DType, b: DType, names: dict[DType, str] | None = None) -> str:
    """Return the two types' names, or one if they agree. They are NumPy's unless `names` is given."""
    types = dict.fromkeys((a, b))
    return "_".join(names[x] for x in types) if names else " and ".join(map(str, types))


def as_multiplied(data: Array, dtype: DType) -> Array:
    """Return contiguous bytes as the values that the tensor cores multiply.

    F32 holds a sum of 32 integer products exactly.
    """
    if dtype == F32:
        return (data.view(U32) & TF32_BITS).view(F32)
    if dtype in _BYTE_VALUES:
        return _BYTE_VALUES[dtype].take(data.view(U8))
    return data.view(dtype).astype(F32)


def products(a: Array, b: Array) -> Array:
    """Return a @ b for one MMA.

    It avoids float32, where the result would depend on BLAS's order of addition, which varies by position.
    """
    found: Array = (a.astype(np.float64) @ b.astype(np.float64)).astype(a.dtype, copy=False)
    return found


_FP8_SUM_BITS = 14


def add_fp8_products(total: Array, a: Array, b: Array) -> Array:
    """Compute total[M, N] + a[M, K] @ b[N, K].T, with the rounding of Hopper's fp8 MMA.

    The products and the old sum are cut to 14 bits below the top of the largest, and so is the new sum.
    """
    is_whole = all(np.array_equal(x, np.trunc(x)) for x in (total, a, b))
    if is_whole and (abs(total) + abs(a) @ abs(b).T).max() < 2**_FP8_SUM_BITS:
        exact: Array = total + a @ b.T
        return exact
    products = a.T.copy()[:, :, None] * b.T.copy()[:, None, :]
    scale = _scale(np.maximum(np.maximum(products.max(axis=0), -products.min(axis=0)), abs(total)))
    products *= scale
    added = (np.trunc(products, out=products).sum(axis=0) + np.trunc(total * scale)) / scale
    scale = _scale(added)
    cut: Array = np.trunc(added * scale) / scale
    return cut


def _scale(largest: Array) -> Array:
    """Return the power of two that moves the bits to keep to the left of the binary point."""
    scale: Array = np.ldexp(np.float32(1), np.minimum(_FP8_SUM_BITS - np.frexp(largest)[1], 127))
    return scale
