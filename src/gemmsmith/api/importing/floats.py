"""Codes that are stored as bytes: fp8, int8, and the 4-bit floats of MXFP4 and NVFP4."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmsmith.api.importing.integers import scales_and_block
from gemmsmith.api.importing.tensors import FLOATS, Arguments, finite, is_array, on_host, require, shape_of
from gemmsmith.api.repacking import viewed_as
from gemmsmith.api.transfers import placed, view_of
from gemmsmith.lang.types import BF16, F32, I8, I32, U8

_E4M3 = "float8_e4m3fn"
_EXPONENTS = "uint8", "float8_e8m0fnu"  # each is the power of two `2 ** (byte - 127)`


def read_fp8_blocks(weight: Any, weight_scale_inv: Any, block: Sequence[int] | None = None) -> Arguments:
    """Read DeepSeek's layout. The scales multiply the codes, despite their name."""
    shape = shape_of(weight, "weight", [_E4M3], 2)
    return _scaled_bytes(weight, weight_scale_inv, "weight_scale_inv", shape, None, block)


def read_bytes(
    weight: Any,
    weight_scale: Any,
    weight_zero_point: Any = None,
    group_size: int | None = None,
    block: Sequence[int] | None = None,
) -> Arguments:
    """Read fp8 or int8 codes, with a scale for the tensor, or for each row, group or block."""
    shape = shape_of(weight, "weight", [_E4M3, "int8"], 2)
    arguments = _scaled_bytes(weight, weight_scale, "weight_scale", shape, group_size, block)
    if weight_zero_point is not None and on_host(weight_zero_point).astype(F32).any():
        if arguments["format"] == "fp8":
            raise ValueError("weight_zero_point must be zero for fp8")
        require(weight_zero_point, "weight_zero_point", ["int8"], weight_scale.shape, shape)
        arguments["zero_points"] = weight_zero_point.reshape(arguments["scales"].shape)
    return arguments


def _scaled_bytes(
    weight: Any, scales: Any, name: str, shape: Sequence[int], group_size: Any, block: Any
) -> Arguments:
    if isinstance(scales, int | float | np.generic):
        scales = placed(np.full((*shape[:-2], 1), scales, F32), weight)
    shape_of(scales, name, FLOATS + _EXPONENTS)
    if view_of(scales).dtype.itemsize == 1:
        exponents = on_host(_exponents(scales, name)).astype(I32) - 127
        scales = placed(np.ldexp(F32.type(1), exponents).astype(BF16), weight)
    scales, sides = scales_and_block(scales, name, shape, group_size, block)
    format = "int8" if view_of(weight).dtype == I8 else "fp8"
    return {"format": format, "codes": weight, "scales": scales, "block": sides, "dtype": scales.dtype}


def read_mxfp4(blocks: Any, scales: Any) -> Arguments:
    """Read gpt-oss's layout, which has an axis for the 16 bytes of each group."""
    *rows, groups, size = shape_of(blocks, "blocks", ["uint8"], 3)
    if size != 16:
        raise ValueError(f"blocks must end in an axis of 16 bytes, not have the shape {tuple(blocks.shape)}")
    return _mxfp4(blocks.reshape(*rows, 16 * groups), "blocks", scales, "scales")


def read_compressed_mxfp4(weight_packed: Any, weight_scale: Any) -> Arguments:
    return _mxfp4(weight_packed, "weight_packed", weight_scale, "weight_scale")


def read_nvfp4(weight: Any, weight_scale: Any, weight_scale_2: Any) -> Arguments:
    """Read ModelOpt's layout, in which the weight is multiplied by `weight_scale_2`."""
    arguments = _nvfp4(weight, "weight", weight_scale)
    return arguments | {"tensor_scale": _for_each_matrix(weight_scale_2, "weight_scale_2", weight)}


def read_compressed_nvfp4(weight_packed: Any, weight_scale: Any, weight_global_scale: Any) -> Arguments:
    """Read compressed-tensors' layout, in which the weight is divided by `weight_global_scale`."""
    arguments = _nvfp4(weight_packed, "weight_packed", weight_scale)
    divisors = _for_each_matrix(weight_global_scale, "weight_global_scale", weight_packed)
    if not divisors.all():
        raise ValueError("weight_global_scale divides the weight, so it can't be zero")
    return arguments | {"tensor_divisor": divisors}


def _mxfp4(codes: Any, name: str, scales: Any, scales_name: str) -> Arguments:
    arguments = _e2m1(codes, name, scales, scales_name, _EXPONENTS, 32)
    return arguments | {"format": "mxfp4", "scales": _exponents(scales, scales_name)}


def _nvfp4(codes: Any, name: str, scales: Any) -> Arguments:
    arguments = _e2m1(codes, name, scales, "weight_scale", [_E4M3], 16)
    if bool((viewed_as(scales, U8) & 127 == 127).any()):
        raise ValueError("weight_scale holds NaN")
    return arguments | {"format": "nvfp4", "scales": scales}


def _e2m1(
    codes: Any, name: str, scales: Any, scales_name: str, dtypes: Sequence[str], group: int
) -> Arguments:
    *rows, pairs = shape_of(codes, name, ["uint8"], 2)
    require(scales, scales_name, dtypes, (*rows, -(-2 * pairs // group)), (*rows, 2 * pairs))
    return {"codes": codes, "packed": True, "block": (1, group)}


def _exponents(scales: Any, name: str) -> Any:
    exponents = viewed_as(scales, U8)
    if bool((exponents == 255).any()):
        raise ValueError(f"{name} holds the exponent 255, which stands for NaN")
    return exponents


def _for_each_matrix(x: Any, name: str, codes: Any) -> Any:
    if is_array(x):
        shape_of(x, name, FLOATS)
    values, count = on_host(finite(x, name)).astype(F32), math.prod(codes.shape[:-2])
    if values.size not in (1, count):
        raise ValueError(f"{name} must have one value for each matrix, not the shape {values.shape}")
    return values
