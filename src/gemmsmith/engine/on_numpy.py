"""The sums of a product of CPU arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gemmsmith.components.problem import SCALE_BLOCK
from gemmsmith.engine.checks import Call
from gemmsmith.lang.types import Array, rounded_to_tf32


def sums(call: Call, a: Array, b: Array, scales: Sequence[Array | None]) -> Array:
    if not call.a.shape[-1]:
        return np.zeros(call.out.shape, call.acc_dtype)
    a, b = (x.astype(call.acc_dtype, copy=False) for x in (a, b))
    if call.precision == "tf32":
        a, b = rounded_to_tf32(a), rounded_to_tf32(b)
    a_scales, b_scales = scales
    if a_scales is not None:
        a = a * _spread(a_scales, a.shape[-2:])
    if b_scales is not None:
        b = b * _spread(b_scales.T, b.shape[:-3:-1]).T
    return np.asarray(a @ b)


def _spread(scales: Array, shape: tuple[int, ...]) -> Array:
    """A scale for each element of a matrix whose last axis is K."""
    rows, k = map(np.arange, shape)
    return scales[np.ix_(rows if len(scales) == len(rows) else rows // SCALE_BLOCK, k // SCALE_BLOCK)]
