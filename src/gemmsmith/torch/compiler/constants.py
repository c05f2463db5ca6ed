"""Compute a tensor of Dynamo's graph at compile time, if it is the same at every run."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node, map_arg

from gemmsmith.torch.compiler.dynamo_nodes import example_of, name_of

# These have no side effects, and their results depend only on their arguments.
_PURE = frozenset(
    """
    arange ones zeros full new_ones new_zeros new_full ones_like zeros_like full_like tensor
    to bool int long float half bfloat16 type_as contiguous clone detach
    getitem unsqueeze squeeze expand view reshape flatten transpose repeat cat
    add sub mul floordiv neg abs diff cumsum tril triu where masked_fill
    eq ne lt le gt ge and and_ or or_ invert logical_and logical_or logical_not
    """.split()  # noqa: SIM905 (a list would take a line for each)
)


def constant_at(node: Node) -> Any:
    """Return the node's value, or None if it could depend on the graph's inputs or be changed in place."""
    needed, waiting = set[Node](), [node]
    while waiting:
        x = waiting.pop()
        example, name = example_of(x), name_of(x).removeprefix("__").removesuffix("__")
        if name not in _PURE or not isinstance(example, torch.Tensor) or example.requires_grad:
            return None
        if example.is_inference() or example._version:  # a write through any view counts
            return None
        waiting += [y for y in x.all_input_nodes if y not in needed]
        needed.add(x)
    values: dict[Node, Any] = {}
    for x in sorted(needed):
        args, kwargs = map_arg((x.args, x.kwargs), values.__getitem__)
        function = x.target if x.op == "call_function" else getattr(torch.Tensor, x.target)
        values[x] = function(*args, **kwargs)
        if (values[x].dtype, values[x].device) != (example_of(x).dtype, example_of(x).device):
            return None  # the graph changes a default, or enters autocast
    return values[node]
