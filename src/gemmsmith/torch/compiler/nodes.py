"""Questions about the nodes of an ATen graph, and the order in which they may be moved."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch._inductor.lowering import fallbacks, lowerings
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gemmsmith.core.call import Call
from gemmsmith.frontends.torch.operator import rebuilt

aten, prims = torch.ops.aten, torch.ops.prims
PRODUCT = torch.ops.gemmsmith.product.default
ATEN_PRODUCTS = aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default
_RESHAPES = aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.alias.default
_OTHER_LIGHT = prims.convert_element_type.default, aten.full.default, aten.empty.memory_format


def value_of(node: Node) -> Any:
    """Return a node's fake tensor, or whatever else it computes."""
    return node.meta.get("val")


def are_same(sizes: Sequence[Any], others: Sequence[Any]) -> bool:
    """Return whether they are equal for every value of their symbols. This adds no guard."""
    return len(sizes) == len(others) and all(map(statically_known_true, map(operator.eq, sizes, others)))


def hints(sizes: Sequence[Any]) -> tuple[Any, ...]:
    """Return the values that the graph was traced with, or None for each that is unknown."""
    return tuple([x.node.hint if isinstance(x, torch.SymInt) else x for x in sizes])


def call_of(node: Node) -> Call | None:
    """Return a node of our operator as a Call whose arrays are nodes, or None if its numbers can change."""
    if node.target is not PRODUCT:
        return None
    tensors, _, sizes, description = node.args
    spec, arrays, numbers = rebuilt(tensors, sizes, description)
    return None if any(isinstance(x, Node) for x in numbers) else spec.bind(arrays, numbers)


def is_elementwise_call(node: Node) -> bool:
    """Return whether it is an epilogue with no product, as our backward passes have."""
    call = call_of(node)
    return call is not None and not call.options.reads_operands


def is_view(node: Node) -> bool:
    return node.target in _RESHAPES or bool(getattr(node.target, "is_view", False))


def before_reshapes(node: Node) -> Node:
    """Return the first node that has the same elements in the same order."""
    while node.target in _RESHAPES or _is_bare_expand(node):
        node = node.args[0]
    return node


def _is_bare_expand(node: Node) -> bool:
    return node.target is aten.expand.default and are_same(value_of(node).shape, value_of(node.args[0]).shape)


def consumers(node: Node) -> Iterator[Node]:
    """Yield the nodes that read a tensor's elements, directly or through views."""
    for user in node.users:
        if is_view(user):
            yield from consumers(user)
        elif not isinstance(value_of(user), torch.SymInt):
            yield user


def is_opaque(node: Node) -> bool:
    """Return whether Inductor can fuse nothing with it, so that what it reads and writes is in memory."""
    target = node.target
    if target is operator.getitem:
        return is_opaque(node.args[0]) and not is_elementwise_call(node.args[0])
    if node.op != "call_function" or target in (*ATEN_PRODUCTS, aten.convolution.default):
        return True
    return (
        not is_elementwise_call(node) if target is PRODUCT else target in fallbacks or target not in lowerings
    )


def is_stored(node: Node) -> bool:
    """Return whether a tensor will be in memory, whatever is fused."""
    while is_view(node):
        node = node.args[0]
    return is_opaque(node) or any(map(is_opaque, consumers(node)))


def is_light(node: Node) -> bool:
    """Return whether a node costs nothing to move, since it is elementwise or moves no data."""
    target = node.target
    if _mutates(node) or node.op != "call_function":
        return node.op in ("placeholder", "get_attr")
    tags = getattr(target, "tags", ())
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    is_size = isinstance(value_of(node), torch.SymInt) and "unbacked_bindings" not in node.meta
    return (
        is_pointwise
        or is_size
        or is_view(node)
        or target in (*_OTHER_LIGHT, operator.getitem)
        or is_elementwise_call(node)
    )


def _mutates(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return bool(schema.is_mutable) if schema else isinstance(node.target, torch._ops.HigherOrderOperator)


def identity_of(node: Node, depth: int = 4) -> Hashable:
    """Return a key that is equal for two copies of one computation, such as two casts of an input."""
    source = before_reshapes(node)
    if not (depth and source.op == "call_function" and is_light(source)):
        return source, str(tuple(getattr(value_of(node), "shape", ())))
    arguments = map_arg((source.args, source.kwargs), lambda x: identity_of(x, depth - 1))
    return source.target, str(arguments), str(tuple(getattr(value_of(node), "shape", ())))


class Order:
    """Each node's position in the graph, and how early it could be computed without crossing a mutation."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.places, self.epochs = graph, dict[Node, int](), dict[Node, int]()
        self.latest_heavy: dict[Node, int] = {}  # the place of the last node that it needs and can't move
        self.symbols: dict[Any, Node] = {}  # the input that holds each symbolic size
        self.erased: set[Node] = set()
        epoch = -1
        for place, node in enumerate(graph.nodes):
            epoch = place if _mutates(node) else epoch
            self.places[node], self.epochs[node] = place, epoch
            needed = [self.latest_heavy[x] for x in node.all_input_nodes]
            self.latest_heavy[node] = max([epoch, *needed]) if is_light(node) else place
            if node.op == "placeholder" and isinstance(size := value_of(node), torch.SymInt):
                self.symbols[size.node.expr] = node

    def is_ready(self, node: Node, anchor: Node) -> bool:
        """Return whether `node` can be computed before `anchor`."""
        return self.latest_heavy[node] < self.places[anchor]

    def sizes(self, shape: Sequence[Any]) -> list[Any] | None:
        """Return a shape as a reshape's argument, or None if the graph has no nodes for it."""
        exprs = [x.node.expr if isinstance(x, torch.SymInt) else x for x in shape]
        found = [self.symbols.get(x, -1) if getattr(x, "free_symbols", None) else int(x) for x in exprs]
        unknown = sum(type(x) is int and x == -1 for x in found)
        return (
            found
            if unknown == 0 or (unknown == 1 and not any(type(x) is int and x == 0 for x in found))
            else None
        )

    def add(self, anchor: Node, target: Any, *args: Any) -> Node:
        """Add a node just before `anchor`, with any light nodes that it needs."""
        fakes = map_arg(args, value_of)
        value = target(*fakes)
        with self.graph.inserting_before(anchor):
            node: Node = self.graph.call_function(target, args)
        node.meta["val"] = value
        if target is PRODUCT:  # or Inductor could choose strides that our kernels would have to copy
            node.meta["eager_input_vals"] = fakes, {}
        self._hoist_inputs(node, self.places[anchor])
        self.places[node] = self.latest_heavy[node] = self.places[anchor]
        self.epochs[node] = self.epochs[anchor]
        return node

    def _hoist_inputs(self, node: Node, place: int) -> None:
        for x in node.all_input_nodes:
            if self.places[x] > place:
                node.prepend(x)
                self.places[x] = place
                self._hoist_inputs(x, place)

    def erase(self, node: Node) -> None:
        """Erase a node if nothing uses it, and then the light nodes that only it used."""
        if node.users or node in self.erased or node.op != "call_function":
            return
        inputs = node.all_input_nodes
        self.graph.erase_node(node)
        self.erased.add(node)
        for x in inputs:
            if is_light(x):
                self.erase(x)
