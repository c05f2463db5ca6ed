"""Forward-mode derivatives of expressions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

from gemmsmith.expression.activations import CUBIC, LINEAR
from gemmsmith.expression.form import Expression, parse
from gemmsmith.expression.operations import BITWISE, CASTS, COMPARISONS, ROUNDINGS, VARIANTS, base_of
from gemmsmith.expression.rewrites import Writer, pairs, walk, zero_like
from gemmsmith.expression.traced import apply

_Dual: TypeAlias = tuple[Any, Any]  # a value and its tangent, which is None if it is zero


@lru_cache(maxsize=1024)
def with_tangents(expression: Expression, dual_accs: bool, dual_arrays: tuple[bool, ...]) -> Expression:
    """Differentiate in forward mode: each dual input, and every output, becomes a value and a tangent.

    The numbers stay the same. The rules are for real values, so apply `as_real` first to a complex
    expression.
    """
    writer, parsed = Writer(), parse(expression.text)
    values = pairs(writer, parsed, dual_accs, dual_arrays)
    values |= {name: (writer.number(kind), None) for name, kind in parsed.numbers.items()}

    def outputs() -> tuple[Any, ...]:
        flat = []
        for (value, tangent), cast in zip(walk(parsed, values, _step), parsed.casts, strict=True):
            if tangent is None:
                tangent = zero_like(value) if cast is None else apply(f"cast_{cast.name}", 0)
            flat += [value, tangent]
        return tuple(flat)

    return writer.written(outputs)


def _where(condition: Any, x: Any, y: Any) -> Any:
    if x is None and y is None:
        return None
    return apply("where", condition, 0 if x is None else x, 0 if y is None else y)


def _step(operation: str, *operands: _Dual) -> _Dual:
    values, tangents = zip(*operands, strict=True)
    result = apply(operation, *values)
    if operation in FLAT or all(x is None for x in tangents):
        return result, None
    if operation in CASTS:
        return result, None if CASTS[operation].kind in "biu" else apply(operation, *tangents)
    if base_of(operation) == "where":
        return result, _where(values[0], *tangents[1:])
    rules = zip(RULES[operation], tangents, strict=True)
    terms = [rule(d, result, *values) for rule, d in rules if d is not None and rule is not None]
    return result, sum(terms[1:], terms[0]) if terms else None


def _extremum_rule(d: Any, r: Any, x: Any, other: Any) -> Any:
    """Differentiate a maximum or minimum. A tie splits the derivative evenly, as in PyTorch and JAX."""
    return _where(x == other, 0.5 * d, _where((x == r) | (r.isnan() & x.isnan()), d, None))


def _ties_go_to(place: int) -> tuple[Callable[..., Any], ...]:
    """Return the rules of a maximum or minimum whose operand at `place` gets all the derivative at a tie."""
    return (
        lambda d, r, *xs: _where(xs[place] == r, *((None, d) if place else (d, None))),
        lambda d, r, *xs: _where(xs[place] == r, *((d, None) if place else (None, d))),
    )


def _gelu_tanh(d: Any, r: Any, x: Any) -> Any:
    x = x.clip(-30, 30)  # the slope is 0 or 1 from there on, and the cube could overflow
    inner, inner_slope = x * (2 * LINEAR + 2 * CUBIC * x**2), 2 * LINEAR + 6 * CUBIC * x**2
    return d * inner.sigmoid() * (1 + x * inner_slope * (-inner).sigmoid())


def _erf_derivative(x: Any) -> Any:
    return (-(x**2)).exp() * (2 / math.sqrt(math.pi))


def _normal_density(x: Any) -> Any:
    return apply("flushed_exp", -0.5 * x**2) * math.sqrt(0.5 / math.pi)


def _same(d: Any, *_: Any) -> Any:
    return d


# These operations are piecewise constant, so their derivative is zero.
FLAT = {
    *COMPARISONS, *BITWISE, *ROUNDINGS, "rint", "sign", "floor_divide", "left_shift", "right_shift",
    "isnan", "isinf", "isfinite", "signbit", "imag", "angle",
    "logical_and", "logical_or", "logical_xor", "logical_not",
}  # fmt: skip

# A rule gives one operand's term of the result's tangent, from its tangent d, the result r and the operands.
RULES: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    **dict.fromkeys(("positive", "conjugate", "real"), (_same,)),
    **dict.fromkeys(("absolute", "fabs"), (lambda d, r, x: d * x.sign(),)),
    **dict.fromkeys(
        ("maximum", "minimum", "fmax", "fmin"),
        (_extremum_rule, lambda d, r, x, y: _extremum_rule(d, r, y, x)),
    ),
    **dict.fromkeys(("maximum.first", "minimum.first", "fmax.first", "fmin.first"), _ties_go_to(0)),
    **dict.fromkeys(("maximum.second", "minimum.second"), _ties_go_to(1)),
    "scaled": (
        lambda d, r, x, first, second: apply("scaled", d, first, second),
        lambda d, r, x, first, second: d * x * second,
        lambda d, r, x, first, second: d * x * first,
    ),
    "add": (_same, _same),
    "subtract": (_same, lambda d, *_: -d),
    "multiply": (lambda d, r, x, y: d * y, lambda d, r, x, y: d * x),
    "divide": (lambda d, r, x, y: d / y, lambda d, r, x, y: -d * r / y),
    "remainder": (_same, lambda d, r, x, y: -d * (x // y)),
    "fmod": (_same, lambda d, r, x, y: -d * ((x - r) / y).rint()),
    "power": (
        lambda d, r, x, y: _where(y == 0, None, d * y * x ** (y - 1)),
        lambda d, r, x, y: _where((r == 0) | ((x == 0) & (y == 0)), None, d * r * x.log()),
    ),
    "hypot": (
        lambda d, r, x, y: _where(r == 0, None, d * (x / r)),
        lambda d, r, x, y: _where(r == 0, None, d * (y / r)),
    ),
    "arctan2": (
        lambda d, r, y, x: _where(x.hypot(y) == 0, None, d * (x / x.hypot(y)) / x.hypot(y)),
        lambda d, r, y, x: _where(x.hypot(y) == 0, None, -d * (y / x.hypot(y)) / x.hypot(y)),
    ),
    "logaddexp": (lambda d, r, x, y: d * (x - y).sigmoid(), lambda d, r, x, y: d * (y - x).sigmoid()),
    "logaddexp2": (lambda d, r, x, y: d * (x - r).exp2(), lambda d, r, x, y: d * (y - r).exp2()),
    "copysign": (lambda d, r, x, y: d * x.sign() * r.sign(), None),
    "nextafter": (_same, None),
    "heaviside": (None, lambda d, r, x, y: _where(x == 0, d, None)),
    "negative": (lambda d, r, x: -d,),
    "square": (lambda d, r, x: 2 * x * d,),
    "reciprocal": (lambda d, r, x: -d * r * r,),
    "sqrt": (lambda d, r, x: d / (2 * r),),
    "rsqrt": (lambda d, r, x: -0.5 * d * r / x,),
    "cbrt": (lambda d, r, x: d / (3 * r * r),),
    **dict.fromkeys(("exp", "flushed_exp"), (lambda d, r, x: d * r,)),
    "exp2": (lambda d, r, x: d * r * math.log(2),),
    "expm1": (lambda d, r, x: d * x.exp(),),
    "log": (lambda d, r, x: d / x,),
    "log2": (lambda d, r, x: d / (x * math.log(2)),),
    "log10": (lambda d, r, x: d / (x * math.log(10)),),
    "log1p": (lambda d, r, x: d / (1 + x),),
    "sin": (lambda d, r, x: d * x.cos(),),
    "cos": (lambda d, r, x: -d * x.sin(),),
    "tan": (lambda d, r, x: d * (1 + r * r),),
    "arcsin": (lambda d, r, x: d / ((1 - x) * (1 + x)).sqrt(),),
    "arccos": (lambda d, r, x: -d / ((1 - x) * (1 + x)).sqrt(),),
    "arctan": (lambda d, r, x: d / (1 + x * x),),
    "sinh": (lambda d, r, x: d * x.cosh(),),
    "cosh": (lambda d, r, x: d * x.sinh(),),
    "tanh": (lambda d, r, x: d * ((1 - r) * (1 + r)),),
    "arcsinh": (lambda d, r, x: d / x.hypot(1),),
    "arccosh": (lambda d, r, x: d / ((x - 1).sqrt() * (x + 1).sqrt()),),
    "arctanh": (lambda d, r, x: d / ((1 - x) * (1 + x)),),
    "deg2rad": (lambda d, r, x: d.deg2rad(),),
    "rad2deg": (lambda d, r, x: d.rad2deg(),),
    "erf": (lambda d, r, x: d * _erf_derivative(x),),
    "erfc": (lambda d, r, x: -d * _erf_derivative(x),),
    "relu": (lambda d, r, x: _where(x <= 0, None, d),),
    "leaky_relu": (
        lambda d, r, x, slope: _where(x > 0, d, d * slope),
        lambda d, r, x, slope: _where(x > 0, None, d * x),
    ),
    "softplus": (lambda d, r, x: d * x.sigmoid(),),
    "sigmoid": (lambda d, r, x: d * r * (-x).sigmoid(),),
    "silu": (lambda d, r, x: d * x.sigmoid() * (1 + x * (-x).sigmoid()),),
    "normal_cdf": (lambda d, r, x: d * _normal_density(x),),
    "gelu": (lambda d, r, x: d * (apply("normal_cdf", x) + x * _normal_density(x)),),
    "gelu_tanh": (_gelu_tanh,),
}
RULES |= {name: RULES[base_of(name)] for name in VARIANTS if name not in RULES and base_of(name) != "where"}
