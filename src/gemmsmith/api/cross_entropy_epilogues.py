"""The cross-entropy's epilogues. Those of `cross_entropy_chunks.py` come last.

They take their arrays and settings as keywords, so that each is recorded once and not at every call.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from gemmsmith.expression import Recording, record
from gemmsmith.expression import functions as fn
from gemmsmith.expression.traced import apply

_HEADROOM = 10.0  # A safe offset lies this far below the logsumexp, so that float16's whole range is used.
# The limit on the sum of a row's exponentials, which keeps its reciprocal far from underflow.
_MOST_SUM = math.exp(50)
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


def capped(logit: Any, softcap: float | None) -> tuple[Any, Any]:
    """Return a logit after its soft cap, and the cap's slope there."""
    if softcap is None:
        return logit, None
    tanh = fn.tanh(logit * (1 / softcap))
    return softcap * tanh, 1 - tanh * tanh


def _logit(acc: Any, bias: Any, softcap: float | None) -> tuple[Any, Any]:
    return capped(acc if bias is None else acc + bias, softcap)


def _class_of(target: Any, count: int) -> Any:
    """Return a target as an int32, which is quicker to compare. It is still out of range if it was."""
    return fn.cast(fn.clip(target, -1, count), "int32")


def weight_of(target: Any, weights: Any, count: int, ignored: int, **_: Any) -> Any:
    """Return a token's weight, which is 0 if it is ignored and NaN if its target is out of range."""
    weight = fn.where((target >= 0) & (target < count), 1.0 if weights is None else weights, math.nan)
    return fn.where(target != ignored, weight, 0)


def total_weight(_: Any, **targets: Any) -> Any:
    return fn.sum(weight_of(**targets), axis=-1, keepdims=True)


def row_reductions(
    acc: Any, column: Any, count: int, bias: Any, softcap: float | None, smoothing: float, class_weights: Any
) -> tuple[Any, ...]:
    """Return a row's logsumexp, its target's logit and, for smoothing, its weighted sum.

    `column` is the targets as a column.
    """
    z = _logit(acc, bias, softcap)[0]
    summed = [fn.where(fn.column() == _class_of(column, count), z, 0)]
    summed += [z if class_weights is None else z * class_weights] if smoothing else []
    return fn.logsumexp(z, axis=-1), *(fn.sum(x, axis=-1) for x in summed)


def _loss_of(
    logsumexp: Any, own: Any, weighted: Any = None, *, whole: Any, smoothing: float, **targets: Any
) -> Any:
    """Return a token's loss from its `row_reductions`. `whole` is the sum of the class weights."""
    loss = weight_of(**targets) * (logsumexp - own)
    if smoothing:
        loss = (1 - smoothing) * loss + smoothing / targets["count"] * (whole * logsumexp - weighted)
    return fn.where(targets["target"] != targets["ignored"], loss, 0)


def token_loss(
    acc: Any, column: Any, bias: Any, softcap: float | None, class_weights: Any, divisor: Any, **rest: Any
) -> Any:
    reduced = row_reductions(acc, column, rest["count"], bias, softcap, rest["smoothing"], class_weights)
    loss = _loss_of(*reduced, **rest)
    return loss if divisor is None else loss / divisor


def total_loss(acc: Any, is_mean: bool, weights: Any, **given: Any) -> tuple[Any, ...]:
    """Return the sum of the tokens' losses, or their mean and its divisor."""
    given["weights"] = acc + 1 if weights is None else weights  # `acc` is a zero of the loss's type
    total = fn.sum(_loss_of(**given), axis=-1)
    divisor = fn.sum(weight_of(**given), axis=-1)
    return (total / divisor, divisor) if is_mean else (total,)


def logit_gradient(
    acc: Any, logsumexp: Any, factor: Any, divisor: Any, target: Any, weights: Any, **given: Any
) -> Any:
    """Return a logit's gradient, given the total's `factor`. The arrays of the tokens are columns."""
    (z, slope), smoothing = _logit(acc, given["bias"], given["softcap"]), given["smoothing"]
    # Inside a `where`, the division would be compiled for each element. A mean of no tokens divides by 1.
    divisor = 1 if divisor is None else fn.where(divisor == 0, 1, divisor)
    scale = weight_of(target, factor if weights is None else factor * weights, **given) / divisor
    probability = apply("flushed_exp", z - logsumexp)
    found = scale * fn.where(fn.column() == _class_of(target, given["count"]), probability - 1, probability)
    if smoothing:
        spread = fn.where(target != given["ignored"], factor, 0) / divisor * (smoothing / given["count"])
        share = 1 if given["class_weights"] is None else given["class_weights"]
        found = (1 - smoothing) * found + spread * (given["whole"] * probability - share)
    return found if slope is None else found * slope


def with_probabilities(
    acc: Any, target: Any, class_weights: Any, count: int, itemsize: int, smoothing: float, **logit: Any
) -> tuple[Any, ...]:
    z, share = _logit(acc, **logit)[0], fn.cast(target, "float64" if itemsize == 8 else "float32")
    share = share * (1 - smoothing) + smoothing / count if smoothing else share
    share = share if class_weights is None else share * class_weights
    return fn.logsumexp(z, axis=-1), fn.sum(share, axis=-1), fn.sum(share * z, axis=-1)


# In the rest, an array with a value for each token is a column.


def row_dots(_: Any, x: Any, rows: Any) -> Any:
    return fn.sum(x * rows, axis=-1, keepdims=True)


def token_values(
    acc: Any, dots: Any, bias: Any, smoothing: float, softcap: float | None, **targets: Any
) -> tuple[Any, ...]:
    """Return a token's class, whether it counts, its weight, its target's logit and its first offset.

    The offset is that logit. An ignored token gets infinity, so its exponentials are 0.
    """
    target, logit = targets["target"], dots if bias is None else dots + bias
    classes, is_counted = fn.clip(target, 0, targets["count"] - 1), target != targets["ignored"]
    weight = (acc + weight_of(**targets)) * (1 - smoothing)  # `acc` is a zero of the loss's type
    offset = fn.where(is_counted, capped(logit, softcap)[0], math.inf)
    return classes, is_counted, weight, logit, offset


def safe_offsets(acc: Any, bias: Any, softcap: float | None, is_needed: Any = None) -> Any:
    logit = _logit(acc, bias, softcap)[0] - _HEADROOM
    if is_needed is None:
        return fn.logsumexp(logit, axis=-1, keepdims=True)
    return fn.max(fn.where(is_needed != 0, logit, 0), axis=-1, keepdims=True)


def exponentials(
    acc: Any, offsets: Any, classes: Any, bias: Any, softcap: float | None, shares: Any = None
) -> tuple[Any, ...]:
    """Return the exponentials to store, their row sums and, with smoothing, those of `logit * shares`."""
    logit, slope = _logit(acc, bias, softcap)
    e = apply("flushed_exp", fn.where(fn.column() == classes, -math.inf, logit - offsets))
    summed = [e] if shares is None else [e, logit * shares]
    return e if slope is None else e * slope, *(fn.sum(x, axis=-1, keepdims=True) for x in summed)


def any_unsafe(_: Any, sums: Any) -> Any:
    return fn.max(fn.where(sums <= _MOST_SUM, 0, 1), axis=-1)


def safe_exponentials(acc: Any, is_needed: Any, sums: Any, offsets: Any, others: Any, **rest: Any) -> Any:
    """Compute the exponentials again, with the offsets `others` in the rows that came near overflow."""
    return exponentials(acc, fn.where((is_needed == 0) | (sums <= _MOST_SUM), offsets, others), **rest)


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
    other_offsets: Any = None,
    other_sums: Any = None,
) -> tuple[Any, ...]:
    """Return a token's loss, the gradient of its target's logit, and the scale of its exponentials."""
    if other_sums is not None:
        is_safe = sums <= _MOST_SUM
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


def lists_by_class(_: Any, classes: Any, is_counted: Any, others: Any, are_counted: Any) -> tuple[Any, ...]:
    """Compare each token with the others. Return its class's first token, its next one, and their number."""
    is_listed, other = (classes == others) & is_counted & are_counted, fn.column()
    first, later = (
        fn.cast(fn.where(x, other, 2**31 - 1), "int32")
        for x in (is_listed, is_listed & (other - fn.row() > 0))
    )
    return fn.min(first, axis=-1), fn.min(later, axis=-1), fn.sum(is_listed, axis=-1)


def x_gradient(
    acc: Any, scales: Any, target_rows: Any, target_slopes: Any, is_counted: Any, smoothing: Any
) -> Any:
    found = acc * scales + target_rows * target_slopes
    return found if smoothing is None else found - fn.where(is_counted, smoothing, 0)


def running_sum(acc: Any, boost: float, earlier: Any, shares: Any = None, counted_x: Any = None) -> Any:
    """Add a chunk's gradient to that of the earlier chunks. The first chunk adds the smoothing term."""
    acc = acc if boost == 1 else acc * (1 / boost)
    return acc + earlier if earlier is not None else acc if shares is None else acc - shares * counted_x


def final_gradient(acc: Any, earlier: Any, factor: Any, boost: float) -> Any:
    """Add the last terms of a gradient, and multiply it by `factor`.

    Zeros stay zeros, since a mean of no tokens has an infinite factor.
    """
    gradient = running_sum(acc, boost, earlier)
    return fn.where(gradient == 0, 0, gradient * factor)
