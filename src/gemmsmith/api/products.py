"""matmul, gemm and linear."""

from __future__ import annotations

from functools import cache, partial
from numbers import Complex
from typing import Any, Unpack

from gemmsmith.api.calls import call_of, check_function, point_at_line, right_operands, run_call
from gemmsmith.api.keywords import Function, Keywords, documented
from gemmsmith.api.namespaces import without_lists
from gemmsmith.core.call import Formatted, for_transpose, transposed
from gemmsmith.core.operators import PLUS_TIMES
from gemmsmith.core.params import Params
from gemmsmith.core.shapes import blame, check_broadcast
from gemmsmith.expression import Expression, Recording, record
from gemmsmith.expression.symbols import symbolic_kind
from gemmsmith.expression.traced import apply
from gemmsmith.frontends.compiling import dynamo, under_dynamo
from gemmsmith.frontends.routing import dispatch

PLUS_BIAS = record(lambda acc, bias: apply("add.bias", acc, bias), extra=1).expression
_PLAIN_NUMBERS = {int, float}


@documented
def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Function | None = None,
    params: Params | None = None,
    **keywords: Unpack[Keywords],
) -> Any:
    """Return `epilogue(a @ b)` by NumPy's rules of shape, as the caller's kind of array.

    `epilogue` is an elementwise function of the accumulator. The arrays and numbers that it closes over are
    read afresh at each call. The result is rounded once: to `out`'s dtype, else to `out_dtype`, else to the
    operands'. `out` may overlap any input.

    A tuple `b` gives the epilogue an accumulator for each, and a tuple that it returns gives as many results.
    Its items may have different widths if each result depends only on its own accumulator.

    Example:
        >>> a, b = np.ones((2, 3), np.float32), np.ones((3, 2), np.float32)
        >>> gs.matmul(a, b, epilogue=lambda acc: gs.relu(acc - 1))
        array([[2., 2.],
               [2., 2.]], dtype=float32)
    """
    if under_dynamo():
        return dynamo().call(
            matmul, a, b, out=out, out_dtype=out_dtype, epilogue=epilogue, params=params, **keywords
        )
    bs, epilogue = right_operands(b, epilogue)
    call = call_of(a, bs, epilogue, out, out_dtype, params, keywords)
    return run_call(call, out, epilogue, keywords)


@documented
def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Function | None = None,
    params: Params | None = None,
    **keywords: Unpack[Keywords],
) -> Any:
    """Return `epilogue(alpha * a @ b + beta * c)`, where beta is 1 if not given. `out=c` updates c in place.

    As in BLAS, a zero alpha ignores a and b, and a zero beta ignores c, even if they hold NaN.

    Example:
        >>> a, c = np.ones((2, 2)), np.eye(2)
        >>> gs.gemm(a, a, c, alpha=0.5, beta=3)
        array([[4., 1.],
               [1., 4.]])
    """
    if under_dynamo():
        given = {"out": out, "out_dtype": out_dtype, "epilogue": epilogue, "params": params}
        return dynamo().call(gemm, a, b, c, alpha=alpha, beta=beta, **given, **keywords)
    beta = int(c is not None) if beta is None else beta
    kinds: tuple[type, type] = type(alpha), type(beta)
    are_plain = _PLAIN_NUMBERS.issuperset(kinds)
    if not (are_plain or all(isinstance(x, Complex) or symbolic_kind(x) for x in (alpha, beta))):
        raise TypeError("alpha and beta must be numbers. To scale by an array, use an epilogue.")
    if isinstance(b, tuple):
        raise TypeError("gemm takes one right operand. For a tuple, use `gs.matmul` with an epilogue.")
    if keywords.get("operator") not in (None, PLUS_TIMES):
        raise TypeError("alpha and beta have no meaning with an operator. Use `gs.matmul` with an epilogue.")
    if c is None and beta:
        raise ValueError("beta scales c, and no c was given")
    check_function("epilogue", epilogue)
    if type(c) is list:
        a, b, c = without_lists((a, b, c))

    def combine(acc: Any, *given: Any) -> Any:
        total = _scaled_sum(alpha, beta, acc, *given) if beta != 0 else alpha * acc
        return total if epilogue is None else epilogue(total)

    if alpha == 0:  # a's and b's scales are ignored with them
        keywords |= {"scale_a": None, "scale_b": None}
    parameters = () if c is None else (c,), (), ()
    function: Any = combine
    if are_plain and beta and epilogue is None and not keywords:  # the usual call needs no recording
        function = Recording(_scaled_sum_for(*kinds), (c,), (alpha, beta))
    call = call_of(a, (b,), function, out, out_dtype, params, keywords, parameters)
    if alpha == 0:
        call = call.with_options(reads_operands=False)
    return run_call(call, out, combine, keywords, parameters)


def _scaled_sum(alpha: Any, beta: Any, acc: Any, c: Any) -> Any:
    return apply("add.bias", alpha * acc, beta * c)


@cache
def _scaled_sum_for(alpha_type: type, beta_type: type) -> Expression:
    return record(partial(_scaled_sum, alpha_type(1), beta_type(1)), extra=1).expression


@documented
def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Function | None = None,
    params: Params | None = None,
    **keywords: Unpack[Keywords],
) -> Any:
    """Return `epilogue(x @ weight.T + bias)`, where `weight` is [n, k].

    A tuple of weights takes a tuple of biases. The weights may have different numbers of rows. `scale_b`, and
    the arrays and positions of `transform_b`, follow the axis order of `weight`.

    Example:
        >>> x, gate, up = np.ones((4, 8)), np.ones((16, 8)), np.ones((16, 8))
        >>> gs.linear(x, (gate, up), epilogue=lambda g, u: gs.silu(g) * u).shape
        (4, 16)
    """
    if under_dynamo():
        given = {"out": out, "out_dtype": out_dtype, "epilogue": epilogue, "params": params}
        return dynamo().call(linear, x, weight, bias, **given, **keywords)
    if type(weight) is list or type(bias) is list:
        x, weight, bias = without_lists((x, weight, bias))
    function: Any = epilogue
    weights: tuple[Any, ...]
    bs: tuple[Any, ...]
    if getattr(weight, "ndim", 0) == 2:
        weights, bs = (weight,), (transposed(weight),)
    else:
        weights, function = right_operands(weight, epilogue)
        for w in weights:
            if len(getattr(w, "shape", ())) != 2:
                raise ValueError(
                    f"weight must be an array of shape [n, k], not {getattr(w, 'shape', type(w))}"
                )
        bs = tuple(map(transposed, weights))
    parameters: Any = (), (), ()
    if bias is not None:
        if function is None and not keywords and not isinstance(bias, tuple):
            function = Recording(PLUS_BIAS, (bias,), ())
        else:
            biases = bias if isinstance(bias, tuple) else (bias,)
            parameters = [x for x in biases if x is not None], (), ()
            function = _after_biases(function, biases, len(weights))
    if keywords and (scale := keywords.get("scale_b")) is not None:
        keywords["scale_b"] = _for_transposed_weight(scale)
    call = call_of(x, bs, function, out, out_dtype, params, keywords, parameters)
    if transform := call.transform_b:
        call = call._replace(transform_b=for_transpose(transform))
    try:
        result = dispatch(call)
    except (TypeError, ValueError) as error:
        try:  # the shapes in these errors would otherwise be those of the transposes
            _check_against_weights(x, weights, transform, getattr(error, "slot", None))
        except ValueError as clearer:
            point_at_line(clearer, call, function, keywords, parameters)
            raise clearer from None
        point_at_line(error, call, function, keywords, parameters)
        raise
    return result if out is None else out


def _for_transposed_weight(scale: Any) -> Any:
    if type(scale) is tuple:
        return tuple(map(_for_transposed_weight, scale))
    return transposed(scale) if len(getattr(scale, "shape", ())) == 2 else scale


def _after_biases(epilogue: Function | None, biases: tuple[Any, ...], count: int) -> Function:
    check_function("epilogue", epilogue)
    if len(biases) != count:
        raise TypeError(f"with {count} weights, bias must be None or a tuple of as many arrays or Nones")
    has_bias = [x is not None for x in biases]

    def plus_biases(*values: Any) -> Any:
        given = iter(values[count:])
        sums = [apply("add.bias", values[i], next(given)) if has_bias[i] else values[i] for i in range(count)]
        return sums[0] if epilogue is None else epilogue(*sums)

    return plus_biases


def _check_against_weights(x: Any, weights: tuple[Any, ...], transform: Recording | None, slot: Any) -> None:
    for w in weights:
        if getattr(x, "shape", None) and x.shape[-1] != w.shape[1]:
            raise ValueError(
                f"x has K={x.shape[-1]}, and weight, which is [n, k], has shape {tuple(w.shape)}"
            )
    try:
        check_broadcast(transform.arrays if transform else (), tuple(weights[0].shape), "a transform_b")
    except ValueError as error:
        raise blame(error, slot) from None


Formatted.matmul = matmul
