"""linear_cross_entropy: a linear layer and its cross-entropy loss, without the matrix of logits."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, Literal

import numpy as np

from gemmsmith.api.compiling import dynamo, under_dynamo
from gemmsmith.api.logits import Loss, each_loss, of_probabilities
from gemmsmith.api.namespaces import namespace_of
from gemmsmith.arrays import numpy_dtype
from gemmsmith.core.arithmetic import rank
from gemmsmith.core.call import leaves
from gemmsmith.expression.symbols import symbolic_kind
from gemmsmith.lang import F64, I64

_REDUCTIONS = "mean", "sum", "none"
_IGNORED = -100  # PyTorch's default


def linear_cross_entropy(
    input: Any,
    linear_weight: Any,
    target: Any,
    *,
    linear_bias: Any = None,
    weight: Any = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    options: Any = None,
) -> Any:
    """Return the cross-entropy of the logits `input @ linear_weight.T + linear_bias`, in float32 or float64.

    The arguments are those of PyTorch's function of this name, and `input` may have any batch axes. `weight`
    has one weight for each class. With `softcap`, each logit `z` first becomes `softcap * tanh(z / softcap)`.
    A target that is neither a class nor `ignore_index` gives a loss of NaN. Of `options`, only
    `batch_chunk_size` is read.
    """
    chunk_size = getattr(options, "batch_chunk_size", None)
    if under_dynamo():
        given = {"linear_bias": linear_bias, "weight": weight, "reduction": reduction, "softcap": softcap}
        return dynamo().call(
            linear_cross_entropy,
            input,
            linear_weight,
            target,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            **given,
        )
    xp = namespace_of(input)
    _check_settings(reduction, ignore_index, label_smoothing, softcap)
    has_probabilities = _check_arrays(input, linear_weight, target, linear_bias, weight)
    if has_probabilities and ignore_index is not None:
        raise ValueError("ignore_index is for targets that are classes, and these are probabilities")
    smoothing, softcap = float(label_smoothing), None if softcap is None else float(softcap)
    (count, *extra, features), batch = linear_weight.shape, tuple(input.shape[:-1])
    x, tokens, heads = input.reshape(math.prod(batch), features), math.prod(batch), math.prod(extra)
    per_token = (tokens, count) if has_probabilities else (tokens,)
    if extra:  # each position along those axes has its own logits, so it becomes a batch
        linear_weight = linear_weight.reshape(count, heads, features).swapaxes(0, 1)
        linear_bias = None if linear_bias is None else linear_bias.reshape(count, heads).T[:, None]
        target = xp.moveaxis(target.reshape(*per_token, heads), -1, 0)
    else:
        target = target.reshape(per_token)
    wide = xp.float64 if numpy_dtype(x.dtype) == F64 else xp.float32
    weight = None if weight is None else _as_type(weight, wide)

    if has_probabilities:
        losses = of_probabilities(x, linear_weight, linear_bias, target, weight, smoothing, softcap)
        divisor = tokens * heads
    else:
        classes, is_counted, weights = _targets(
            xp, target, count, _IGNORED if ignore_index is None else ignore_index, weight, wide
        )
        shares = weights * (1 - smoothing) if smoothing else weights
        loss = Loss(
            x, linear_weight, linear_bias, classes, is_counted, shares, weight, smoothing / count, softcap
        )
        losses = each_loss(loss) if reduction == "none" else _total(xp, loss, chunk_size)
        divisor = weights.sum() if reduction == "mean" else 1
    if reduction == "none":
        return (losses.T if extra else losses).reshape((*batch, *extra))
    total = losses.sum() if losses.shape else losses
    with np.errstate(invalid="ignore"):  # the mean of no tokens is NaN, as in PyTorch
        return total / divisor if reduction == "mean" else total


def _total(xp: Any, loss: Loss, chunk_size: int | None) -> Any:
    """Return the sum of the losses if the chunked PyTorch path applies, and otherwise each token's loss."""
    if xp.__name__ == "torch":
        from gemmsmith.api import cross_entropy_chunks

        if cross_entropy_chunks.suits(loss, chunk_size):
            return cross_entropy_chunks.total(loss, chunk_size)
    return each_loss(loss)


def _targets(
    xp: Any, target: Any, count: int, ignored: int, class_weights: Any, wide: Any
) -> tuple[Any, Any, Any]:
    """Return each token's class, whether it counts, and its weight. None of this waits for the GPU."""
    # The target must compare with a negative `ignored`. `int` is each library's widest integer.
    if numpy_dtype(target.dtype) != I64:
        target = _as_type(target, int)
    classes, is_counted = xp.clip(target, 0, count - 1), target != ignored
    weights = (
        _as_type(is_counted, wide)
        if class_weights is None
        else xp.where(is_counted, xp.take(class_weights, classes), 0)
    )
    return classes, is_counted, xp.where(is_counted & (classes != target), math.nan, weights)


def _as_type(x: Any, dtype: Any) -> Any:
    return x.astype(dtype) if hasattr(x, "astype") else x.to(dtype)


def _check_settings(reduction: Any, ignore_index: Any, smoothing: Any, softcap: Any) -> None:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if ignore_index is not None and not hasattr(type(ignore_index), "__index__"):
        raise TypeError(f"ignore_index must be a whole number or None, not {ignore_index!r}")
    if not (_is_number(smoothing) and 0 <= smoothing <= 1):
        raise ValueError(f"label_smoothing must be a number from 0 to 1, not {smoothing!r}")
    if softcap is not None and not (_is_number(softcap) and 0 < float(softcap) < math.inf):
        raise ValueError(f"softcap must be a positive, finite number or None, not {softcap!r}")


def _is_number(x: Any) -> bool:
    return isinstance(x, Real) or symbolic_kind(x) is not None


def _check_arrays(x: Any, weight: Any, target: Any, bias: Any, class_weights: Any) -> bool:
    """Return whether the targets are probabilities."""
    given = {"linear_weight": weight, "target": target, "linear_bias": bias, "weight": class_weights}
    xp = namespace_of(x)
    libraries = (xp, np) if xp.__name__ == "jax.numpy" else (xp,)  # JAX takes NumPy's arrays as its own
    for name, array in given.items():
        if array is None and name in ("linear_bias", "weight"):
            continue
        own = next(leaves(array), None)
        if not hasattr(own, "shape") or namespace_of(own) not in libraries:
            raise TypeError(f"{name} must be an array of input's library, not a {type(array).__name__}")
    if rank(numpy_dtype(x.dtype)) != rank(F64):
        raise TypeError(f"input must hold real floats, not {x.dtype}")
    if not x.shape or len(weight.shape) < 2 or x.shape[-1] != weight.shape[-1] or not weight.shape[0]:
        raise ValueError(
            f"input has shape {tuple(x.shape)} and linear_weight has {tuple(weight.shape)}. They must be "
            "[..., features] and [classes, features], with at least one class."
        )
    batch, logits = tuple(x.shape[:-1]), tuple(weight.shape[:-1])
    kind = rank(numpy_dtype(target.dtype))
    if kind not in (rank(I64), rank(F64)):
        raise TypeError(
            f"target must hold classes as integers, or probabilities as floats, not {target.dtype}"
        )
    shapes = {"target": batch + logits[kind != rank(F64) :], "linear_bias": logits, "weight": logits[:1]}
    for name, shape in shapes.items():
        if given[name] is not None and tuple(given[name].shape) != shape:
            raise ValueError(
                f"{name} has shape {tuple(given[name].shape)} and type {given[name].dtype}. With input of "
                f"shape {tuple(x.shape)} and linear_weight of {tuple(weight.shape)}, it must be {shape}."
            )
    return kind == rank(F64)
