"""Each library's pointer, strides, stream and allocator, behind one interface."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

from gemmsmith.arrays.interface import (
    COMPLEX32,
    CPU,
    Allocator,
    Description,
    Library,
    is_complex,
    numpy_dtype,
)

__all__ = [
    "COMPLEX32",
    "CPU",
    "Allocator",
    "Description",
    "Library",
    "decoded",
    "is_complex",
    "is_foreign",
    "library_of",
    "numpy_dtype",
]

# The keys are the package and name of the array's class, so no library is imported until its arrays come.
_ADAPTERS = {
    ("numpy", "ndarray"): "numpy_arrays",
    ("torch", "Tensor"): "torch_tensors",
    ("cupy", "ndarray"): "cupy_arrays",
    ("gemmsmith", "DeviceArray"): "device_array",
}


def _names(kind: type) -> list[tuple[str, str]]:
    return [(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__]


def decoded(x: Any) -> Any:
    """Return an ordinary copy of a quantized or sparse layer's `weight`, and any other array as it is."""
    return x.dequantize() if ("gemmsmith", "WeightTensor") in _names(type(x)) else x


def is_foreign(kind: type) -> bool:
    """Return whether the class has no adapter, but shares its memory by a standard protocol."""
    lends = hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__")
    return lends and not any(name in _ADAPTERS or name[0] in ("jax", "jaxlib") for name in _names(kind))


def _find_library(kind: type) -> Library:
    for name in _names(kind):
        if adapter := _ADAPTERS.get(name):
            library: Library = importlib.import_module(f"{__name__}.{adapter}").library_for(kind)
            return library
    if is_foreign(kind) or any(package in ("jax", "jaxlib") for package, _ in _names(kind)):
        raise TypeError(
            f"a {kind.__name__} can be a dense operand of a product. A Codebook, a BlockSparse and "
            "gemmsmith's other kinds of matrix hold NumPy, PyTorch or CuPy arrays: convert it to one."
        )
    if kind.__module__.startswith(("scipy.sparse", "cupyx.scipy.sparse")):
        raise TypeError(
            f"a {kind.__name__} isn't stored in blocks that our kernels read. Convert it once, with "
            "`gs.BlockSparse.from_scipy(m)`."
        )
    raise TypeError(f"gemmsmith multiplies JAX, DLPack, NumPy, PyTorch and CuPy arrays, not {kind.__name__}")


library_of: Callable[[type], Library] = cache(_find_library)
