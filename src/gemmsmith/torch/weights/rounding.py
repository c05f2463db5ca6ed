"""Rounding a changed weight to the values that its format has.

Quantizing it afresh would move the elements that didn't change. It would also round a small update away:
a fine-tune usually moves each weight by a fraction of a 4-bit step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

_TOLERATED_LOSS = 0.1  # the share of an update that rounding to nearest may drop
_SEED = 0x5EED  # not one that a user may have drawn the weights with
_WORTH_REFITTING = 0.7  # what all the elements share is replaced only if that leaves this share of the error


def is_much_closer(refitted: Any, kept: Any, target: Any) -> bool:
    errors = [torch.dist(q.dequantize().float(), target) for q in (refitted, kept)]
    return bool(errors[0] < _WORTH_REFITTING * errors[1])


def keeping_the_update(
    nearest: Any, encode: Callable[[Any], Any], shape: Sequence[int], before: Any, target: Any
) -> Any:
    """Return `nearest`, unless it drops much of the update and `encode(thresholds)` drops less."""
    update = target - before

    def loss(q: Any) -> float:
        return abs(float(((target - q.dequantize()) * update).sum() / update.square().sum()))

    if not loss(nearest) > _TOLERATED_LOSS:
        return nearest
    # Stochastic rounding keeps the update on average. The thresholds are the same each time, so subtracting
    # the update again restores most elements.
    thresholds = torch.rand(shape, generator=torch.Generator().manual_seed(_SEED), device="cpu")
    return min(nearest, encode(thresholds.to(target.device)), key=loss)


def rounded(x: Any, table: Any, is_rising: Any, thresholds: Any) -> Any:
    """Round `x` to entries of the table, and return their codes.

    An element moves to the next entry in its direction of change once it has covered the fraction
    `thresholds` of the gap.
    """
    entries, order = table.sort(stable=True)
    above = torch.searchsorted(entries, x.contiguous(), out_int32=True).clamp_(1, len(entries) - 1)
    fraction = (x - entries[above - 1]) / entries.diff()[above - 1]
    takes_above = fraction > torch.where(is_rising, thresholds, 1 - thresholds)
    return order.to(torch.uint8)[above - 1 + takes_above]
