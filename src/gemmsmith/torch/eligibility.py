"""Which of a model's layers `convert` can take, which of those it can quantize, and why not the others."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from gemmsmith.torch.choice import is_on_hopper
from gemmsmith.torch.experts import Experts, arrangements_of, is_experts, why_no_kernel
from gemmsmith.torch.forwards import is_conv1d, only_multiplies, weights_read_by
from gemmsmith.torch.integrations import is_offloaded
from gemmsmith.torch.layers import Layer, Linear, TransposedLayer
from gemmsmith.torch.precision import simulated_architecture
from gemmsmith.torch.weights.arrangement import Arrangement

_OUR_ATTRIBUTES = "batch_invariant", "epilogue", "matrix", "operand", "arrangements"
_READ_TO_FUSE = nn.TransformerEncoder.forward, nn.TransformerEncoderLayer.forward  # see `leave_fused_paths`
_FORMATS_TAKE = torch.float16, torch.bfloat16, torch.float32
_DENSE_TAKES = *_FORMATS_TAKE, torch.float64, torch.complex64, torch.complex128


def arrangements_in(module: Any) -> Mapping[str, Arrangement]:
    """Return the parameters that our kernels could multiply by. Most modules have none."""
    if isinstance(module, nn.Linear):
        return Linear.arrangements
    if is_conv1d(type(module)):
        return TransposedLayer.arrangements
    return arrangements_of(module) if is_experts(module) else {}


def is_ours(module: Any) -> bool:
    return isinstance(module, Layer | Experts)


def has_plain_forward(layer: Any) -> bool:
    """Return whether our forward method can replace that of the layer's class."""
    if is_ours(layer):
        return type(layer).forward in (Layer.forward, Experts.forward)
    kind: type = type(layer)
    return is_experts(layer) or only_multiplies(kind, layer.bias is not None)


def why_not_ours(model: Any, name: str, layer: Any) -> str | None:
    """Return why the layer can't be converted at all, or None if it can."""
    forward = getattr(layer, "_old_forward", layer.forward)  # accelerate's hook calls it
    if getattr(forward, "__func__", None) is not type(layer).forward or not has_plain_forward(layer):
        return "the forward method is its own"
    if not is_ours(layer) and (taken := [x for x in _OUR_ATTRIBUTES if hasattr(layer, x)]):
        return f"the attribute `{taken[0]}` is its own"
    names = arrangements_in(layer)
    if parametrize.is_parametrized(layer) or not names.keys() <= layer._parameters.keys():
        return "the weight is computed, by a parametrization or by pruning"
    for weight in (layer._parameters[x] for x in names):
        if nn.parameter.is_lazy(weight):
            return "the weight is lazy. Run the model once first"
        if type(weight) is not nn.Parameter and (type(weight).__name__ != "DTensor" or is_experts(layer)):
            return f"the weight is a {type(weight).__name__}"
        is_placed = weight.device.type in ("cpu", "cuda", "meta") and weight.layout == torch.strided
        if not is_placed or weight.dtype not in (_FORMATS_TAKE if is_experts(layer) else _DENSE_TAKES):
            return f"the weight is {weight.dtype} in {weight.layout} on {weight.device.type}"
    if name and isinstance(model.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention):
        return "nn.MultiheadAttention never calls it"
    return why_no_kernel(layer) if is_experts(layer) else None


def trailing_gpu(layer: Any) -> str | None:
    """Return the name of the layer's GPU if our dense kernels are slower there than the vendor's."""
    weight = weights_of(layer)[0]
    if weight.is_cuda:
        return None if is_on_hopper(weight) else str(torch.cuda.get_device_name(weight.device))
    architecture = simulated_architecture()
    return None if architecture == "sm_90" else architecture


def weights_of(layer: Any) -> list[Any]:
    return [getattr(layer, name) for name in arrangements_in(layer)]


def pieces_of(layer: Any) -> dict[str, Any]:
    """Return views of the layer's parameters, by the names of the submodules that would replace them."""
    return {
        child: piece
        for name, arrangement in arrangements_in(layer).items()
        for child, piece in zip(arrangement.names, arrangement.split(getattr(layer, name)), strict=True)
    }


def ties_to_format(model: Any, layers: list[Any]) -> tuple[list[list[Any]], dict[Any, str]]:
    """Return the layers that can be quantized or made sparse, and why each of the others stays dense.

    The layers come in groups that share their weights.
    """
    read = {
        child
        for parent in model.modules()
        if getattr(parent.forward, "__func__", None) not in _READ_TO_FUSE
        and (children := weights_read_by(parent.forward))
        for name, child in parent.named_modules(remove_duplicate=False)
        if name.rpartition(".")[2] in children
    }
    offloads, reasons = any(map(is_offloaded, model.modules())), {}
    for layer in layers:
        weights = weights_of(layer)
        if offloads and any(x.is_meta for x in weights):
            reasons[layer] = "the weight is offloaded. Convert before you offload"
        elif layer in read:
            reasons[layer] = "a parent's forward method reads the weight"
        elif any(type(x) is not nn.Parameter or x.dtype not in _FORMATS_TAKE for x in weights):
            reasons[layer] = "the weight isn't a plain tensor of fp16, bf16 or fp32"

    holders = defaultdict(list)
    for module in model.modules():
        for key, x in itertools.chain(module._parameters.items(), module._buffers.items()):
            if x is not None:
                holders[memory_of(x)].append((module, key))
    uses = {layer: [*map(id, weights_of(layer)), *arrangements_in(layer).items()] for layer in layers}
    free, ties = {layer for layer in layers if layer not in reasons}, defaultdict(list)
    for layer in filter(free.__contains__, layers):
        if all(
            key == name and other in free and uses[other] == uses[layer]
            for name in arrangements_in(layer)
            for other, key in holders[memory_of(getattr(layer, name))]
        ):
            ties[tuple(uses[layer])].append(layer)
        else:
            reasons[layer] = "the weight is tied to an embedding or other dense use"
    return list(ties.values()), reasons


def adapters_in(model: Any) -> set[Any]:
    """Return what peft lists as adapters, and any trainable low-rank pair beside a frozen layer."""
    adapters = set()
    for parent in model.modules():
        for name in getattr(parent, "adapter_layer_names", ()):
            if isinstance(child := getattr(parent, name, None), nn.Module):
                adapters.update(child.modules())
        frozen = [x for x in (parent, *parent.children()) if isinstance(x, nn.Linear) and not _trains(x)]
        for n, k in {(x.out_features, x.in_features) for x in frozen}:
            trained = [x for x in parent.modules() if isinstance(x, nn.Linear) and _trains(x)]
            downs = [x for x in trained if x.in_features == k and x.out_features < min(n, k)]
            for down, up in itertools.product(downs, trained):
                if (up.out_features, up.in_features) == (n, down.out_features):
                    adapters.update((down, up))
    return adapters


def _trains(layer: Any) -> bool:
    return bool(getattr(layer._parameters.get("weight"), "requires_grad", False))


def memory_of(x: Any) -> Any:
    is_plain = type(x) in (torch.Tensor, nn.Parameter) and x.layout == torch.strided
    return (x.device, x.data_ptr()) if is_plain and x.data_ptr() else id(x)
