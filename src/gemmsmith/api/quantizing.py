"""quantize: fit a Codebook to a weight, on the device that holds it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gemmsmith.api.codebook import Codebook, checked_table, coding_of, float_dtype, new_codes, padded
from gemmsmith.api.compiling import dynamo, under_dynamo
from gemmsmith.api.transfers import detached, library_for, to_host, view_of
from gemmsmith.arrays import decoded
from gemmsmith.formats import fitting
from gemmsmith.formats.coding import Coding
from gemmsmith.lang.types import F32, F64, U8, Array, DType
from gemmsmith.runtime.context import backend_for, current
from gemmsmith.runtime.quantizing import ByKernels, ByNumPy

_ROUNDS = {8: 1, 4: 1, 2: 3}  # for each width of code. A round refits the scales, and then the table.
_STEPS = {8: 0.008, 4: 0.05, 2: 0.15}  # between the multiples of a scale that are tried
# At 4 bits the table keeps zero, and 1 for a group's largest element. A free table has less squared error,
# and yet a model's predictions move further.
_PINNED = {8: (), 4: (0, 1), 2: ()}


def quantize(w: Any, bits: int = 8, *, group: int | None = 128, table: Any = None) -> Codebook:
    """Return `w` as codes of 8, 4 or 2 bits, with a scale for each `group` of a row's elements.

    `group=None` is a scale for each row. The table is fitted by k-means, unless one is given. The same
    weight gives the same bits on every device.
    """
    if under_dynamo():
        return dynamo().call_eagerly(quantize, w, bits, group=group, table=table)  # type: ignore[no-any-return]
    w = detached(decoded(w))
    held = view_of(w)
    if len(held.shape) != 2:
        raise ValueError(f"quantize takes a matrix, not an array of shape {held.shape}")
    coding, dtype = coding_of(held.shape, bits, group), float_dtype(held.dtype, "the weight")
    entries = None if table is None else checked_table(table, bits, dtype)
    codes = new_codes(coding, w)
    scales = library_for(w).allocator((coding.shape[0], coding.groups), dtype, held.device)()[0]
    if 0 not in coding.shape:
        with np.errstate(all="ignore"):
            entries = _fit(w, coding, dtype, entries, codes, scales)
    entries = padded(np.zeros(1, dtype) if entries is None else entries, bits)
    return Codebook(codes, entries, scales, shape=coding.shape, bits=bits, group=group)


def _fit(w: Any, coding: Coding, dtype: DType, table: Array | None, codes: Any, scales: Any) -> Array:
    """Fill `codes` and `scales`, and return the table."""
    device = view_of(w).device
    backend = backend_for(device, current.get().simulator)
    passes = (
        ByKernels(w, scales, coding, library_for(w), backend)
        if backend
        else ByNumPy(to_host(w), to_host(scales), coding)
    )
    passes.peaks()
    peaks = to_host(scales).astype(F32)
    _check_finite(w, peaks)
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
        unit = 2.0 ** -math.frexp(top)[1]  # which brings the table within the bins
        for factors in (multiples / top, multiples):
            passes.rescale(factors.astype(F32), fitting.snapped(rising * unit), unit)
    names = padded(np.argsort(table.astype(F64), kind="stable").astype(U8), coding.bits)
    passes.encode(codes if backend else to_host(codes), table[names], names)
    return table


def _check_finite(w: Any, peaks: Array) -> None:
    rows = np.flatnonzero(~np.isfinite(peaks).all(axis=1))
    if len(rows):
        values = to_host(w)[rows[0]].astype(F32)
        col = np.flatnonzero(~np.isfinite(values))[0]
        raise ValueError(
            f"non-finite weights can't be quantized, and w[{rows[0]}, {col}] is {values[col]}"
            + (f". {len(rows):,} rows have such values" if len(rows) > 1 else "")
            + ". Replace them first."
        )
