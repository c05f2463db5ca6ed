"""Rewrites of a traced method: elementwise work becomes an epilogue, and an RMS norm becomes one kernel."""

from __future__ import annotations

import copy
from functools import partial
from itertools import permutations
from typing import Any

import torch

from gemmsmith.expression.traced import Traced
from gemmsmith.frontends.torch.guards import is_autocasting
from gemmsmith.torch.fusion.guards import MISSING, Guards
from gemmsmith.torch.fusion.norms import layer_norm, norm
from gemmsmith.torch.fusion.products import FusedProduct, can_share
from gemmsmith.torch.fusion.tracing import ELEMENTWISE, Node, is_in_place
from gemmsmith.torch.stored import Stored

_SLOPE_FROM_RESULT = "relu", "tanh", "sigmoid", "exp", "sqrt", "rsqrt"
_FLOATS = torch.float16, torch.bfloat16, torch.float32


def fold_epilogues(nodes: list[Node], result: Node, saved_dtype: Any) -> list[tuple[Node, int]]:
    """Fuse layers with the elementwise work after them, in place.

    `saved_dtype` is the products' type if they keep values for gradients, and otherwise None.
    Return each input that an epilogue reads, with the width that it must have.
    """
    widths = []
    for last in reversed(nodes.copy()):  # so that each epilogue is the longest there is
        if last.kind not in ELEMENTWISE or last not in nodes:
            continue
        folded = _ancestors(last)
        leaves = [x for x in folded if x.kind in ("layer", "half")]
        extras = list(
            dict.fromkeys(x for y in folded if y not in leaves for x in y.inputs if x not in folded)
        )
        layers = list(dict.fromkeys(x.args[0] if x.kind == "half" else x for x in leaves))
        gone = {*folded, *layers} - {last}
        if not _can_fold(leaves, layers, extras) or result in gone:
            continue
        between = nodes[min(map(nodes.index, layers)) : nodes.index(last)]
        if any(x not in gone and x.kind != "parameter" for x in between) or any(
            x not in gone and x is not last and gone.intersection(x.inputs) for x in nodes
        ):
            continue
        leaves.sort(key=nodes.index)
        steps = [x for x in nodes if x in gone and x.kind in ELEMENTWISE]
        if saved_dtype is not None and _saves_more([*steps, last], saved_dtype):
            continue
        epilogue = partial(_replay, [*steps, copy.copy(last)], [*leaves, *extras])
        try:
            product = FusedProduct(
                [x.function for x in sorted(layers, key=nodes.index)],
                epilogue,
                len(extras),
                leaves[0].kind == "half",
            )
        except TypeError:
            continue
        widths += [(x, _width(leaves[0])) for x in extras if x.kind == "input"]
        last.become(Node("product", product, (layers[0].args[0], *extras)))
        nodes[:] = [x for x in nodes if x not in gone]
    return widths


def _ancestors(last: Node) -> list[Node]:
    """Return the elementwise nodes that lead to this one, and the layers' results that they start from."""
    found, waiting = dict[Node, None](), [last]
    while waiting:
        if (node := waiting.pop()) not in found and node.kind in (*ELEMENTWISE, "layer", "half"):
            found[node] = None
            waiting += node.inputs if node.kind in ELEMENTWISE else []
    return list(found)


def _can_fold(leaves: list[Node], layers: list[Node], extras: list[Node]) -> bool:
    if not 0 < len(leaves) <= 2 or any(x.kind != "layer" for x in layers):
        return False
    modules = [x.function for x in layers]
    if any(x.kind == "half" for x in leaves):
        is_whole = len(layers) == 1 and [x.kind for x in leaves] == ["half", "half"]
        if not is_whole or leaves[0].args[1] == leaves[1].args[1]:
            return False
        if isinstance(modules[0], Stored) or modules[0].out_features % 2:
            return False
    width, dtype = _width(leaves[0]), layers[0].dtype
    return (
        can_share(modules)
        and len({(x.args[0], x.function.out_features) for x in layers}) == 1
        and all(x.kind == "input" or (x.kind == "parameter" and x.shape == (width,)) for x in extras)
        and all(x.dtype in _FLOATS and (x.dtype == dtype or is_autocasting()) for x in extras)
    )


def _saves_more(steps: list[Node], dtype: Any) -> bool:
    """Return whether an epilogue would keep more for the backward pass than PyTorch does.

    It keeps its accumulators, and those of float16 in float32. PyTorch keeps only a ReLU's result, which the
    next layer keeps anyway.
    """
    is_scaling = [x.kind in ("mul", "div") and _with_number(x)[1] is not None for x in steps]
    others = [
        x for x, y in zip(steps, is_scaling, strict=True) if not y and x.kind not in ("add", "sub", "neg")
    ]
    if len(others) == 1 and (others[0].kind in _SLOPE_FROM_RESULT or is_in_place(others[0])):
        return True
    return bool(others) and dtype == torch.float16


def _width(leaf: Node) -> int:
    return int(leaf.args[0].function.out_features // 2 if leaf.kind == "half" else leaf.function.out_features)


def _replay(steps: list[Node], parameters: list[Node], *given: Any) -> Any:
    """Apply elementwise nodes to traced values."""
    values = dict(zip(parameters, given, strict=True))
    for node in steps:
        args = tuple([values[x] if isinstance(x, Node) else x for x in node.args])
        kwargs = {
            k: values[x] if isinstance(x, Node) else x for k, x in node.kwargs.items() if k != "inplace"
        }
        function = node.function
        if is_in_place(node) and "inplace" not in node.kwargs:
            function = getattr(torch.Tensor, node.kind, None) or getattr(torch.nn.functional, node.kind)
        values[node] = Traced.__torch_function__(function, (), args, kwargs)
    return values[steps[-1]]


def fold_norm(nodes: list[Node], result: Node) -> None:
    """If the whole method is an RMS norm, leave one call for it."""
    x = nodes[0]
    is_narrowed = any(y.kind == "cast" and y.dtype not in (x.dtype, torch.float32) for y in nodes)
    has_others = any(y.kind in ("layer", "module", "dropout") for y in nodes)
    if not (is_narrowed or has_others) and (arguments := norm_of(x, result)):
        result.become(Node("norm", norm, (x, *arguments)))
        nodes[:] = [*(y for y in nodes if y.kind == "input"), arguments[0], result]


def norm_of(x: Node, result: Node) -> tuple[Node, float, float] | None:
    """Match `x * rsqrt(mean(x * x) + epsilon) * (weight + offset)`, and return the last three."""
    if len(factors := _factors(result)) != 3 or not x.dtype == result.dtype in _FLOATS:
        return None
    for first, root, gain in permutations(factors):
        weight, offset = _with_number(gain) if gain.kind == "add" else (gain, 0)  # Gemma's offset is 1
        is_weight = weight.kind == "parameter" and len(weight.shape) == 1 and weight.dtype == x.dtype
        if first is x and is_weight and offset in (0, 1) and (epsilon := _epsilon(root, x)):
            return weight, float(epsilon), float(offset)
    return None


def fold_layer_norms(nodes: list[Node], guards: Guards) -> None:
    """Give our kernel the calls of each plain `nn.LayerNorm` with a weight and a bias."""
    for node in nodes:
        if node.kind != "module" or type(module := node.function) is not torch.nn.LayerNorm:
            continue
        if guards.has_hooks(module) or guards.read(vars(module), "forward") is not MISSING:
            continue
        forward, parameters = guards.read_method(module, "forward"), module._parameters
        is_plain = getattr(forward, "__globals__", None) is vars(torch.nn.modules.normalization)  # or patched
        if is_plain and all(parameters.get(name) is not None for name in ("weight", "bias")):
            for name in ("weight", "bias"):
                guards.read_tensor(parameters, name)
            node.become(Node("norm", partial(layer_norm, module), node.args))


def _uncast(node: Node) -> Node:
    return _uncast(node.args[0]) if node.kind == "cast" else node


def _factors(node: Node, depth: int = 2) -> list[Node]:
    node = _uncast(node)
    is_product = depth and node.kind == "mul" and len(node.inputs) == 2
    return [y for x in node.inputs for y in _factors(x, depth - 1)] if is_product else [node]


def _with_number(node: Node) -> tuple[Node, Any]:
    """Return the tensor and the number of an operation on one of each. Otherwise the number is None."""
    if node.kwargs or len(node.args) != 2 or not isinstance(node.args[0], Node) or len(node.inputs) != 1:
        return node, None
    return _uncast(node.args[0]), node.args[1]


def _epsilon(root: Node, x: Node) -> float | None:
    """Return e, if `root` is `rsqrt(mean(x * x) + e)`."""
    if not (root.kind == "rsqrt" or (root.kind == "pow" and _with_number(root)[1] == -0.5)):
        return None
    if (total := _uncast(root.args[0])).kind != "add":
        return None
    mean, epsilon = _with_number(total)
    if mean.kind != "mean":
        return None
    square = _uncast(mean.args[0])
    is_power = square.kind == "pow" and _with_number(square) == (x, 2)
    is_square = (
        is_power or _factors(square) == [x, x] or (square.kind == "square" and _uncast(square.args[0]) is x)
    )
    return epsilon if is_square else None
