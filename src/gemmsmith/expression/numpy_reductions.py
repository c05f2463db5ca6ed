"""The reductions in NumPy, for a whole array or block by block."""

from __future__ import annotations

from collections.abc import Sequence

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


def state_of(kind: str, block: Array, axis: int, first: int) -> list[Array]:
    """Return the partial reduction of a block that starts at index `first`. The axis is kept, with size 1."""
    if not kind.startswith("arg"):
        return [reduced(block, Reduction("sum" if kind == "mean" else kind, axis, True))]
    index = reduced(block, Reduction(kind, axis, True))
    return [np.take_along_axis(block, index, axis), index + first]


def merged(kind: str, earlier: Sequence[Array], later: Sequence[Array]) -> list[Array]:
    """Merge the partial reductions of two neighbouring blocks."""
    found = state_of(kind, np.stack([earlier[0], later[0]]), 0, 0)[-1][0]
    if not kind.startswith("arg"):
        return [found]
    return [np.where(found, y, x) for x, y in zip(earlier, later, strict=True)]
