"""Let a subclass's `__torch_function__` see a call that the operator can't take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.overrides import handle_torch_function, has_torch_function

from gemmsmith.formats.structures import Dual, SplitComplex


def through_torch_function(compute: Callable[[list[Any]], Any], tensors: Sequence[Any]) -> Any:
    """Return `compute(tensors)`, with each tensor of its results in the class that a subclass gives it."""
    if not has_torch_function(tensors):
        return compute(list(tensors))
    results = None

    def product(*given: Any) -> tuple[Any, ...]:
        """Return the results as a tuple, since a subclass doesn't look inside gemmsmith's matrices."""
        nonlocal results
        results = compute(list(given))
        return tuple(_tensors_of(results))

    converted = iter(handle_torch_function(product, tensors, *tensors))

    def rebuilt(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(rebuilt, x))
        return x.map(rebuilt) if type(x) in (Dual, SplitComplex) else next(converted, None)

    return rebuilt(results)


def _tensors_of(x: Any) -> list[Any]:
    if type(x) in (tuple, Dual, SplitComplex):
        return [tensor for part in getattr(x, "parts", x) for tensor in _tensors_of(part)]
    return [] if x is None else [x]
