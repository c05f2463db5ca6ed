"""quantize: make a QuantizedWeight or a Codebook of a weight, on the device that holds it."""

from __future__ import annotations

import math
from types import EllipsisType
from typing import Any, overload

import numpy as np

from gemmsmith.api.codebook import Codebook, checked_table, coding_of, float_dtype, new_codes, padded
from gemmsmith.api.quantized_weight import QuantizedWeight, check_format, quantization_of
from gemmsmith.api.repacking import new_array
from gemmsmith.api.transfers import detached, placed, to_host, view_of
from gemmsmith.arrays import decoded
from gemmsmith.formats import fitting
from gemmsmith.formats.coding import Coding
from gemmsmith.formats.quantization import BITS
from gemmsmith.formats.rounding import MOST_E2M1, MOST_E4M3, scale_dtype
from gemmsmith.frontends.compiling import dynamo, under_dynamo
from gemmsmith.lang.types import F32, F64, U8, Array, DType
from gemmsmith.runtime import rounding
from gemmsmith.runtime.context import backend_for, current
from gemmsmith.runtime.quantizing import ByKernels, ByNumPy

_GROUPS = {"int4": 128, "int8": 128, "fp8": 128, "mxfp4": 32, "nvfp4": 16, "nf4": 64}  # the default sizes
_LEAST_TENSOR_SCALE = 2.0**-117  # so that no scale is subnormal
# The rounds of fitting for each width of code. A round refits the scales, and then the table.
_ROUNDS = {8: 1, 4: 1, 2: 3}
_STEPS = {8: 0.008, 4: 0.05, 2: 0.15}  # the spacing of the multiples of a scale that are tried
# At 4 bits the table keeps zero, and 1 for a group's largest element. A free table has less squared error,
# and yet a model's predictions move further.
_PINNED = {8: (), 4: (0, 1), 2: ()}


@overload
def quantize(w: Any, bits: int = 8, *, group: int | None = 128, table: Any = None) -> Codebook: ...
@overload
def quantize(
    w: Any, *, format: str, group: int | None = ..., activations: str | None = None
) -> QuantizedWeight: ...
def quantize(
    w: Any,
    bits: int | None = None,
    *,
    format: str | None = None,
    group: int | EllipsisType | None = ...,
    table: Any = None,
    activations: str | None = None,
) -> Codebook | QuantizedWeight:
    """Return `w` as codes, with a scale for each `group` of a row's elements. None is a whole row.

    `format` is "int4", "int8", "fp8", "mxfp4", "nvfp4" or "nf4", and gives a QuantizedWeight of a matrix or a
    stack of experts. Without it, this gives a Codebook of 8, 4 or 2 `bits`, whose table is fitted by k-means
    unless one is given. The same weight gives the same bits on every device.
    """
    if under_dynamo():
        keywords = {"format": format, "group": group, "table": table, "activations": activations}
        return dynamo().call_eagerly(quantize, w, bits, **keywords)  # type: ignore[no-any-return]
    w = detached(decoded(w))
    if format is None:
        if activations is not None:
            raise ValueError("activations is for format='fp8', and no format was given")
        return _codebook(w, 8 if bits is None else bits, 128 if group is ... else group, table)
    check_format(format)
    if table is not None or bits not in (None, BITS[format]):
        raise ValueError(
            f"{format} has {BITS[format]} bits and its own values. bits and table make a Codebook."
        )
    if group is not ... and group != _GROUPS[format] and "fp4" in format:
        raise ValueError(
            f"{format} has a scale for each {_GROUPS[format]} weights, so group can't be {group}"
        )
    return _in_format(w, format, _GROUPS[format] if group is ... else group, activations)


def _passes_for(w: Any, block: tuple[int, int]) -> rounding.ByKernels | rounding.ByNumPy:
    backend = backend_for(view_of(w).device, current.get().simulator)
    return rounding.ByKernels(w, block, backend) if backend else rounding.ByNumPy(w, block)


def _in_format(w: Any, format: str, group: int | None, activations: str | None) -> QuantizedWeight:
    held, block = view_of(w), (group if format == "fp8" and group else 1, group)
    dtype = float_dtype(held.dtype, "the weight")
    form = quantization_of(format, held.shape, block, dtype, ["table"] * (format == "nf4"), activations)
    stack, count = held.shape[:-2], math.prod(held.shape[:-2])
    dtypes = {"low": F32, "high": F32, "scales": scale_dtype(format, dtype)}
    dtypes |= {"zero_points": U8} if format == "int4" else {}
    arrays = {name: new_array((count, *form.blocks), x, w) for name, x in dtypes.items()}
    arrays["codes"], tensor_scale = new_array((count, *held.shape[-2:]), U8, w), np.ones(count, F32)
    if 0 in held.shape:
        for x in arrays.values():
            x[...] = 0
    else:
        passes = _passes_for(w, form.block)
        with np.errstate(all="ignore"):
            passes.ranges(arrays)
            ends = zip(arrays["low"], arrays["high"], strict=True)
            peaks = np.array([(-float(low.min()), float(high.max())) for low, high in ends], F32).max(axis=1)
            if not np.isfinite(peaks).all():
                _refuse_non_finite(w)
            tensor_scale = np.maximum(peaks / (MOST_E4M3 * MOST_E2M1), _LEAST_TENSOR_SCALE)
            passes.round_blocks(format, arrays | {"tensor_scale": placed(tensor_scale, w)})
    of_blocks = {
        name: arrays[name].reshape(*stack, *form.blocks)
        for name in ("scales", "zero_points")
        if name in arrays
    }
    return QuantizedWeight(
        format,
        arrays["codes"].reshape(held.shape),
        **of_blocks,
        block=form.block,
        dtype=dtype,
        tensor_scale=tensor_scale if format == "nvfp4" else None,
        activations=activations,
    )


def _codebook(w: Any, bits: int, group: int | None, table: Any) -> Codebook:
    held = view_of(w)
    if len(held.shape) != 2:
        raise ValueError(f"without a format, quantize takes a matrix, not an array of shape {held.shape}")
    coding, dtype = coding_of(held.shape, bits, group), float_dtype(held.dtype, "the weight")
    entries = None if table is None else checked_table(table, bits, dtype)
    codes, scales = new_codes(coding, w), new_array((coding.shape[0], coding.groups), dtype, w)
    if 0 not in coding.shape:
        with np.errstate(all="ignore"):
            entries, scales = _fit(w, coding, dtype, entries, codes)
    entries = padded(np.zeros(1, dtype) if entries is None else entries, bits)
    return Codebook(codes, entries, scales, shape=coding.shape, bits=bits, group=group)


def _fit(w: Any, coding: Coding, dtype: DType, table: Array | None, codes: Any) -> tuple[Array, Any]:
    """Fill `codes`, and return the table and the scales."""
    ends = {x: new_array((1, coding.shape[0], coding.groups), F32, w) for x in ("low", "high")}
    groups = _passes_for(w, (1, coding.group))
    groups.ranges(ends)
    (low,), (high,) = map(to_host, ends.values())
    peaks = np.where(high >= -low, abs(high), low)  # each group's element of greatest size
    if not np.isfinite(peaks).all():
        _refuse_non_finite(w)
    scales = placed(peaks.astype(dtype), w)
    if isinstance(groups, rounding.ByKernels):
        passes: ByKernels | ByNumPy = ByKernels(groups, scales, coding.bits)
    else:
        passes, codes = ByNumPy(to_host(w), to_host(scales), coding), to_host(codes)
    # A negative multiple tries the table's mirror image.
    multiples = (1 + _STEPS[coding.bits] * np.array([0, -1, 1, -2, 2, 3, 0, 1])) * np.repeat([1, -1], [6, 2])
    if table is None:
        largest, pinned = float(abs(peaks).max()) or 1.0, _PINNED[coding.bits]
        whole = 2.0 ** (50 - math.prod(coding.shape).bit_length())  # the counts stay exact in float64
        found = fitting.fitted(passes.histogram(largest, whole), 2**coding.bits, dtype, pinned=pinned)
        for _ in range(_ROUNDS[coding.bits]):
            passes.rescale(multiples.astype(F32), fitting.snapped(found), 1.0)
            found = fitting.fitted(passes.histogram(largest, whole), 2**coding.bits, dtype, found, pinned)
        table = found.astype(dtype)
    else:
        rising = np.sort(table.astype(F64))
        top = max(rising[::-1], key=abs) or 1.0
        if np.isinf(np.array(float(abs(peaks).max()) / top).astype(dtype).astype(F32)):
            raise ValueError(
                f"with a table that ends at {top:g}, the scales would overflow {dtype}. Scale the table up."
            )
        unit = 2.0 ** -math.frexp(top)[1]  # this brings the table within the histogram's range
        for factors in (multiples / top, multiples):
            passes.rescale(factors.astype(F32), fitting.snapped(rising * unit), unit)
    names = padded(np.argsort(table.astype(F64), kind="stable").astype(U8), coding.bits)
    passes.encode(codes, table[names], names)
    return table, scales


def _refuse_non_finite(w: Any) -> None:
    values = to_host(w)
    is_bad = ~np.isfinite(values)
    place, rows = np.unravel_index(is_bad.argmax(), is_bad.shape), int(is_bad.any(axis=-1).sum())
    raise ValueError(
        f"non-finite weights can't be quantized, and w{list(map(int, place))} is {float(values[place])}"
        + (f". {rows:,} rows have such values" if rows > 1 else "")
        + ". Replace them first."
    )
