"""Holds a product against float64, element by element. The same code serves NumPy and PyTorch arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from gemmsmith.bench.dtypes import DTYPES, FP8

# At a K of millions the bound on each element is wide enough to admit zeros. This limit isn't.
MOST_RELATIVE_ERROR = 0.1


@dataclass(frozen=True)
class Accuracy:
    checked: int  # elements
    wrong: int  # of them, those outside the bound
    overflowed: int  # those that are finite in float64 and infinite in the result
    largest_error: float  # over the finite elements, as is the next
    relative_error: float  # the norm of the error over the norm of the reference

    def fault(self, most_relative_error: float = MOST_RELATIVE_ERROR) -> str | None:
        if self.wrong:
            return f"{self.wrong:,} of {self.checked:,} elements are outside the bound"
        if self.relative_error > most_relative_error:
            return f"the relative error is {self.relative_error:.2g}"
        return None


def tensor_core_slack(k: int) -> float:
    """What adding in fp32 may lose, as a share of |A| @ |B|: one truncation for each 16 of K."""
    return (k / 16 + 8) * 2.0**-23


def fp16_sums_slack(k: int) -> float:
    """The same for sums in fp16, which are rounded once for each 16 of K."""
    return tensor_core_slack(k) + (k / 16 + 2) * 2.0**-11


def scalar_slack(k: int, accumulator: np.dtype[Any]) -> float:
    """The same for a CPU or plain multiply-adds, which round once for each term, as does the reference."""
    return (k + 8) * float(np.finfo(accumulator).eps)


def bounds(
    dtype: str, k: int, precision: str | None = None, *, fp16_sums: bool = False
) -> tuple[float, float]:
    """For a product on a GPU: the slack, and the most relative error that normal random operands give."""
    if dtype in ("fp32", "fp64"):
        slack, relative = scalar_slack(k, DTYPES[dtype]), (k**0.5 + 2) * float(np.finfo(DTYPES[dtype]).eps)
        if precision == "tf32":
            return slack + 2.0**-10, relative + 2.0**-11
        return slack / 2 if dtype == "fp32" else slack, relative  # against fp32, the reference is exact
    if dtype in FP8:  # Hopper's sums keep about 14 bits within each 128 of K
        return scalar_slack(k, DTYPES["fp32"]) + 2.0**-6, 2.0**-8
    if fp16_sums:
        return fp16_sums_slack(k), min(MOST_RELATIVE_ERROR, (k / 16 + 2) ** 0.5 * 2.0**-11)
    return (0.0, 0.0) if DTYPES[dtype].kind in "iu" else (tensor_core_slack(k), MOST_RELATIVE_ERROR)


def check_product(
    a: Any,
    b: Any,
    result: Any,
    *,
    out_dtype: np.dtype[Any],
    slack: float,
    xp: Any = np,
    widen: Callable[[Any], Any] = lambda array: array.astype(np.float64),
    block_elements: int = 2**22,
) -> Accuracy:
    """Every element must lie within half an ulp of `out_dtype` plus `slack * (|a| @ |b|)` of float64's.

    The arrays are [batch, rows, columns], from the module `xp`, and `widen` makes float64 of them.
    """
    if np.dtype(out_dtype).kind in "iu":  # below 2**53, half an ulp of float64 admits no other integer
        out_dtype = DTYPES["fp64"]
    limits = ml_dtypes.finfo(out_dtype)  # type: ignore[no-untyped-call, unused-ignore]
    smallest, largest, eps = float(limits.smallest_normal), float(limits.max), float(limits.eps)
    wrong, overflows, worst, error_norm, reference_norm = 0, 0, 0.0, 0.0, 0.0
    with np.errstate(all="ignore"):
        for batches, rows, columns, steps in _blocks(result.shape, a.shape[-1], block_elements):
            got = widen(result[batches, rows, columns])
            reference, magnitude = xp.zeros_like(got), xp.zeros_like(got)
            for step in steps:
                left, right = widen(a[batches, rows, step]), widen(b[batches, step, columns])
                reference += left @ right
                magnitude += abs(left) @ abs(right)
            size = xp.clip(abs(got), smallest, largest)
            half_ulp = size * (eps / 4) / xp.frexp(size)[0]
            allowed = half_ulp + slack * magnitude
            error = abs(got - reference)
            finite = xp.isfinite(got) & xp.isfinite(reference)
            overflowed = xp.isinf(got) & xp.isfinite(reference)
            right_answer = (
                (finite & (error <= allowed))
                | (overflowed & (xp.sign(got) * reference + slack * magnitude >= largest + half_ulp))
                | (got == reference)
                | (xp.isnan(got) & xp.isnan(reference))
            )
            wrong += int((~right_answer).sum())
            overflows += int(overflowed.sum())
            error = xp.where(finite, error, 0.0)
            worst = max(worst, float(error.max()))
            error_norm = math.hypot(error_norm, _norm(error))
            reference_norm = math.hypot(reference_norm, _norm(xp.where(finite, reference, 0.0)))
    relative = error_norm / reference_norm if reference_norm else float(error_norm > 0)
    return Accuracy(math.prod(result.shape), wrong, overflows, worst, relative)


def _norm(values: Any) -> float:
    scale = float(abs(values).max()) or 1.0  # squares of large values would overflow
    return scale * math.sqrt(float(((values / scale) ** 2).sum()))


def _blocks(
    shape: tuple[int, int, int], k: int, elements: int
) -> Iterator[tuple[slice, slice, slice, list[slice]]]:
    """Cuts the work so that no piece of A, B or the result has more than `elements`."""
    batch, m, n = shape
    side = math.isqrt(elements)
    rows = min(m, max(side, elements // max(n, k)))
    columns = min(n, max(side, elements // max(rows, k)))
    depth = elements // max(rows, columns)
    batches = max(1, elements // max(rows * columns, rows * k, columns * k))
    for block in itertools.product(_cuts(batch, batches), _cuts(m, rows), _cuts(n, columns)):
        yield *block, _cuts(k, depth)


def _cuts(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]
