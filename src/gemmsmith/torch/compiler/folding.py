"""Choose the elementwise nodes after a product that become its epilogue.

Inductor fuses elementwise nodes with each other and with reductions, so folding one isn't always a gain. The
cast to float32 before a norm, say, would only double what the product stores. The choice is the set of nodes
that leaves the least traffic to memory.
"""

from __future__ import annotations

import heapq
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch._inductor import config
from torch.fx import Node

from gemmsmith.torch.compiler.nodes import (
    Order,
    are_same,
    before_reshapes,
    consumers,
    is_elementwise_call,
    is_opaque,
    is_stored,
    value_of,
)
from gemmsmith.torch.compiler.pointwise import inputs_of
from gemmsmith.torch.compiler.products import Product

# More than these would cost the kernel its largest tiles.
_MOST_OUTPUTS, _MOST_MATRICES, _MOST_NODES = 3, 3, 48
_MOST_INLINED = 12  # nodes in a row, that compute one of the epilogue's arrays


class Array(NamedTuple):
    """A tensor that the epilogue reads."""

    node: Node
    sizes: tuple[Any, ...] | None  # that it must be reshaped to, to broadcast against the product
    is_matrix: bool  # true if it is as large as the result


class Fold:
    """The epilogue of some products of one shape, which are computed at the node `anchor`."""

    def __init__(self, products: Sequence[Product], anchor: Node, order: Order) -> None:
        self.products, self.anchor, self.order, self.shape = products, anchor, order, products[0].shape
        # The last axes of the result, which no reshape may change: a row, or a batched product's matrix.
        is_batched = any(len(value_of(x).shape) > 2 for p in products for x in p.call.bs if type(x) is Node)
        self.tail = min(2 if is_batched else 1, len(self.shape))
        self.roots = [x for product in products for x in product.results.values()]
        self.parents: dict[Node, list[Node]] = {}  # for each candidate, its inputs that come from the product
        self.reads: dict[Node, list[Array]] = {}  # and the others
        if not config.emulate_precision_casts and all(x.gives_floats for x in products):
            self._find_candidates()
        self.nodes = self._cheapest()
        self.outputs = self._outputs(set(self.nodes))
        self.arrays = list({x.node: x for node in self.nodes for x in self.reads[node]}.values())

    @property
    def mixes(self) -> bool:
        """Whether some node depends on more than one of the products."""
        owners = {x: {product.node} for product in self.products for x in product.results.values()}
        for node in self.nodes:
            owners[node] = set().union(*(owners[x] for x in self.parents[node]))
        return any(len(x) > 1 for x in owners.values())

    def _users(self, node: Node) -> list[Node]:
        """Return the node's consumers, with each of our elementwise calls replaced by its results."""
        return [y for x in consumers(node) for y in (x.users if is_elementwise_call(x) else [x])]

    def _find_candidates(self) -> None:
        places, seen, waiting = self.order.places, set[Node](), list[tuple[int, str, Node]]()

        def visit_users(node: Node) -> None:
            for user in set(self._users(node)) - seen:
                seen.add(user)
                heapq.heappush(waiting, (places[user], user.name, user))

        for root in self.roots:
            visit_users(root)
        while waiting and len(self.parents) < _MOST_NODES:
            if self._admit(node := heapq.heappop(waiting)[-1]):
                visit_users(node)

    def _admit(self, node: Node) -> bool:
        value, inputs = value_of(node), inputs_of(node)
        if inputs is None or self.order.epochs[node] != self.order.epochs[self.anchor]:
            return False
        is_reshaped = not are_same(value.shape, self.shape)
        if not self._keeps_tail(value.shape) or not value.is_contiguous():
            return False
        if is_reshaped and self.order.sizes(value.shape) is None:
            return False
        parents, arrays = [], list[Array]()
        for x in inputs:
            if (source := before_reshapes(x)) in self.parents or source in self.roots:
                if not are_same(value_of(x).shape, value.shape):
                    return False
                parents.append(source)
            elif not self.order.is_ready(x, self.anchor) or (found := self._arrays(x, value.shape)) is None:
                return False
            else:
                arrays += found
        self.parents[node], self.reads[node] = parents, arrays
        return True

    def _keeps_tail(self, shape: Sequence[Any]) -> bool:
        return are_same(shape[-self.tail :], self.shape[-self.tail :])

    def _arrays(self, node: Node, shape: Sequence[Any], depth: int = 0) -> list[Array] | None:
        """Return the arrays from which to compute an input of a node of that shape.

        What Inductor would never store is computed in the epilogue too.
        """
        value, source = value_of(node), before_reshapes(node)
        is_whole = are_same(value.shape, shape) and self._keeps_tail(value_of(source).shape)
        inputs = inputs_of(source)
        if (
            (source is node or is_whole)
            and inputs is not None
            and depth < _MOST_INLINED
            and not (inputs and is_stored(source))
        ):
            inner = value_of(source).shape if is_whole else shape
            found = [self._arrays(x, inner, depth + 1) for x in inputs]
            if all(x is not None for x in found):
                return [array for own in found for array in own or ()]
        array = self._as_array(node, shape)
        return None if array is None else [array]

    def _as_array(self, node: Node, shape: Sequence[Any]) -> Array | None:
        value = value_of(node)
        if value.device != value_of(self.roots[0]).device:
            return None
        own = (*[1] * (len(shape) - value.ndim), *value.shape)
        lead, tail = own[: -self.tail], own[-self.tail :]
        is_matrix = are_same(own, shape)
        if is_matrix and not any(are_same(value.stride()[-1:], [step]) for step in (0, 1)):
            return None  # a transposed matrix is slow to read
        if are_same(shape, self.shape) or value.ndim <= self.tail:
            return Array(node, None, is_matrix)
        if are_same(lead, [1] * len(lead)):
            sizes = self.order.sizes(tail)
        elif are_same(lead, shape[: -self.tail]) and value.is_contiguous():
            sizes = self.order.sizes((*self.shape[: -self.tail], *tail))
        else:
            return None
        return None if sizes is None else Array(node, tuple(sizes), is_matrix)

    def _outputs(self, chosen: set[Node]) -> list[Node]:
        values = [*self.roots, *(x for x in self.parents if x in chosen)]
        return [x for x in values if any(user not in chosen for user in self._users(x))]

    def _traffic(self, chosen: set[Node]) -> float:
        """Return the avoidable memory traffic, in bytes per element, if the `chosen` nodes are folded."""
        outputs = self._outputs(chosen)
        matrices = {x.node for node in chosen for x in self.reads[node] if x.is_matrix}
        # Storing a matrix that has other readers, such as an embedding, saves about as much as it costs.
        unstored = [x for x in matrices if not is_stored(x) and len(before_reshapes(x).users) == 1]
        total = 2.0 * sum(value_of(x).itemsize for x in unstored)
        for node in outputs:
            others = [is_opaque(x) for x in self._users(node) if x not in chosen]
            total += value_of(node).itemsize * ((not any(others)) + (not all(others)))
        is_too_large = len(outputs) > max(_MOST_OUTPUTS, len(self.roots)) or len(matrices) > _MOST_MATRICES
        return total + 1000 * is_too_large

    def _cheapest(self) -> list[Node]:
        """Return the nodes to fold: the set with the least traffic, and the larger one in a tie.

        The search starts with all the candidates, and greedily removes one node from the end at a time.
        """
        chosen = set(self.parents)
        best, least = set(chosen), self._traffic(chosen)
        while chosen:
            needed = {x for node in chosen for x in self.parents[node]}
            last = [x for x in reversed(self.parents) if x in chosen and x not in needed]
            traffic, node = min(((self._traffic(chosen - {x}), x) for x in last), key=operator.itemgetter(0))
            chosen.remove(node)
            if traffic < least:
                best, least = set(chosen), traffic
        return [x for x in self.parents if x in best]
