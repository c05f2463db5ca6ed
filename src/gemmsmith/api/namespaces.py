"""Find an array's own library, such as `numpy` or `torch`, for the few steps that aren't products."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from gemmsmith.core.call import leaves


def namespace_of(x: Any) -> Any:
    if hasattr(x, "__array_namespace__"):
        return x.__array_namespace__()
    return _library_of(type(x))  # type: ignore[arg-type]


@cache
def _library_of(kind: type) -> Any:
    for base in kind.__mro__:
        if (name := base.__module__.partition(".")[0]) in ("numpy", "torch", "cupy"):
            return sys.modules[name]
    raise TypeError(f"this takes an array of NumPy, PyTorch, CuPy or JAX, not a {kind.__name__}")


def without_lists(given: Sequence[Any]) -> list[Any]:
    """Make each list an array of the library and on the device of the first array, or else of NumPy."""
    like = next((y for x in given for y in leaves(x) if getattr(y, "shape", ())), np.empty(0))
    xp = namespace_of(like)
    place = {"device": like.device} if xp.__name__ == "torch" else {}
    if place and like.dtype in (xp.float64, xp.complex128):  # PyTorch would round Python's floats to float32
        return [xp.asarray(np.asarray(x), **place) if type(x) is list else x for x in given]
    return [xp.asarray(x, **place) if type(x) is list else x for x in given]
