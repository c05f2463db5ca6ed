"""ATen's elementwise operators as the functions of an epilogue.

Inductor keeps every value in float32 inside a kernel, and so does an epilogue. So a cast between floats does
nothing here. `eq` and `ne` are left out: a value that isn't rounded wouldn't equal its own stored maximum.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import special
from torch.fx import Node, map_arg

from gemmsmith.expression import as_function
from gemmsmith.expression import functions as fn
from gemmsmith.expression.operations import OPERATIONS
from gemmsmith.expression.reductions import reduces
from gemmsmith.expression.traced import apply
from gemmsmith.torch.compiler.nodes import (
    aten,
    before_reshapes,
    call_of,
    is_elementwise_call,
    prims,
    value_of,
)

FLOATS = torch.bfloat16, torch.float16, torch.float32


def _same(x: Any, *_: Any, **__: Any) -> Any:
    return x


def _with_alpha(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda x, y, alpha=1: combine(x, y if alpha == 1 else alpha * y)


# These operators are analytic, so two functions made only of them are the same if they agree on an interval.
_ANALYTIC: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), _with_alpha(np.add)),
    **dict.fromkeys((aten.sub.Tensor, aten.sub.Scalar), _with_alpha(np.subtract)),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), np.multiply),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar, prims.div.default), np.divide),
    **dict.fromkeys((aten.clone.default, prims.convert_element_type.default), _same),
    aten.full.default: _same,  # a Translator takes its value
    aten.neg.default: np.negative,
    aten.reciprocal.default: np.reciprocal,
    aten.pow.Tensor_Scalar: operator.pow,
    aten.exp.default: np.exp,
    aten.tanh.default: np.tanh,
    aten.erf.default: special.erf,
    aten.sigmoid.default: special.expit,
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **_ANALYTIC,
    **{getattr(aten, x).default: getattr(np, x) for x in ("abs", "sqrt", "expm1", "log", "log1p")},
    **dict.fromkeys((aten.maximum.default, aten.clamp_min.default), np.maximum),
    **dict.fromkeys((aten.minimum.default, aten.clamp_max.default), np.minimum),
    aten.rsqrt.default: fn.rsqrt,
    aten.relu.default: fn.relu,
    aten.where.self: fn.where,
}
_COMPARISONS: dict[Any, Callable[..., Any]] = {
    getattr(getattr(aten, name), overload): getattr(operator, name)
    for name in ("lt", "le", "gt", "ge")
    for overload in ("Scalar", "Tensor")
}
# Inductor decomposes these activations. We recognize them again, since an epilogue has faster forms of them.
_ACTIVATIONS = "silu", "gelu", "gelu_tanh", "sigmoid"
_SAMPLES, _MOST_ACTIVATION_NODES = np.linspace(-6, 6, 24), 16


def inputs_of(node: Node) -> list[Node] | None:
    """Return the tensors that a node reads, or None if an epilogue can't compute it."""
    value = value_of(node)
    if not isinstance(value, torch.Tensor) or node.op != "call_function":
        return None
    if node.target is operator.getitem:
        return _inputs_of_our_call(node.args[0]) if value.dtype in FLOATS else None
    is_known = node.target in _FUNCTIONS and value.dtype in FLOATS
    if not (is_known or node.target in _COMPARISONS):
        return None
    inputs = [] if node.target is aten.full.default else node.all_input_nodes
    if node.target is aten.full.default and isinstance(node.args[1], Node):
        return None
    dtypes = [getattr(value_of(x), "dtype", None) for x in inputs]
    # A boolean can only choose or mask.
    booleans = {aten.where.self: 1, aten.mul.Tensor: 1, prims.convert_element_type.default: 1}
    is_typed = all(x in (*FLOATS, torch.bool) for x in dtypes)
    return inputs if is_typed and dtypes.count(torch.bool) <= booleans.get(node.target, 0) else None


def _inputs_of_our_call(node: Node) -> list[Node] | None:
    if not is_elementwise_call(node) or (call := call_of(node)) is None:
        return None
    expression, arrays, _ = call.epilogue
    is_plain = all(isinstance(x, Node) and value_of(x).dtype in (*FLOATS, torch.bool) for x in arrays)
    is_plain &= value_of(call.a).dtype in FLOATS if isinstance(call.a, Node) else False
    return (
        list(arrays)
        if is_plain and not (call.operator or expression.uses_position or reduces(expression))
        else None
    )


class Translator:
    """Computes nodes as traced values, from those of the `leaves`. `names` lists the operations."""

    def __init__(self, leaves: dict[Node, Any]) -> None:
        self.leaves, self.values, self.names = leaves, dict(leaves), list[str]()

    def source(self, node: Node) -> Node:
        return node if node in self.leaves else before_reshapes(node)

    def value(self, node: Node) -> Any:
        if (node := self.source(node)) not in self.values:
            self.values[node] = self._computed(node)
        return self.values[node]

    def _computed(self, node: Node) -> Any:
        if node.target is operator.getitem:
            return self.value(node.args[0])[node.args[1]]
        if call := call_of(node):
            epilogue = call.epilogue._replace(arrays=tuple(map(self.value, call.epilogue.arrays)))
            found = as_function(epilogue)(*[0.0] * len(call.bs))
            self.names.append("a backward pass")
            return found if isinstance(found, tuple) else (found,)
        if activation := self._activation(node):
            name, x = activation
            value = apply(name, self.value(x))
            self.names.append(name)
            return value
        if node.target is aten.full.default:
            return float(node.args[1])
        args = map_arg(node.args, self.value)
        if node.target is prims.convert_element_type.default and value_of(node.args[0]).dtype == torch.bool:
            return fn.where(args[0], 1.0, 0.0)
        function = _FUNCTIONS.get(node.target) or _COMPARISONS[node.target]
        self.names += [node.target.__name__.partition(".")[0]] * (function is not _same)
        return function(*args, **node.kwargs)

    def _activation(self, node: Node) -> tuple[str, Node] | None:
        """If the node is an activation of an earlier node, in any spelling, return its name and that node."""
        if node.target not in (aten.mul.Tensor, aten.div.Tensor, aten.reciprocal.default):
            return None
        behind = [node]
        for x in behind:
            if self._is_analytic(x) and len(behind) < _MOST_ACTIVATION_NODES:
                behind += [y for y in dict.fromkeys(map(self.source, inputs_of(x) or ())) if y not in behind]
        for x in behind[1:]:
            if (found := self._as_function_of(node, x, behind)) is not None:
                for name in _ACTIVATIONS:
                    if np.allclose(found, OPERATIONS[name].on_arrays(_SAMPLES), rtol=1e-7, atol=1e-9):
                        return name, x
        return None

    def _is_analytic(self, node: Node) -> bool:
        is_root = node.target is aten.pow.Tensor_Scalar and node.args[1] % 1  # as in |x| = (x * x) ** 0.5
        return node.target in _ANALYTIC and not is_root and node not in self.leaves

    def _as_function_of(self, node: Node, x: Node, nearby: list[Node]) -> Any:
        """Return the node's values where `x` takes the samples, or None if it depends on anything else."""

        def at(y: Node) -> Any:
            if (y := self.source(y)) is x:
                return _SAMPLES
            if y not in nearby or not self._is_analytic(y):
                raise LookupError
            return (
                y.args[1]
                if y.target is aten.full.default
                else _ANALYTIC[y.target](*map_arg(y.args, at), **y.kwargs)
            )

        try:
            with np.errstate(all="ignore"):
                return at(node)
        except LookupError:
            return None
