"""Compute a tensor of Dynamo's graph at compile time, if it is the same at every run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._ops import OperatorBase, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_leaves

from gemmsmith.torch.compiler.dynamo_nodes import example_of, graphs_in, name_of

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
        example = example_of(x)
        if _bare_name(x) not in _PURE or not isinstance(example, torch.Tensor) or example.requires_grad:
            return None
        if example.is_inference() or example._version:  # a write through any view counts
            return None
        waiting += [y for y in x.all_input_nodes if y not in needed]
        needed.add(x)
    nodes = [x for part in graphs_in(node.graph.owning_module) for x in part.graph.nodes]
    if not _storages(needed).isdisjoint(_storages([y for x in nodes for y in _written_uncounted(x)])):
        return None
    values: dict[Node, Any] = {}
    for x in sorted(needed):
        args, kwargs = map_arg((x.args, x.kwargs), values.__getitem__)
        function = x.target if x.op == "call_function" else getattr(torch.Tensor, x.target)
        values[x] = function(*args, **kwargs)
        if (values[x].dtype, values[x].device) != (example_of(x).dtype, example_of(x).device):
            return None  # the graph changes a default, or enters autocast
    return values[node]


def _bare_name(node: Node) -> str:
    return name_of(node).removeprefix("__").removesuffix("__")


def _written_uncounted(node: Node) -> Sequence[Any]:
    """Return the arguments that a node may change without raising their version.

    Custom operators and Triton kernels can do that, and so can `x.data` and the `_foreach` functions.
    """
    name = _bare_name(node)
    if node.op not in ("call_function", "call_method") or node.target is tag_activation_checkpoint:
        return ()
    if not name or isinstance(node.target, OperatorBase | OpOverloadPacket):
        return list(node.all_input_nodes)
    return tree_leaves(node.args[:1]) if name not in _PURE and name != name.strip("_") else ()


def _storages(nodes: Iterable[Any]) -> set[int]:
    tensors = [x for x in map(example_of, nodes) if type(x) is FakeTensor and x.layout == torch.strided]
    return {x.untyped_storage()._cdata for x in tensors}
