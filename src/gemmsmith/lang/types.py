"""The types of a kernel's values. They are NumPy's dtypes, with a C++ name each."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
U8: DType = np.dtype(np.uint8)
I16: DType = np.dtype(np.int16)
U16: DType = np.dtype(np.uint16)
I32: DType = np.dtype(np.int32)
U32: DType = np.dtype(np.uint32)
I64: DType = np.dtype(np.int64)
U64: DType = np.dtype(np.uint64)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)

HALF_FLOATS = (F16, BF16)
BYTE_FLOATS = (E4M3, E5M2)
# These can be loaded, stored and converted, but arithmetic needs F32.
NARROW_FLOATS = HALF_FLOATS + BYTE_FLOATS
TF32_BITS = np.uint32(0xFFFFE000)  # the bits of a float32 that tf32 keeps

C_NAMES = {
    BOOL: "bool",
    I8: "signed char",
    U8: "unsigned char",
    I16: "short",
    U16: "unsigned short",
    I32: "int",
    U32: "unsigned",
    I64: "long long",
    U64: "unsigned long long",
    F16: "f16",
    BF16: "bf16",
    E4M3: "e4m3",
    E5M2: "e5m2",
    F32: "float",
    F64: "double",
}


def convert(values: Array, dtype: DType) -> Array:
    """Return `values` as `dtype`, rounded once.

    A float becomes an integer toward zero, saturating; NaN is 0.
    """
    if dtype.kind in "iu" and values.dtype.kind in "fV":
        wide, least, most = values.astype(F64), np.iinfo(dtype).min, np.iinfo(dtype).max
        is_large = wide >= float(most + 1)
        inside = np.where(is_large | np.isnan(wide), 0, np.maximum(wide, float(least)))
        return np.where(is_large, dtype.type(most), inside.astype(dtype))
    if dtype in (BF16, *BYTE_FLOATS) and values.dtype.itemsize >= 4 and values.dtype != F32:
        # ml_dtypes goes through float32 and so rounds twice. Rounding to odd first undoes that.
        values = rounded_to_odd(values)
    return values.astype(dtype, copy=False)


def saturated(values: Array, dtype: DType) -> Array:
    """Convert as `convert` does, except that fp8 stops at its largest finite value. NaN stays NaN."""
    if dtype not in BYTE_FLOATS:
        return convert(values, dtype)
    most = 448.0 if dtype == E4M3 else 57344.0
    wide = values.astype(F32 if values.dtype.itemsize <= 4 else F64, copy=False)
    return convert(np.asarray(np.clip(wide, -most, most)), dtype)


def rounded_to_odd(values: Array) -> Array:
    """Return float32 values that are cut toward zero, with the last bit set where that lost anything."""
    near = np.asarray(values).astype(F32)
    toward_zero = near.view(U32) - (abs(near) > abs(values)).astype(U32)
    return np.asarray(toward_zero | (near != values).astype(U32)).view(F32)


def rounded_to_tf32(values: Array) -> Array:
    """Round float32 to 10 bits of fraction, to nearest even. A NaN is still a NaN in those bits."""
    bits = np.asarray(values).view(U32)
    nearest = np.where(np.isnan(values), np.uint32(0x7FFFFFFF), bits + 0xFFF + (bits >> 13 & 1))
    return np.asarray(nearest & TF32_BITS).view(F32)
