"""Models that compute their own loss. When one is given labels, its head returns deferred logits."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from gemmsmith.frontends.torch.guards import is_traced
from gemmsmith.torch.fusion.guards import Guards
from gemmsmith.torch.fusion.logits import Head, is_worth_fusing
from gemmsmith.torch.fusion.plans import place_of
from gemmsmith.torch.layers import Layer, interceptions
from gemmsmith.torch.precision import allows_tf32
from gemmsmith.torch.stored import Stored

_LABELS = "labels", "targets", "target"


def recognizes(module: Any, forward: Callable[..., Any]) -> bool:
    return _labels_of(forward) is not None and isinstance(_head_of(module), Layer)


def wrap(forward: Callable[..., Any]) -> Callable[..., Any]:
    name, position = _labels_of(forward) or ("", 0)

    def fused(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[position] if position < len(args) else kwargs.get(name)
        if labels is None or not Guards(self).is_bare_layer(layer := _head_of(self)):
            return forward(self, *args, **kwargs)
        heads = []

        def deferred(layer: Any, x: Any) -> Any:
            if (head := _deferred_head(layer, x)) is None:
                return None
            heads.append(head)
            return head.logits()

        token = interceptions.set({layer: deferred})
        try:
            result = forward(self, *args, **kwargs)
        finally:
            interceptions.reset(token)
        for head in heads:
            head.keep_values()
        return result

    return fused


def _labels_of(forward: Callable[..., Any]) -> tuple[str, int] | None:
    """Return the name of the method's argument for labels, and its position after `self`."""
    names = list(inspect.signature(forward).parameters)[1:]
    return next(((x, names.index(x)) for x in _LABELS if x in names), None)


def _head_of(model: Any) -> Any:
    """Return the layer that probably makes the logits. A wrong guess only costs the fusion."""
    if hasattr(model, "get_output_embeddings"):
        return model.get_output_embeddings()
    return max(model.children(), key=lambda x: getattr(x, "out_features", 0), default=None)


def _deferred_head(layer: Any, x: Any) -> Head | None:
    place, weight, bias = place_of(x), layer.operand(), layer.bias
    has_tangents = torch.autograd.forward_ad._current_level >= 0
    if place is None or is_traced() or has_tangents or layer.is_left_to_pytorch(x) or layer.batch_invariant:
        return None
    is_stored = isinstance(layer, Stored)
    if getattr(weight, "activations", None) or not (is_stored or type(weight) is torch.nn.Parameter):
        return None
    is_autocasting = torch.is_autocast_enabled(x.device.type)
    dtype = torch.get_autocast_dtype(x.device.type) if is_autocasting else x.dtype
    if x.dtype not in (torch.float16, torch.bfloat16, torch.float32) or x.shape[-1:] != (layer.in_features,):
        return None
    if not (is_autocasting or is_stored or weight.dtype == dtype) or (
        dtype == torch.float32 and allows_tf32(x)
    ):
        return None
    if x.is_cuda and not is_worth_fusing(x, weight, dtype):
        return None
    # The input is copied, since the model or its caller may write to it before the logits are read.
    return Head(
        x.to(dtype, copy=True),
        weight if is_stored else weight.to(dtype),
        None if bias is None else bias.to(dtype),
    )
