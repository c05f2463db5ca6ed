"""`convert`, which turns a model's linear layers and experts into gemmsmith's."""

from __future__ import annotations

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, TypeVar

from torch import nn

from gemmsmith.expression import functions
from gemmsmith.torch import classes
from gemmsmith.torch.accounting import UNKNOWN, coverage, outcomes, shown
from gemmsmith.torch.classes import call_for_every_child, replace_class
from gemmsmith.torch.eligibility import (
    adapters_in,
    arrangements_in,
    is_ours,
    pieces_of,
    ties_to_format,
    trailing_gpu,
    weights_of,
    why_not_ours,
)
from gemmsmith.torch.fusion import entry as fusion
from gemmsmith.torch.integrations import transformers_support
from gemmsmith.torch.layers import Layer
from gemmsmith.torch.schemes import Scheme, scheme_for
from gemmsmith.torch.stored import Stored

Model = TypeVar("Model")

# Models that were pickled by 0.3.0 name these. The second has epilogues such as `gs.gelu`.
_blank = classes.blank
sys.modules["gemmsmith.components.expression.functions"] = functions

_NOT_CHOSEN, _ADAPTER = "left alone, since `only` didn't choose it", "kept dense, since it is an adapter"
_UNKNOWN_SHARE = 0.1  # of the weights. Less than this in unknown classes, such as routers, gets no warning.


def convert(
    model: Model,
    bits: int | None = None,
    *,
    format: str | None = None,
    group: int | EllipsisType | None = ...,
    table: Any = None,
    activations: str | None = None,
    block: int | Sequence[int] | None = None,
    batch_invariant: bool = False,
    only: Callable[[str, Any], bool] | None = None,
    fuse: bool = True,
) -> Model:
    """Turn the model's linear layers and experts into gemmsmith's, in place, and return the model.

    `format` or `bits` quantizes the weights, with `group`, `table` and `activations` as in `gs.quantize`.
    `block` instead keeps each weight's blocks that aren't all zeros. `only(name, layer)` chooses among the
    layers. Each stays the same object, so its hooks and whatever refers to it remain. One warning names those
    that were left, with the reasons, and `coverage(model)` gives the whole account.

    With `fuse`, the modules around them run MLPs, q, k and v, norms and the loss in fewer kernels.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    scheme = scheme_for(bits, block, format=format, group=group, table=table, activations=activations)
    names = {x: name for name, x in model.named_modules() if arrangements_in(x) and not isinstance(x, Stored)}
    left = {x: why for x, name in names.items() if (why := _why_left_alone(model, name, x, only))}
    layers = [x for x in names if x not in left]

    if scheme is not None:
        adapters = adapters_in(model)
        left |= {x: _ADAPTER for x in layers if x in adapters}
        left |= {x: f"kept dense, since {why}" for x in layers if (why := _why_unfit(scheme, x))}
        ties, reasons = ties_to_format(model, [x for x in layers if x not in left])
        left |= {x: f"kept dense, since {why}" for x, why in reasons.items()}
        for tie in ties if scheme.needs_finite else ():
            if not all(x.is_meta or x.detach().isfinite().all() for x in weights_of(tie[0])):
                tied = shown([names[x] for x in tie])
                raise ValueError(f"the weight of {tied} holds NaN or infinity, and can't be quantized")
        for tie in ties:
            _store(tie, scheme, batch_invariant)

    for layer in layers:
        if isinstance(layer, Stored):
            continue
        # Only our kernels are batch-invariant, so `batch_invariant` gets them on any GPU.
        if batch_invariant or is_ours(layer) or not (gpu := trailing_gpu(layer)):
            replace_class(layer, batch_invariant)
        else:
            left[layer] = f"left alone, since gemmsmith's dense kernels trail the vendor's on {gpu}"
    leave_fused_paths(model)
    for module in model.modules() if fuse else ():
        fusion.fuse(module)
    if support := transformers_support():
        support.attach_quantizers(model)
    _report(model, names, left)
    return model


def _why_left_alone(model: Any, name: str, layer: Any, only: Callable[[str, Any], bool] | None) -> str | None:
    try:
        if only is not None and not only(name, layer):
            return _NOT_CHOSEN
    except AttributeError as error:
        if isinstance(layer, nn.Linear):
            raise
        return f"left alone, since `only` takes only an nn.Linear ({error})"
    reason = why_not_ours(model, name, layer)
    return reason and f"left alone, since {reason}"


def _why_unfit(scheme: Scheme, layer: Any) -> str | None:
    return next(filter(None, (scheme.why_not(x.shape) for x in pieces_of(layer).values())), None)


def _store(tie: list[Any], scheme: Scheme, batch_invariant: bool) -> None:
    """Quantize the weights that these layers share, or make them sparse."""
    is_trained = weights_of(tie[0])[0].requires_grad
    weights = {x: scheme.store(y.detach()).set_trainable(is_trained) for x, y in pieces_of(tie[0]).items()}
    replace_class(tie[0], batch_invariant, weights)
    for layer in tie[1:]:
        replace_class(layer, batch_invariant, {name: x.tied() for name, x in weights.items()})


def _report(model: Any, names: dict[Any, str], left: dict[Any, str]) -> None:
    """Keep each layer's outcome for `coverage`, and warn of those that the user didn't ask for."""
    surprises = defaultdict(list)
    for layer, name in names.items():
        if layer not in left:
            outcomes.pop(layer, None)
        elif left[layer] != _NOT_CHOSEN or not is_ours(layer):
            outcomes[layer] = left[layer]
        if left.get(layer) not in (None, _NOT_CHOSEN, _ADAPTER):
            surprises[left[layer]].append(name)
    account = coverage(model)
    if sum((unknown := account.left.get(UNKNOWN, {})).values()) > _UNKNOWN_SHARE * account.total:
        surprises[UNKNOWN] = sorted(unknown, key=unknown.__getitem__, reverse=True)
    if surprises:
        title = f"gemmsmith didn't convert every layer. It reached {account.share:.0%} of the weights."
        lines = [f"{shown(layers)}: {outcome}." for outcome, layers in surprises.items()]
        warnings.warn("\n  ".join([title, *lines]), stacklevel=3)


def leave_fused_paths(model: Any) -> None:
    """Turn off `nn.TransformerEncoderLayer`'s fast path, which reads each `weight` and calls no layer."""
    for parent in model.modules():
        for name, child in parent.named_children():
            _leave_fused_path(parent, name, child)


def _leave_fused_path(parent: Any, name: str, child: Any) -> None:
    if isinstance(parent, nn.TransformerEncoderLayer) and _must_be_called(child):
        parent.activation_relu_or_gelu = 0  # which only the fused path reads


call_for_every_child(_leave_fused_path)  # for a layer that is assigned by hand


def _must_be_called(layer: Any) -> bool:
    if isinstance(layer, Stored):
        return True
    return isinstance(layer, Layer) and (layer.batch_invariant or layer.epilogue is not None)
