"""Take the masks out of `scaled_dot_product_attention`, in the graph that Dynamo made.

With a mask, PyTorch has only slow kernels for it, and those need a copy of the keys and values for each head
that shares them. Two common cases can do without:

- A mask that the graph builds from sizes alone may prove to be causal, or to hide nothing.
- With a few queries, as in decoding, the heads that share keys become the rows of two products.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch
from torch._subclasses import FakeTensor
from torch.backends import cuda
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.nn.functional import scaled_dot_product_attention

from gemmsmith.api.products import matmul
from gemmsmith.torch import fusion_report
from gemmsmith.torch.choice import is_on_hopper
from gemmsmith.torch.compiler.constants import constant_at
from gemmsmith.torch.compiler.dynamo_nodes import example_of, graphs_in, name_of, outer_nodes
from gemmsmith.torch.compiler.nodes import are_same
from gemmsmith.torch.fusion_report import Fusion, described

_MOST_QUERIES = 8  # so that the scores take less memory than the copies of the keys and values did
_Order: TypeAlias = tuple[int, ...]  # a tensor's axes, from the largest stride to the smallest


class _Attention(NamedTuple):
    """The arguments of `scaled_dot_product_attention`."""

    query: Node
    key: Node
    value: Node
    attn_mask: Node | None = None
    dropout_p: Any = 0.0
    is_causal: Any = False
    scale: Any = None
    enable_gqa: Any = False


def simplify_attention(module: GraphModule) -> None:
    parts = list(graphs_in(module))
    if any(name_of(x) == "_sdpa_kernel" for part in parts for x in part.graph.nodes):
        return  # the program chose its own kernels
    outer, known = outer_nodes(module), cache(_causality)  # the layers share their mask

    def causality(mask: Node, queries: int, keys: int) -> bool | None:
        return known(outer.get(mask, mask), queries, keys)

    for part in parts:
        nodes = part.graph.find_nodes(op="call_function", target=scaled_dot_product_attention)
        if sum(_simplify(x, causality) for x in nodes):
            part.recompile()


def _simplify(node: Node, causality: Callable[[Node, int, int], bool | None]) -> bool:
    given, result = _Attention(*node.args, **node.kwargs), example_of(node)
    if given.attn_mask is None or not _is_plain(given, result):
        return False
    query, key, value = map(example_of, given[:3])
    repeats = count if (count := _repeats(given.key)) == _repeats(given.value) else 1
    shape = described((*query.shape[:3], key.shape[2], query.shape[3]), result.dtype)
    # Without a copy to save, cuDNN decodes up to a fifth faster than the two products do.
    is_decoding = repeats > 1 and query.shape[2] <= _MOST_QUERIES and not result.requires_grad
    settings: tuple[Any, ...]
    if (is_causal := causality(given.attn_mask, query.shape[2], key.shape[2])) is not None:
        node.target, settings = without_mask, (given.dropout_p, is_causal)
        repeats = repeats if _flash_takes(query, key, value, result.dtype, is_causal) else 1
        fusion_report.note(Fusion(0, f"{shape} attention without its mask", is_ours=False))
    elif is_decoding and given.dropout_p == 0:
        node.target, settings = as_products, (given.attn_mask,)
        fusion_report.note(Fusion(0, f"{shape} attention as products"))
    else:
        return False
    shared = [_before_repeat(x, node) if repeats > 1 else x for x in (given.key, given.value)]
    order = tuple(sorted(range(4), key=result.stride, reverse=True))
    node.args, node.kwargs = (given.query, *shared, given.scale, result.dtype, order, *settings), {}
    return True


def _is_plain(given: _Attention, result: Any) -> bool:
    """Return whether it has 16-bit tensors of fixed shapes on Hopper, and broadcasts only its mask."""
    tensors = query, key, value, _ = [example_of(x) for x in given[:4]]
    # The examples of subclasses, and of the tensors under `torch.func`, have other types.
    if any(type(x) is not FakeTensor for x in tensors) or has_free_symbols(tensors):
        return False
    if (
        given.is_causal is not False
        or not is_on_hopper(result)
        or not (result.is_cpu or result.itemsize == 2)
    ):
        return False
    if {query.ndim, key.ndim, value.ndim} != {4} or 0 in (*query.shape, *key.shape):
        return False
    has_own_heads = query.shape[1] == key.shape[1] or given.enable_gqa
    return bool(has_own_heads and len(query) == len(key) and key.shape[:3] == value.shape[:3])


def _causality(node: Node, queries: int, keys: int) -> bool | None:
    """Return True if the mask is always the causal one, False if it never hides anything, or else None."""
    if (mask := constant_at(node)) is None:
        return None
    is_seen = mask if mask.dtype == torch.bool else mask == 0
    if is_seen.all():
        return False
    is_hidden = ~mask if mask.dtype == torch.bool else mask <= torch.finfo(mask.dtype).min
    causal = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril()
    return True if queries == keys and torch.where(causal, is_seen, is_hidden).all() else None


def _repeats(node: Node) -> int:
    """Return how many times in a row this copy of keys or values has each head."""
    source = node.args[0] if node.args and len(node.users) == 1 else None
    before, after = example_of(source), example_of(node)
    if not isinstance(before, torch.Tensor) or not isinstance(source, Node):
        return 1
    if name_of(node) == "repeat_interleave":
        counts = [*node.args[1:2], *(x for name, x in node.kwargs.items() if name == "repeats")]
        is_by_heads = are_same((before.shape[0], *before.shape[2:]), (after.shape[0], *after.shape[2:]))
        return counts[0] if before.ndim == 4 and is_by_heads and type(counts[0]) is int else 1
    if name_of(node) not in ("reshape", "flatten") or name_of(source) != "expand" or before.ndim != 5:
        return 1
    batch, heads, count, *rest = before.shape
    is_merged = are_same(after.shape, (batch, heads * count, *rest))
    is_expanded = are_same(example_of(source.args[0]).shape, (batch, heads, 1, *rest))
    return int(count) if is_merged and is_expanded else 1


def _before_repeat(node: Node, reader: Node) -> Node:
    """Return a node with each head once, and with the values that `reader` finds in `node`."""
    source = node.args[0]
    is_view = example_of(node).stride(1) == 0  # repeating a single head needs no copy
    with node.graph.inserting_before(reader if is_view else node):
        if name_of(node) != "repeat_interleave":
            source = node.graph.call_function(torch.squeeze, (source.args[0], 2))
        # A later node may change the source in place. If none does, Inductor drops this copy.
        return node.graph.call_function(torch.clone, (source,))


def _flash_takes(query: Any, key: Any, value: Any, dtype: Any, is_causal: bool) -> bool:
    """Return whether heads can share keys. PyTorch's other fused kernel would refuse them."""
    tensors = (x.to(dtype) for x in (query, key, value))
    return bool(
        query.is_cpu or cuda.can_use_flash_attention(cuda.SDPAParams(*tensors, None, 0.0, is_causal, True))
    )


def _laid_out(result: Any, order: _Order) -> Any:
    """Give the result its original strides, which later views rely on."""
    return result.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


def without_mask(
    query: Any, key: Any, value: Any, scale: Any, _: Any, order: _Order, dropout: Any, is_causal: bool
) -> Any:
    is_grouped = query.shape[1] != key.shape[1]
    result = scaled_dot_product_attention(
        query, key, value, dropout_p=dropout, is_causal=is_causal, scale=scale, enable_gqa=is_grouped
    )
    return _laid_out(result, order)


def as_products(query: Any, key: Any, value: Any, scale: Any, dtype: Any, order: _Order, mask: Any) -> Any:
    """Compute attention in `dtype`, with the heads that share their keys as the rows of one product."""
    heads, width, groups = query.shape[:3], query.shape[3], key.shape[:2]
    with torch.autocast(query.device.type, enabled=False):
        query, key, value = (x.to(dtype) for x in (query, key, value))
        wide = torch.promote_types(dtype, torch.float32)
        scores = matmul(query.reshape(*groups, -1, width), key.mT, out_dtype=wide).reshape(*heads, -1)
        scores = scores * (width**-0.5 if scale is None else scale)
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
        # The two bounds matter only for a query that sees no key, whose result is zero.
        weights = (scores - scores.amax(-1, keepdim=True).clamp_min(torch.finfo(wide).min)).exp()
        totals = weights.sum(-1, keepdim=True).clamp_min(1).reshape(*groups, -1, 1)
        weights = weights.to(dtype).reshape(*groups, -1, key.shape[2])
        result = matmul(weights, value, epilogue=lambda acc: acc / totals, out_dtype=dtype)
    return _laid_out(result.reshape(*heads, -1), order)
