"""The pass that sends a graph's products to our kernels, merges them, and gives them epilogues."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, Node

from gemmsmith.api.simulation import simulate
from gemmsmith.backends import sources
from gemmsmith.core.call import as_operand, formats_of, leaves
from gemmsmith.expression import Recording, as_function, record
from gemmsmith.frontends.serial import serialized
from gemmsmith.planner.joint import MOST_BRANCHES
from gemmsmith.torch import fusion_report
from gemmsmith.torch.compiler.folding import Fold
from gemmsmith.torch.compiler.nodes import (
    ATEN_PRODUCTS,
    PRODUCT,
    Order,
    are_same,
    aten,
    identity_of,
    value_of,
)
from gemmsmith.torch.compiler.norms import replace_norm_before
from gemmsmith.torch.compiler.plans import compile_kernels
from gemmsmith.torch.compiler.pointwise import Translator
from gemmsmith.torch.compiler.products import Product, is_taken, product_at
from gemmsmith.torch.compiler.tables import store_tables
from gemmsmith.torch.fusion_report import Fusion

_PLAIN = aten.mm.default, aten.bmm.default
_MOST_BETWEEN = 2  # other products between two that merge. From further off, a result would live too long.


@dataclass(frozen=True)
class FusionPass(CustomGraphPass):  # type: ignore[misc]
    architecture: str | None  # of the `gs.simulate` around the call, which a backward graph may outlive
    users_pass: Callable[[Graph], None] | None  # which had this hook, and runs first

    def __call__(self, graph: Graph) -> None:
        if self.users_pass:
            self.users_pass(graph)
        nodes = [x for x in graph.nodes if x.target is PRODUCT or x.target in ATEN_PRODUCTS]
        if not nodes:
            return
        order, fake_mode = Order(graph), detect_fake_mode([value_of(x) for x in nodes])
        with simulate(self.architecture) if self.architecture else nullcontext(), fake_mode, torch.no_grad():
            for place, node in enumerate(nodes):
                if node not in order.erased:
                    _fuse(node, nodes[place + 1 :], order)
            for node in (ours := graph.find_nodes(op="call_function", target=PRODUCT)):
                replace_norm_before(node, order)
            store_tables(order)
            compile_kernels(ours)

    def uuid(self) -> Any:
        """Return this pass's key in Inductor's caches, or None if they must be skipped."""
        theirs = getattr(self.users_pass, "uuid", lambda: None)() if self.users_pass else ""
        if fusion_report.active or theirs is None or sources.digest() is None:
            return None
        return sources.digest(), self.architecture, theirs


def _fuse(node: Node, later: Sequence[Node], order: Order) -> None:
    if (first := product_at(node)) is None:
        return
    if not is_taken(first):
        fusion_report.note(Fusion(1, "x".join(first.text), is_ours=False))
        if node.target in _PLAIN and are_same(value_of(node.args[0]).shape[-1:], [1]):
            # An outer product, as of a rotary embedding's angles, needs no kernel of its own.
            node.replace_all_uses_with(order.add(node, aten.mul.Tensor, *node.args))
            order.erase(node)
        return
    siblings = _siblings(first, later, order)
    for other in siblings:  # as gate and up
        if are_same(first.shape, other.shape) and (both := Fold([first, other], node, order)).mixes:
            _replace([both], order)
            return
    folds = [Fold([x], node, order) for x in (first, *siblings)]
    branches = [x for x in folds if len(x.outputs) == 1]
    _replace(branches if branches[:1] == folds[:1] else folds[:1], order)


def _siblings(first: Product, later: Sequence[Node], order: Order) -> list[Product]:
    """Return the nearby products that have the same left operand, and could run with this one."""
    found, between, kind = list[Product](), 0, _kind(first)
    for node in later if kind else ():
        other = None if node in order.erased else product_at(node)
        is_movable = other and order.epochs[node] == order.epochs[first.node]
        if other and is_movable and _kind(other) == kind and _is_ready(other, first.node, order):
            found.append(other)
            between = 0
        else:
            between += bool(other)
        if between > _MOST_BETWEEN or len(found) + 1 == MOST_BRANCHES:
            break
    return found


def _is_ready(product: Product, anchor: Node, order: Order) -> bool:
    inputs = product.call._replace(a=product.call.bs[0]).flatten()[1]  # its own copy of `a` isn't needed
    return is_taken(product) and all(order.is_ready(x, anchor) for x in inputs)


def _kind(product: Product) -> Any:
    """Return a key that is equal for products that can be one call, or None if it must be alone."""
    call, (b, *others) = product.call, product.call.bs
    data = value_of(next(leaves(b)))
    if others or any(call.transforms) or not isinstance(call.a, Node) or data.ndim != 2:
        return None
    forms = [type(x) for x in formats_of(b)]
    options = call.options._replace(out_dtype=None, autocast=False)
    return identity_of(call.a), options, data.dtype, as_operand(b).transposed, forms


def _replace(folds: Sequence[Fold], order: Order) -> None:
    """Compute the folds' products and outputs in one call of our operator."""
    products, anchor = [x for fold in folds for x in fold.products], folds[0].anchor
    outputs = [x for fold in folds for x in fold.outputs]
    epilogue, folded = _epilogue(folds, order)
    (rows, _, k), widths = products[0].text, ", ".join(x.text[1] for x in products)
    shape = f"{rows}x{f'({widths})' if products[1:] else widths}x{k}"
    fusion_report.note(Fusion(len(products), shape, folded))
    if not outputs or (len(products) == 1 and products[0].is_ours and not folds[0].nodes):
        return
    call = products[0].call._replace(bs=tuple([b for x in products for b in x.call.bs]), epilogue=epilogue)
    spec, arrays, numbers = call.with_options(out_dtype=tuple([value_of(x).dtype for x in outputs])).flatten()
    fused = order.add(anchor, PRODUCT, arrays, len(outputs), [], serialized(spec, numbers))
    for i, old in enumerate(outputs):
        new = order.add(anchor, operator.getitem, fused, i)
        if not are_same(value_of(new).shape, value_of(old).shape):
            new = order.add(anchor, aten.reshape.default, new, order.sizes(value_of(old).shape))
        old.replace_all_uses_with(new)
    for node in (
        *(x for fold in folds for x in (*reversed(fold.nodes), *fold.roots)),
        *(x.node for x in products),
    ):
        order.erase(node)


def _epilogue(folds: Sequence[Fold], order: Order) -> tuple[Recording, tuple[str, ...]]:
    """Return the products' own epilogues followed by the folded nodes, and the names of those."""
    arrays = [x for fold in folds for product in fold.products for x in product.call.epilogue.arrays]
    for fold in folds:
        for node, sizes, _ in fold.arrays:
            arrays.append(
                node if sizes is None else order.add(fold.anchor, aten.reshape.default, node, list(sizes))
            )
    count, names = sum(len(x.call.bs) for fold in folds for x in fold.products), list[str]()

    def function(*values: Any) -> tuple[Any, ...]:
        accs, given, roots = iter(values[:count]), iter(values[count:]), dict[Node, Any]()
        for _, call, results in (x for fold in folds for x in fold.products):
            own = call.epilogue._replace(arrays=tuple([next(given) for _ in call.epilogue.arrays]))
            found = as_function(own)(*[next(accs) for _ in call.bs])
            roots |= {node: found[i] if isinstance(found, tuple) else found for i, node in results.items()}
        outputs: list[Any] = []
        for fold in folds:
            translator = Translator(roots | {x.node: next(given) for x in fold.arrays})
            outputs += map(translator.value, fold.outputs)
            names.extend(translator.names)
        return tuple(outputs)

    expression, _, numbers = record(function, len(arrays), count)
    return Recording(expression, tuple(arrays), numbers), tuple(names)
