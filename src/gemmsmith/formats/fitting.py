"""Codebook fitting: k-means on a histogram of scaled weights, with one bin for each low-precision float."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import ml_dtypes
import numpy as np

from gemmsmith.lang.types import F32, F64, I32, Array, DType, convert

# The bins span 2 ** -14 to 4. They are narrower near zero, where a group's values crowd together when an
# outlier sets its scale.
DROPPED_BITS = 14
# The leading bits of the first bin's float; this bin stands for zero.
FIRST_BIN = (127 - 14) << 23 - DROPPED_BITS
SIDE = 16 << 23 - DROPPED_BITS  # the number of bins of each sign
BINS = 2 * SIDE
_ITERATIONS = 400


def range_of(dtype: DType) -> tuple[float, float]:
    """Return the smallest and largest magnitudes of a nonzero scale."""
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return float(limits.smallest_subnormal), float(limits.max)


def bin_of(x: Array) -> Array:
    bits = x.view(I32)
    size = ((bits & 2**31 - 1) >> DROPPED_BITS - 1) + 1 >> 1
    found: Array = np.clip(size - FIRST_BIN, 0, SIDE - 1) + (bits >> 31 & SIDE)
    return found


@cache
def _centres() -> Array:
    sizes = (np.arange(SIDE, dtype=I32) + FIRST_BIN << DROPPED_BITS).view(F32).astype(F64)
    sizes[0] = 0
    return np.concatenate([sizes, -sizes])


def _midpoints(table: Array) -> Array:
    middles: Array = (table[1:] + table[:-1]) / 2
    return middles


def snapped(table: Array) -> Array:
    """Return the nearest entry of a sorted table for each bin."""
    return table[np.searchsorted(_midpoints(table), _centres())].astype(F32)


def fitted(
    histogram: Array, count: int, dtype: DType, earlier: Array | None = None, pinned: Sequence[float] = ()
) -> Array:
    """Fit a sorted table of up to `count` values of `dtype`, which is no worse than `earlier`.

    Each `pinned` value that the histogram has is in the table exactly.
    """
    x, places = np.unique(_centres(), return_inverse=True)
    weights = np.bincount(places, histogram.astype(F64))
    # With many entries, their optimal density is proportional to the cube root of the values' density.
    shares = np.cumsum(np.cbrt(weights * np.gradient(x) ** 2)[weights > 0])
    x, weights = x[weights > 0], weights[weights > 0]
    if len(x) <= count:
        return _rounded(x if len(x) else np.zeros(1), dtype)
    pins = x[np.isin(x, pinned)]
    start = x[np.searchsorted(shares, (np.arange(count) + 0.5) / count * shares[-1])]
    tables = [] if earlier is None else [earlier]
    for table in [start, *tables]:
        table = _lloyd(_filled(np.unique(table), count, x, weights, F64), x, weights, pins)
        tables.append(_filled(_rounded(table, dtype), count, x, weights, dtype))
    return min(tables, key=lambda table: _errors(table, x, weights).sum())


def _rounded(values: Array, dtype: DType) -> Array:
    return np.unique(convert(values, dtype).astype(F64) + 0.0)


def _errors(table: Array, x: Array, weights: Array) -> Array:
    errors: Array = weights * (x - table[np.searchsorted(_midpoints(table), x)]) ** 2
    return errors


def _filled(table: Array, count: int, x: Array, weights: Array, dtype: DType) -> Array:
    """Fill the table up to `count` entries, adding each one where the error is greatest."""
    for _ in range(count - len(table)):
        table = _rounded(np.append(table, x[np.argmax(_errors(table, x, weights))]), dtype)
    return table


def _lloyd(table: Array, x: Array, weights: Array, pins: Array) -> Array:
    masses, moments = (np.concatenate([[0], np.cumsum(y)]) for y in (weights, weights * x))
    for _ in range(_ITERATIONS):
        ends = np.concatenate([[0], np.searchsorted(x, _midpoints(table)), [len(x)]])
        mass, moment = np.diff(masses[ends]), np.diff(moments[ends])
        table, before = np.sort(moment[mass > 0] / mass[mass > 0]), table
        table[abs(table[:, None] - pins).argmin(0)] = pins
        if np.array_equal(table, before):
            break
    return table
