"""The functions that a traced function can call.

Outside one, they give the same answers for NumPy arrays.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmsmith.expression import calls, numpy_reductions
from gemmsmith.expression.operations import CASTS, OPERATIONS, PER_GROUP, REDUCTIONS, base_of
from gemmsmith.expression.reductions import Reduction
from gemmsmith.expression.traced import Traced, active, apply
from gemmsmith.lang import F32
from gemmsmith.lang.types import NARROW_FLOATS, convert

__all__ = [
    "argmax",
    "argmin",
    "cast",
    "clip",
    "column",
    "cos",
    "erf",
    "exp",
    "expm1",
    "gelu",
    "leaky_relu",
    "log",
    "log1p",
    "logaddexp",
    "logsumexp",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "per_group",
    "relu",
    "row",
    "rsqrt",
    "sigmoid",
    "silu",
    "sin",
    "softplus",
    "sqrt",
    "sum",
    "tanh",
    "where",
]


def exp(x: Any) -> Any:
    """e to the power `x`."""
    return _apply("exp", x)


def expm1(x: Any) -> Any:
    """`exp(x) - 1`, accurate near 0."""
    return _apply("expm1", x)


def log(x: Any) -> Any:
    """The natural logarithm."""
    return _apply("log", x)


def log1p(x: Any) -> Any:
    """`log(1 + x)`, accurate near 0."""
    return _apply("log1p", x)


def sqrt(x: Any) -> Any:
    """The square root."""
    return _apply("sqrt", x)


def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)`."""
    return _apply("rsqrt", x)


def sin(x: Any) -> Any:
    """The sine of radians."""
    return _apply("sin", x)


def cos(x: Any) -> Any:
    """The cosine of radians."""
    return _apply("cos", x)


def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return _apply("tanh", x)


def erf(x: Any) -> Any:
    """The error function."""
    return _apply("erf", x)


def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`."""
    return _apply("sigmoid", x)


def silu(x: Any) -> Any:
    """`x * sigmoid(x)`."""
    return _apply("silu", x)


def softplus(x: Any) -> Any:
    """`log(1 + exp(x))`, which doesn't overflow."""
    return _apply("softplus", x)


def relu(x: Any) -> Any:
    """`maximum(x, 0)`, so NaN stays NaN."""
    return _apply("relu", x)


def maximum(x: Any, y: Any) -> Any:
    """The larger of the two, or NaN if either is NaN."""
    return _apply("maximum", x, y)


def minimum(x: Any, y: Any) -> Any:
    """The smaller of the two, or NaN if either is NaN."""
    return _apply("minimum", x, y)


def logaddexp(x: Any, y: Any) -> Any:
    """`log(exp(x) + exp(y))`, which doesn't overflow."""
    return _apply("logaddexp", x, y)


def gelu(x: Any, *, approximate: str = "none") -> Any:
    """`x` times the standard normal CDF of `x`. With `approximate="tanh"`, it uses the tanh formula."""
    return calls.gelu(_apply, x, approximate)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    """`x` where it is positive, else `x * negative_slope`."""
    return _apply("leaky_relu", x, negative_slope)


def where(condition: Any, x: Any, y: Any) -> Any:
    """`x` where the condition is not zero, else `y`. Both are computed."""
    return calls.where(_apply, condition, x, y)


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    """`minimum(maximum(x, min), max)`. A limit may be None."""
    return calls.clip(_apply, x, min, max)


def cast(x: Any, dtype: Any) -> Any:
    """`x` rounded to a NumPy or PyTorch type. A float becomes an integer by truncating and saturating."""
    return calls.cast(_apply, x, dtype)


def sum(x: Any, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
    """The sum of each row with `axis=-1`, or of each column with `axis=-2`. `dim` and `keepdim` work too."""
    return _reduce("sum", x, axis, keepdims, options)


def mean(x: Any, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
    """The mean along an axis, as in `sum`."""
    return _reduce("mean", x, axis, keepdims, options)


def max(x: Any, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
    """The largest value along an axis, or NaN if there is one."""
    return _reduce("max", x, axis, keepdims, options)


def min(x: Any, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
    """The smallest value along an axis, or NaN if there is one."""
    return _reduce("min", x, axis, keepdims, options)


def argmax(x: Any, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
    """The index of the first largest value along an axis, or of the first NaN."""
    return _reduce("argmax", x, axis, keepdims, options)


def argmin(x: Any, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
    """The index of the first smallest value along an axis, or of the first NaN."""
    return _reduce("argmin", x, axis, keepdims, options)


def logsumexp(x: Any, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
    """`log(sum(exp(x)))` along an axis, which doesn't overflow."""
    return _reduce("logsumexp", x, axis, keepdims, options)


def per_group(x: Any) -> Any:
    """In a grouped product, the row of `x` for the element's group. `x` is [g, n], [g, 1] or [g]."""
    return _apply(PER_GROUP, x)


def row() -> Any:
    """The element's row in its own matrix, counted from 0. It is promoted like a Python int."""
    return _position("row")


def column() -> Any:
    """The element's column, counted from 0. It is promoted like a Python int."""
    return _position("column")


def _position(name: str) -> Traced:
    if active.tape is None:
        raise TypeError(
            f"`gs.{name}()` has a value only inside a function such as `epilogue=lambda acc: ...`"
        )
    return Traced(active.tape, name)


def _reduce(kind: str, x: Any, axis: Any, keepdims: bool, options: dict[str, Any]) -> Any:
    if active.tape is None and axis is None and "dim" not in options and isinstance(x, np.ndarray):
        x, axis = x.reshape((1,) * (x.ndim - 1) + (-1,) if keepdims else -1), -1
    return calls.reduce(kind, _apply, x, axis, keepdims=keepdims, **options)


def _apply(operation: str, *operands: Any) -> Any:
    return apply(operation, *operands) if active.tape is not None else _eagerly(operation, *operands)


def _eagerly(operation: str, x: Any, *others: Any) -> Any:
    if operation == PER_GROUP:
        raise TypeError("`gs.per_group` has a value only inside the epilogue of `gs.grouped_matmul`")
    for operand in (x, *others):
        if isinstance(operand, Traced):
            return apply(operation, x, *others)  # raises the error for a leaked traced value
        if not isinstance(operand, np.ndarray | np.generic | int | float | complex):
            raise TypeError(
                f"outside an epilogue, gemmsmith's `{operation}` takes NumPy arrays and numbers, not "
                f"{type(operand).__name__}. Call it in `epilogue=lambda acc: ...`, or use that library's own."
            )
    if operation in CASTS:
        with np.errstate(all="ignore"):
            return convert(np.asarray(x), CASTS[operation])[()]
    if base_of(operation) in REDUCTIONS:
        return numpy_reductions.reduced(np.asarray(x), Reduction.of(operation))
    meaning = OPERATIONS[operation]
    if meaning.typed_like is None:
        return meaning.on_arrays(x, *others)
    x = np.asarray(x)
    with np.errstate(all="ignore"):  # overflows inside a formula are harmless
        if x.dtype in NARROW_FLOATS:
            return meaning.on_arrays(x.astype(F32), *others).astype(x.dtype)[()]
        return meaning.on_arrays(x.astype(np.result_type(x, 1.0), copy=False), *others)[()]
