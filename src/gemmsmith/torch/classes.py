"""Change a layer's class in place, so that its hooks and all references to it stay valid."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from gemmsmith.torch.eligibility import arrangements_in, has_plain_forward, is_ours
from gemmsmith.torch.experts import Experts, QuantizedExperts, is_experts
from gemmsmith.torch.integrations import is_offloaded
from gemmsmith.torch.layers import (
    Layer,
    Linear,
    QuantizedLinear,
    SparseLinear,
    StoredTransposedLayer,
    TransposedLayer,
)
from gemmsmith.torch.stored import Stored
from gemmsmith.torch.weights import SparseWeight, Weight


def replace_class(layer: Any, batch_invariant: bool, weights: Mapping[str, Weight] | None = None) -> None:
    """Make a layer one of ours. `weights` become its submodules, and replace its dense parameters."""
    keeps_forward, form = not has_plain_forward(layer), _form_for(layer, weights or {})
    if weights:
        for name in arrangements_in(layer):
            delattr(layer, name)
        for name, weight in weights.items():
            setattr(layer, name, weight.train(layer.training))
    if not is_ours(layer):
        layer.batch_invariant, layer.is_drop_in = False, True
        if issubclass(form, Layer):
            layer.epilogue = None
        if issubclass(form, TransposedLayer):
            layer.in_features, layer.out_features = layer.nx, layer.nf
    layer.batch_invariant = layer.batch_invariant or batch_invariant
    if not isinstance(layer, form):
        _set_class(layer, form, keeps_forward)


def _form_for(layer: Any, weights: Mapping[str, Weight]) -> type:
    if is_experts(layer):
        return QuantizedExperts if weights else Experts
    if not isinstance(layer, nn.Linear):
        return StoredTransposedLayer if weights else TransposedLayer
    if not weights:
        return Linear
    return SparseLinear if isinstance(weights["matrix"], SparseWeight) else QuantizedLinear


def _set_class(layer: Any, form: type, keeps_forward: bool) -> None:
    own: type = getattr(layer, "_converted_from", Linear if isinstance(layer, Stored) else type(layer))
    rebind_forward(layer, form if own in (nn.Linear, Linear) else blend(own, form, keeps_forward))


def rebind_forward(module: Any, kind: Any) -> None:
    """Change a module's class, and fix any attribute that would go on calling the old forward method."""
    if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
        del module.forward  # a wrapper that was taken off has left it behind
    module.__class__ = kind
    if "_old_forward" in vars(module):  # accelerate's hook calls it
        module._old_forward = kind.forward.__get__(module)


@cache
def blend(own: type, form: Any, keeps_forward: bool) -> type:
    """Return a class with the methods of `own`, which is a user's or a library's, and our `forward`."""

    def reduce(self: Any, protocol: int) -> Any:  # pickle can't find this class by its name
        return blank, (own, form, keeps_forward), self.__getstate__()

    members = {"_converted_from": own, "__reduce_ex__": reduce}
    if issubclass(form, Stored) and not issubclass(own, nn.Linear):
        members["_load_from_state_dict"] = _load_stored_or_dense
    if not keeps_forward:
        members["forward"] = form.forward
    return type(own.__name__, (own, form) if issubclass(own, nn.Linear) else (form, own), members)


def _load_stored_or_dense(layer: Any, state: dict[str, Any], prefix: str, *more: Any) -> None:
    """Load a state dict with quantized or dense weights. 0.3.0's `convert` left experts and Conv1D dense."""
    if not all(prefix + name in state and state[prefix + name].numel() for name in layer.arrangements):
        Stored._load_from_state_dict(layer, state, prefix, *more)
        return
    warnings.warn(
        f"The state_dict has dense weights for {type(layer).__name__}, so those layers are dense again. "
        "To quantize them, call `convert` once more.",
        stacklevel=1,
    )
    dequantize_layer(layer)
    layer._load_from_state_dict(state, prefix, *more)


def blank(own: type, form: type, keeps_forward: bool = False) -> Any:
    return object.__new__(blend(own, form, keeps_forward))


def _dequantize_trained_copies(parent: Any, name: str, child: Any) -> None:
    """Dequantize the copies that peft trains of `modules_to_save`, such as a classifier's head.

    A quantized weight isn't a Parameter, so such a copy would silently stay untrained.
    """
    if name == "modules_to_save" and isinstance(child, nn.ModuleDict):
        child._holds_trained_copies = True
    elif "_holds_trained_copies" in vars(parent):
        for layer in [x for x in child.modules() if isinstance(x, Stored)]:
            if not any(x.is_trainable for x in layer.stored_weights().values()):
                dequantize_layer(layer)


def call_for_every_child(hook: Callable[[Any, str, Any], None]) -> None:
    """Call `hook(parent, name, child)` whenever any module gets a child."""
    register_module_module_registration_hook(hook)
    # Dynamo would trace the hook for a half-built module of its own, and fail. This is its `skip_code`, which
    # would take a second to import.
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(hook.__code__, frames._FrameExecStrategy(skip, skip))


call_for_every_child(_dequantize_trained_copies)


def dequantize_layer(layer: Any) -> None:
    """Give a quantized or sparse layer dense parameters again."""
    if any(map(is_offloaded, layer.stored_weights().values())):
        raise RuntimeError("an offloaded quantized layer can't be trained. Keep it on its device.")
    parameters = {name: nn.Parameter(layer.arranged(name).dense()) for name in layer.arrangements}
    for name in layer.stored_weights():
        delattr(layer, name)
    _set_class(layer, _form_for(layer, {}), not has_plain_forward(layer))
    for name, x in parameters.items():
        setattr(layer, name, x)
