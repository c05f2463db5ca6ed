"""grouped_matmul: the products of a mixture-of-experts layer."""

from __future__ import annotations

from typing import Any

from gemmsmith.api.calls import call_of, right_operands, run_call
from gemmsmith.api.codebook import Codebook
from gemmsmith.api.keywords import Function, documented
from gemmsmith.api.quantized_weight import QuantizedWeight
from gemmsmith.arrays import is_complex, numpy_dtype
from gemmsmith.core.call import Call, Formatted
from gemmsmith.core.params import Params
from gemmsmith.expression import Recording
from gemmsmith.expression.group_arrays import without_per_group
from gemmsmith.formats.gathers import Gather
from gemmsmith.formats.groups import group_rows, in_groups
from gemmsmith.formats.layouts import Layout
from gemmsmith.frontends.compiling import dynamo, under_dynamo
from gemmsmith.lang import I32, I64

GROUPED_KEYWORDS = frozenset(
    ("transform_a", "transform_b", "scale_a", "scale_b", "batch_invariant", "max_sms")
)


@documented
def grouped_matmul(
    tokens: Any,
    experts: Any,
    offsets: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Function | None = None,
    params: Params | None = None,
    transform_a: Function | None = None,
    transform_b: Function | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
) -> Any:
    """Return `epilogue(tokens[start:end] @ experts[i])` for each group i of rows, which ends at `offsets[i]`.

    `tokens` is [m, k], `experts` is [g, k, n] or a tuple of such, and the result is [m, n]. The offsets are
    read on the arrays' device as the product runs. Each is clamped between the end before it and m, and
    rows past the last end are zeros. In the epilogue, `gs.per_group(bias)`
    reads an array with a row for each group.

    `experts` can also be `w.mT` for a QuantizedWeight of [g, n, k], or `q.T` for a Codebook of [g * n, k].
    For fp8, `scale_b` is a number, [g], [g, n], or a stack with each expert's scales by blocks.

    Example:
        >>> tokens, experts = np.ones((3, 1)), np.array([[[10.0]], [[20.0]]])
        >>> gs.grouped_matmul(tokens, experts, np.array([2, 3])).ravel()
        array([10., 10., 20.])
    """
    is_usual = batch_invariant is False and max_sms is None
    keywords: dict[str, Any] = {} if is_usual else {"batch_invariant": batch_invariant, "max_sms": max_sms}
    if not (transform_a is transform_b is scale_a is scale_b is None):
        keywords |= {
            "transform_a": transform_a,
            "transform_b": transform_b,
            "scale_a": scale_a,
            "scale_b": scale_b,
        }
    if under_dynamo():
        given = {"out": out, "out_dtype": out_dtype, "epilogue": epilogue, "params": params}
        return dynamo().call(grouped_matmul, tokens, experts, offsets, **given, **keywords)
    stacks, epilogue = right_operands(experts, epilogue)
    call = call_of(
        tokens, grouped_operands(tokens, stacks, offsets), epilogue, out, out_dtype, params, keywords
    )
    if epilogue is not None or scale_b is not None:
        call = with_group_rows(call)
    return run_call(call, out, epilogue, keywords)


def grouped_operands(tokens: Any, stacks: tuple[Any, ...], offsets: Any) -> tuple[Any, ...]:
    """Check the arguments, and return each stack of experts as a right operand."""
    _, k = tokens.shape if isinstance(tokens, Gather | Layout) else _checked_shape(tokens, "tokens", "mk")
    (groups,) = _checked_shape(offsets, "offsets", "g")
    if numpy_dtype(offsets.dtype) not in (I32, I64):
        raise TypeError(f"offsets must be int32 or int64, not {offsets.dtype}")
    for x in stacks:
        shape = (
            _codebook_shape(x, groups, k) if isinstance(x, Codebook) else _checked_shape(x, "experts", "gkn")
        )
        if shape[0] != groups:
            raise ValueError(
                f"there are {shape[0]} experts and {groups} offsets. "
                "Give each group's end row, with no zero in front."
            )
        if shape[1] != k:
            raise ValueError(
                f"tokens have K={k}, and experts, which are [g, k, n], have shape {tuple(shape)}. "
                "For weights of shape [g, n, k], pass `weights.mT`."
            )
    return tuple([in_groups(x, offsets) for x in stacks])


def with_group_rows(call: Call) -> Call:
    """Return a grouped call in which each array that is read through `gs.per_group` has that format."""
    expression, places = without_per_group(call.epilogue.expression)
    if not places:
        return call
    experts, arrays = call.bs[0], list(call.epilogue.arrays)
    groups, n = experts.structure.arrays[0].shape[0], experts.shape[1]
    for place in places:
        check_group_rows(arrays[place], groups, n)
        arrays[place] = group_rows(arrays[place])
    return call._replace(epilogue=Recording(expression, tuple(arrays), call.epilogue.numbers))


def check_group_rows(x: Any, groups: int, n: int) -> None:
    if isinstance(x, Formatted) or is_complex(x.dtype):
        raise TypeError("`gs.per_group` takes a plain array of real numbers")
    if tuple(x.shape) not in ((groups, n), (groups, 1), (groups,)):
        raise ValueError(
            f"with {groups} groups and {n} columns, `gs.per_group` takes the shape ({groups}, {n}), "
            f"({groups}, 1) or ({groups},), not {tuple(x.shape)}"
        )


def _codebook_shape(x: Codebook, groups: int, k: int) -> tuple[int, int, int]:
    """Return the shape of the stack that a Codebook stands for."""
    rows, cols = x.shape
    if not x.is_transposed or rows != k or not groups or cols % groups:
        raise ValueError(
            f"as experts, a Codebook is `q.T`, where q has the weights as [g * n, k]. Here g is {groups} "
            f"and k is {k}, and the Codebook has shape {x.shape}"
            f"{'' if x.is_transposed else ' and is no transpose'}."
        )
    return groups, k, cols // groups


def _checked_shape(x: Any, name: str, axes: str) -> Any:
    shape = getattr(x, "shape", None)
    is_formatted = isinstance(x, Formatted) and not (name == "experts" and isinstance(x, QuantizedWeight))
    if shape is None or is_formatted or is_complex(getattr(x, "dtype", None)):
        raise TypeError(f"{name} must be a plain array of real numbers, of shape [{', '.join(axes)}]")
    if len(shape) != len(axes):
        raise ValueError(f"{name} must have the shape [{', '.join(axes)}], not {tuple(shape)}")
    return shape
