"""What quantized and sparse layers and experts share: parameters that `Weight` modules have replaced."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from gemmsmith.torch.integrations import transformers_support
from gemmsmith.torch.weight_tensor import WeightTensor
from gemmsmith.torch.weights import CodedWeight, PackedWeight, Weight
from gemmsmith.torch.weights.arrangement import Arranged, Arrangement


def stored_parameter(name: str) -> Any:
    """Return a property for a tensor that decodes when its values are read, and stores what is written."""

    def get(self: Stored) -> Any:
        if name not in self.arrangements:
            raise AttributeError(name)
        return WeightTensor.of(self.arranged(name))

    return property(get)


class Stored(nn.Module):  # type: ignore[misc]
    """A module whose large parameters are each a `stored_parameter`."""

    arrangements: Mapping[str, Arrangement]  # by the name of the parameter

    def arranged(self, name: str) -> Arranged:
        arrangement = self.arrangements[name]
        return Arranged(arrangement, [self._modules[child] for child in arrangement.names])

    def stored_weights(self) -> dict[str, Weight]:
        """Return the submodules that hold the parameters, by their names."""
        return {child: self._modules[child] for x in self.arrangements.values() for child in x.names}

    def __setattr__(self, name: str, value: Any) -> None:
        if not isinstance(getattr(type(self), name, None), property) or name not in self.arrangements:
            super().__setattr__(name, value)
            return
        own = self.arranged(name)
        if isinstance(value, WeightTensor) and value.is_whole(own):
            if value.matrix.shares_memory_with(own):
                return
            weights = [x.tied() for x in value.matrix.weights]
        elif isinstance(value, nn.Parameter | WeightTensor):
            held = own.holding(value.detach().clone())
            weights = [x.set_trainable(value.requires_grad) for x in held.weights]
        else:
            raise TypeError(f"{name} must be a Parameter or a layer's weight, not {type(value).__name__}")
        for child, weight in zip(own.arrangement.names, weights, strict=True):
            setattr(self, child, weight.train(self.training))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if support := transformers_support():
            support.catch_unprepared_save(destination)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *more: Any) -> None:
        # `save_pretrained` leaves an empty `weight`. Under `strict=False`, any other would be dropped.
        replaced = [prefix + name for name in self.arrangements if prefix + name in state]
        for key in replaced:
            if state[key].numel():
                more[-1].append(
                    f'"{key}" is dense, and the layer is a quantized or sparse {type(self).__name__}. '
                    "Load the state_dict first, and then convert."
                )
        for child, weight in self.stored_weights().items():
            other = PackedWeight if isinstance(weight, CodedWeight) else CodedWeight
            parts = {name: state.get(f"{prefix}{child}.{name}") for name in other.names}
            if not weight.is_trainable and all(isinstance(x, torch.Tensor) for x in parts.values()):
                try:
                    weight.become(other, parts)
                except (TypeError, ValueError) as error:
                    more[-1].append(f'While loading "{prefix}{child}": {error}')
        super()._load_from_state_dict({k: x for k, x in state.items() if k not in replaced}, prefix, *more)
