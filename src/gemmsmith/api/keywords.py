"""The keywords that the products share, declared once for type checkers, editors and `help`."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar

from gemmsmith.core.fragments import TileEpilogue
from gemmsmith.core.mma_operators import MmaOperator
from gemmsmith.core.operators import Operator
from gemmsmith.core.semirings import Semiring

Function: TypeAlias = Callable[..., Any]
_F = TypeVar("_F", bound=Function)


class Keywords(TypedDict, total=False):
    """The keywords that every product takes, beside `out`, `out_dtype`, `epilogue` and `params`."""

    transform_a: Function | None
    transform_b: Function | None
    operator: Semiring | MmaOperator | Operator | None
    return_indices: bool
    tile_epilogue: TileEpilogue | None
    acc_dtype: Any
    precision: Literal["split", "tf32"] | None
    scale_a: Any
    scale_b: Any
    batch_invariant: bool
    max_sms: int | None


_MEANINGS = {
    "out": "The array to write the result to. It may overlap any input.",
    "out_dtype": 'The result\'s type, such as `"float32"`. By default it is that of the operands.',
    "epilogue": "A function of the accumulators that runs inside the kernel, such as `gs.relu`.",
    "params": "Settings that override the planner's, such as `gs.Params(block_n=192)`.",
    "transform_a": "A function that is applied to each element of the left operand, such as `abs`.",
    "transform_b": "The same for the right operand.",
    "operator": "What takes the place of plus and times, such as `gs.MIN_PLUS`.",
    "return_indices": "With a semiring of maxima or minima, also return the k that won.",
    "tile_epilogue": "A `gs.TileEpilogue`, which works on whole tiles after `epilogue`.",
    "acc_dtype": 'The accumulators\' type: `"float16"` for float16 operands, or `"float64"` for float32.',
    "precision": '`"split"` computes with narrower types at full accuracy, and `"tf32"` with less.',
    "scale_a": "The scales of an fp8 left operand: one in all, one for each row, or one for each 128 of K.",
    "scale_b": "The same for the right operand, or a tuple with one for each.",
    "batch_invariant": "Make the bits of a row depend neither on M nor on the other rows.",
    "max_sms": "The most SMs that the product may occupy, such as 100.",
}


def documented(function: _F) -> _F:
    """Spell out `**keywords` in a function's signature, and describe each shared keyword in its docstring.

    The function itself keeps its `**keywords`, since an empty one is the quickest way to see that a call
    has none of them.
    """
    signature = inspect.signature(function)
    parameters = [x for x in signature.parameters.values() if x.kind != x.VAR_KEYWORD]
    if len(parameters) < len(signature.parameters):
        for name, reference in Keywords.__annotations__.items():
            kind, text = inspect.Parameter.KEYWORD_ONLY, reference.__forward_arg__
            parameters.append(
                inspect.Parameter(name, kind, default=False if text == "bool" else None, annotation=text)
            )
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    lines = "".join(f"{x.name}: {_MEANINGS[x.name]}\n" for x in parameters if x.name in _MEANINGS)
    text, heading, example = inspect.cleandoc(function.__doc__ or "").partition("\n\nExample:")
    function.__doc__ = f"{text}\n\nKeyword Args:\n{textwrap.indent(lines, '    ').rstrip()}{heading}{example}"
    return function
