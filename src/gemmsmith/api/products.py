"""matmul, gemm, linear and plan."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any, TypeAlias

from gemmsmith.components.expression import IDENTITY, Recording, record
from gemmsmith.components.params import Params
from gemmsmith.engine.dispatch import run, signature_of, site

Epilogue: TypeAlias = Callable[..., Any]

_PLAIN = Recording(IDENTITY, (), ())
_PLUS_BIAS = record(lambda acc, bias: acc + bias, extra=1)


def recording_of(epilogue: Epilogue | None, extra: int = 0) -> Recording:
    return _PLAIN if epilogue is None else record(epilogue, extra)


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Epilogue | None = None,
    params: Params | None = None,
) -> Any:
    """`epilogue(a @ b)` by NumPy's rules of shape, as the caller's kind of array.

    `epilogue` is an elementwise function of the accumulator. The arrays and numbers that it closes over are
    read afresh at each call. The result is rounded once: to `out`'s dtype, else to `out_dtype`, else to the
    operands'. `out` may overlap any input.
    """
    if epilogue is None:
        return run((a, b), IDENTITY, (), out, out_dtype, params)
    expression, arrays, values = record(epilogue)
    return run((a, b, *arrays), expression, values, out, out_dtype, params)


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

    given = () if c is None else (c,)
    expression, arrays, values = record(combine, len(given))
    return run((a, b, *given, *arrays), expression, values, out, out_dtype, params, reads_a_and_b=alpha != 0)


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Epilogue | None = None,
    params: Params | None = None,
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
    if bias is None:
        return matmul(x, weight.T, out=out, out_dtype=out_dtype, epilogue=epilogue, params=params)
    expression, arrays, values = record(lambda acc, y: epilogue(acc + y), 1) if epilogue else _PLUS_BIAS
    return run((x, weight.T, bias, *arrays), expression, values, out, out_dtype, params)


def plan(
    a: Any,
    b: Any,
    *arrays: Any,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Epilogue | None = None,
    params: Params | None = None,
) -> Callable[..., Any]:
    """Trace, check, choose and compile now, and return `run(a, b, *arrays, out=None)` for a hot loop.

    The epilogue takes `arrays` as parameters after the accumulator, and its numbers are frozen. Arrays with
    other shapes or strides than these are still right: they get a plan of their own when first seen.
    """
    if arrays and epilogue is None:
        raise TypeError("the arrays after a and b are for an epilogue, and none was given")
    expression, closed_over, values = recording_of(epilogue, len(arrays))
    if closed_over:
        raise TypeError(
            "a plan's epilogue can't close over an array. Make it a parameter: "
            "`gs.plan(a, b, bias, epilogue=lambda acc, bias: acc + bias)`."
        )
    if out is not None:  # so that the result's type doesn't depend on whether `run` is given one
        out_dtype = getattr(out, "dtype", None)
    site.get().runner(*signature_of((a, b, *arrays), expression, out, out_dtype, params))
    count = 2 + len(arrays)

    def planned(*inputs: Any, out: Any = None) -> Any:
        if len(inputs) != count:
            raise TypeError(f"this plan takes {count} arrays, and was given {len(inputs)}")
        return run(inputs, expression, values, out, out_dtype, params)

    return planned
