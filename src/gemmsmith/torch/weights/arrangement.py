"""How a model's parameter maps to our weights, which are always [n, k], or [g, n, k] for experts.

GPT-2 and gpt-oss keep the transpose, and experts keep their gate and up projections in one parameter.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gemmsmith.torch.weights.base import Weight


class Arrangement(NamedTuple):
    names: tuple[str, ...]  # of the submodules that hold the pieces once the parameter is quantized or sparse
    transposed: bool = False
    interleaved: bool = False  # true if the pieces' rows alternate, and false if one follows another

    def split(self, parameter: Any) -> tuple[Any, ...]:
        """Return the pieces as views."""
        rows = parameter.mT if self.transposed else parameter
        return self.split_rows(rows, -2)

    def split_rows(self, x: Any, axis: int) -> tuple[Any, ...]:
        """Return each piece's share of a tensor that has the weight's rows along a negative `axis`."""
        if (count := len(self.names)) == 1:
            return (x,)
        if self.interleaved:
            return tuple(x.unflatten(axis, (-1, count)).unbind(axis))
        return x.chunk(count, axis)  # type: ignore[no-any-return]

    def join(self, pieces: Sequence[Any]) -> Any:
        """Return the parameter, contiguous."""
        rows = pieces[0]
        if len(pieces) > 1:
            rows = torch.stack(list(pieces), -2 if self.interleaved else -3).flatten(-3, -2)
        return (rows.mT if self.transposed else rows).contiguous()


class Arranged:
    """Weights, seen as the parameter that they replace. The methods are those of `Weight`."""

    def __init__(self, arrangement: Arrangement, weights: Sequence[Weight]) -> None:
        self.arrangement, self.weights = arrangement, weights
        *stack, rows, columns = weights[0].shape
        rows *= len(weights)
        self.shape = (*stack, columns, rows) if arrangement.transposed else (*stack, rows, columns)

    def floats(self) -> Any:
        return self.weights[0].floats()

    def dense(self) -> Any:
        return self.arrangement.join([x.dense() for x in self.weights])

    def write(self, dense: Any) -> None:
        pieces = self.arrangement.split(dense)
        if len(pieces) > 1 and not dense.is_meta and not dense.isfinite().all():
            raise ValueError("non-finite weights can't be quantized")  # said before the first piece changes
        for weight, piece in zip(self.weights, pieces, strict=True):
            weight.write(piece)

    def holding(self, dense: Any) -> Arranged:
        if tuple(dense.shape) != self.shape:
            raise ValueError(f"the layer's weight has shape {self.shape}, not {tuple(dense.shape)}")
        pieces = zip(self.weights, self.arrangement.split(dense), strict=True)
        return Arranged(self.arrangement, [weight.holding(piece) for weight, piece in pieces])

    def alias(self) -> Arranged:
        return Arranged(self.arrangement, [x.alias() for x in self.weights])

    def rebind(self, source: Arranged) -> None:
        for weight, other in zip(self.weights, source.weights, strict=True):
            weight.rebind(other)

    def shares_memory_with(self, other: Arranged) -> bool:
        return self.weights[0].shares_memory_with(other.weights[0])

    def is_like(self, other: Arranged) -> bool:
        """Return whether one can take the other's weights as they are."""
        kinds = [[type(x) for x in each.weights] for each in (self, other)]
        return kinds[0] == kinds[1] and (self.arrangement, self.shape) == (other.arrangement, other.shape)
