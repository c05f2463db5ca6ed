"""Run an RMS norm between two products on our own kernel, if it has few rows.

Inductor's kernel is as fast, but nothing overlaps it. Ours starts under the first product, and the second
starts under it, which saves about 1 us.
"""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from gemmsmith.frontends.torch.inductor import call_directly
from gemmsmith.frontends.torch.operator import LIBRARY
from gemmsmith.torch import fusion_report
from gemmsmith.torch.compiler.nodes import (
    PRODUCT,
    Order,
    are_same,
    aten,
    before_reshapes,
    consumers,
    prims,
    value_of,
)
from gemmsmith.torch.compiler.pointwise import FLOATS
from gemmsmith.torch.fusion import norms
from gemmsmith.torch.fusion_report import Fusion, described

_NARROW = torch.bfloat16, torch.float16
_MOST_ROWS = 256  # with more, the saving is nothing beside the products


def _kernel(x: Any, weight: Any, epsilon: float, offset: float) -> Any:
    found = norms.by_our_kernel(x, weight, epsilon, offset)
    return norms.norm(x, weight, epsilon, offset) if found is None else found


LIBRARY.define(
    "rms_norm(Tensor x, Tensor weight, float epsilon, float offset) -> Tensor",
    tags=(torch.Tag.needs_contiguous_strides,),
)
LIBRARY.impl("rms_norm", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake("gemmsmith::rms_norm", lambda x, *_: x.new_empty(x.shape), lib=LIBRARY)
_NORM = torch.ops.gemmsmith.rms_norm.default
call_directly(_NORM, _kernel)


class _Norm(NamedTuple):
    """The arguments of the operator."""

    x: Node
    weight: Node
    epsilon: float
    offset: float


def replace_norm_before(product: Node, order: Order) -> None:
    """Replace the left operand of a node of our operator, if it is the norm of another such node's result."""
    result, inner = before_reshapes(product.args[0][0]), set[Node]()
    value = value_of(result)
    if config.emulate_precision_casts or has_free_symbols(value) or value.dtype not in _NARROW:
        return
    if math.prod(value.shape[:-1]) > _MOST_ROWS or not (norm := _norm_at(result, inner)):
        return
    neighbours = [*before_reshapes(norm.x).all_input_nodes[:1], *consumers(result)]
    if before_reshapes(norm.x).target is not operator.getitem or any(
        y.target is not PRODUCT for y in neighbours
    ):
        return
    is_private = all(user in inner for y in inner - {result} for user in y.users)
    if is_private and len({order.epochs[y] for y in inner}) == 1:
        result.replace_all_uses_with(order.add(result, _NORM, *norm))
        for y in sorted(inner, reverse=True):
            order.erase(y)
        fusion_report.note(Fusion(0, f"{described(value.shape, value.dtype)} RMS norm"))


def _norm_at(node: Node, inner: set[Node]) -> _Norm | None:
    """Match `x * rsqrt(mean(x ** 2) + epsilon) * (weight + offset)`. `inner` collects its nodes."""
    value, factors = value_of(node), _factors(node, inner)
    scales = [y for y in factors if y.target is aten.rsqrt.default]
    if len(factors) != 3 or len(scales) != 1 or not (found := _rows_of(scales[0], inner)):
        return None
    x, epsilon = found
    gains = [y for y in factors if y not in (x, *scales)]
    if len(gains) != 1 or x not in factors:
        return None
    weight, offset = _plus_number(gains[0], inner)
    fits = are_same(value_of(x).shape, value.shape) and are_same(value_of(weight).shape, value.shape[-1:])
    is_alike = value_of(x).dtype == value_of(weight).dtype == value.dtype and value.is_contiguous()
    return _Norm(x, weight, float(epsilon), float(offset)) if fits and is_alike and offset in (0, 1) else None


def _before_casts(node: Node, inner: set[Node]) -> Node:
    """Skip the casts that an epilogue would skip too."""
    while node.target is prims.convert_element_type.default and all(
        value_of(x).dtype in FLOATS for x in (node, node.args[0])
    ):
        inner.add(node)
        node = node.args[0]
    return node


def _factors(node: Node, inner: set[Node], depth: int = 2) -> list[Node]:
    node = _before_casts(node, inner)
    if not (depth and node.target is aten.mul.Tensor and all(isinstance(x, Node) for x in node.args)):
        return [node]
    inner.add(node)
    return [y for x in node.args for y in _factors(x, inner, depth - 1)]


def _plus_number(node: Node, inner: set[Node]) -> tuple[Node, Any]:
    """Split a node into a tensor and the number that is added to it."""
    is_sum = node.target in (aten.add.Tensor, aten.add.Scalar) and not node.kwargs
    if not (is_sum and isinstance(node.args[1], int | float)):
        return node, 0
    inner.add(node)
    return _before_casts(node.args[0], inner), node.args[1]


def _rows_of(scale: Node, inner: set[Node]) -> tuple[Node, Any] | None:
    """Match `rsqrt(mean(x ** 2) + epsilon)` along the last axis, and return x and epsilon."""
    mean, epsilon = _plus_number(_before_casts(scale.args[0], inner), inner)
    if mean.target is not aten.mean.dim or len(mean.args) != 3 or mean.kwargs:
        return None
    squares, (axes, keeps_axis) = _before_casts(mean.args[0], inner), mean.args[1:]
    if not (keeps_axis and axes in ([-1], [value_of(mean).ndim - 1])):
        return None
    if squares.target is not aten.pow.Tensor_Scalar or squares.args[1] != 2:
        return None
    inner |= {scale, mean, squares}
    return _before_casts(squares.args[0], inner), epsilon
