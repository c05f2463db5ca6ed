"""The operations of an expression, each with its meaning in NumPy and in the kernel language."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gemmsmith import lang
from gemmsmith.expression import activations
from gemmsmith.lang import BOOL, F32, U64, DType, Value
from gemmsmith.lang.types import C_NAMES, NARROW_FLOATS, Array, convert


class Operation(NamedTuple):
    """An operation's two implementations. Both take operands in the types that `promotion` chose.

    Kernels have only real values, so `as_real` rewrites complex ones first.
    """

    arity: int
    on_arrays: Callable[..., Any]
    in_kernel: Callable[..., Value]
    typed_like: str | None = None  # if it isn't a ufunc itself, the ufunc whose type rules it follows
    approximate: Callable[..., Value] | None = None  # a faster float32 form, for results of 16 bits or fewer


CASTS: dict[str, DType] = {f"cast_{x.name}": x for x in (*C_NAMES, np.dtype("c8"), np.dtype("c16"))}
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")
ROUNDINGS = ("floor", "ceil", "trunc", "round")  # these leave integers as they are
_IN_THE_LANGUAGE = """add subtract multiply divide floor_divide remainder fmod power negative absolute sign
maximum minimum fmax fmin sqrt cbrt hypot exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2
sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh rint copysign signbit
nextafter"""

# A step names one of these with its axis, as `reductions` describes.
REDUCTIONS = ("sum", "mean", "max", "min", "argmax", "argmin", "logsumexp")

PER_GROUP = "positive.per_group"  # marks an array for `grouped_matmul`, which removes the step

# A variant computes the same value as the operation before its dot, but has another derivative or type.
VARIANTS = (
    # One operand gets the whole gradient at a tie, as in PyTorch's `clamp`, `hardtanh` and `fmax`.
    *("maximum.first", "minimum.first", "maximum.second", "minimum.second", "fmax.first", "fmin.first"),
    # These come from the method `.clip`, whose derivative at a limit depends on the arrays' library.
    *("maximum.clip", "minimum.clip"),
    # The second operand is a bias or an fp8 scale, which doesn't widen a result under autocast.
    *("add.bias", "multiply.scale"),
    # These stand for `**`, which CUDA's autocast runs in float32.
    *("sqrt.pow", "where.pow"),
    # These are steps of larger functions, which CUDA's autocast doesn't run in float32.
    *("softplus.inner", "expm1.inner"),
    # The operand is an array that is promoted like a Python number.
    "positive.weak",
    PER_GROUP,
)


def base_of(operation: str) -> str:
    """Return the operation that a variant computes."""
    return operation.partition(".")[0]


def _ufunc(name: str, in_kernel: Callable[..., Value]) -> tuple[str, Operation]:
    return name, Operation(getattr(np, name).nin, getattr(np, name), in_kernel)


def _of_floats(name: str, of_integers: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: lang.apply(name, x) if x.dtype.kind == "f" else of_integers(x)


def _same(x: Value) -> Value:
    return x


def _shift(name: str, x: Value, count: Value) -> Value:
    """Shift as NumPy does. C++ leaves a negative or too large count undefined; here no bit remains."""
    fits = count.view(np.dtype(f"u{count.dtype.itemsize}")) < 8 * count.dtype.itemsize
    shifted = lang.apply_wrapping(name, x, lang.where(fits, count, 0))
    keeps_sign = name == "right_shift" and x.dtype.kind == "i"
    return lang.where(fits, shifted, x >> (8 * x.dtype.itemsize - 1) if keeps_sign else 0)


def _reciprocal(x: Any) -> Any:
    """Return 1 / x. For the integer 0, where NumPy's answer depends on the processor, return 0."""
    return 1 / x if x.dtype.kind in "fc" else x * ((x == 1) | (x == -1) if x.dtype.kind == "i" else x == 1)


def _heaviside(x: Value, at_zero: Value) -> Value:
    return lang.where(x == 0, at_zero, lang.where(x > 0, 1.0, lang.where(x < 0, 0.0, x)))


def _comparison(name: str, x: Value, y: Value) -> Value:
    """Compare by value. C++ would make a negative int64 unsigned to compare it with a uint64."""
    if x.dtype == y.dtype:
        return lang.apply_wrapping(name, x, y)
    is_x_signed = x.dtype.kind == "i"
    if_negative = bool(getattr(np, name)(*((-1, 0) if is_x_signed else (0, -1))))
    as_unsigned = lang.apply_wrapping(name, x.to(U64), y.to(U64))
    return lang.where((x if is_x_signed else y) < 0, lang.lift(if_negative, BOOL), as_unsigned)


def _not_elementwise(x: Any) -> NoReturn:
    raise TypeError("a reduction, such as `gs.sum`, can be used only in an epilogue")


def _cast(dtype: DType) -> Operation:
    computed = F32 if dtype in NARROW_FLOATS else dtype

    def on_arrays(x: Array) -> Array:
        return convert(x, dtype).astype(computed, copy=False)

    return Operation(1, on_arrays, lambda x: x.to(dtype).to(computed))


def _activation(
    formula: Callable[..., Any], approximate: Callable[[Value], Value] | None = None
) -> Operation:
    return Operation(1, formula, formula, "cbrt", approximate)


_UFUNCS = [
    *(_ufunc(x, partial(lang.apply_wrapping, x)) for x in (*_IN_THE_LANGUAGE.split(), *BITWISE)),
    *(_ufunc(x, partial(_comparison, x)) for x in COMPARISONS),
    *(_ufunc(x, partial(_shift, x)) for x in ("left_shift", "right_shift")),
    *(_ufunc(f"logical_{x}", partial(lang.apply, f"bitwise_{x}")) for x in ("and", "or", "xor")),
    _ufunc("logical_not", partial(lang.apply, "invert")),
    *(_ufunc(x, _of_floats(x, _same)) for x in ("floor", "ceil", "trunc")),
    *(_ufunc(x, _of_floats(x, lambda _: lang.lift(False, BOOL))) for x in ("isnan", "isinf")),
    _ufunc("isfinite", _of_floats("isfinite", lambda _: lang.lift(True, BOOL))),
    _ufunc("positive", _same),
    _ufunc("conjugate", _same),
    _ufunc("fabs", abs),
    _ufunc("square", lambda x: lang.apply_wrapping("multiply", x, x)),
    _ufunc("heaviside", _heaviside),
    _ufunc("deg2rad", lambda x: x * (math.pi / 180)),
    _ufunc("rad2deg", lambda x: x * (180 / math.pi)),
]

OPERATIONS = {
    **dict(_UFUNCS),
    **{name: _cast(dtype) for name, dtype in CASTS.items()},
    **dict.fromkeys(REDUCTIONS, Operation(1, _not_elementwise, _not_elementwise)),
    "reciprocal": Operation(1, _reciprocal, _reciprocal),
    "round": Operation(
        1, lambda x: np.rint(x) if x.dtype.kind in "fc" else x, _of_floats("rint", _same), "rint"
    ),
    "real": Operation(1, np.real, _same),
    "imag": Operation(1, np.imag, lambda x: lang.lift(0, x.dtype)),
    "angle": Operation(1, np.angle, partial(lang.apply, "arctan2", 0.0)),
    "where": Operation(3, np.where, lang.where),
    "erf": Operation(1, lang.erf_of_array, partial(lang.apply, "erf"), "cbrt"),
    "erfc": Operation(1, lang.erfc_of_array, partial(lang.apply, "erfc"), "cbrt"),
    "flushed_exp": Operation(1, np.exp, activations.flushed_exp, "exp"),
    "rsqrt": Operation(1, activations.rsqrt, activations.rsqrt, "sqrt"),
    "scaled": Operation(3, activations.scaled, activations.scaled),
    "relu": Operation(1, lambda x: np.maximum(x, 0), lambda x: lang.maximum(x, 0)),
    "leaky_relu": Operation(2, activations.leaky_relu, activations.leaky_relu, "hypot"),
    "softplus": _activation(activations.softplus),
    "sigmoid": _activation(activations.sigmoid, activations.quick_sigmoid),
    "silu": _activation(activations.silu, activations.quick_silu),
    "normal_cdf": _activation(activations.normal_cdf, activations.quick_normal_cdf),
    "gelu": _activation(activations.gelu, activations.quick_gelu),
    "gelu_tanh": _activation(activations.gelu_tanh, activations.quick_gelu_tanh),
}
OPERATIONS |= {name: OPERATIONS[base_of(name)] for name in VARIANTS}
