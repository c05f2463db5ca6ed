"""matmul, gemm, linear and plan."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

from gemmsmith.api.scaling import scaling
from gemmsmith.components.expression import IDENTITY, Recording, record
from gemmsmith.components.params import Params
from gemmsmith.engine.arithmetic import Options
from gemmsmith.engine.dispatch import run, signature_of, site

Epilogue: TypeAlias = Callable[..., Any]


class Arithmetic(TypedDict, total=False):
    """The keywords that say how a product is summed."""

    acc_dtype: Any  # float16 for float16 operands, or float64 for float32 ones
    precision: Literal["split", "tf32"] | None  # lets float32 use tensor cores
    scale_a: Any  # for fp8: one in all, one for each row, or one for each 128 of K
    scale_b: Any


_PLAIN = Recording(IDENTITY, (), ())
_PLUS_BIAS = record(lambda acc, bias: acc + bias, extra=1)


def prepared(
    a: Any,
    b: Any,
    epilogue: Epilogue | None,
    extra: int = 0,
    *,
    acc_dtype: Any = None,
    precision: str | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    **unknown: Any,
) -> tuple[Recording, Options | None]:
    """The epilogue with the scales before it. The recording's arrays end with any scales by blocks."""
    if unknown:
        raise TypeError(f"a product has no keyword {min(unknown)!r}")
    if scale_a is None and scale_b is None:
        options = None if acc_dtype is None and precision is None else Options(acc_dtype, precision)
        return _PLAIN if epilogue is None else record(epilogue, extra), options
    scales = scaling(a, b, scale_a, scale_b)
    expression, arrays, numbers = record(scales.before(epilogue), extra)
    return Recording(expression, arrays + scales.blocks, numbers), Options(
        acc_dtype, precision, scales.block_scaled
    )


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Epilogue | None = None,
    params: Params | None = None,
    **arithmetic: Unpack[Arithmetic],
) -> Any:
    """`epilogue(a @ b)` by NumPy's rules of shape, as the caller's kind of array.

    `epilogue` is an elementwise function of the accumulator. The arrays and numbers that it closes over are
    read afresh at each call. The result is rounded once: to `out`'s dtype, else to `out_dtype`, else to the
    operands'. `out` may overlap any input.
    """
    if epilogue is None and not arithmetic:
        return run((a, b), IDENTITY, (), out, out_dtype, params)
    (expression, arrays, values), options = prepared(a, b, epilogue, **arithmetic)
    return run((a, b, *arrays), expression, values, out, out_dtype, params, True, options)


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Epilogue | None = None,
    params: Params | None = None,
    **arithmetic: Unpack[Arithmetic],
) -> Any:
    """`epilogue(alpha * a @ b + beta * c)`, where beta is 1 if not given. `out=c` updates c in place.

    As in BLAS, a zero alpha ignores a and b, and a zero beta ignores c, even if they hold NaN.
    """
    if not isinstance(alpha, Real) or not isinstance(beta, Real | None):
        raise TypeError("alpha and beta must be real numbers. To scale by an array, use an epilogue.")
    if c is None and beta:
        raise ValueError("beta scales c, and no c was given")

    def combine(acc: Any, *given: Any) -> Any:
        total = alpha * acc
        if given and beta != 0:
            total = total + (1 if beta is None else beta) * given[0]
        return total if epilogue is None else epilogue(total)

    if alpha == 0:  # a's and b's scales are ignored with them
        arithmetic |= {"scale_a": None, "scale_b": None}
    given = () if c is None else (c,)
    (expression, arrays, values), options = prepared(a, b, combine, len(given), **arithmetic)
    return run((a, b, *given, *arrays), expression, values, out, out_dtype, params, alpha != 0, options)


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Epilogue | None = None,
    params: Params | None = None,
    **arithmetic: Unpack[Arithmetic],
) -> Any:
    """`epilogue(x @ weight.T + bias)`, where `weight` is [n, k]."""
    if len(getattr(weight, "shape", ())) != 2:
        raise ValueError(
            f"weight must be an array of shape [n, k], not {getattr(weight, 'shape', type(weight))}"
        )
    if getattr(x, "shape", None) and x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"x has K={x.shape[-1]}, and weight, which is [n, k], has shape {tuple(weight.shape)}"
        )
    if len(getattr(arithmetic.get("scale_b"), "shape", ())) == 2:  # it lies as `weight` does
        arithmetic["scale_b"] = arithmetic["scale_b"].T
    if bias is None:
        return matmul(
            x, weight.T, out=out, out_dtype=out_dtype, epilogue=epilogue, params=params, **arithmetic
        )

    def plus_bias(acc: Any, given: Any) -> Any:
        return acc + given if epilogue is None else epilogue(acc + given)

    is_plain = epilogue is None and not arithmetic
    (expression, arrays, values), options = (
        (_PLUS_BIAS, None) if is_plain else prepared(x, weight.T, plus_bias, 1, **arithmetic)
    )
    return run((x, weight.T, bias, *arrays), expression, values, out, out_dtype, params, True, options)


def plan(
    a: Any,
    b: Any,
    *arrays: Any,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Epilogue | None = None,
    params: Params | None = None,
    **arithmetic: Unpack[Arithmetic],
) -> Callable[..., Any]:
    """Trace, check, choose and compile now, and return `run(a, b, *arrays, out=None)` for a hot loop.

    The epilogue takes `arrays` as parameters after the accumulator, and its numbers are frozen. Arrays with
    other shapes or strides than these are still right: they get a plan of their own when first seen.
    It keeps the arrays `scale_a` and `scale_b`, and reads their values at each call.
    """
    if arrays and epilogue is None:
        raise TypeError("the arrays after a and b are for an epilogue, and none was given")
    (expression, scales, values), options = prepared(a, b, epilogue, len(arrays), **arithmetic)
    if epilogue and record(epilogue, len(arrays)).arrays:
        raise TypeError(
            "a plan's epilogue can't close over an array. Make it a parameter: "
            "`gs.plan(a, b, bias, epilogue=lambda acc, bias: acc + bias)`."
        )
    if out is not None:  # so that the result's type doesn't depend on whether `run` is given one
        out_dtype = getattr(out, "dtype", None)
    site.get().runner(*signature_of((a, b, *arrays, *scales), expression, out, out_dtype, params, options))
    count = 2 + len(arrays)

    def planned(*inputs: Any, out: Any = None) -> Any:
        if len(inputs) != count:
            raise TypeError(f"this plan takes {count} arrays, and was given {len(inputs)}")
        return run(inputs + scales, expression, values, out, out_dtype, params, True, options)

    return planned
