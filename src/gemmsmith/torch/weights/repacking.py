"""Storing a changed matrix in the format of a QuantizedWeight that holds the old one."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import pad

from gemmsmith.api.quantized_weight import QuantizedWeight
from gemmsmith.formats.quantization import BITS, E2M1, NESTED_BLOCK
from gemmsmith.torch.weights.rounding import is_much_closer, keeping_the_update, rounded

_LARGEST_E4M3 = 448.0

Arguments = dict[str, Any]  # of QuantizedWeight


def requantize(old: QuantizedWeight, weight: Any) -> QuantizedWeight:
    """Return a matrix with arrays like those of `old` that holds `weight`."""
    before = old.dequantize(torch.float32)
    target = torch.where(weight == before.to(weight.dtype), before, weight.float())
    grid = Grid(old.unpacked(), before, target)
    chosen = grid.best_scales(grid.old, grid.spanning())
    best = grid.encode(chosen, 0.5)
    if (shared := _with_new_factors(grid.old, grid.wanted_scales())) is not None:
        other = grid.best_scales(shared, grid.spanning())
        if is_much_closer(refitted := grid.encode(other, 0.5), best, target):
            chosen, best = other, refitted
    return keeping_the_update(best, lambda x: grid.encode(chosen, x), grid.target.shape, before, target)  # type: ignore[no-any-return]


class Grid:
    """Rounds to the format's values. Its tensors are [blocks down, blocks across, block], zero-padded."""

    def __init__(self, old: Arguments, before: Any, target: Any) -> None:
        self.old, self.shape = old, target.shape
        self.block = [min(*sizes) for sizes in zip(old["block"], self.shape, strict=True)]
        self.before, self.target, self.old_codes = map(self._blocked, (before, target, old["codes"]))
        self.inside = self._blocked(torch.ones_like(target))
        self.is_changed = (self.before != self.target).any(2)
        self.table, self.old_scales = _values(old, target.device), _floats(old)

    def wanted_scales(self) -> Any:
        return torch.where(self.is_changed, self.spanning()[0], self.old_scales)

    def best_scales(self, shared: Arguments, fitted: tuple[Any, Any]) -> Arguments:
        """Return `shared` with each block's best scale and zero point, such as the old or the `fitted`."""
        zeros = self.old.get("zero_points")
        entries = self._entries(self.old_codes, zeros) * self.inside
        least_squares = ((entries * self.target).sum(2) / entries.square().sum(2)).nan_to_num()
        kept = self.old if shared is self.old else _with_scales(shared, self.old_scales, zeros)
        candidates = kept, _with_scales(shared, least_squares, zeros), _with_scales(shared, *fitted)
        errors = []
        for x in candidates:
            decoded = self._entries(self._codes(x, 0.5), x.get("zero_points")) * _floats(x)[..., None]
            errors.append(((decoded - self.target) * self.inside).norm(dim=2).nan_to_num(torch.inf))
        choice = (torch.stack(errors).argmin(0) * (self.is_changed | (shared is not self.old)))[None]
        names = [name for name in ("scales", "zero_points") if name in self.old]
        return shared | {x: torch.stack([y[x] for y in candidates]).gather(0, choice)[0] for x in names}

    def codes(self, chosen: Arguments, thresholds: Any) -> Any:
        """Return a byte for each element of the matrix."""
        codes = self._codes(chosen, thresholds).unflatten(2, self.block).transpose(1, 2)
        codes = codes.flatten(2).flatten(0, 1)[: self.shape[0], : self.shape[1]]
        return codes[:, chosen["order"].argsort()] if "order" in chosen else codes

    def encode(self, chosen: Arguments, thresholds: Any) -> QuantizedWeight:
        arguments: Arguments = chosen | {"codes": self.codes(chosen, thresholds), "dtype": "float32"}
        return QuantizedWeight(**arguments)

    def spanning(self) -> tuple[Any, Any]:
        """Return the least scales that clip nothing, and their zero points."""
        low, high = self.target.amin(2).clamp(max=0), self.target.amax(2).clamp(min=0)
        if "zero_points" not in self.old:
            return torch.maximum(high / self.table.max(), low / self.table.min()).nan_to_num(0, 0, 0), None
        scales = (high - low) / (len(self.table) - 1)
        return scales, (-low / scales).nan_to_num().round().clamp(0, len(self.table) - 1).to(torch.uint8)

    def _entries(self, codes: Any, zeros: Any) -> Any:
        entries = self.table[codes.int()]
        return entries if zeros is None else entries - self.table[zeros.int()][..., None]

    def _codes(self, chosen: Arguments, thresholds: Any) -> Any:
        scales, zeros = _floats(chosen), chosen.get("zero_points")
        x, is_kept = (self.target / scales[..., None]).nan_to_num(), scales == self.old_scales
        if zeros is not None:
            x, is_kept = x + self.table[zeros.int()][..., None], is_kept & (zeros == self.old["zero_points"])
        codes = rounded(x, self.table, (self.target > self.before) == (scales[..., None] > 0), thresholds)
        if self.old["format"] == "fp8":
            codes = torch.where(codes & 127 == 127, codes & 128, codes)  # see `_e4m3`
        return torch.where((self.target == self.before) & is_kept[..., None], self.old_codes, codes)

    def _blocked(self, x: Any) -> Any:
        (rows, columns), x = self.block, x[:, self.old["order"]] if "order" in self.old else x
        x = pad(x, (0, -x.shape[1] % columns, 0, -x.shape[0] % rows))
        return x.unflatten(0, (-1, rows)).unflatten(2, (-1, columns)).transpose(1, 2).flatten(2)


def _e4m3(device: Any) -> Any:
    """Return each byte's value, with zero in place of NaN."""
    return torch.arange(256, device=device).byte().view(torch.float8_e4m3fn).float().nan_to_num()


def _values(weight: Arguments, device: Any) -> Any:
    """Return each code's value."""
    format = weight["format"]
    if format in ("int4", "int8"):
        return torch.arange(2 ** BITS[format], device=device).float() - 2 ** (BITS[format] - 1)
    if format == "fp8":
        return _e4m3(device)
    return weight["table"] if "table" in weight else torch.tensor(E2M1, device=device)


def _scale_levels(weight: Arguments) -> tuple[Any, Any, Any]:
    """For scales that are bytes, return what makes each a float: `levels[byte] * factor + offset`."""
    scales = weight["scales"]
    if weight["format"] == "mxfp4":
        return torch.exp2(torch.arange(255.0, device=scales.device) - 127), 1.0, 0.0
    if weight["format"] == "nvfp4":
        return _e4m3(scales.device), weight.get("tensor_scale", 1.0) / weight.get("tensor_divisor", 1.0), 0.0
    levels, outer, offset = weight["nested"]
    return levels, outer.repeat_interleave(NESTED_BLOCK)[: scales.numel()].view(scales.shape), offset


def _floats(weight: Arguments) -> Any:
    if weight["scales"].is_floating_point():
        return weight["scales"].float()
    levels, factor, offset = _scale_levels(weight)
    return levels[weight["scales"].int()] * factor + offset


def _with_scales(weight: Arguments, floats: Any, zeros: Any) -> Arguments:
    """Return the weight with the nearest scales that it can store. A power of two is rounded up."""
    dtype = weight["scales"].dtype
    if dtype.is_floating_point:
        scales = floats.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    else:
        levels, factor, offset = _scale_levels(weight)
        x, is_rising = (
            ((floats.abs() - offset) / factor).nan_to_num(),
            torch.ones_like(floats, dtype=torch.bool),
        )
        levels = levels[:127] if weight["format"] == "nvfp4" else levels  # the positive ones
        scales = rounded(x, levels, is_rising, 1e-4 if weight["format"] == "mxfp4" else 0.5)
    return weight | {"scales": scales} | ({} if zeros is None else {"zero_points": zeros})


def _with_new_factors(weight: Arguments, scales: Any) -> Arguments | None:
    """Return the weight with the factors of its 8-bit scales fitted to these, or None if it has none."""
    scales = scales.abs()
    largest = (scales.max() / _LARGEST_E4M3).clamp(min=2.0**-120).view(1)
    if "tensor_scale" in weight:
        return weight | {"tensor_scale": largest}
    if "tensor_divisor" in weight:
        return weight | {"tensor_divisor": 1 / largest}
    if "nested" not in weight:
        return None
    offset = scales.mean().view(1)
    rest = pad((scales - offset).flatten(), (0, -scales.numel() % NESTED_BLOCK))
    return weight | {"nested": (weight["nested"][0], rest.view(-1, NESTED_BLOCK).abs().amax(1), offset)}
