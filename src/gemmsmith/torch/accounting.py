"""`coverage`: the share of a model's weights that gemmsmith multiplies by, and why it leaves the rest."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from gemmsmith.torch.eligibility import arrangements_in, is_ours, memory_of
from gemmsmith.torch.stored import Stored
from gemmsmith.torch.weights import Weight

UNKNOWN = "left alone, since gemmsmith has no layer for its class"
_NAMES_SHOWN = 3

# For each layer that didn't get the requested form from `convert` or a checkpoint, this has the reason.
outcomes: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


@dataclass(frozen=True)
class Coverage:
    """Counts of a model's weights, which are the elements of its parameters with two or more axes."""

    reached: dict[str, int]  # by format, such as "dense" or "int4"
    left: dict[str, dict[str, int]]  # by the reason, and then by the module's name

    @property
    def total(self) -> int:
        return sum(self.reached.values()) + sum(sum(x.values()) for x in self.left.values())

    @property
    def share(self) -> float:
        """The part of the weights that was reached, from 0 to 1."""
        return sum(self.reached.values()) / (self.total or 1)

    def __str__(self) -> str:
        rows = [(count, f"reached: {name}") for name, count in self.reached.items()]
        rows += [(sum(x.values()), f"{shown(list(x))}: {reason}") for reason, x in self.left.items()]
        lines = [f"{count / (self.total or 1):7.1%}  {text}" for count, text in sorted(rows, reverse=True)]
        return "\n".join([f"gemmsmith reached {self.share:.1%} of {self.total:,} weights.", *lines])


def coverage(model: Any) -> Coverage:
    """Return how many of the model's weights are in gemmsmith's layers, and why the others aren't.

    A layer that stayed dense when it was to be quantized counts as left. A tied weight counts once.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"coverage takes a torch.nn.Module, not {type(model).__name__}")
    reached, left, seen = Counter[str](), defaultdict[str, Counter[str]](Counter), set()
    # Layers come first, so that a weight tied between a head and an embedding counts as the head's.
    for name, module in sorted(model.named_modules(), key=lambda item: not arrangements_in(item[1])):
        for memory, count, form in _weights_in(module):
            if memory not in seen:
                seen.add(memory)
                if isinstance(module, Stored) or (is_ours(module) and module not in outcomes):
                    reached[form] += count
                else:
                    left[_reason(module)][name] += count
    return Coverage(dict(reached), {reason: dict(counts) for reason, counts in left.items()})


def shown(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(name or "the model" for name in names[:_NAMES_SHOWN]) + more


def _weights_in(module: Any) -> Iterator[tuple[Any, int, str]]:
    """Yield the memory, the number of elements and the format of each of the module's own weights."""
    if isinstance(module, Stored):
        for weight in module.stored_weights().values():
            yield memory_of(weight.floats()), math.prod(weight.shape), weight.format_name()
    elif not isinstance(module, Weight):
        for name, x in module.named_parameters(recurse=False):
            if not nn.parameter.is_lazy(x) and x.ndim >= 2 and not name.endswith("bias"):
                yield memory_of(x), x.numel(), "dense"


def _reason(module: Any) -> str:
    if module in outcomes:
        return outcomes[module]
    if arrangements_in(module):
        return "left alone, since it hasn't been converted"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "left alone, since an embedding is looked up and not multiplied"
    return "left alone, since it is a convolution" if isinstance(module, nn.modules.conv._ConvNd) else UNKNOWN
