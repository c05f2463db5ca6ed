"""Inputs, and the right answers for them."""

import ml_dtypes
import numpy as np

BF16, F16, F32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32)


def integers(shape, dtype=BF16, seed=0):
    """From -2 to 2, so that their sums are exact in float32 in any order."""
    values = np.random.default_rng([seed, *shape]).integers(-2, 3, shape, dtype=np.int8)
    return np.asarray(values).astype(np.float32).astype(dtype)


def normal(shape, dtype=BF16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


def operands(m, n, k, dtype=BF16, values=integers):
    return values((m, k), dtype, seed=1), values((k, n), dtype, seed=2)


def product(a, b):
    """In float32, which is exact for `integers`."""
    with np.errstate(invalid="ignore"):
        return np.asarray(a.astype(F32) @ b.astype(F32))


def assert_equal(got, expected):
    """NaN equals NaN. `expected` is rounded once, to the other's dtype."""
    with np.errstate(over="ignore"):
        expected = np.asarray(expected).astype(got.dtype)
    assert got.shape == expected.shape
    if got.dtype in (BF16, F16):
        got, expected = got.astype(F32), expected.astype(F32)
    if not np.array_equal(got, expected):  # far quicker than what follows
        np.testing.assert_array_equal(got, expected)


def assert_same_bits(got, expected):
    assert got.dtype == expected.dtype
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), expected.view(f"u{got.itemsize}"))


def assert_within_bound(got, a, b):
    """Half an ulp of the output, and one float32 truncation for each MMA and each part of a split sum."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    exact, limits = a @ b, ml_dtypes.finfo(got.dtype)
    assert got.shape == exact.shape
    summing = (a.shape[-1] / 16 + 8) * 2.0**-23 * (np.abs(a) @ np.abs(b))
    largest = np.maximum(np.abs(exact) + summing, float(limits.smallest_normal))
    ulp = 2.0 ** np.floor(np.log2(largest)) * float(limits.eps)
    excess = np.abs(got.astype(np.float64) - exact) / (ulp / 2 + summing)
    assert (excess <= 1).all(), f"the worst error is {excess.max():.3g} times the bound"
