"""Layers that a forward method calls on the same tensor, such as q, k and v, as one launch.

The method runs as it is. The first of those layers computes them all, and the others hand out their results.
That is right only if nothing writes to the tensor or the weights in between. PyTorch doesn't count writes in
inference mode or through `.data`, so all that runs between the calls must be known only to read.
"""

from __future__ import annotations

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from gemmsmith.torch.fusion.guards import MISSING, Guards
from gemmsmith.torch.fusion.plans import place_of, plan_for
from gemmsmith.torch.fusion.products import FusedProduct, can_share
from gemmsmith.torch.fusion.source import Step, read_method
from gemmsmith.torch.fusion.tracing import trace
from gemmsmith.torch.layers import interceptions

_MOST_LAYERS = 6  # that share a launch
_METHOD_DEPTH = 5  # in the stack of `is_starting`, if the method calls the layer directly
_READERS = nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Identity, nn.Dropout, nn.ModuleDict, nn.ParameterDict
_CALLERS = "gemmsmith.torch.", "torch.nn.", "peft."  # whose frames lie between a method and its layer


class _Group(NamedTuple):
    product: FusedProduct
    code: CodeType  # of the forward method
    lines: set[int]  # on which it calls the first layer
    known: set[int]  # the instructions that were found to lie on those lines

    def is_starting(self) -> bool:
        """Return whether the first layer is being called from an analyzed line, and not, say, by a helper."""
        frame: Any = sys._getframe(_METHOD_DEPTH)
        if frame.f_code is self.code and frame.f_lasti in self.known:
            return True
        frame = sys._getframe(1)
        while frame.f_code is not self.code and frame.f_globals.get("__name__", "").startswith(_CALLERS):
            frame = frame.f_back
        if frame.f_code is not self.code or frame.f_lineno not in self.lines:
            return False
        self.known.add(frame.f_lasti)
        return True


def recognizes(module: Any, forward: Callable[..., Any]) -> bool:
    return len(module._modules) > 1 and bool(_groups(module, forward, Guards(module)))


def wrap(forward: Callable[..., Any]) -> Callable[..., Any]:
    def fused(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (groups := plan_for(self, None, _groups, forward)):
            return forward(self, *args, **kwargs)
        results: dict[Any, tuple[Any, Any]] = {}

        def shared(layer: Any, x: Any) -> Any:
            if layer not in results:
                product = (group := groups[layer]).product
                if layer is not product.layers[0] or place_of(x) is None or layer.is_left_to_pytorch(x):
                    return None
                if not group.is_starting():
                    return None
                try:
                    ys = product(x)
                except (TypeError, ValueError):
                    return None  # the layer raises it again, in its own words
                for i, each in enumerate(product.layers):
                    results[each] = x, ys[i]
            given, y = results.pop(layer)
            return y if given is x else None  # an adapter may have cast it

        token = interceptions.set(dict.fromkeys(groups, shared))
        try:
            return forward(self, *args, **kwargs)
        finally:
            interceptions.reset(token)

    return fused


def _groups(module: Any, forward: Callable[..., Any], guards: Guards) -> dict[Any, _Group]:
    """Return the group that each layer is part of. The method must always call a group's layers together."""
    method = read_method(function := inspect.unwrap(forward))
    starts = defaultdict[tuple[str, ...], list[range]](list)
    for block in method.blocks:
        for calls in _calls_on_one_value(module, block, guards):
            starts[tuple(x.name for x in calls)].append(calls[0].lines)
    groups: dict[Any, _Group] = {}
    for names, places in starts.items():
        layers = [_base_of(module._modules[name]) for name in names][:_MOST_LAYERS]
        is_always = all(method.calls[name] == len(places) for name in names)
        if len(layers) > 1 and is_always and groups.keys().isdisjoint(layers) and can_share(layers):
            product = FusedProduct(layers, lambda *results: results)
            groups |= dict.fromkeys(layers, _Group(product, function.__code__, set().union(*places), set()))
    return groups


def _calls_on_one_value(module: Any, block: list[Step], guards: Guards) -> Iterator[list[Step]]:
    """Yield each list of layers' calls on a variable, with nothing between them that could change it."""
    calls = defaultdict[str, list[Step]](list)  # by their variable
    for i, step in enumerate(block):
        if not calls and not (step.argument and any(x.argument == step.argument for x in block[i + 1 :])):
            continue  # it is in no group and interrupts none, so it needs no guards
        if step.kind == "assign":
            if step.name in calls:
                yield calls.pop(step.name)
        elif step.kind != "call" or not _only_reads(module, step.name, guards):
            yield from calls.values()
            calls.clear()
        elif step.argument and guards.is_bare_layer(_base_of(module._modules.get(step.name))):
            calls[step.argument].append(step)
            if not any(x.argument == step.argument for x in block[i + 1 :]):
                yield calls.pop(step.argument)
    yield from calls.values()


def _base_of(child: Any) -> Any:
    """Return the base layer of a peft adapter, which calls it on its own input, or else `child` itself."""
    return child._modules.get("base_layer") if _is_pefts(child) else child


def _is_pefts(module: Any) -> bool:
    return type(module).__module__.startswith("peft.")


def _only_reads(module: Any, name: str, guards: Guards, callers: tuple[str, ...] = ()) -> bool:
    """Return whether a call of a module's child or method is known to write to no tensor but its own."""
    if guards.read(vars(module), name) is not MISSING or name in callers:
        return False
    if (child := guards.read(module._modules, name)) is not MISSING:
        return child is not None and _module_only_reads(child, guards)
    method = guards.read_method(module, name)
    return isinstance(method, FunctionType) and all(
        _only_reads(module, x.name, guards, (*callers, name)) if x.kind == "call" else x.kind != "unknown"
        for x in read_method(method).blocks[0]
    )


def _module_only_reads(module: Any, guards: Guards) -> bool:
    if guards.is_bare_layer(module):
        return True
    if guards.has_hooks(module) or guards.read(vars(module), "forward") is not MISSING:
        return False
    if type(module) in _READERS or _is_pefts(module):
        guards.count(module._modules)
        is_in_place = type(module) is nn.Dropout and guards.read(vars(module), "inplace")
        children = [guards.read(module._modules, name) for name in module._modules]
        return not is_in_place and all(_module_only_reads(x, guards) for x in children)
    # Tracing fails on a write to the input, and on any side effect. The input is float32, so that `x.float()`
    # makes no copy that would hide a write.
    forward = guards.read_method(module, "forward")
    traced = trace(module, forward, [torch.float32], guards, lambda layer: True, False)
    return traced is not None and all(
        _module_only_reads(x.function, guards) for x in traced[0] if x.kind == "module"
    )
