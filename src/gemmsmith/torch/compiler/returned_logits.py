"""Logits that a training graph returns beside its loss, as transformers' models do.

The graph returns the layer's input in their place. Its caller gets logits that are computed only if read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from gemmsmith.torch.fusion.logits import Head


class Deferral(NamedTuple):
    place: int  # among the graph's outputs
    weight: int  # these two are places among its inputs
    bias: int | None
    dtype: Any  # of the product
    finish: GraphModule  # from the layer's result to the returned tensor

    def logits(self, inputs: Sequence[Any], hidden: Any) -> Any:
        bias = None if self.bias is None else inputs[self.bias].to(self.dtype)
        head = Head(hidden.to(self.dtype), inputs[self.weight].to(self.dtype), bias)
        logits = self.finish(head.logits())
        head.keep_values()
        return logits


def deferral_for(path: Sequence[Node], weight: Node, bias: Node | None, dtype: Any) -> Deferral | None:
    """Return how to compute the logits later, or None if they can't be deferred.

    `path` leads from the layer to the returned node.
    """
    graph = weight.graph
    inputs, outputs = graph.find_nodes(op="placeholder"), list(graph.output_node().args[0])
    if weight not in inputs or bias not in (None, *inputs) or outputs.count(path[-1]) != 1:
        return None
    if any(x and x.meta["example_value"]._version for x in (weight, bias)):  # the graph changes it in place
        return None
    if not all(x in path for node in path[1:] for x in node.all_input_nodes):
        return None
    finish = Graph()
    copies = {path[0]: finish.placeholder("logits")}
    for node in path[1:]:
        copies[node] = finish.node_copy(node, copies.__getitem__)
    finish.output(copies[path[-1]])
    places = outputs.index(path[-1]), inputs.index(weight), None if bias is None else inputs.index(bias)
    return Deferral(*places, dtype, GraphModule(torch.nn.Module(), finish))


def with_logits(compiled: Callable[..., Any], deferrals: Sequence[Deferral]) -> Callable[..., Any]:
    def run(*inputs: Any) -> list[Any]:
        outputs = list(compiled(*inputs))
        for x in deferrals:
            outputs[x.place] = x.logits(inputs, outputs[x.place])
        return outputs

    return run if deferrals else compiled
