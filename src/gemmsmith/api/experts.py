"""route and moe: a whole mixture-of-experts layer."""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import Any, Literal

from gemmsmith.api.calls import call_of, check_function, checked_sms, point_at_line, right_operands, with_out
from gemmsmith.api.codebook import Codebook
from gemmsmith.api.grouped import check_group_rows
from gemmsmith.api.keywords import Function
from gemmsmith.api.products import PLUS_BIAS
from gemmsmith.api.quantized_weight import QuantizedWeight
from gemmsmith.arrays import is_complex, numpy_dtype
from gemmsmith.core.arithmetic import rank
from gemmsmith.core.call import DEFAULTS, PLAIN, Call, Formatted, Options
from gemmsmith.expression import Recording, record
from gemmsmith.expression.functions import per_group
from gemmsmith.expression.group_arrays import without_per_group
from gemmsmith.expression.reductions import reduces
from gemmsmith.expression.traced import apply
from gemmsmith.formats.groups import group_rows
from gemmsmith.frontends.compiling import dynamo, under_dynamo
from gemmsmith.frontends.routing import dispatch_layer, expert_steps_for
from gemmsmith.kernels.copies.top_experts import LANES, MOST_EXPERTS
from gemmsmith.lang import BF16, F16, F32, I32, I64

_MOST_CHOICES = 2**30


def route(logits: Any, top: int, *, renormalize: bool = True, max_sms: int | None = None) -> tuple[Any, Any]:
    """Return each token's `top` experts by their logits, [..., g], and the weights of those, for `moe`.

    The experts are int32, from the largest logit down, and a tie goes to the earlier one. The weights are
    float32. They are the softmax over the chosen logits. Without `renormalize`, they are the chosen entries
    of the softmax over all the logits.
    """
    if under_dynamo():
        return dynamo().call(route, logits, top, renormalize=renormalize, max_sms=max_sms)  # type: ignore[no-any-return]
    shape, top = _shape_of(logits, "logits"), operator.index(top)
    if numpy_dtype(logits.dtype) not in (F16, BF16, F32):
        raise TypeError(f"logits must be float16, bfloat16 or float32, not {logits.dtype}. Convert them.")
    if not shape or shape[-1] > MOST_EXPERTS:
        raise ValueError(f"logits must be [..., g] with up to {MOST_EXPERTS:,} experts, not {shape}")
    if not 1 <= top <= min(LANES, shape[-1]):
        raise ValueError(
            f"with {shape[-1]} experts, top must be from 1 to {min(LANES, shape[-1])}, not {top}"
        )
    settings = top, bool(renormalize), None if max_sms is None else checked_sms(max_sms)
    experts, weights = expert_steps_for(type(logits)).route(_as_matrix(logits), *settings)
    return _with_axes(experts, shape[:-1]), _with_axes(weights, shape[:-1])


def moe(
    x: Any,
    first: Any,
    down: Any,
    experts: Any,
    weights: Any,
    *,
    epilogue: Function | None = None,
    bias: Any = None,
    down_bias: Any = None,
    split: Literal["halves", "alternate"] | None = None,
    out: Any = None,
    out_dtype: Any = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Any:
    """Send each token through the experts that it chose, and return the weighted sum of their results.

        y[i] = sum(weights[i, j] * (epilogue(first[e] @ x[i] + bias[e]) @ down[e].T + down_bias[e])
                   for j, e in enumerate(experts[i]))

    `x` is [..., k], and `experts` and `weights` are [..., top]. An id that is out of range adds nothing.
    `first` is [g, n, k] or a tuple of such, as in `(gate, up)`, and the epilogue gets an accumulator for
    each. `bias` is [g, n] or a tuple likewise. `down` is [g, k, n], and `down_bias` is [g, k].
    The stacks can be quantized. A Codebook holds a stack as one matrix, of [g * n, k] or [g * k, n].

    With `split`, `first` is one stack of [g, 2n, k] that holds gate and up as its "halves" or its "alternate"
    rows, and `bias` is [g, 2n]. The epilogue then takes a launch of its own, but the backward pass is faster.
    """
    if under_dynamo():
        keywords = {"epilogue": epilogue, "bias": bias, "down_bias": down_bias, "out_dtype": out_dtype}
        keywords |= {"split": split, "batch_invariant": batch_invariant, "max_sms": max_sms}
        return dynamo().call(moe, x, first, down, experts, weights, out=out, **keywords)
    stacks, _ = right_operands(first, epilogue)
    biases = () if bias is None else bias if isinstance(bias, tuple) else (bias,)
    if split not in (None, "halves", "alternate"):
        raise ValueError(f"split must be None, 'halves' or 'alternate', not {split!r}")
    if split and (isinstance(first, tuple) or len(biases) > 1):
        raise ValueError("split takes one first weight of [g, 2n, k] and one bias of [g, 2n], not tuples")
    fused = None if split else epilogue
    activation, leading = _recorded_activation(fused, biases, len(stacks)), None
    if getattr(x, "ndim", None) != 2:
        _check_routing(x, experts, weights)
        if out is not None:
            raise ValueError(f"with out, x must be [t, k], not {tuple(x.shape)}. Reshape both.")
        leading, x, experts, weights = tuple(x.shape[:-1]), *map(_as_matrix, (x, experts, weights))

    def checked_groups() -> int:
        _check_routing(x, experts, weights)
        groups, n = _checked_sizes(x.shape[-1], stacks, biases, down, down_bias, 2 if split else 1)
        _check_activation(activation, groups, n)
        if split:
            _check_activation(_recorded_activation(epilogue, (), 2), None, n // 2)
        return groups

    options = DEFAULTS
    if batch_invariant is not False or max_sms is not None:
        keywords = {"batch_invariant": batch_invariant, "max_sms": max_sms}
        options = call_of(None, (), None, None, None, None, keywords).options
    call = Call(x, stacks, activation, options)
    plus_bias = PLAIN if down_bias is None else Recording(PLUS_BIAS, (group_rows(down_bias),), ())
    rest = Call(experts, (weights, down), plus_bias, DEFAULTS if out_dtype is None else Options(out_dtype))
    activate = split and partial(_with_activation, split, epilogue)
    try:
        y = dispatch_layer(call, rest if out is None else with_out(rest, out), checked_groups, activate)
    except (TypeError, ValueError) as error:
        point_at_line(error, call, fused, {})
        raise
    return out if out is not None else y if leading is None else _with_axes(y, leading)


def _with_activation(split: str, epilogue: Any, down: Call) -> Call:
    """Return the product by `down`, whose A holds gate and up, with the epilogue as A's transform."""
    (rows, width), axis = down.a.shape, 1 if split == "halves" else 2
    pairs = down.a.reshape((rows, 2, width // 2) if axis == 1 else (rows, width // 2, 2))
    # PyTorch would differentiate each slice into zeros of the whole size.
    gate, up = pairs.unbind(axis) if hasattr(pairs, "unbind") else (pairs.take(i, axis) for i in (0, 1))
    return down._replace(a=gate, transform_a=record(lambda x: epilogue(x, up)))


def _as_matrix(x: Any) -> Any:
    return x if len(x.shape) == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _with_axes(x: Any, leading: tuple[int, ...]) -> Any:
    return x if len(leading) == 1 else x.reshape(*leading, x.shape[-1])


def _after_biases(epilogue: Function | None, biases: tuple[Any, ...]) -> Function:
    def plus_biases(*accs: Any) -> Any:
        pairs = zip(accs, biases, strict=True)
        sums = [acc if x is None else apply("add.bias", acc, per_group(x)) for acc, x in pairs]
        return sums[0] if epilogue is None else epilogue(*sums)

    return plus_biases


def _shape_of(x: Any, name: str) -> tuple[int, ...]:
    if (shape := getattr(x, "shape", None)) is None or isinstance(x, Formatted):
        raise TypeError(f"{name} must be an array, not a {type(x).__name__}")
    return tuple(shape)


def _shape_of_stack(x: Any, name: str) -> tuple[int, ...]:
    if isinstance(x, Codebook) and x.is_transposed:
        raise ValueError(
            f"{name} is the transpose of a Codebook. Quantize the experts with a row for each output."
        )
    if isinstance(x, list):
        raise TypeError(
            f"{name} can't be a list. Stack the experts in one array, and pass gate and up as a tuple."
        )
    if isinstance(x, Codebook | QuantizedWeight):
        return x.shape
    shape = _shape_of(x, name)
    if is_complex(x.dtype):
        raise TypeError(f"in `gs.moe`, {name} must hold real numbers, not {x.dtype}")
    return shape


def _check_routing(x: Any, experts: Any, weights: Any) -> None:
    tokens, ids, factors = _shape_of(x, "x"), _shape_of(experts, "experts"), _shape_of(weights, "weights")
    if not (tokens and ids) or ids[:-1] != tokens[:-1] or factors != ids:
        raise ValueError(
            "x must be [..., k], and experts and weights must both be [..., top] with the same first axes. "
            f"Their shapes are {tokens}, {ids} and {factors}."
        )
    if numpy_dtype(experts.dtype) not in (I32, I64):
        raise TypeError(f"experts must be int32 or int64, not {experts.dtype}. It comes before weights.")
    for name, given in (("x", x), ("weights", weights)):
        if rank(dtype := numpy_dtype(given.dtype)) != rank(F32) or dtype.itemsize == 1:
            raise TypeError(f"in `gs.moe`, {name} must be floats of 16 bits or more, not {dtype}")
    if isinstance(count := math.prod(ids), int) and count > _MOST_CHOICES:
        raise ValueError(f"`gs.moe` takes up to {_MOST_CHOICES:,} ids, not {count:,}. Take fewer tokens.")


def _checked_sizes(
    k: int, stacks: tuple[Any, ...], biases: tuple[Any, ...], down: Any, down_bias: Any, parts: int
) -> tuple[int, int]:
    """Check the experts' shapes against each other, and return their number and the first weights' N.

    That is `parts` times the K of `down`.
    """
    last = _shape_of_stack(down, "down")
    if isinstance(down, Codebook) and k and last[0] % k == 0:
        last = last[0] // k, k, last[1]
    if len(last) != 3:
        raise ValueError(f"down must have the shape [g, k, n], or [g * k, n] as a Codebook, not {last}")
    groups, width, n = last[0], last[1], parts * last[2]
    for x in stacks:
        shape = _shape_of_stack(x, "first")
        if shape != ((groups * n, k) if isinstance(x, Codebook) else (groups, n, k)):
            raise ValueError(
                f"x has K={k} and down has the shape {last}, so the first weights must have the shape "
                f"{(groups, n, k)}, not {shape}. Pass gate and up as a tuple, or as one stack with `split`."
            )
    for name, x, wanted in (*[("bias", x, n) for x in biases], ("down_bias", down_bias, width)):
        if x is not None and _shape_of(x, name) != (groups, wanted):
            raise ValueError(f"{name} must have the shape {(groups, wanted)}, not {tuple(x.shape)}")
    if down_bias is not None and is_complex(down_bias.dtype):
        raise TypeError(f"in `gs.moe`, down_bias must hold real numbers, not {down_bias.dtype}")
    return groups, n


def _recorded_activation(epilogue: Function | None, biases: tuple[Any, ...], count: int) -> Recording:
    """Return the first product's epilogue, which adds the biases and then applies the user's."""
    check_function("epilogue", epilogue)
    if epilogue is None and count > 1:
        raise TypeError("gate and up need an epilogue that joins them, such as `lambda g, u: gs.silu(g) * u`")
    if not biases:
        return PLAIN if epilogue is None else record(epilogue, 0, count)
    if len(biases) != count:
        raise TypeError(f"bias must have an array for each first weight, which is {count}, not {len(biases)}")
    try:
        return record(_after_biases(epilogue, biases), 0, count)
    except TypeError:  # so that the error describes the user's own arguments
        for x in (x for x in biases if x is not None):
            _shape_of(x, "bias")
        if epilogue:
            record(epilogue, 0, count)
        raise


def _check_activation(activation: Recording, groups: int | None, n: int) -> None:
    """`groups` is None if the activation runs apart from the first product."""
    expression, arrays, _ = activation
    if expression.returns_tuple:
        raise TypeError("the epilogue of `gs.moe` must return one value, and this one returned a tuple")
    if reduces(expression):
        raise TypeError("the epilogue of `gs.moe` must be elementwise, and this one reduces rows or columns")
    by_expert = without_per_group(expression)[1]
    for place, x in enumerate(arrays):
        if place in by_expert:
            if groups is None:
                raise TypeError(
                    "with split, the epilogue can't use `gs.per_group`. Pass gate and up as a tuple."
                )
            check_group_rows(x, groups, n)
        elif math.prod(x.shape[:-1]) != 1:
            raise ValueError(
                f"the epilogue of `gs.moe` sees tokens in sorted order, so it can't read an array of shape "
                f"{tuple(x.shape)}. It can read one row, or a row for each expert through `gs.per_group`."
            )
        elif groups is None and math.prod(x.shape) not in (1, n):
            raise ValueError(f"the epilogue has {n} columns, so it can't read an array of {tuple(x.shape)}")
