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
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)

# These can be loaded, stored and converted, but arithmetic needs F32.
NARROW_FLOATS = (F16, BF16)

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
    F32: "float",
    F64: "double",
}


def convert(values: Array, dtype: DType) -> Array:
    """`values` as `dtype`, rounded once."""
    if dtype == BF16 and values.dtype.itemsize >= 4 and values.dtype != F32:
        # ml_dtypes goes through float32 and so rounds twice. Rounding to odd first undoes that.
        near = values.astype(F32)
        toward_zero = near.view(U32) - (abs(near) > abs(values)).astype(U32)
        values = np.asarray(toward_zero | (near != values).astype(U32)).view(F32)
    return values.astype(dtype, copy=False)
