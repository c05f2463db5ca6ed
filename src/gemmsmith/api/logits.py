"""Each token's cross-entropy, from reductions of its logits in the product's epilogue."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from gemmsmith.api import cross_entropy_epilogues as epilogues
from gemmsmith.api.cross_entropy_epilogues import recorded
from gemmsmith.api.namespaces import namespace_of
from gemmsmith.api.products import linear, matmul


class Loss(NamedTuple):
    """A loss with its tokens as rows. A token whose target is a class that isn't ignored has the loss

    (1 - smoothing) * target_weight * (logsumexp - its target's logit)
        + smoothing * mean(class_weights * (logsumexp - logits)).
    """

    x: Any
    weight: Any
    bias: Any
    target: Any
    target_weights: Any  # each target's class weight, or None for ones
    class_weights: Any  # None stands for ones
    ignored: int
    smoothing: float
    softcap: float | None

    @property
    def class_count(self) -> int:
        return int(self.weight.shape[-2])

    @property
    def logit_keywords(self) -> dict[str, Any]:
        """The keywords of the epilogues that see every logit."""
        shares = {"class_weights": self.class_weights if self.smoothing else None}
        return {"bias": self.bias, "softcap": self.softcap, "smoothing": self.smoothing, **shares}

    def whole(self, apply: Callable[..., Any] = operator.call) -> Any:
        """Return the sum of the class weights, which only smoothing needs."""
        has_weights = self.smoothing and self.class_weights is not None
        return apply(lambda x: x.sum()[None], self.class_weights) if has_weights else self.class_count

    def targets(self, shape: tuple[int, ...] = ()) -> dict[str, Any]:
        """Return the keywords of `epilogues.weight_of`, with the arrays in that shape if there is one."""
        target, weights = (
            x if x is None or shape in ((), x.shape) else x.reshape(shape)
            for x in (self.target, self.target_weights)
        )
        return {"target": target, "weights": weights, "count": self.class_count, "ignored": self.ignored}


TENSORS = Loss._fields.index("ignored")  # a Loss has this many, and then its settings


def wide_dtype(x: Any) -> Any:
    """Return the type of a loss, in the library of its input."""
    xp = namespace_of(x)
    return xp.float64 if x.dtype.itemsize == 8 else xp.float32


def elementwise(x: Any, function: Any, **keywords: Any) -> Any:
    """Run a function in one kernel, as the epilogue of a product with no K and its first array's shape.

    It computes in the type of the loss whose input is `x`.
    """
    empty = x.new_empty if hasattr(x, "new_empty") else namespace_of(x).zeros
    (*rows, columns), dtype = function.arrays[0].shape, wide_dtype(x)
    return matmul(
        empty((*rows, 0), dtype=dtype), empty((0, columns), dtype=dtype), epilogue=function, **keywords
    )


def total_weight(loss: Loss) -> Any:
    """Return the divisor of a mean, as an array of one element."""
    function = recorded(epilogues.total_weight, **loss.targets((math.prod(loss.target.shape),)))
    return elementwise(loss.x, function, out_dtype=wide_dtype(loss.x))


def each_loss(loss: Loss, divisor: Any = None) -> Any:
    """Return each token's loss. Autograd differentiates it as it does any epilogue with reductions."""
    given = {"column": loss.target[..., None], "whole": loss.whole(), "divisor": divisor}
    function = recorded(epilogues.token_loss, **given, **loss.logit_keywords, **loss.targets())
    return _reduced_logits(loss, function)


def of_probabilities(loss: Loss) -> Any:
    """Return each token's loss, where the target has a probability for each class."""
    given = loss.logit_keywords | {"class_weights": loss.class_weights, "itemsize": loss.x.dtype.itemsize}
    function = recorded(epilogues.with_probabilities, target=loss.target, count=loss.class_count, **given)
    logsumexp, shares, weighted = _reduced_logits(loss, function)
    return shares * logsumexp - weighted


def _reduced_logits(loss: Loss, epilogue: Any) -> Any:
    if len(loss.weight.shape) == 2:
        return linear(loss.x, loss.weight, epilogue=epilogue, out_dtype=wide_dtype(loss.x))
    return matmul(loss.x, loss.weight.swapaxes(1, 2), epilogue=epilogue, out_dtype=wide_dtype(loss.x))
