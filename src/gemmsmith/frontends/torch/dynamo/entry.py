"""The code that Dynamo traces in place of a public function.

Anything that makes it give up, here or in a user's function, breaks the graph at `call`. The product then
runs eagerly, which gives the right result or the usual error.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gemmsmith.core.call import Formatted
from gemmsmith.core.semirings import Semiring
from gemmsmith.expression import Recording, calls, functions
from gemmsmith.frontends.torch.dynamo import numpy_calls
from gemmsmith.frontends.torch.dynamo.functions import begin_function, end_function, stand_in
from gemmsmith.frontends.torch.dynamo.node import add_node

_Function = Callable[..., Any]

_LEAVES = torch.Tensor, bool, int, float, complex, str, torch.dtype
_PARAMETER_COUNTS = {"transform_a": 1, "transform_b": 1, "index": 2, "add": 2, "multiply": 2}
_HOST_ATTRIBUTES = "_location", "_coordinates"  # a BlockSparse has these only to convert itself

numpy_calls.install()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def call(function: _Function, /, *args: Any, **keywords: Any) -> Any:
    """Call a public function as one node of the graph, or else where Dynamo can't follow it."""
    return function(*args, **keywords)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def call_plan(
    run: _Function, keywords: dict[str, Any], counts: dict[str, int], /, *args: Any, out: Any
) -> Any:
    """Call a plan, which is `matmul` with these keywords.

    Its functions are Recordings with no arrays. `counts` has the number of the arrays that each one takes.
    """
    return run(*args, out=out)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def call_eagerly(function: _Function, /, *args: Any, **keywords: Any) -> Any:
    """Break the graph, and call the function where Dynamo can't follow it."""
    return function(*args, **keywords)


@torch.compiler.substitute_in_graph(call)  # type: ignore[untyped-decorator]
def _call(function: _Function, /, *args: Any, **keywords: Any) -> Any:
    return _call_in_graph(function.__name__, args, keywords)


@torch.compiler.substitute_in_graph(call_plan)  # type: ignore[untyped-decorator]
def _call_plan(
    run: _Function, keywords: dict[str, Any], counts: dict[str, int], /, *args: Any, out: Any
) -> Any:
    keywords, arrays = {**keywords, "out": out}, args[2:]
    for name, count in counts.items():
        keywords[name] = Recording(keywords[name].expression, arrays[:count], keywords[name].numbers)
        arrays = arrays[count:]
    return _call_in_graph("matmul", args[:2], keywords)


def _call_in_graph(name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    accumulators = len(args[1]) if name != "einsum" and isinstance(args[1], tuple) else 1
    accumulators *= 2 if keywords.get("split") else 1  # in `gs.moe`
    flat_keywords = []
    for key, x in keywords.items():
        if x is not None:
            if key == "tile_epilogue" or (key == "operator" and not isinstance(x, Semiring)):
                torch._dynamo.graph_break(msg=f"gemmsmith can't compile a product with `{key}=`.")
            flat_keywords.append(
                (key, _flattened(x, accumulators if key == "epilogue" else _PARAMETER_COUNTS.get(key)))
            )
    result = add_node(name, _flattened(args), tuple(flat_keywords))
    return result if keywords.get("out") is None else keywords["out"]


def _flattened(x: Any, parameter_count: int | None = None) -> Any:
    """Return `x` as tensors, numbers, strings and tuples, which a graph can hold."""
    if x is None or x is Ellipsis or isinstance(x, _LEAVES):
        return x
    if isinstance(x, Recording):
        return "function", x.expression.text, x.arrays, x.numbers
    if isinstance(x, (tuple, list)):
        return "tuple" if isinstance(x, tuple) else "list", *[_flattened(item) for item in x]
    if parameter_count is not None and callable(x):
        start = begin_function()
        return end_function(start, x(*[stand_in("parameter", i) for i in range(parameter_count)]))
    if isinstance(x, (type, np.dtype)):
        return _dtype_name(x)
    kind = type(x)
    names = _attribute_names(kind.__module__, kind.__name__)
    if not names:
        torch._dynamo.graph_break(msg=f"gemmsmith can't compile a product that takes a {kind.__name__}.")
    values = [
        None if name in _HOST_ATTRIBUTES else _flattened(getattr(x, name), _PARAMETER_COUNTS.get(name))
        for name in names
    ]
    return "object", kind.__module__, kind.__name__, names, tuple(values)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _attribute_names(module: str, name: str) -> tuple[str, ...]:
    """Return the attributes to flatten for an object of this class.

    Dynamo doesn't trace this, which saves each call of a compiled model ten guards for each object.
    """
    kind: Any = getattr(sys.modules.get(module), name, None)
    if module.startswith("gemmsmith.") and dataclasses.is_dataclass(kind):
        return tuple([field.name for field in dataclasses.fields(kind)])
    return kind.attributes if isinstance(kind, type) and issubclass(kind, Formatted) else ()


def _dtype_name(dtype: Any) -> Any:
    if isinstance(dtype, type):
        return f"{dtype.__name__}"  # Dynamo sees the name of `float` as a string only once it is formatted
    return dtype.name if isinstance(dtype, np.dtype) else dtype


# gemmsmith's elementwise functions each end in one of the calls below, which become nodes of the graph.
# Substituting the public names instead would miss any that Dynamo met before this module was imported.


@torch.compiler.substitute_in_graph(functions._apply)  # type: ignore[untyped-decorator]
def _apply(operation: str, *operands: Any) -> Any:
    return stand_in("operation", operation, *operands)


@torch.compiler.substitute_in_graph(functions._position)  # type: ignore[untyped-decorator]
def _position(name: str) -> Any:
    return stand_in("position", name)


@torch.compiler.substitute_in_graph(functions._reduce)  # type: ignore[untyped-decorator]
def _reduce(kind: str, x: Any, axis: Any, keepdims: bool, options: dict[str, Any]) -> Any:
    names = {key: _dtype_name(value) if key == "dtype" else value for key, value in options.items()}
    return stand_in("call", kind, x, axis, keepdims=keepdims, **names)


@torch.compiler.substitute_in_graph(calls.where)  # type: ignore[untyped-decorator]
def _where(apply: _Function, condition: Any, x: Any, y: Any) -> Any:
    return stand_in("call", "where", condition, x, y)


@torch.compiler.substitute_in_graph(calls.cast)  # type: ignore[untyped-decorator]
def _cast(apply: _Function, x: Any, dtype: Any) -> Any:
    return stand_in("call", "cast", x, _dtype_name(dtype))


@torch.compiler.substitute_in_graph(calls.gelu)  # type: ignore[untyped-decorator]
def _gelu(apply: _Function, x: Any, approximate: str = "none") -> Any:
    return stand_in("call", "gelu", x, approximate)


@torch.compiler.substitute_in_graph(calls.clip, skip_signature_check=True)  # type: ignore[untyped-decorator]
def _clip(apply: _Function, x: Any, low: Any, high: Any) -> Any:
    return stand_in("call", "clip", x, low, high)
