"""Calls that aren't just one operation: they have options, treat some numbers specially, or need several.

Each takes `apply`, which records or computes one operation, and then the parameters of the NumPy or PyTorch
function with the same name.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gemmsmith.expression.operations import CASTS, REDUCTIONS
from gemmsmith.expression.reductions import Reduction
from gemmsmith.expression.symbols import symbolic_kind

Apply: TypeAlias = Callable[..., Any]

_DTYPE_NAMES = {
    "float": "float64", "double": "float64", "half": "float16", "int": "int64", "complex": "complex128",
    "bool_": "bool", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64",
    "f2": "float16", "f4": "float32", "f8": "float64", "i4": "int32", "i8": "int64",
}  # fmt: skip


def where(apply: Apply, condition: Any, x: Any, y: Any) -> Any:
    if isinstance(condition, (int, float, np.generic)) or symbolic_kind(condition):
        condition = bool(condition)  # so that its kernel argument is a bool
    return apply("where", condition, x, y)


def power(apply: Apply, x: Any, exponent: Any) -> Any:
    """Turn small integer exponents into multiplications, and 0.5 into a square root."""
    if isinstance(exponent, np.generic):
        exponent = exponent.item()
    elif (kind := symbolic_kind(exponent)) is float:  # PyTorch guards on each comparison
        exponent = next((x for x in (0.5, 2.0, 3.0) if exponent == x), exponent)
    elif kind is not None and 0 <= exponent <= 16:
        exponent = int(exponent)
    if isinstance(exponent, int) and 0 <= exponent <= 16:
        return _product(apply, x, exponent)
    if isinstance(exponent, float) and exponent in (2.0, 3.0):
        return _product(apply, apply("multiply", x, 1.0), int(exponent))  # 1.0 makes an integer base a float
    if isinstance(exponent, float) and exponent == 0.5:
        return apply("sqrt.pow", x)
    return apply("power", x, exponent)


def _product(apply: Apply, x: Any, count: int) -> Any:
    if count < 2:
        return apply("where.pow", count == 1, x, 1)
    squared = apply("square", x if count < 4 else _product(apply, x, count // 2))
    return apply("multiply", squared, x) if count % 2 else squared


def cast(apply: Apply, x: Any, dtype: Any) -> Any:
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    operation = f"cast_{_DTYPE_NAMES.get(name, name)}"
    if operation not in CASTS:
        raise TypeError(
            f"a traced value can't be cast to {dtype}. Give one of NumPy's or PyTorch's number types, "
            'or a name such as "bfloat16".'
        )
    return apply(operation, x)


def _clip_as(variant: str) -> Callable[..., Any]:
    """Return a `clip` that is made of this variant of `maximum` and `minimum`."""

    def clip(
        apply: Apply, x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
    ) -> Any:
        low, high = a_min if min is None else min, a_max if max is None else max
        x = x if low is None else apply(f"maximum{variant}", x, low)
        return x if high is None else apply(f"minimum{variant}", x, high)

    return clip


clip = _clip_as("")  # its slope at a limit is 1/2
clamp = _clip_as(".first")  # its slope at a limit is 1
_flat_at_limits = _clip_as(".second")  # its slope at a limit is 0


def around(apply: Apply, x: Any, decimals: int | None = 0) -> Any:
    if not decimals:
        return apply("round", x)
    decimals = operator.index(decimals)  # PyTorch compiles a graph for each value of a symbolic one
    first, last = ("multiply", "divide") if decimals > 0 else ("divide", "multiply")
    scale = 10.0 ** abs(decimals)
    return apply(last, apply("rint", apply(first, x, scale)), scale)


def gelu(apply: Apply, x: Any, approximate: str = "none") -> Any:
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ValueError(f'gelu\'s `approximate` is "none" or "tanh", not {approximate!r}')
    return apply("gelu" if approximate == "none" else "gelu_tanh", x)


def leaky_relu(apply: Apply, x: Any, negative_slope: Any = 0.01) -> Any:
    return apply("leaky_relu", x, negative_slope)


def softplus(apply: Apply, x: Any, beta: float = 1, threshold: float = 20) -> Any:
    scaled = x if beta == 1 else apply("multiply", x, beta)
    y = apply("softplus", scaled)
    y = y if beta == 1 else apply("divide", y, beta)
    # At PyTorch's default threshold and above, x and softplus(x) differ by less than 3e-9.
    return y if threshold >= 20 else apply("where", apply("greater", scaled, threshold), x, y)


def elu(apply: Apply, x: Any, alpha: Any = 1.0) -> Any:
    return apply("where", apply("greater", x, 0), x, apply("multiply", apply("expm1.inner", x), alpha))


def hardtanh(apply: Apply, x: Any, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    return _flat_at_limits(apply, x, min_val, max_val)


def hardsigmoid(apply: Apply, x: Any) -> Any:
    return apply("divide", _flat_at_limits(apply, apply("add", x, 3), 0, 6), 6)


def reduce(
    kind: str,
    apply: Apply,
    x: Any,
    axis: Any = None,
    third: Any = None,
    *more: Any,
    dim: Any = None,
    keepdims: Any = False,
    keepdim: Any = False,
    dtype: Any = None,
    **others: Any,
) -> Any:
    """Apply a reduction. The third parameter is `dtype` in NumPy, and `keepdim` in PyTorch."""
    if more or others:
        extra = f"`{next(iter(others))}=`" if others else "fourth argument"
        raise TypeError(
            f"`{kind}` takes an axis, `keepdims=` and `dtype=`, and no {extra}. To leave elements out, "
            "replace them with `gs.where` first."
        )
    keepdims, dtype = (
        (third, dtype) if isinstance(third, bool) else (keepdims, dtype if third is None else third)
    )
    axis = dim if axis is None else axis
    axis = axis[0] if isinstance(axis, (tuple, list)) and len(axis) == 1 else axis
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(
            f"in an epilogue, `{kind}` takes one axis, not {axis!r}: `axis=-1` gives a value for each row, "
            "and `axis=-2` one for each column. For one value in all, reduce that result again."
        )
    x = x if dtype is None else cast(apply, x, dtype)
    reduced = apply(Reduction(kind, operator.index(axis), bool(keepdims or keepdim)).operation, x)
    return reduced if dtype is None else cast(apply, reduced, dtype)


class Extremes(NamedTuple):
    """What PyTorch's `max` and `min` return for an axis."""

    values: Any
    indices: Any


def _extremes(kind: str, apply: Apply, x: Any, *args: Any, **options: Any) -> Any:
    """PyTorch's `max` or `min`, which is elementwise if it is given a second tensor."""
    if len(args) == 1 and not options and not isinstance(args[0], (int, np.integer)):
        return apply(f"{kind}imum", x, *args)
    return Extremes(*(reduce(name, apply, x, *args, **options) for name in (kind, f"arg{kind}")))


CALLS: dict[str, Callable[..., Any]] = {
    **{kind: partial(reduce, kind) for kind in REDUCTIONS},
    **{f"{kind}_with_indices": partial(_extremes, kind) for kind in ("max", "min")},
    "where": where,
    "power": power,
    "cast": cast,
    "clip": clip,
    "clip_method": _clip_as(".clip"),
    "clamp": clamp,
    "round": around,
    "gelu": gelu,
    "leaky_relu": leaky_relu,
    "softplus": softplus,
    "elu": elu,
    "hardtanh": hardtanh,
    "hardsigmoid": hardsigmoid,
    "hardswish": lambda apply, x: apply("multiply", x, hardsigmoid(apply, x)),
    "relu6": lambda apply, x: _flat_at_limits(apply, x, 0, 6),
    "clamp_min": lambda apply, x, min: clamp(apply, x, min, None),
    "clamp_max": lambda apply, x, max: clamp(apply, x, None, max),
    "mish": lambda apply, x: apply("multiply", x, apply("tanh", apply("softplus.inner", x))),
    "log_sigmoid": lambda apply, x: apply("negative", apply("softplus.inner", apply("negative", x))),
}
