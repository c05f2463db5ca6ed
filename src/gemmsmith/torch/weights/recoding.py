"""Storing a changed weight in a Codebook that already holds the old one."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import pad

from gemmsmith.api.codebook import Codebook
from gemmsmith.api.quantizing import quantize
from gemmsmith.torch.weights.rounding import is_much_closer, keeping_the_update, rounded


def requantize(old: Codebook, weight: Any) -> Codebook:
    """Return a Codebook with the bits and groups of `old` that holds `weight`."""
    group = old.group if old.group < old.shape[1] else None
    before, target = old.dequantize().float(), weight.float()
    rescaled = quantize(weight, old.bits, group=group, table=old.table)  # which refuses NaN and infinity
    grid = _Grid(old, before, target)
    scales = grid.best_scales(old.scales, grid.least_squares_scales(), rescaled.scales)
    best = grid.encode(scales, 0.5)
    # The table may be the user's choice, so it is replaced only if a new one fits much better.
    if is_much_closer(refitted := quantize(weight, old.bits, group=group), best, target):
        return refitted
    return keeping_the_update(best, lambda x: grid.encode(scales, x), grid.target.shape, before, target)  # type: ignore[no-any-return]


def unpack(codes: Any, bits: int) -> Any:
    """Return a byte for each code."""
    return (codes[..., None] >> _shifts(bits, codes.device) & 2**bits - 1).flatten(1)


def _pack(codes: Any, bits: int) -> Any:
    per_byte = 8 // bits
    fields = pad(codes, (0, -codes.shape[1] % per_byte)).unflatten(1, (-1, per_byte))
    return (fields << _shifts(bits, codes.device)).sum(2, dtype=torch.uint8)


def _shifts(bits: int, device: Any) -> Any:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)


class _Grid:
    """Rounds to the old table. Its tensors are [rows, groups, group], padded with zeros."""

    def __init__(self, old: Codebook, before: Any, target: Any) -> None:
        self.old, self.table = old, old.table.float()
        self.before, self.target = self._grouped(before), self._grouped(target)
        self.inside = self._grouped(torch.ones_like(target[:1]))
        self.old_codes = self._grouped(unpack(old.codes, old.bits)[:, : old.shape[1]])

    def least_squares_scales(self) -> Any:
        """Return the best scales for the old codes, which are exact for a weight that was only scaled."""
        entries = self.table[self.old_codes.int()] * self.inside
        scales = (entries * self.target).sum(2) / entries.square().sum(2)
        return scales.to(self.old.dtype).nan_to_num()

    def best_scales(self, *candidates: Any) -> Any:
        """Choose each group's scale. The first candidate wins ties."""
        errors = []
        for scales in candidates:
            decoded = (self.table[self._codes(scales, 0.5).int()] * scales[..., None]).to(self.old.dtype)
            errors.append(((decoded - self.target) * self.inside).norm(dim=2).nan_to_num(torch.inf))
        return torch.stack(candidates).gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]

    def encode(self, scales: Any, thresholds: Any) -> Codebook:
        old = self.old
        codes = _pack(self._codes(scales, thresholds).flatten(1)[:, : old.shape[1]], old.bits)
        return Codebook(codes, old.table, scales, shape=old.shape, bits=old.bits, group=old.group)

    def _codes(self, scales: Any, thresholds: Any) -> Any:
        divisors = scales.float()[..., None]
        is_rising = (self.target > self.before) == (divisors > 0)
        codes = rounded((self.target / divisors).nan_to_num(), self.table, is_rising, thresholds)
        is_unchanged = (self.target == self.before) & (scales == self.old.scales)[..., None]
        return torch.where(is_unchanged, self.old_codes, codes)

    def _grouped(self, x: Any) -> Any:
        group = min(self.old.group, x.shape[1])
        return pad(x, (0, -x.shape[1] % group)).unflatten(1, (-1, group))
