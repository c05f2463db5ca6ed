"""The powers of two that scale float64 rows to integers for `core/moduli.py`, and the results back."""

from __future__ import annotations

from gemmsmith.core import moduli
from gemmsmith.lang import F64, I64, Value, where

_BIAS, FRACTION_BITS = 1023, 52  # of a float64


def scale_exponent(squares: Value) -> Value:
    """Return the power of two that scales a row with this sum of squares. It is 0 for an unusable one."""
    ratio = where(is_scalable(squares), squares * (1 / moduli.LENGTH**2), 0.5)
    return (_BIAS - 1 - (ratio.view(I64) >> FRACTION_BITS)) >> 1


def power_of_two(exponent: Value) -> Value:
    return (exponent + _BIAS << FRACTION_BITS).view(F64)


def is_scalable(squares: Value) -> Value:
    return (squares >= moduli.LEAST_SQUARES) & (squares <= moduli.MOST_SQUARES)
