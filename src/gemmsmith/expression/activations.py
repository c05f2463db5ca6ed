"""Activations. Each has an accurate formula for NumPy and kernels, and some have a fast one for kernels.

The fast ones (`quick_*`) use the hardware's float32 approximations. docs/epilogues.md has their bounds.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gemmsmith import lang
from gemmsmith.lang import Value

# Tanh GELU takes the tanh of x * (LINEAR + CUBIC * x * x).
LINEAR = math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR

# These coefficients, highest power first, give log2 of the normal distribution's tail beyond x. They are a
# minimax fit on [0, 5.5]. Past that, GELU's tail is below every float16, and the polynomial keeps falling.
_LOG2_TAIL = (
    -1.73514352e-06, 5.97445216e-05, -9.16870947e-04, 8.45727889e-03,
    -5.38610552e-02, -0.45856191, -1.15120995, -1.0,
)  # fmt: skip


def _apply(name: str, x: Any, *others: Any) -> Any:
    if isinstance(x, Value):
        return lang.where(x, *others) if name == "where" else lang.apply(name, x, *others)
    return lang.erfc_of_array(x) if name == "erfc" else getattr(np, name)(x, *others)


def sigmoid(x: Any) -> Any:
    small = _apply("exp", -abs(x))  # never overflows
    above, below = _apply("where", x < 0, small, 1.0), 1.0 + small
    if not isinstance(x, Value) or x.dtype != lang.F32:
        return above / below
    # This is the usual float32 division, without its branch for divisors far from 1.
    reciprocal = lang.reciprocal_approx(below)
    guess = above * reciprocal
    return lang.fma(lang.fma(-below, guess, above), reciprocal, guess)


def silu(x: Any) -> Any:
    return x * sigmoid(x)


def normal_cdf(x: Any) -> Any:
    return 0.5 * _apply("erfc", x * -math.sqrt(0.5))  # 1 + erf would cancel in the tail


def gelu(x: Any) -> Any:
    return x * normal_cdf(x)


def gelu_tanh(x: Any) -> Any:
    return x * sigmoid(x * (2 * LINEAR + 2 * CUBIC * (x * x)))  # 1 + tanh would cancel in the tail


def softplus(x: Any) -> Any:
    return _apply("maximum", x, 0.0) + _apply("log1p", _apply("exp", -abs(x)))


def leaky_relu(x: Any, slope: Any) -> Any:
    return _apply("where", x > 0, x, x * slope)


def rsqrt(x: Any) -> Any:
    return 1.0 / _apply("sqrt", x)


def scaled(x: Any, first: Any, second: Any) -> Any:
    """Multiply an fp8 product by two scales, so that no step overflows or underflows unless the result does.

    Whatever part of `first` lies outside 2 ** -63 to 2 ** 60 is applied last. That part is usually 1, and the
    result is then exactly `x * first * second`. A sum of fp8 products is 0, or from 2 ** -32 to 2 ** 63.
    """
    size = abs(first)
    inside = _apply("copysign", _apply("minimum", _apply("maximum", size, 2.0**-63), 2.0**60), first)
    outside = _apply("maximum", size * 2.0**-60, _apply("minimum", size * 2.0**63, 1.0))
    return x * inside * second * outside


def flushed_exp(x: Value) -> Value:
    """Return `exp(x)` for a softmax. In float32 that is two instructions, and a subnormal becomes 0."""
    return lang.exp2_approx(x * math.log2(math.e)) if x.dtype == lang.F32 else lang.apply("exp", x)


def quick_sigmoid(x: Value) -> Value:
    return lang.reciprocal_approx(1.0 + lang.exp2_approx(x * -math.log2(math.e)))


def quick_silu(x: Value) -> Value:
    return x * quick_sigmoid(x)


def quick_normal_cdf(x: Value) -> Value:
    size, exponent = abs(x), lang.lift(_LOG2_TAIL[0])
    for coefficient in _LOG2_TAIL[1:]:
        exponent = lang.fma(exponent, size, coefficient)
    tail = lang.exp2_approx(exponent)
    return lang.where(x < 0, tail, 1.0 - tail)


def quick_gelu(x: Value) -> Value:
    return x * quick_normal_cdf(x)


def quick_gelu_tanh(x: Value) -> Value:
    half = 0.5 * x
    return lang.fma(half, lang.tanh_approx(x * lang.fma(x * x, CUBIC, LINEAR)), half)
