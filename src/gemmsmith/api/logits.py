"""Each token's cross-entropy, from reductions of its logits in the product's epilogue."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gemmsmith.api.namespaces import namespace_of
from gemmsmith.api.products import linear, matmul
from gemmsmith.arrays import numpy_dtype
from gemmsmith.expression import functions as fn
from gemmsmith.lang import F64


class Loss(NamedTuple):
    """A loss whose targets are classes, with its tokens as rows. A token that counts has the loss

    target_weight * (logsumexp - its target's logit) + smoothing * sum(class_weights * (logsumexp - logits)).
    """

    x: Any
    weight: Any
    bias: Any
    classes: Any  # each token's target, moved into range
    is_counted: Any  # false for a token that is ignored
    target_weights: Any  # NaN if the target was out of range
    class_weights: Any  # None stands for ones
    smoothing: float
    softcap: float | None


def capped(logit: Any, softcap: float | None) -> tuple[Any, Any]:
    """Return a traced logit after its soft cap, and the cap's slope there."""
    if softcap is None:
        return logit, None
    tanh = fn.tanh(logit * (1 / softcap))
    return softcap * tanh, 1 - tanh * tanh


def each_loss(loss: Loss) -> Any:
    """Return each token's loss. Autograd differentiates it as it does any epilogue with reductions."""
    xp, classes, class_weights = namespace_of(loss.x), loss.classes[..., None], loss.class_weights

    def reduced(z: Any) -> tuple[Any, ...]:
        found = fn.logsumexp(z, axis=-1), fn.sum(fn.where(fn.column() == classes, z, 0), axis=-1)
        return (
            (*found, fn.sum(z if class_weights is None else z * class_weights, axis=-1))
            if loss.smoothing
            else found
        )

    logsumexp, of_target, *weighted = _reduced_logits(loss.x, loss.weight, loss.bias, loss.softcap, reduced)
    with np.errstate(invalid="ignore"):
        losses = loss.target_weights * (logsumexp - of_target)
        if weighted:
            whole = loss.weight.shape[-2] if class_weights is None else class_weights.sum()
            losses = losses + loss.smoothing * (whole * logsumexp - weighted[0])
    return xp.where(loss.is_counted, losses, 0)


def of_probabilities(
    x: Any, weight: Any, bias: Any, target: Any, class_weights: Any, smoothing: float, softcap: float | None
) -> Any:
    def reduced(z: Any) -> tuple[Any, ...]:
        share = fn.cast(target, _wide_name(x))
        share = share * (1 - smoothing) + smoothing / target.shape[-1] if smoothing else share
        share = share if class_weights is None else share * class_weights
        return fn.logsumexp(z, axis=-1), fn.sum(share, axis=-1), fn.sum(share * z, axis=-1)

    logsumexp, shares, weighted = _reduced_logits(x, weight, bias, softcap, reduced)
    return shares * logsumexp - weighted


def _reduced_logits(x: Any, weight: Any, bias: Any, softcap: float | None, reduced: Any) -> Any:
    def epilogue(acc: Any) -> Any:
        return reduced(capped(acc if bias is None else acc + bias, softcap)[0])

    if len(weight.shape) == 2:
        return linear(x, weight, epilogue=epilogue, out_dtype=_wide_name(x))
    return matmul(x, weight.swapaxes(1, 2), epilogue=epilogue, out_dtype=_wide_name(x))


def _wide_name(x: Any) -> str:
    return "float64" if numpy_dtype(x.dtype) == F64 else "float32"
