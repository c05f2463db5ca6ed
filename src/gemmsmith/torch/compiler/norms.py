"""Run an RMS norm between two products on our own kernel, if it has few rows.

Inductor's kernel is as fast, but nothing overlaps it. Ours starts under the first product, and the second
starts under it, which saves about 1 us.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch._inductor import config
from torch.fx import Node, map_arg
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
from gemmsmith.torch.fusion import norms, tracing
from gemmsmith.torch.fusion.patterns import norm_of
from gemmsmith.torch.fusion_report import Fusion, described

_NARROW = torch.bfloat16, torch.float16
_MOST_ROWS = 256  # with more, the saving is nothing beside the products
_MOST_DEPTH = 12  # nodes in a row, in any spelling of a norm
_KINDS = {
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), "add"),
    aten.mul.Tensor: "mul",
    aten.pow.Tensor_Scalar: "pow",
    aten.rsqrt.default: "rsqrt",
    aten.mean.dim: "mean",
    prims.convert_element_type.default: "cast",
}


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


def replace_norm_before(product: Node, order: Order) -> None:
    """Replace the left operand of a node of our operator, if it is the norm of another such node's result."""
    value = value_of(result := before_reshapes(product.args[0][0]))
    if config.emulate_precision_casts or has_free_symbols(value) or value.dtype not in _NARROW:
        return
    if math.prod(value.shape[:-1]) > _MOST_ROWS or not value.is_contiguous():
        return
    traced: dict[Node, tracing.Node] = {}
    last, inner = _translated(result, traced, _MOST_DEPTH), {y for y in traced if traced[y].args}
    leaves = sorted(traced.keys() - inner, key=lambda y: before_reshapes(y).target is not operator.getitem)
    if len(leaves) != 2 or not (norm := norm_of(traced[leaves[0]], last)):
        return
    (x, weight), source = leaves, before_reshapes(leaves[0])
    is_between = source.target is operator.getitem and all(
        y.target is PRODUCT for y in (source.args[0], *consumers(result))
    )
    fits = are_same(value_of(x).shape, value.shape) and are_same(value_of(weight).shape, value.shape[-1:])
    is_private = all(user in inner for y in inner - {result} for user in y.users)
    if is_between and fits and is_private and len({order.epochs[y] for y in inner}) == 1:
        result.replace_all_uses_with(order.add(result, _NORM, x, weight, *norm[1:]))
        for y in sorted(inner, reverse=True):
            order.erase(y)
        fusion_report.note(Fusion(0, f"{described(value.shape, value.dtype)} RMS norm"))


def _translated(node: Node, traced: dict[Node, tracing.Node], depth: int) -> tracing.Node:
    """Return a node as eager fusion's tracer would record it. Whatever a norm can't hold is a parameter."""
    if node not in traced:
        value, kind = value_of(node), _KINDS.get(node.target)
        traced[node] = x = tracing.Node(
            "parameter", dtype=getattr(value, "dtype", None), shape=getattr(value, "shape", ())
        )
        is_by_rows = kind != "mean" or node.args[1:] in (([-1], True), ([len(x.shape) - 1], True))
        if kind and depth and is_by_rows and x.dtype in FLOATS and not node.kwargs:
            x.kind, x.args = kind, map_arg(node.args, lambda y: _translated(y, traced, depth - 1))
    return traced[node]
