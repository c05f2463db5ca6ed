"""The reductions in NumPy."""

from __future__ import annotations

import numpy as np

from gemmsmith.expression.reductions import Reduction
from gemmsmith.lang import F32
from gemmsmith.lang.types import NARROW_FLOATS, Array


def reduced(x: Array, reduction: Reduction) -> Array:
    kind, axis, keepdims = reduction
    if x.dtype in NARROW_FLOATS:
        wide = reduced(x.astype(F32), reduction)
        return wide if kind.startswith("arg") else wide.astype(x.dtype)
    if kind != "logsumexp":
        return getattr(x, kind)(axis=axis, keepdims=keepdims)  # type: ignore[no-any-return]
    x = x.astype(np.result_type(x, 1.0), copy=False)
    with np.errstate(all="ignore"):
        shift = x.max(axis, keepdims=True, initial=-np.inf)
        shift[~np.isfinite(shift)] = 0
        terms = x - shift
        found: Array = np.log(np.exp(terms, out=terms).sum(axis, keepdims=True)) + shift
    return found if keepdims else found.squeeze(axis)[()]
