"""Checks `gemmsmith run`'s result on the CPU: all of it, or a sample where that would be slow."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmsmith.bench.accuracy import Accuracy, bounds, check_product, scalar_slack
from gemmsmith.bench.dtypes import DTYPES, result_of
from gemmsmith.cli.product import Product

# A laptop's speed. These are fixed, so that what is checked doesn't depend on the machine's load.
FLOPS_PER_S = 5e10
INTEGER_COST = 16  # NumPy multiplies integers with no BLAS
ELEMENTS_PER_S = 2e7
FULL_CHECK_S = 8.0
SAMPLE_S = 2.0


def check(
    product: Product,
    a: NDArray[Any],
    b: NDArray[Any],
    result: NDArray[Any],
    *,
    kernel: str | None,
    precision: str | None,
) -> Accuracy:
    batch, m, n, k = product.batch, product.m, product.n, product.k
    a = np.broadcast_to(a, (*product.batch_shape, m, k)).reshape(batch, m, k)
    b = np.broadcast_to(b[:, None] if b.ndim == 1 else b, (*product.batch_shape, k, n)).reshape(batch, k, n)
    result = result.reshape(batch, m, n)
    cost = k * (INTEGER_COST if product.is_integer else 1)
    if _seconds([batch, m, n], cost) > FULL_CHECK_S:
        batches, rows, columns = _sample([batch, m, n], cost)
        a, b = a[batches[:, None], rows], b.mT[batches[:, None], columns].mT
        result = result[np.ix_(batches, rows, columns)]
    if product.is_integer:
        sums = DTYPES[result_of(product.dtype)]
        exact = np.einsum("bmk,bnk->bmn", a.astype(sums, order="C"), b.mT.astype(sums, order="C")).astype(
            result.dtype
        )
        error = np.where(result == exact, 0, np.maximum(1, abs(result.astype(float) - exact)))
        relative = float(np.linalg.norm(error) / max(1.0, float(np.linalg.norm(exact.astype(float)))))
        return Accuracy(result.size, int(np.count_nonzero(error)), 0, float(error.max()), relative)
    # ml_dtypes takes fp64 to bf16 by way of fp32.
    accumulator = DTYPES["fp64" if product.dtype == "fp64" and product.out_dtype != "bf16" else "fp32"]
    is_scalar = kernel is None or product.dtype == "fp64" or (kernel == "portable" and not precision)
    slack = scalar_slack(k, accumulator) if is_scalar else bounds(product.dtype, k, precision)[0]
    return check_product(a, b, result, out_dtype=DTYPES[product.out_dtype], slack=slack)


def _seconds(sizes: list[int], k: int) -> float:
    batch, m, n = sizes
    return batch * m * n * (4 * k / FLOPS_PER_S + 1 / ELEMENTS_PER_S)


def _sample(sizes: list[int], k: int) -> list[NDArray[np.int64]]:
    """Random indices along each axis, always with the first and the last, where kernels go wrong."""
    counts = sizes.copy()
    while _seconds(counts, k) > SAMPLE_S and max(counts) > 1:
        counts[counts.index(max(counts))] //= 2
    random = np.random.default_rng(0)
    return [
        np.union1d(random.choice(size, count, replace=False), [0, size - 1])
        for size, count in zip(sizes, counts, strict=True)
    ]
