"""einsum: tensor contractions in NumPy's notation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from gemmsmith.api.calls import call_of, check_function, run_call
from gemmsmith.api.keywords import Function, Keywords, documented
from gemmsmith.api.namespaces import without_lists
from gemmsmith.arrays import library_of
from gemmsmith.core import subscripts as notation
from gemmsmith.core.call import Call, Formatted
from gemmsmith.core.params import Params
from gemmsmith.expression.symbols import symbolic_kind
from gemmsmith.frontends.compiling import dynamo, under_dynamo

_NUMBERS = int, float, complex, np.generic


@documented
def einsum(
    subscripts: Any,
    *operands: Any,
    optimize: Any = True,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Function | None = None,
    params: Params | None = None,
    **arithmetic: Unpack[Keywords],
) -> Any:
    """Return `epilogue(np.einsum(subscripts, *operands))`, with `matmul`'s keywords and types.

    Each operand may instead be followed by a list of its labels, as in NumPy. `optimize` changes nothing,
    since the order of the products is always optimized.

    Without `out`, the result's axes lie in memory in whichever order is fastest. The arrays that `epilogue`
    closes over broadcast against the result.
    """
    if under_dynamo():
        given = {"out": out, "out_dtype": out_dtype, "epilogue": epilogue, "params": params}
        return dynamo().call(einsum, subscripts, *operands, **given, **arithmetic)
    if not isinstance(subscripts, str):
        *pairs, output = (subscripts, *operands, None)[: (len(operands) + 1) // 2 * 2 + 1]
        subscripts, operands = notation.of_sublists(pairs[1::2], output), tuple(pairs[::2])
    if list in map(type, operands):
        operands = tuple(without_lists(operands))
    check_function("epilogue", epilogue)
    keywords = {name: x for name, x in arithmetic.items() if x is not None and x is not False}
    _check_keywords(keywords, operands)
    arrays: Sequence[Any] = [x for x in operands if not _is_number(x)]
    if len(arrays) < len(operands) or not arrays:
        subscripts, arrays, epilogue = _without_numbers(subscripts, operands, epilogue)
    call = call_of(arrays[0], tuple(arrays[1:]), epilogue, out, out_dtype, params, keywords, accumulators=1)
    _check_call(call)
    call = call.with_options(subscripts=subscripts)
    return run_call(call, out, epilogue, keywords)


def _is_number(x: Any) -> bool:
    return isinstance(x, _NUMBERS) or symbolic_kind(x) is not None


def _check_keywords(keywords: dict[str, Any], operands: Sequence[Any]) -> None:
    for name in sorted(keywords.keys() - {"acc_dtype", "precision"}):
        if name in ("batch_invariant", "max_sms"):
            raise TypeError(
                f"einsum chooses its own copies and order, so it takes no {name}=. Use `gs.matmul`."
            )
        if name not in ("operator", "transform_a", "transform_b"):
            remedy = ". Scale the result in an epilogue." if name.startswith("scale_") else ""
            raise TypeError(f"einsum has no keyword {name!r}{remedy}")
        if len(operands) != 2 or any(map(_is_number, operands)):
            raise TypeError(f"with {name}=, einsum takes exactly two arrays. Call it for each pair.")


def _check_call(call: Call) -> None:
    for name, transform in zip(("transform_a", "transform_b"), call.transforms, strict=True):
        if transform and (transform.arrays or transform.expression.uses_position):
            raise TypeError(
                f"in einsum, {name} can't use an array, `gs.row()` or `gs.column()`. "
                "Transform the operand first, or make the array another operand."
            )
    expression = call.epilogue.expression
    if expression.uses_position:
        raise TypeError(
            "an einsum's result has no rows and columns for `gs.row()` and `gs.column()` to count. "
            "Close over an array of indices that broadcasts against it, such as `np.arange(n)[:, None]`."
        )
    if call.outs and len(call.outs) != expression.outputs:
        raise ValueError(
            f"out needs an array for each of {expression.outputs} results, and has {len(call.outs)}"
        )
    for x in call.matrices:
        if isinstance(x, Formatted):
            library_of(type(x))  # refuses it, and names the kinds of array that einsum takes


def _without_numbers(
    subscripts: str, operands: Sequence[Any], epilogue: Function | None
) -> tuple[str, list[Any], Function]:
    """Return the arrays' subscripts, the arrays, and an epilogue that first multiplies by the numbers."""
    notation.parse(subscripts, tuple([len(getattr(x, "shape", ())) for x in operands]))
    left, arrow, output = subscripts.partition("->")
    pairs = [(term, x) for term, x in zip(left.split(","), operands, strict=True) if not _is_number(x)]
    numbers = list(filter(_is_number, operands))
    terms, arrays = zip(*pairs or [("", np.asarray(numbers.pop()))], strict=True)

    def scaled(acc: Any) -> Any:
        for number in numbers:
            acc = acc * number
        return acc if epilogue is None else epilogue(acc)

    return ",".join(terms) + arrow + output, list(arrays), scaled
