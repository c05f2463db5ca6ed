"""Questions about the nodes of Dynamo's graph, which call Python functions and may work in place."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.fx import GraphModule, Node


def graphs_in(module: GraphModule) -> Iterator[GraphModule]:
    """Yield the graph and its subgraphs, such as those of checkpointed layers."""
    return (x for x in module.modules() if isinstance(x, GraphModule))


def outer_nodes(module: GraphModule) -> dict[Node, Node]:
    """Return the node that is passed for each input of a checkpointed subgraph."""
    found: dict[Node, Node] = {}
    for call in module.graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
        body, *arguments = call.args
        inputs = module.get_submodule(body.target).graph.find_nodes(op="placeholder")
        found |= dict(zip(inputs, arguments, strict=True))
    return found


def example_of(node: Any) -> Any:
    """Return a node's fake tensor, or None for an argument that is no node."""
    return node.meta.get("example_value") if isinstance(node, Node) else None


def name_of(node: Node) -> str:
    """Return the name of a method, or of one of PyTorch's or Python's own functions."""
    if node.op != "call_function":
        return str(node.target) if node.op == "call_method" else ""
    is_known = str(getattr(node.target, "__module__", "")).partition(".")[0] in ("torch", "_operator")
    return str(getattr(node.target, "__name__", "")) if is_known else ""
