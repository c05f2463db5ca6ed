"""Gradients of a call whose right operands have different widths. Each branch is a node of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from gemmsmith.autodiff.operations import Framework
from gemmsmith.core.branches import flat_branches
from gemmsmith.core.call import Spec
from gemmsmith.frontends.torch.autograd import Node, wants_gradient
from gemmsmith.frontends.torch.outs import into_outs
from gemmsmith.runtime.binding import BoundPlan


def one_by_one(framework: Framework, spec: Spec, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
    """Run each branch as a call of its own."""
    if spec.outs:
        return into_outs(partial(one_by_one, framework), spec, tensors, numbers)
    results = [
        framework.run(branch, [tensors[i] for i in slots], [numbers[i] for i in places])
        for branch, slots, places in flat_branches(spec)
    ]
    return tuple(results)


def with_gradients(
    framework: Framework,
    spec: Spec,
    tensors: Sequence[Any],
    bind: Callable[[Spec], BoundPlan],
    apply: Callable[..., Any],
) -> BoundPlan:
    """Return a plan that computes all the results in one launch, and gives each its own autograd node."""
    forward, nodes = bind(spec), list[tuple[Node | None, list[int], list[int]]]()
    for branch, slots, places in flat_branches(spec):
        own = [tensors[i] for i in slots]
        node = Node(framework, branch, own, lambda _: _adopted) if wants_gradient(own) else None
        if node and node.saves_values:  # its kernel must write them too
            return lambda given, _, numbers: one_by_one(framework, spec, given, numbers)
        nodes.append((node, slots, places))

    def run(given: Sequence[Any], addresses: list[Any], numbers: Sequence[Any]) -> tuple[Any, ...]:
        with torch.no_grad():
            results = forward(given, addresses, numbers)
        return tuple(
            [
                apply((node, [x], [numbers[i] for i in places]), *[given[i] for i in slots]) if node else x
                for x, (node, slots, places) in zip(results, nodes, strict=True)
            ]
        )

    return run


def _adopted(tensors: Any, result: list[Any], numbers: Sequence[Any]) -> Any:
    """Act as a branch's plan: return the finished result, which is passed in place of the addresses."""
    return result[0]
