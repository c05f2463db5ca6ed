"""plan: a product that is recorded, checked and compiled once."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Unpack

from gemmsmith.api.calls import call_of, right_operands, with_out
from gemmsmith.api.keywords import Function, Keywords, documented
from gemmsmith.api.namespaces import without_lists
from gemmsmith.core.call import Call, Operand, as_operand
from gemmsmith.core.formats import BlockScales
from gemmsmith.core.params import Params
from gemmsmith.expression import record
from gemmsmith.frontends.compiling import dynamo, under_dynamo
from gemmsmith.frontends.routing import RUNNERS, dispatch, signature_of
from gemmsmith.runtime.context import current

_FUNCTIONS = "transform_a", "transform_b", "epilogue"  # in the order in which they take a plan's arrays


@documented
def plan(
    a: Any,
    b: Any,
    *arrays: Any,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Function | None = None,
    params: Params | None = None,
    **keywords: Unpack[Keywords],
) -> Callable[..., Any]:
    """Trace, check, choose and compile now, and return `run(a, b, *arrays, out=None)` for a hot loop.

    `arrays` are parameters of `transform_a`, `transform_b` and `epilogue`, in that order. The numbers that
    those functions close over are frozen. `run` also accepts arrays with other shapes or strides, and plans
    for them when it first sees them. The plan keeps the arrays of `scale_a`, `scale_b` and `tile_epilogue`
    alive.

    Example:
        >>> a, bias = np.eye(2), np.array([1.0, -2.0])
        >>> run = gs.plan(a, a, bias, epilogue=lambda acc, bias: gs.relu(acc + bias))
        >>> run(a, 3 * a, bias)
        array([[4., 0.],
               [1., 1.]])
    """
    if under_dynamo():
        given = {"out": out, "out_dtype": out_dtype, "epilogue": epilogue, "params": params}
        return dynamo().call_eagerly(plan, a, b, *arrays, **given, **keywords)  # type: ignore[no-any-return]
    functions = keywords.get("transform_a"), keywords.get("transform_b"), epilogue
    counts = [_parameter_count(x) for x in functions[:2]]
    of_a, of_b, of_epilogue = _split(arrays, counts)
    if of_epilogue and epilogue is None:
        raise TypeError("the arrays after a and b are for an epilogue or a transform, and none takes them")
    if out is not None:  # so that the result's type doesn't depend on whether `run` is given one
        dtypes = [getattr(x, "dtype", None) for x in (out if isinstance(out, tuple) else (out,))]
        out_dtype = tuple(dtypes) if isinstance(out, tuple) else dtypes[0]
    bs, function = right_operands(b, epilogue)
    call = call_of(a, bs, function, out, out_dtype, params, keywords, (of_epilogue, of_a, of_b))

    # Dynamo compiles a plan as the call of `matmul` that it stands for.
    as_matmul: dict[str, Any] = {**keywords, "out_dtype": out_dtype, "params": params}
    taken: dict[str, int] = {}
    sums = len(bs) * (len(call.operator.kind.zeros) if call.operator else 1)
    for name, own, given_to_it, count in zip(
        _FUNCTIONS, functions, (of_a, of_b, of_epilogue), (1, 1, sums), strict=True
    ):
        if own is not None:
            as_matmul[name], taken[name] = record(own, len(given_to_it), count), len(given_to_it)
            if as_matmul[name].arrays:
                raise TypeError(
                    "a plan's function can't close over an array. Make it a parameter: "
                    "`gs.plan(a, b, bias, epilogue=lambda acc, bias: acc + bias)`."
                )
    if signature := signature_of(call):
        current.get().prepare(signature)
    return _planned(call, len(arrays), counts, as_matmul, taken)


def _parameter_count(transform: Function | None) -> int:
    """Return how many arrays the transform needs."""
    if not inspect.isfunction(transform):
        return 0
    found = inspect.signature(transform).parameters.values()
    return max(0, sum(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in found) - 1)


def _split(arrays: Sequence[Any], counts: Sequence[int]) -> list[Sequence[Any]]:
    """Return the arrays of `transform_a`, those of `transform_b`, and those of the epilogue."""
    return [arrays[: counts[0]], arrays[counts[0] : sum(counts)], arrays[sum(counts) :]]


def _with_inputs(call: Call, operands: Sequence[Any], arrays: Sequence[Sequence[Any]]) -> Call:
    """Return the call with new operands and new parameters for its functions. It keeps its block scales."""

    def with_scales(x: Any, old: Any) -> Any:
        is_scaled = type(old) is Operand and old.encoding and type(old.encoding.kind) is BlockScales
        return as_operand(x)._replace(encoding=old.encoding) if is_scaled else x

    a, *bs = map(with_scales, operands, call.operands)
    of_a, of_b, epilogue = (
        x and x._replace(arrays=(*own, *x.arrays[len(own) :]))
        for x, own in zip((*call.transforms, call.epilogue), arrays, strict=True)
    )
    assert epilogue
    return call._replace(a=a, bs=tuple(bs), epilogue=epilogue, transform_a=of_a, transform_b=of_b, outs=())


def _planned(
    call: Call, array_count: int, counts: Sequence[int], as_matmul: dict[str, Any], taken: dict[str, int]
) -> Callable[..., Any]:
    input_count, b_count = 2 + array_count, len(call.bs)
    # The template has each input's index in place of its example, so that a plan keeps no example alive.
    template = _with_inputs(call, [0, *[1] * b_count], _split(range(2, input_count), counts))
    # If the flattened arrays are just the inputs in order, a call on bare arrays can reuse these specs, and
    # needn't build a Call.
    spec, order, numbers = template.flatten()
    is_flat = [x if type(x) is int else None for x in order] == list(range(input_count))
    spec_with_out = None if call.epilogue.expression.returns_tuple else spec.with_outs(input_count, 1)

    def run(*inputs: Any, out: Any = None) -> Any:
        if len(inputs) != input_count:
            raise TypeError(f"this plan takes {input_count} arrays, and was given {len(inputs)}")
        if under_dynamo():
            _right_operands(inputs[1], b_count)
            return dynamo().call_plan(run, as_matmul, taken, *inputs, out=out)
        kind, arrays = type(inputs[0]), list(inputs) if out is None else [*inputs, out]
        for x in arrays:
            if type(x) is not kind:
                break
        else:
            if is_flat and kind in RUNNERS and (own := spec if out is None else spec_with_out):
                result = RUNNERS[kind](own, arrays, numbers)
                return result if out is None else out
        if list in map(type, inputs):
            inputs = tuple(without_lists(inputs))
        operands = inputs[0], *_right_operands(inputs[1], b_count)
        call = _with_inputs(template, operands, _split(inputs[2:], counts))
        return dispatch(call) if out is None else dispatch(with_out(call, out)) or out

    return run


def _right_operands(b: Any, count: int) -> tuple[Any, ...]:
    bs = b if isinstance(b, tuple) else (b,)
    if len(bs) != count:
        raise TypeError(f"this plan takes {count} right operands, and was given {len(bs)}")
    return bs
