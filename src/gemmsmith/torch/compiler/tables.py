"""Store a table of sines or cosines that many heads share, as a rotary embedding's is.

Inductor would compute each entry again for every element that it multiplies, which takes three times as long
as reading those elements.
"""

from __future__ import annotations

from torch._inductor.inductor_prims import force_stride_order
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from gemmsmith.torch.choice import is_on_hopper
from gemmsmith.torch.compiler.nodes import Order, aten, consumers, is_light, value_of

_LEAST_SHARING, _LEAST_ELEMENTS = 4, 2**20  # in a reader. With fewer, one more launch costs more.


def store_tables(order: Order) -> None:
    for node in [x for x in order.graph.nodes if x.target in (aten.cos.default, aten.sin.default)]:
        if is_on_hopper(value_of(node)) and not has_free_symbols(value_of(node)):
            _store(node, order)


def _store(node: Node, order: Order) -> None:
    size = value_of(node).numel()
    while len(node.users) == 1 and _has_same_shape(user := next(iter(node.users)), node):
        node = user
    values = [value_of(x) for x in consumers(node) if is_light(x) and hasattr(value_of(x), "numel")]
    if not has_free_symbols(values) and any(
        x.numel() >= max(_LEAST_SHARING * size, _LEAST_ELEMENTS) for x in values
    ):
        stored = order.add(node.next, force_stride_order, node, list(value_of(node).stride()))
        node.replace_all_uses_with(stored, lambda x: x is not stored)


def _has_same_shape(user: Node, node: Node) -> bool:
    return is_light(user) and getattr(value_of(user), "shape", None) == value_of(node).shape
