"""Turn a linear layer and its cross-entropy into `gs.linear_cross_entropy`, in the graph that Dynamo made.

The pass walks back from the loss to the layer. The logits must have no other use, but to be returned, or they
would be computed twice. The old nodes stay for their shapes, and are dropped as dead code once autograd has
traced the graph.
"""

from __future__ import annotations

import inspect
import math
import operator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.nn import functional

from gemmsmith.api.cross_entropy import linear_cross_entropy
from gemmsmith.api.cross_entropy_sizes import LossSizes
from gemmsmith.frontends.torch.dynamo import node as our_nodes
from gemmsmith.torch import fusion_report
from gemmsmith.torch.choice import is_ours_faster
from gemmsmith.torch.compiler.dynamo_nodes import example_of, graphs_in, name_of
from gemmsmith.torch.compiler.nodes import are_same, hints
from gemmsmith.torch.compiler.returned_logits import Deferral, deferral_for
from gemmsmith.torch.fusion_report import Fusion, described

_CASTS = "float", "to", "type", "type_as", "contiguous"
_RESHAPES = "view", "reshape", "flatten"


class _Layer(NamedTuple):
    node: Node
    x: Node
    weight: Node  # [classes, features], unless `is_transposed`
    bias: Node | None = None
    is_transposed: bool = False


def fuse_losses(module: GraphModule, *, in_cuda_graph: bool) -> list[Deferral]:
    """Fuse each loss in the graph. Return a Deferral for each output of logits that is no longer computed."""
    deferrals: list[Deferral] = []
    # After a graph break, more compiled code would read the logits.
    is_last = not getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", True)
    for part in graphs_in(module):
        losses = part.graph.find_nodes(op="call_function", target=functional.cross_entropy)
        if sum(_fuse(x, deferrals if is_last and part is module else None, in_cuda_graph) for x in losses):
            part.recompile()
    return deferrals


def _has_one_reader(node: Node) -> bool:
    """Return whether exactly one node reads the tensor, not counting the output and shape queries."""
    readers = [x for x in node.users if x.op != "output" and name_of(x) not in ("size", "dim", "numel")]
    return len(readers) == 1 and isinstance(example_of(node), torch.Tensor)


def _fuse(loss: Node, deferrals: list[Deferral] | None, in_cuda_graph: bool) -> bool:
    given = inspect.signature(functional.cross_entropy).bind(*loss.args, **loss.kwargs)
    given.apply_defaults()
    logits, target, class_weights, size_average, ignore_index, reduce, reduction, smoothing = given.args
    is_constant = not any(isinstance(x, Node) for x in (ignore_index, smoothing))
    if not is_constant or (size_average, reduce) != (None, None) or example_of(target).is_floating_point():
        return False
    path = [logits]
    if example_of(logits).ndim != 2:  # the classes must have been the last axis
        if not (example_of(logits).ndim == 3 and _has_one_reader(logits) and _swaps_last_axes(logits)):
            return False
        path.insert(0, logits := logits.args[0])
    steps, softcap, layer = _way_back(path)
    if layer is None or _changes_grad_mode(layer.node, loss):
        return False
    if not (sizes := _sizes_if_worth_it(layer, logits, in_cuda_graph)):
        return False
    graph, output, deferral = loss.graph, loss.graph.output_node(), None
    if returned := [i for i, x in enumerate(path) if output in x.users]:
        if deferrals is None or returned[1:] or layer.is_transposed or not example_of(loss).requires_grad:
            return False
        deferral = deferral_for(
            path[: returned[0] + 1], layer.weight, layer.bias, example_of(layer.node).dtype
        )
        if deferral is None:
            return False
        deferrals.append(deferral)
    # A later node may change an operand in place. If none does, Inductor drops these copies.
    with graph.inserting_before(layer.node):
        x, weight, bias = (y and graph.call_function(torch.clone, (y,)) for y in layer[1:4])
    if deferral:
        output.replace_input_with(path[returned[0]], x)
    with graph.inserting_before(loss):
        for step in reversed(steps):  # what picked or reshaped the logits' rows now does so to x's
            if step.target is operator.getitem:
                x = graph.call_function(operator.getitem, (x, step.args[1]))
            else:
                x = graph.call_function(rows_like, (x, step))
        settings = {"weight": class_weights, "reduction": reduction, "ignore_index": ignore_index}
        settings |= {"label_smoothing": smoothing, "softcap": softcap, "chunk_size": sizes.chunk_size}
        dtypes = example_of(layer.node).dtype, example_of(loss).dtype
        fused = graph.call_function(
            fused_loss, (x, weight, bias, layer.is_transposed, target, *dtypes), settings
        )
    fused.meta = dict(loss.meta)
    loss.replace_all_uses_with(fused)
    graph.erase_node(loss)
    shape = described((*example_of(logits).shape, example_of(layer.x).shape[-1]), dtypes[0])
    fusion_report.note(Fusion(1, shape, ("cross_entropy",)))
    return True


def _swaps_last_axes(node: Node) -> bool:
    axes = node.args[1:]
    axes = tuple(axes[0]) if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
    if name_of(node) == "transpose":
        return all(type(x) is int for x in axes) and {x % 3 for x in axes} == {1, 2}
    return name_of(node) == "permute" and axes == (0, 2, 1)


def _way_back(path: list[Node]) -> tuple[list[Node], float | None, _Layer | None]:
    """Extend the path backwards. Return its steps that pick or reshape rows, any soft cap, and the layer."""
    steps, softcap, node, classes = list[Node](), None, path[0], example_of(path[0]).shape[-1:]
    while (
        _has_one_reader(node)
        and example_of(node).is_floating_point()
        and are_same(example_of(node).shape[-1:], classes)
    ):
        name, source = name_of(node), node.args[0] if node.args else None
        if layer := _layer_at(node):
            return steps, softcap, layer
        if softcap is None and (capped := _soft_cap(node)):
            path[:0], softcap = capped
            node = path[0]
            continue
        if (
            not isinstance(before := example_of(source), torch.Tensor)
            or before.device != example_of(node).device
        ):
            break
        is_cast = name in _CASTS and example_of(node).dtype in (before.dtype, torch.float32)
        is_cast &= example_of(node).itemsize >= before.itemsize
        is_reshape = name in _RESHAPES and example_of(node).dtype == before.dtype
        if is_reshape or (node.target is operator.getitem and _picks_rows(node.args[1], before.ndim)):
            steps.append(node)
        elif not is_cast:
            break
        path.insert(0, node := source)
    return steps, softcap, None


def _picks_rows(index: Any, rank: int) -> bool:
    """Return whether an index is made of slices and integers, and leaves the last axis whole."""
    items = index if isinstance(index, tuple) else (index,)
    if not all(x is Ellipsis or isinstance(x, slice | int) for x in items):
        return False
    reaches_last = Ellipsis in items or len(items) == rank
    return not reaches_last or items[-1] in (Ellipsis, slice(None))


def _soft_cap(node: Node) -> tuple[list[Node], float] | None:
    """Match `cap * tanh(z / cap)`, and return its nodes from z on, and the cap."""
    if name_of(node) != "mul" or len(node.args) != 2:
        return None
    tanh, cap = node.args if isinstance(node.args[0], Node) else node.args[::-1]
    if not (isinstance(cap, int | float) and cap > 0 and name_of(tanh) == "tanh" and _has_one_reader(tanh)):
        return None
    ratio = tanh.args[0]
    is_ratio = name_of(ratio) in ("truediv", "div") and ratio.args[1:] == (cap,) and not ratio.kwargs
    return ([ratio.args[0], ratio, tanh], float(cap)) if is_ratio and _has_one_reader(ratio) else None


def _layer_at(node: Node) -> _Layer | None:
    if node.target is our_nodes.product:  # a call of `gs.linear`, as a converted layer makes
        name, (_, *args), keywords = node.args
        is_plain = name == "linear" and not keywords and all(isinstance(x, Node | None) for x in args)
        return _Layer(node, *args) if is_plain else None
    if node.target is functional.linear and not node.kwargs:
        return _Layer(node, *node.args)
    if name_of(node) in ("matmul", "mm") and len(node.args) == 2 and not node.kwargs:
        return _Layer(node, node.args[0], node.args[1], is_transposed=True)
    return None


def _sizes_if_worth_it(layer: _Layer, logits: Node, in_cuda_graph: bool) -> LossSizes | None:
    x, weight, result, value = map(example_of, (layer.x, layer.weight, layer.node, logits))
    inputs = [y for y in map(example_of, layer[1:4]) if y is not None]
    if weight.ndim != 2 or x.ndim < 2 or any(hasattr(y, "__tensor_flatten__") for y in inputs):
        return None
    has_plain_bias = layer.bias is None or are_same(example_of(layer.bias).shape, result.shape[-1:])
    shape = hints((math.prod(value.shape[:-1]), value.shape[-1], x.shape[-1]))
    if not (has_plain_bias and is_ours_faster(result, result)) or None in shape:
        return None
    sizes = LossSizes._make((*shape, result.itemsize, weight.requires_grad and result.requires_grad, None))
    sizes = sizes if in_cuda_graph else sizes.with_long_chunks()
    wins = sizes.wins_compiled(must_repeat=result.dtype == torch.float16, in_cuda_graph=in_cuda_graph)
    return sizes if x.is_cpu or (result.itemsize == 2 and wins) else None


def _changes_grad_mode(first: Node, last: Node) -> bool:
    while (first := first.next) is not last:
        if name_of(first) == "_set_grad_enabled":
            return True
    return False


def rows_like(x: Any, logits: Any) -> Any:
    return x.reshape(*logits.shape[:-1], x.shape[-1])


def fused_loss(
    x: Any,
    weight: Any,
    bias: Any,
    is_transposed: bool,
    target: Any,
    operands: Any,
    result: Any,
    /,
    chunk_size: int | None,
    **settings: Any,
) -> Any:
    """Compute the fused loss.

    `operands` and `result` are the types of the layer and the loss, since either may have run under autocast.
    """
    settings["options"] = SimpleNamespace(batch_chunk_size=chunk_size)
    with torch.autocast(x.device.type, enabled=False):
        x, weight, bias = (y if y is None else y.to(operands) for y in (x, weight, bias))
        found = linear_cross_entropy(
            x, weight.T if is_transposed else weight, target, linear_bias=bias, **settings
        )
        return found.to(result)
