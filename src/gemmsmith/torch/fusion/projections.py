"""Layers that a forward method calls on the same tensor, such as q, k and v, as one launch.

The method runs as it is. The first of those layers computes them all, and the others hand out their results.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch

from gemmsmith.torch.fusion.guards import Guards
from gemmsmith.torch.fusion.plans import place_of, plan_for
from gemmsmith.torch.fusion.products import FusedProduct, can_share
from gemmsmith.torch.layers import interceptions

_MOST_LAYERS = 6  # that share a launch
_HARMLESS = "shape", "size", "dtype", "device", "ndim"
_CONDITIONAL = ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp


def recognizes(module: Any, forward: Callable[..., Any]) -> bool:
    return len(module._modules) > 1 and bool(_products(module, forward, Guards(module)))


def wrap(forward: Callable[..., Any]) -> Callable[..., Any]:
    def fused(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not (products := plan_for(self, None, _products, forward)):
            return forward(self, *args, **kwargs)
        results: dict[Any, tuple[Any, int, Any]] = {}

        def shared(layer: Any, x: Any) -> Any:
            if layer not in results:
                if (
                    place_of(x) is None
                    or layer.is_left_to_pytorch(x)
                    or layer is not products[layer].layers[0]
                ):
                    return None
                try:
                    ys = products[layer](x)
                except (TypeError, ValueError):
                    return None  # the layer raises it again, in its own words
                results.update(
                    {each: (x, _version(x), y) for each, y in zip(products[layer].layers, ys, strict=True)}
                )
            given, version, y = results.pop(layer)
            return y if given is x and version == _version(x) else None

        token = interceptions.set(dict.fromkeys(products, shared))
        try:
            return forward(self, *args, **kwargs)
        finally:
            interceptions.reset(token)

    return fused


def _version(x: Any) -> int:
    """Count the writes to a tensor. Inference mode doesn't, so `_groups_in` also looks for them."""
    return 0 if x.is_inference() else int(x._version)


def _products(module: Any, forward: Callable[..., Any], guards: Guards) -> dict[Any, FusedProduct]:
    """Return the product that each layer is part of."""
    products: dict[Any, FusedProduct] = {}
    for names in _shared_calls(inspect.unwrap(forward)):
        layers = [guards.read(module._modules, name) for name in names]
        # An adapter of peft's calls its base layer on its own input.
        layers = [guards.read(x._modules, "base_layer") if hasattr(x, "base_layer") else x for x in layers]
        layers = [x for x in layers if guards.is_bare_layer(x) and x not in products][:_MOST_LAYERS]
        if len(layers) > 1 and can_share(layers):
            products |= dict.fromkeys(layers, FusedProduct(layers, lambda *results: results))
    return products


@cache
def _shared_calls(function: Any) -> list[tuple[str, ...]]:
    """Return each list of children that the method always calls together, on one unchanged variable."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
        owner = definition.args.args[0].arg  # type: ignore[attr-defined]
    except (AttributeError, IndexError, OSError, SyntaxError, TypeError, ValueError):
        return []
    groups = Counter[tuple[str, ...]]()
    for node in ast.walk(definition):
        for block in (getattr(node, name, None) for name in ("body", "orelse")):
            if isinstance(block, list):
                groups.update(_groups_in(block, owner))
    uses = Counter(call[0] for x in ast.walk(definition) if (call := _child_call(x, owner)))
    return [
        names for names, count in groups.items() if len(names) > 1 and all(uses[x] == count for x in names)
    ]


def _groups_in(block: list[ast.stmt], owner: str) -> Iterator[tuple[str, ...]]:
    open_groups = defaultdict[str, list[str]](list)  # the children that were called, by their variable
    for statement in block:
        is_simple = isinstance(statement, ast.Assign | ast.AnnAssign | ast.Return)
        calls = list(_unconditional_calls(statement, owner)) if is_simple else []
        nodes = list(ast.walk(statement))
        excused: set[ast.AST] = {argument for _, argument in calls}
        excused |= {x.value for x in nodes if isinstance(x, ast.Attribute) and x.attr in _HARMLESS}
        others = [x for x in nodes if isinstance(x, ast.Name) and x not in excused]
        read = {x.id for x in others if isinstance(x.ctx, ast.Load)}  # and perhaps written in place
        writes = any(map(_writes, nodes))  # perhaps through another name for the variable
        for child, argument in calls:
            # A child that is given another variable might write to this one through it.
            yield from (tuple(open_groups.pop(x)) for x in list(open_groups) if x != argument.id)
            if not writes and argument.id not in read:
                open_groups[argument.id].append(child)
        ends = writes or any(isinstance(x, ast.Return | ast.Continue | ast.Break) for x in nodes)
        for variable in [x for x in open_groups if ends or x in {y.id for y in others}]:
            yield tuple(open_groups.pop(variable))
    yield from map(tuple, open_groups.values())


def _writes(node: ast.AST) -> bool:
    match node:
        case ast.AugAssign() | ast.Expr(ast.Call()) | ast.Subscript(ctx=ast.Store()):
            return True  # a call whose result is dropped must have some effect
        case ast.Attribute(attr=name) | ast.Name(name):
            return name.endswith("_") and name != "_"
        case ast.keyword("inplace" | "out"):
            return True
    return False


def _unconditional_calls(node: ast.AST, owner: str) -> Iterator[tuple[str, ast.Name]]:
    if (call := _child_call(node, owner)) and isinstance(call[1], ast.Name):
        yield call[0], call[1]
    elif not isinstance(node, _CONDITIONAL):
        for child in ast.iter_child_nodes(node):
            yield from _unconditional_calls(child, owner)


def _child_call(node: ast.AST, owner: str) -> tuple[str, ast.expr] | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name(name), child), [argument], []) if name == owner:
            return child, argument
    return None
