"""What the readers share: checks that name a checkpoint's tensor, and the unpacking of words."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmsmith.api.repacking import copy_of, one_to_a_byte
from gemmsmith.api.transfers import library_for, to_host, view_of
from gemmsmith.lang.types import F32, U8, Array

Arguments = dict[str, Any]  # the keywords of QuantizedWeight's constructor

FLOATS = "float16", "bfloat16", "float32"
WORDS = "int32", "uint32"


def is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, np.generic)


def on_host(x: Any) -> Array:
    return to_host(x) if is_array(x) else np.asarray(x)


def shape_of(x: Any, name: str, dtypes: Sequence[str], axes: int | None = None) -> tuple[int, ...]:
    """Check a tensor's type, and return its shape. It has `axes` axes, or one more in a stack."""
    if not is_array(x):
        raise TypeError(f"{name} must be an array, not {type(x).__name__}")
    if str(x.dtype).removeprefix("torch.") not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(dtypes)}, not {x.dtype}")
    if axes is not None and (x.ndim not in (axes, axes + 1) or 0 in x.shape):
        raise ValueError(
            f"{name} must have {axes} axes, or {axes + 1} for a stack of experts, none of them empty, "
            f"not the shape {tuple(x.shape)}"
        )
    return tuple(x.shape)


def require(x: Any, name: str, dtypes: Sequence[str], shape: Sequence[int], weight: Sequence[int]) -> None:
    """Check the type and the shape of a tensor that goes with a weight of the shape `weight`."""
    if (found := shape_of(x, name, dtypes)) != tuple(shape):
        raise ValueError(
            f"for a weight of shape {tuple(weight)}, {name} must have the shape {tuple(shape)}, not {found}"
        )


def finite(x: Any, name: str) -> Any:
    values = on_host(x)
    if values.dtype.kind in "OSUc" or not np.isfinite(values.astype(F32)).all():
        raise ValueError(f"{name} must hold finite numbers")
    return x


def whole_number(x: Any, name: str) -> int:
    if isinstance(x, bool) or not isinstance(x, int | np.integer):
        raise TypeError(f"{name} must be an integer, not {x!r}")
    return int(x)


def bytes_of(x: Any) -> Any:
    """Return a row-major copy, with each element of the last axis as its bytes, lowest first."""
    copy = copy_of(x)
    shape = (*x.shape[:-1], x.shape[-1] * view_of(x).dtype.itemsize)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return library_for(x).view(copy, shape, strides, dtype=U8)


def fields_of(words: Any, bits: int, count: int) -> Any:
    """Return a byte for each of the first `count` fields along the last axis, from the low bits up."""
    packed = bytes_of(words)
    return one_to_a_byte(packed[..., : -(-count // 2)], count) if bits == 4 else packed[..., :count]


def group_size_for(k: int, groups: int, given: Any, name: str) -> int:
    """Return how many columns share a scale, where the tensor `name` has `groups` scales for each row."""
    if given is not None:
        size = k if whole_number(given, "group_size") == -1 else int(given)
        if size < 1 or -(-k // size) != groups:
            raise ValueError(f"{name} has {groups} groups along K={k}, which doesn't fit group_size={given}")
        return size
    if k % groups or (groups > 1 and k // groups % 16):
        raise ValueError(
            f"{name} has {groups} groups along K={k}, which don't have one size that is a multiple of 16. "
            "If the last is short, pass `group_size`."
        )
    return k // groups
