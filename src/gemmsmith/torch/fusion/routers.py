"""A router of experts, which takes the largest of a layer's logits and their softmax, in two launches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from gemmsmith.api.products import linear
from gemmsmith.arrays import numpy_dtype
from gemmsmith.frontends.torch.experts import is_watched
from gemmsmith.frontends.torch.guards import is_autocasting
from gemmsmith.kernels.copies.top_experts import LANES, MOST_EXPERTS
from gemmsmith.lang import I64
from gemmsmith.runtime.experts import route_as
from gemmsmith.torch.choice import is_on_hopper
from gemmsmith.torch.fusion.guards import Guards
from gemmsmith.torch.fusion.plans import place_of, plan_for
from gemmsmith.torch.fusion.tracing import Node, Tracer, UntraceableError, settings_of, trace

_DTYPES = torch.float16, torch.bfloat16
# What each function gives for the kinds of its tensors. "shares" are the softmax over all the experts.
_RULES = {
    ("reshape", "input"): "rows",
    ("view", "input"): "rows",
    ("softmax", "logits"): "shares",
    ("topk", "logits"): "top logits",
    ("topk", "shares"): "top shares",
    ("softmax", "top logits"): "weights",
    ("sum", "top shares"): "total",
    ("div", "top shares", "total"): "weights",
}
_RESULTS = {"logits": 0, "ids": 1, "weights": 2, "top shares": 2}  # each one's place among ours


class _Top(NamedTuple):
    values: Any
    indices: Any


class _RouterTracer(Tracer):
    """Names each node for what it is in a router. Any other function ends the trace."""

    def node_of(self, x: Any) -> Node:
        return Node("results", args=tuple(map(self.node_of, x))) if type(x) is tuple else super().node_of(x)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__.strip("_")
        if name in ("get", "float", "to", "type_as"):
            result = super().__torch_function__(func, types, args, kwargs)
            if (cast := self.nodes[-1]).kind == "cast":
                source = cast.args[0]
                if source.kind not in ("weights", "top shares") and cast.dtype != torch.float32:
                    raise UntraceableError
                cast.kind = (
                    source.kind
                    if source.kind in ("logits", "top logits", "weights", "top shares")
                    else "cast"
                )
            return result
        keywords = {key: self._argument(x) for key, x in (kwargs or {}).items()}
        node = Node("", func, tuple(map(self._argument, args)), keywords)
        kinds, node.dtype = [x.kind for x in node.inputs], node.inputs[0].dtype
        if name == "linear" and kinds[0] in ("input", "rows") and set(kinds[1:]) == {"parameter"}:
            node.kind = "logits"
            return self.add(node)
        node.kind = _RULES[name, *kinds]
        if name in ("reshape", "view"):
            is_plain = len(args) == 3 and args[1] == -1
        elif name == "div":
            is_plain = len(args) == 2 and not keywords
        else:
            names = {"softmax": ("dim",), "topk": ("k", "dim"), "sum": ("dim", "keepdim")}[name]
            given = {"dim": -1 if name == "topk" else None} | settings_of(node, *names)
            node.dtype = given.pop("dtype", None) or node.dtype
            is_plain = len(args) <= 1 + len(names) and given["dim"] in (-1, 1) and _are_usual(name, given)
        # A narrow softmax would make ties among logits that differ.
        if not is_plain or (node.kind == "shares" and node.dtype != torch.float32):
            raise UntraceableError
        if name == "topk":
            return _Top(self.add(node), self.add(Node("ids", args=(given["k"],), dtype=torch.int64)))
        return self.add(node, args[0] if func.__name__ == "div_" else None)


def _are_usual(name: str, settings: dict[str, Any]) -> bool:
    if name == "topk":
        return bool(settings.get("largest", True) and settings.get("sorted", True) and "out" not in settings)
    return name == "softmax" or bool(settings.get("keepdim"))


class _Router(NamedTuple):
    parameters: list[Node]  # the weight, and any bias
    flattens: bool  # true if the tokens may have any first axes
    settings: tuple[Any, ...]  # of `route_as`
    logits_dtype: Any
    order: list[int]  # of the results


def _router(module: Any, forward: Callable[..., Any], dtype: Any, guards: Guards) -> _Router | None:
    traced = trace(module, forward, [dtype], guards, lambda _: False, False, _RouterTracer)
    if not traced or traced[1].kind != "results":
        return None
    nodes, results = traced[0], traced[1].args
    products = [x for x in nodes if x.kind == "logits" and x.args[0].kind != "logits"]
    ids, order = [x for x in nodes if x.kind == "ids"], [_RESULTS.get(x.kind, -1) for x in results]
    if len(products) != 1 or len(ids) != 1 or sorted(order) not in ([0, 1, 2], [1, 2]):
        return None
    if any(x.kind in ("module", "cast") for x in nodes):
        return None
    (tokens, *parameters), (top,) = products[0].inputs, ids[0].args
    shape, weights = parameters[0].shape, results[order.index(2)]
    if len(shape) != 2 or any(x.dtype != dtype for x in parameters) or shape[0] > MOST_EXPERTS:
        return None
    if top not in range(1, min(LANES, shape[0]) + 1) or (tokens.args and tokens.args[2] != shape[1]):
        return None
    if weights.dtype not in (*_DTYPES, torch.float32):
        return None
    settings = top, weights.kind == "weights", I64, numpy_dtype(weights.dtype)
    logits_dtype = results[order.index(0)].dtype if 0 in order else dtype
    return _Router(parameters, tokens.kind == "rows", settings, logits_dtype, order)


def recognizes(module: Any, forward: Callable[..., Any]) -> bool:
    """The module may yet be cast to 16 bits, so a router of any type counts."""
    weight = next(module.parameters(recurse=False), None)
    return (
        weight is not None
        and weight.ndim == 2
        and bool(_router(module, forward, weight.dtype, Guards(module)))
    )


def wrap(forward: Callable[..., Any]) -> Callable[..., Any]:
    def make(module: Any, x: Any, guards: Guards) -> _Router | None:
        return _router(module, forward, x.dtype, guards) if x.dtype in _DTYPES and is_on_hopper(x) else None

    def fused(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or (place := place_of(*args)) is None:
            return forward(self, *args, **kwargs)
        (x,), is_differentiated = args, torch.is_grad_enabled() or forward_ad._current_level >= 0
        if is_differentiated or is_autocasting() or is_watched(x) or x.is_nested:
            return forward(self, x)
        router = plan_for(self, (place, x.dtype), make, x)
        if router is None or not (x.ndim == 2 or router.flattens):
            return forward(self, x)
        parameters = [y.function(*y.args) for y in router.parameters]
        if x.shape[-1:] != parameters[0].shape[1:] or type(parameters[0]) is not torch.nn.Parameter:
            return forward(self, x)
        logits = linear(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]), *parameters)
        chosen = route_as(logits, *router.settings)
        results = logits if router.logits_dtype is x.dtype else logits.to(router.logits_dtype), *chosen
        return tuple([results[i] for i in router.order])

    return fused
