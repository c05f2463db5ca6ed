"""bitsandbytes' 4-bit weights. Their blocks run over the flattened weight, and their table is in the file."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gemmsmith.api.importing.tensors import (
    FLOATS,
    Arguments,
    bytes_of,
    finite,
    is_array,
    on_host,
    shape_of,
    whole_number,
)
from gemmsmith.api.transfers import placed
from gemmsmith.formats.quantization import NESTED_BLOCK, NF4
from gemmsmith.lang.types import F32, U8, Array


def read_nf4(
    weight: Any,
    absmax: Any,
    quant_map: Any = None,
    quant_state: Any = None,
    nested_absmax: Any = None,
    nested_quant_map: Any = None,
    shape: Sequence[int] | None = None,
    blocksize: int = 64,
    nested_offset: float | None = None,
    nested_blocksize: int = NESTED_BLOCK,
    quant_type: str = "nf4",
    nested_dtype: Any = None,
) -> Arguments:
    """Read a 4-bit weight of bitsandbytes.

    `quant_state` has the later arguments as JSON. For experts that were saved separately, it is a list.
    """
    given: dict[str, Any] = {"shape": shape, "blocksize": blocksize, "nested_offset": nested_offset}
    given |= {"nested_blocksize": nested_blocksize, "quant_type": quant_type}
    is_list = isinstance(quant_state, list | tuple)
    states = [given | _parsed(x) for x in (quant_state if is_list else [quant_state])]
    state, offsets = states[0], [x.pop("nested_offset") for x in states]
    if any(x != state for x in states):
        raise ValueError("the experts' quant_state must agree in all but nested_offset")
    sizes, blocksize = _checked_state(state, has_table=quant_map is not None)
    full, k = (len(states), *sizes) if is_list else sizes, sizes[-1]

    shape_of(weight, "weight", ["uint8", *FLOATS])  # `quant_storage` may disguise the bytes as floats
    pairs = _rows(bytes_of(weight.reshape(-1)), "weight", len(states), -(-math.prod(sizes) // 2), full)
    pairs = pairs << 4 | pairs >> 4  # the first code is in a byte's high half
    blocks = -(-math.prod(sizes) // blocksize)
    shape_of(absmax, "absmax", FLOATS if nested_absmax is None else ["uint8"])
    scales, nested = _rows(finite(absmax, "absmax"), "absmax", len(states), blocks, full), None

    if nested_absmax is not None:
        if nested_quant_map is None or None in offsets:
            raise ValueError("nested_absmax needs nested_quant_map, and a nested_offset in quant_state")
        shape_of(nested_absmax, "nested_absmax", FLOATS)
        size = whole_number(state["nested_blocksize"], "nested_blocksize")
        outer = on_host(finite(nested_absmax, "nested_absmax")).astype(F32)
        outer = _rows(outer, "nested_absmax", len(states), -(-blocks // max(size, 1)), full)
        added = np.array(finite(offsets, "nested_offset"), F32)
        nested = _table(nested_quant_map, "nested_quant_map", 256), outer, added
        if size != NESTED_BLOCK or k % blocksize or len(sizes) > 2:  # our kernels can't read this nesting
            plain = nested[0][on_host(scales)] * outer[:, np.arange(blocks) // size] + added[:, None]
            scales, nested = placed(plain, weight), None

    group = math.gcd(k, blocksize)
    if group % 16:
        raise ValueError(
            f"its blocks of {blocksize} run across rows, which needs K={k} to be a multiple of 16"
        )
    if group < blocksize:
        scales = scales[:, placed(np.arange(math.prod(sizes) // group) * group // blocksize, weight)]
    return {
        "format": "nf4",
        "codes": pairs.reshape(*full[:-1], k // 2),
        "packed": True,
        "scales": scales.reshape(*full[:-1], k // group),
        "block": (1, group),
        "table": NF4 if quant_map is None else _table(quant_map, "quant_map", 16),
        "nested": nested,
        "dtype": state.get("dtype"),
    }


def _parsed(state: Any) -> dict[str, Any]:
    if state is None or isinstance(state, Mapping):
        return {name: x for name, x in (state or {}).items() if not is_array(x)}
    try:
        parsed = json.loads(on_host(state).astype(U8).tobytes() if is_array(state) else state)
    except (TypeError, ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise ValueError("quant_state must be a dictionary, its JSON, or an array of that text's bytes")
    return parsed


def _checked_state(state: Mapping[str, Any], *, has_table: bool) -> tuple[tuple[int, ...], int]:
    """Return the weight's shape and the size of a block."""
    if state["quant_type"] not in (("nf4", "fp4") if has_table else ("nf4",)):
        raise ValueError(f"quant_type must be 'nf4', or 'fp4' with a quant_map, not {state['quant_type']!r}")
    if not isinstance(shape := state["shape"], Sequence) or len(shape) not in (2, 3):
        raise ValueError(f"quant_state or `shape` must give the weight's shape as [n, k], not {shape!r}")
    sizes = tuple(whole_number(x, "each size in the shape") for x in shape)
    if min(blocksize := whole_number(state["blocksize"], "blocksize"), *sizes) < 1:
        raise ValueError(f"the shape {sizes} and the blocksize {blocksize} must be positive")
    return sizes, blocksize


def _rows(x: Any, name: str, count: int, length: int, shape: Sequence[int]) -> Any:
    if (found := math.prod(x.shape)) != count * length:
        raise ValueError(
            f"for a weight of shape {tuple(shape)}, {name} must have {count * length:,} elements, "
            f"not {found:,}"
        )
    return x.reshape(count, length)


def _table(x: Any, name: str, length: int) -> Array:
    if is_array(x):
        shape_of(x, name, [*FLOATS, "float64"])
    tables = np.atleast_2d(on_host(finite(x, name))).astype(F32)
    if tables.shape[1:] != (length,) or (tables != tables[0]).any():
        raise ValueError(f"{name} must be one table of {length} values, not of shape {np.shape(on_host(x))}")
    first: Array = tables[0]
    return first
