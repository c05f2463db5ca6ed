"""linear_cross_entropy: a linear layer and its cross-entropy loss, without the matrix of logits."""

from __future__ import annotations

import math
import operator
from functools import cache
from numbers import Real
from typing import Any, Literal

import numpy as np

from gemmsmith.api.logits import Loss, each_loss, of_probabilities, total_weight, wide_dtype
from gemmsmith.api.namespaces import namespace_of
from gemmsmith.arrays import numpy_dtype
from gemmsmith.core.arithmetic import rank
from gemmsmith.core.call import leaves
from gemmsmith.expression.symbols import symbolic_kind
from gemmsmith.frontends.compiling import dynamo, under_dynamo
from gemmsmith.lang import F64, I64

_REDUCTIONS = "mean", "sum", "none"
_INTEGERS, _FLOATS = rank(I64), rank(F64)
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
    if chunk_size is not None and not (isinstance(chunk_size, int) and chunk_size > 0):
        raise ValueError(f"batch_chunk_size must be a positive whole number or None, not {chunk_size!r}")
    has_probabilities = _check_arrays(xp, input, linear_weight, target, linear_bias, weight)
    if has_probabilities and ignore_index is not None:
        raise ValueError("ignore_index is for targets that are classes, and these are probabilities")
    smoothing, softcap = float(label_smoothing), None if softcap is None else float(softcap)
    (count, *extra, features), (*batch, _) = linear_weight.shape, input.shape
    tokens, heads = math.prod(batch), math.prod(extra)
    x, per_token = _reshaped(input, (tokens, features)), (tokens, count) if has_probabilities else (tokens,)
    if extra:  # each position along those axes has its own logits, so it becomes a batch
        linear_weight = linear_weight.reshape(count, heads, features).swapaxes(0, 1)
        linear_bias = None if linear_bias is None else linear_bias.reshape(count, heads).T[:, None]
        target = xp.moveaxis(target.reshape(*per_token, heads), -1, 0)
    else:
        target = _reshaped(target, per_token)
    weight = None if weight is None else _as_type(weight, wide_dtype(x))
    if not has_probabilities and target.dtype != xp.int64:  # `int` is each library's widest integer
        target = _as_type(target, int)
    weights = None if weight is None or has_probabilities else xp.take(weight, xp.clip(target, 0, count - 1))
    ignored = _IGNORED if ignore_index is None else operator.index(ignore_index)
    loss = Loss(x, linear_weight, linear_bias, target, weights, weight, ignored, smoothing, softcap)
    if reduction != "none" and has_probabilities:
        with np.errstate(invalid="ignore"):  # the mean of no tokens is NaN, as in PyTorch
            return of_probabilities(loss).sum() / (tokens * heads if reduction == "mean" else 1)
    if reduction != "none":
        return _total(xp, loss, reduction == "mean", chunk_size)
    found = of_probabilities(loss) if has_probabilities else each_loss(loss)
    return (found.T if extra else found).reshape((*batch, *extra))


def _total(xp: Any, loss: Loss, is_mean: bool, chunk_size: int | None) -> Any:
    """Return the sum or the mean of the tokens' losses."""
    if xp.__name__ == "torch" and (total := _for_pytorch()(loss, is_mean, chunk_size)) is not None:
        return total
    total = each_loss(loss, total_weight(loss) if is_mean else None).sum()
    return total * math.nan if is_mean and 0 in loss.target.shape else total  # as in PyTorch


@cache
def _for_pytorch() -> Any:
    from gemmsmith.api.cross_entropy_totals import total

    return total


def _reshaped(x: Any, shape: tuple[int, ...]) -> Any:
    """Leave an array as it is where that will do, since a view costs time in both of autograd's passes."""
    return x if len(x.shape) == len(shape) else x.reshape(shape)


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
    return isinstance(x, (float, Real)) or symbolic_kind(x) is not None


@cache
def _rank(dtype: Any) -> int:
    return rank(numpy_dtype(dtype))


def _check_arrays(xp: Any, x: Any, weight: Any, target: Any, bias: Any, class_weights: Any) -> bool:
    """Return whether the targets are probabilities."""
    optional = {"linear_bias": bias, "weight": class_weights}
    given = {"linear_weight": weight, "target": target} | {k: y for k, y in optional.items() if y is not None}
    for name, array in given.items():
        if not (isinstance(array, type(x)) or _is_of_library(next(leaves(array), None), xp)):
            raise TypeError(f"{name} must be an array of input's library, not a {type(array).__name__}")
    if _rank(x.dtype) != _FLOATS:
        raise TypeError(f"input must hold real floats, not {x.dtype}")
    of_x, of_weight = tuple(x.shape), tuple(weight.shape)
    if not of_x or len(of_weight) < 2 or of_x[-1] != of_weight[-1] or not of_weight[0]:
        raise ValueError(
            f"input has shape {of_x} and linear_weight has {of_weight}. They must be "
            "[..., features] and [classes, features], with at least one class."
        )
    if (kind := _rank(target.dtype)) not in (_INTEGERS, _FLOATS):
        raise TypeError(
            f"target must hold classes as integers, or probabilities as floats, not {target.dtype}"
        )
    shapes = {
        "target": of_x[:-1] + of_weight[kind != _FLOATS : -1],
        "linear_bias": of_weight[:-1],
        "weight": of_weight[:1],
    }
    for name, shape in shapes.items():
        if name in given and tuple(given[name].shape) != shape:
            raise ValueError(
                f"{name} has shape {tuple(given[name].shape)} and type {given[name].dtype}. With input of "
                f"shape {of_x} and linear_weight of {of_weight}, it must be {shape}."
            )
    return kind == _FLOATS


def _is_of_library(x: Any, xp: Any) -> bool:
    """JAX takes NumPy's arrays as its own."""
    return hasattr(x, "shape") and namespace_of(x) in ((xp, np) if xp.__name__ == "jax.numpy" else (xp,))
