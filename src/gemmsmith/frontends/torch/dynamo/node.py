"""The one node that a call leaves in Dynamo's graph. Dynamo doesn't trace this file."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch._dynamo.utils import get_current_node
from torch.autograd import forward_ad
from torch.fx import map_arg

from gemmsmith.expression import Expression, Recording, as_function
from gemmsmith.frontends.torch.dynamo.functions import RECORDED, errors_as_graph_breaks


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def add_node(name: str, args: Any, keywords: Any) -> Any:
    """Turn this node into a call of `product` with the recorded functions, and return its fake value."""
    node = get_current_node()
    node.target = product_in_forward_mode if forward_ad._current_level >= 0 else product
    node.args = map_arg(node.args, lambda x: x.meta.pop(RECORDED, x))
    with errors_as_graph_breaks():
        return product(*map_arg(node.args, lambda x: x.meta["example_value"]))


def product(name: str, args: Any, keywords: Any) -> Any:
    """Call the public function of that name. On fake or functional tensors, it calls the operator."""
    function = getattr(sys.modules["gemmsmith"], name)
    return function(*rebuilt(args), **{key: rebuilt(x) for key, x in keywords})


def product_in_forward_mode(name: str, args: Any, keywords: Any) -> Any:
    """Call `product` with `forward_ad`'s level set.

    A graph enters forward mode without telling `forward_ad`, so the call would otherwise find no tangents.
    """
    level, forward_ad._current_level = forward_ad._current_level, 0
    try:
        return product(name, args, keywords)
    finally:
        forward_ad._current_level = level


def rebuilt(flat: Any, *, keeps_symbols: bool = True) -> Any:
    """Return the argument that `entry._flattened` was given."""
    match flat:
        case "tuple", *items:
            return tuple([rebuilt(x, keeps_symbols=keeps_symbols) for x in items])
        case "list", *items:
            return [rebuilt(x, keeps_symbols=keeps_symbols) for x in items]
        case "function", text, arrays, numbers:
            return as_function(Recording(Expression(text), tuple(arrays), tuple(map(_number, numbers))))
        case "object", module, kind, names, values:
            x = object.__new__(getattr(sys.modules[module], kind))
            # Its sizes and settings choose the kernel, so the graph is specialized to them.
            vars(x).update(zip(names, [rebuilt(value, keeps_symbols=False) for value in values], strict=True))
            return x
        case torch.SymInt() if not keeps_symbols:
            return int(flat)
    return flat


def _number(x: Any) -> Any:
    """Return a NumPy scalar's value. The graph holds it in a tensor, which is left as it is while tracing."""
    return x.item() if type(x) is torch.Tensor and not torch._C._len_torch_dispatch_stack() else x
