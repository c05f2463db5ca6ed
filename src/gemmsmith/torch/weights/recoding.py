"""Storing a changed weight in a Codebook that already holds the old one."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import pad

from gemmsmith.api.codebook import Codebook
from gemmsmith.api.quantizing import quantize
from gemmsmith.torch.weights.repacking import Grid
from gemmsmith.torch.weights.rounding import is_much_closer, keeping_the_update


def requantize(old: Codebook, weight: Any) -> Codebook:
    """Return a Codebook with the bits and groups of `old` that holds `weight`."""
    (_, columns), before, target = old.shape, old.dequantize().float(), weight.float()
    group = old.group if old.group < columns else None
    rescaled = quantize(weight, old.bits, group=group, table=old.table)  # which refuses NaN and infinity
    arrays = {
        "codes": unpack(old.codes, old.bits)[:, :columns],
        "scales": old.scales,
        "table": old.table.float(),
    }
    grid = Grid({"format": "codebook", "block": (1, old.group), **arrays}, before, target)
    chosen = grid.best_scales(grid.old, (rescaled.scales, None))

    def encode(thresholds: Any) -> Codebook:
        codes = _pack(grid.codes(chosen, thresholds), old.bits)
        return Codebook(codes, old.table, chosen["scales"], shape=old.shape, bits=old.bits, group=old.group)

    # The table may be the user's choice, so it is replaced only if a new one fits much better.
    if is_much_closer(refitted := quantize(weight, old.bits, group=group), best := encode(0.5), target):
        return refitted
    return keeping_the_update(best, encode, grid.target.shape, before, target)  # type: ignore[no-any-return]


def unpack(codes: Any, bits: int) -> Any:
    """Return a byte for each code."""
    return (codes[..., None] >> _shifts(bits, codes.device) & 2**bits - 1).flatten(1)


def _pack(codes: Any, bits: int) -> Any:
    per_byte = 8 // bits
    fields = pad(codes, (0, -codes.shape[1] % per_byte)).unflatten(1, (-1, per_byte))
    return (fields << _shifts(bits, codes.device)).sum(2, dtype=torch.uint8)


def _shifts(bits: int, device: Any) -> Any:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)
