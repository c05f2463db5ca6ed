"""Models that compute their own loss. When one is given labels, its head returns deferred logits."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from gemmsmith.frontends.torch.guards import mode_count
from gemmsmith.torch.fusion.guards import Guards
from gemmsmith.torch.fusion.logits import Head
from gemmsmith.torch.fusion.plans import place_of
from gemmsmith.torch.layers import Layer, interceptions
from gemmsmith.torch.precision import allows_tf32
from gemmsmith.torch.stored import Stored

_LABELS = "labels", "targets", "target"
_LEAST_LOGITS = 2**26  # with fewer, PyTorch's passes over them take less time than our further calls
# In eager mode the loss's launches cost the host a few milliseconds, so the GPU needs this much work.
# A logit counts once for PyTorch's passes over it, and once more for each 768 features of its products.
_LEAST_EAGER_WORK, _FEATURES_LIKE_PASSES = 2**29, 768
_MOST_FEATURES_TO_REPEAT = 4096  # with more, computing the logits twice takes longer than those passes
_LEAST_TOKENS_TO_KEEP = 1024  # with fewer, `linear_cross_entropy` computes them twice


def recognizes(module: Any, forward: Callable[..., Any]) -> bool:
    return _labels_of(forward) is not None and isinstance(_head_of(module), Layer)


def wrap(forward: Callable[..., Any]) -> Callable[..., Any]:
    name, position = _labels_of(forward) or ("", 0)

    def fused(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[position] if position < len(args) else kwargs.get(name)
        if (
            labels is None
            or torch.compiler.is_compiling()
            or not Guards(self).is_bare_layer(layer := _head_of(self))
        ):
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
    is_watched = mode_count() or torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()
    has_tangents = torch.autograd.forward_ad._current_level >= 0
    if place is None or is_watched or has_tangents or layer.is_left_to_pytorch(x) or layer.batch_invariant:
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
    tokens, must_repeat = x.numel() // x.shape[-1], is_stored or dtype == torch.float16
    classes, features = layer.out_features, layer.in_features
    is_long = tokens * classes * (1 + features / _FEATURES_LIKE_PASSES) >= _LEAST_EAGER_WORK
    if x.is_cuda and not (is_long and pays(tokens, classes, features, must_repeat)):
        return None
    # The input is copied, since the model or its caller may write to it before the logits are read.
    return Head(
        x.to(dtype, copy=True),
        weight if is_stored else weight.to(dtype),
        None if bias is None else bias.to(dtype),
    )


def pays(tokens: int, classes: int, features: int, must_repeat: bool) -> bool:
    """Return whether the fused loss is worth using at these sizes.

    It keeps a few arrays of the weight's size, where PyTorch keeps several of the logits' size.
    """
    repeats = must_repeat or tokens < _LEAST_TOKENS_TO_KEEP
    is_large = tokens * classes >= _LEAST_LOGITS and 2 * tokens >= features
    return is_large and not (repeats and features > _MOST_FEATURES_TO_REPEAT)
