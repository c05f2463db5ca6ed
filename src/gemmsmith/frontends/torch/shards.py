"""Describe how a product is sharded over a mesh, and convert between DTensors and this rank's shards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

K = -1
# For each axis of a tensor: the result's axis that it runs along, or K, or None where it is broadcast.
Axes: TypeAlias = tuple[int | None, ...]


def axes_of(x: Any, of_owner: Sequence[int | None]) -> Axes:
    """Return the axes of a tensor that broadcasts against one with those axes."""
    last = of_owner[len(of_owner) - x.ndim :]
    return tuple(None if size == 1 else axis for size, axis in zip(x.shape, last, strict=True))


def sharded_axis(x: Any, axes: Axes, mesh_dim: int) -> int | None:
    placement = x.placements[mesh_dim] if isinstance(x, DTensor) else None
    return axes[placement.dim] if placement is not None and type(placement) is Shard else None


class _Joined(torch.autograd.Function):  # type: ignore[misc]
    """Like `from_local`, but each Partial term gets the whole gradient, in every version of PyTorch."""

    @staticmethod
    def forward(ctx: Any, local: Any, mesh: Any, placements: Any, shape: Any) -> Any:
        ctx.placements = [Replicate() if x.is_partial() else x for x in placements]
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(
            local.contiguous(), mesh, placements, shape=torch.Size(shape), stride=strides
        )

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient.redistribute(placements=ctx.placements).to_local(), None, None, None


@dataclass(frozen=True)
class Division:
    mesh: Any
    cuts: Axes  # for each dimension of the mesh, the axis that it divides
    sizes: Mapping[int, int]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes[axis] for axis in range(len(self.sizes) - 1))

    @property
    def placements(self) -> tuple[Any, ...]:
        """Return the result's placements."""
        return tuple(Replicate() if x is None else Partial() if x == K else Shard(x) for x in self.cuts)

    @property
    def summed(self) -> Division:
        return replace(self, cuts=tuple(None if x == K else x for x in self.cuts))

    def reduced(self, axis: int, *, keepdims: bool) -> Division:
        """Return the division of a result that is reduced along an axis, which must not be cut."""
        if keepdims:
            return replace(self, sizes={**self.sizes, axis: 1})
        cuts = tuple(x - 1 if x is not None and x > axis else x for x in self.cuts)
        return replace(self, cuts=cuts, sizes={i - (i > axis): x for i, x in self.sizes.items() if i != axis})

    def start(self, axis: int | None) -> int:
        """Return where this rank's part starts, as `torch.chunk` cuts."""
        if axis is None:
            return 0
        start, size = 0, self.sizes[axis]
        for cut, count, place in zip(self.cuts, self.mesh.shape, self.mesh.get_coordinate(), strict=True):
            if cut == axis:
                chunk = -(-size // count)
                skipped = min(size, chunk * place)
                start, size = start + skipped, min(chunk, size - skipped)
        return start

    def part_of(self, x: Any, axes: Axes) -> Any:
        """Return this rank's shard of `x`. A plain tensor counts as replicated.

        The gradient has the placements of `x`, but is never Partial.
        """
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self.mesh, [Replicate()] * self.mesh.ndim)
        wanted = tuple(
            Shard(axes.index(c)) if c is not None and c in axes else Replicate() for c in self.cuts
        )
        if any(placement.is_partial() for placement in x.placements):
            x = x.redistribute(placements=wanted)
        if x.placements != wanted or (x.requires_grad and torch.is_grad_enabled()):
            x = x.redistribute(placements=wanted)  # whose backward pass adds up the ranks' shares
        # Ranks that do different work with the same values each find a share of their gradient.
        shares = [x if c is None or c in axes else Partial() for c, x in zip(self.cuts, wanted, strict=True)]
        return x.to_local(grad_placements=shares)

    def joined(self, local: Any) -> Any:
        return _Joined.apply(local, self.mesh, self.placements, self.shape)

    def total(self, local: Any, *, in_order: bool) -> Any:
        """Return this rank's shard of the sum over the shards of K.

        An all-reduce's order depends on an element's position, so `in_order` gathers the terms and adds them
        in rank order.
        """
        if not in_order:
            return self.joined(local).redistribute(placements=self.summed.placements).to_local()
        count = 1
        for cut, size in zip(self.cuts, self.mesh.shape, strict=True):
            count *= size if cut == K else 1
        stacked = [Replicate() if x is None else Shard(0 if x == K else x + 1) for x in self.cuts]
        gathered = [Replicate() if x == Shard(0) else x for x in stacked]
        stack = _Joined.apply(local[None], self.mesh, stacked, (count, *self.shape))
        first, *others = stack.redistribute(placements=gathered).to_local().unbind()
        return sum(others, first)
