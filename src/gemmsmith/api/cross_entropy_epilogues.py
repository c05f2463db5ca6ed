"""The epilogues of `cross_entropy_chunks.py`. An array with a value for each token is a column.

They take their arrays and settings as keywords, so that each is recorded once and not at every call.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from gemmsmith.api.logits import capped
from gemmsmith.expression import Recording, record
from gemmsmith.expression import functions as fn

_HEADROOM = 10.0  # A safe offset lies this far below the logsumexp, so that float16's whole range is used.
_SETTINGS = frozenset((type(None), bool, int, float))


def recorded(function: Callable[..., Any], **given: Any) -> Any:
    """Return `function(acc, **given)` as an epilogue. Its arrays are in the order of the keywords."""
    settings = tuple([(name, x) for name, x in given.items() if type(x) in _SETTINGS])
    arrays = {name: x for name, x in given.items() if type(x) not in _SETTINGS}
    expression, _, numbers = _recorded(function, settings, tuple(arrays))
    return Recording(expression, tuple(arrays.values()), numbers)


@lru_cache(maxsize=256)
def _recorded(function: Callable[..., Any], settings: tuple[Any, ...], names: tuple[str, ...]) -> Recording:
    return record(
        lambda acc, *arrays: function(acc, **dict(settings), **dict(zip(names, arrays, strict=True))),
        len(names),
    )


def row_dots(_: Any, x: Any, rows: Any) -> Any:
    return fn.sum(x * rows, axis=-1, keepdims=True)


def first_offsets(_: Any, logits: Any, is_counted: Any, softcap: float | None) -> Any:
    """Return each target's logit as its offset. An ignored token gets infinity, so its exponentials are 0."""
    return fn.where(is_counted, capped(logits, softcap)[0], math.inf)


def safe_offsets(acc: Any, bias: Any, softcap: float | None, is_needed: Any = None) -> Any:
    logit = capped(acc if bias is None else acc + bias, softcap)[0] - _HEADROOM
    return fn.logsumexp(logit if is_needed is None else fn.where(is_needed, logit, 0), axis=-1, keepdims=True)


def exponentials(
    acc: Any, offsets: Any, classes: Any, bias: Any, softcap: float | None, shares: Any = None
) -> tuple[Any, ...]:
    """Return the exponentials to store, their row sums and, with smoothing, those of `logit * shares`."""
    logit, slope = capped(acc if bias is None else acc + bias, softcap)
    e = fn.where(fn.column() == classes, 0, np.exp2((logit - offsets) * math.log2(math.e)))
    summed = [e] if shares is None else [e, logit * shares]
    return e if slope is None else e * slope, *(fn.sum(x, axis=-1, keepdims=True) for x in summed)


def safe_exponentials(acc: Any, is_needed: Any, is_safe: Any, offsets: Any, others: Any, **rest: Any) -> Any:
    """Compute the exponentials again, with the offsets `others` in the rows that came near overflow."""
    return exponentials(acc, fn.where(fn.where(is_needed, is_safe, True), offsets, others), **rest)


def row_results(
    _: Any,
    logits: Any,
    is_counted: Any,
    weights: Any,
    offsets: Any,
    sums: Any,
    softcap: float | None,
    whole_share: Any,
    smoothed: Any,
    is_safe: Any = None,
    other_offsets: Any = None,
    other_sums: Any = None,
) -> tuple[Any, ...]:
    """Return a token's loss, the gradient of its target's logit, and the scale of its exponentials."""
    if is_safe is not None:
        offsets, sums = fn.where(is_safe, offsets, other_offsets), fn.where(is_safe, sums, other_sums)
    logit, slope = capped(logits, softcap)
    own = fn.exp(logit - offsets)
    surprise = fn.log1p(sums + fn.expm1(logit - offsets)) + (offsets - logit)  # -log(its probability)
    loss, of_target, scale = weights * surprise, -sums * weights, weights
    if whole_share is not None:
        loss += (surprise + logit) * whole_share - smoothed
        of_target, scale = of_target + own * whole_share, scale + whole_share
    of_target = of_target if slope is None else of_target * slope
    return tuple([fn.where(is_counted, x, 0) for x in (loss, of_target / (sums + own), scale / (sums + own))])


def scaled_rows(_: Any, x: Any, scales: Any, boost: float = 1) -> Any:
    return scales * boost * x


def x_gradient(
    acc: Any, scales: Any, target_rows: Any, target_slopes: Any, is_counted: Any, smoothing: Any
) -> Any:
    found = acc * scales + target_rows * target_slopes
    return found if smoothing is None else found - fn.where(is_counted, smoothing, 0)


def running_sum(acc: Any, boost: float, earlier: Any, shares: Any = None, counted_x: Any = None) -> Any:
    """Add a chunk's gradient to that of the earlier chunks. The first chunk adds the smoothing term."""
    acc = acc if boost == 1 else acc * (1 / boost)
    return acc + earlier if earlier is not None else acc if shares is None else acc - shares * counted_x


def final_gradient(_: Any, gradient: Any, factor: Any) -> Any:
    """Multiply a gradient by `factor`. Zeros stay zeros, since a mean of no tokens has an infinite factor."""
    return fn.where(gradient == 0, 0, gradient * factor)
