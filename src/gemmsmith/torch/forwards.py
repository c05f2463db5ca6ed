"""What `convert` can learn about a model by reading its forward methods."""

from __future__ import annotations

import dis
import inspect
import operator
from functools import cache
from typing import Any

import torch
from torch import fx, nn

# Each spelling of an operation in a linear layer, by the target of its FX node.
_OPERATIONS: dict[Any, str] = {
    **dict.fromkeys([operator.matmul, torch.matmul, "matmul"], "matmul"),
    **dict.fromkeys([operator.add, operator.iadd, torch.add, "add"], "add"),
    **dict.fromkeys([torch.t, "t"], "T"),
    **dict.fromkeys([torch.transpose, "transpose"], "transpose"),
    getattr: "getattr",
    nn.functional.linear: "linear",
}
_NEED_NO_VALUES = "dtype", "device", "shape"
_PRODUCT = "matmul", "input", ("T", "weight")


def weights_read_by(forward: Any) -> frozenset[str]:
    """Return each `child` for which the method reads `child.weight`, which usually needs a dense copy."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    if code is None or "weight" not in code.co_names:
        return frozenset()
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    names = [x.argval if x.opname == "LOAD_ATTR" else None for x in steps]
    triples = zip(names, names[1:], names[2:], strict=False)
    return frozenset(x for x, y, z in triples if x and y == "weight" and z not in _NEED_NO_VALUES)


def is_conv1d(kind: type) -> bool:
    """Return whether the class derives from transformers' `Conv1D`, whose weight is [in, out]."""
    return any(map(_is_conv1d_itself, kind.__mro__))


def _is_conv1d_itself(kind: type) -> bool:
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


@cache
def only_multiplies(kind: Any, has_bias: bool) -> bool:
    """Return whether a layer's forward method is the product with its weight plus its bias, and no more.

    Subclasses such as Falcon's spell that out for themselves, so this traces the method on symbols.
    """
    if is_conv1d(kind):
        return kind.forward is next(filter(_is_conv1d_itself, kind.__mro__)).forward
    if kind.forward is nn.Linear.forward:
        return True
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    x, weight, bias = (fx.Proxy(graph.placeholder(name), tracer) for name in ("input", "weight", "bias"))

    class Symbols:
        __class__ = kind  # for `super()`

        def __getattr__(self, name: str) -> Any:  # a KeyError gets through `getattr` with a default
            return {"weight": weight, "bias": bias if has_bias else None}[name]

    try:
        result = kind.forward(Symbols(), x).node
    except Exception:  # whatever it needs, it does more than multiply
        return False
    has_side_effects = any(x is not result and x.op != "placeholder" and not x.users for x in graph.nodes)
    has_more_arguments = len(inspect.signature(kind.forward).parameters) != 2
    wanted = [("add", _PRODUCT, "bias"), ("add", "bias", _PRODUCT)] if has_bias else [_PRODUCT]
    return not (has_side_effects or has_more_arguments) and _formula(result) in wanted


def _formula(node: Any) -> Any:
    """Return a traced value as nested tuples, with one spelling for each operation."""
    if not isinstance(node, fx.Node):
        return node
    if node.op == "placeholder":
        return node.target
    name, keywords = _OPERATIONS.get(node.target), dict(node.kwargs)
    given = [*node.args, *([keywords.pop("bias")] if name == "linear" and "bias" in keywords else [])]
    match name, *map(_formula, given), *keywords:
        case ("getattr", x, "T" | "mT") | ("transpose", x, 0 | -2, 1 | -1) | ("transpose", x, 1 | -1, 0 | -2):
            return "T", x
        case ("linear", x, weight) | ("linear", x, weight, None):
            return "matmul", x, ("T", weight)
        case ("linear", x, weight, bias):
            return "add", ("matmul", x, ("T", weight)), bias
        case other:
            return tuple(other)
