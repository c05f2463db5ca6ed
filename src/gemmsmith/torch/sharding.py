"""`make_shardable`, which lets FSDP2 divide quantized weights among the ranks."""

from __future__ import annotations

from typing import Any, TypeVar

from torch import nn

from gemmsmith.torch.weights import Weight

Model = TypeVar("Model", bound=Any)


def make_shardable(model: Model) -> Model:
    """Turn the codes of the model's quantized weights into frozen Parameters, and return the model.

    FSDP2 shards Parameters, and leaves a whole copy of each buffer on every rank.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"make_shardable takes a torch.nn.Module, not {type(model).__name__}")
    for weight in model.modules():
        if isinstance(weight, Weight) and "codes" in weight._buffers:
            codes = nn.Parameter(weight.codes, requires_grad=False)
            for tie in weight.ties():
                tie.codes = codes
    return model
