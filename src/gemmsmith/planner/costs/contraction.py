"""Rough times, to choose between copying a tensor and multiplying it where it lies."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.backends.device import Device
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.simt import portable
from gemmsmith.planner.costs import copies
from gemmsmith.planner.costs.arithmetic import norm

_CACHED_SHARE = 1 / 3  # of the L2, for an operand that stays there while others stream through it
_COPY_SLOWDOWN, _TRANSPOSE_SLOWDOWN = 1.1, 1.05


class MatrixLayout(NamedTuple):
    """How one matrix of a batch lies in memory. An operand's columns are K."""

    rows: int
    cols: int
    itemsize: int
    all_bytes: int  # of the whole batch
    is_column_major: bool
    is_contiguous: bool  # along its lines
    is_aligned: bool
    pitch: int  # elements from one line to the next

    @property
    def moved_bytes(self) -> float:
        """A short run wastes a part of the sectors at its ends."""
        length = self.rows if self.is_column_major else self.cols
        run = 1 if not self.is_contiguous else self.rows * self.cols if self.pitch == length else length
        waste = 1 + 24 / max(run * self.itemsize, 1)
        return self.all_bytes * waste * (1 if self.is_aligned else 1.3)


class Unit(NamedTuple):
    """The cores that multiply: tensor cores or plain ones."""

    device: Device
    operations_per_us: float  # of one SM
    tiles: tuple[tuple[int, int], ...]
    block_k: int
    tile_us: float
    by_tma: bool
    needs_k_major: bool = False

    def reads(self, x: MatrixLayout) -> bool:
        """Whether it can read an operand in place, at full speed."""
        if x.is_column_major and self.needs_k_major:
            return False
        return x.is_contiguous and (x.is_aligned or not self.by_tma)


_WGMMA_TILES = (
    (128, 256),
    (256, 192),
    (192, 160),
    (128, 160),
    (128, 128),
    (192, 96),
    (128, 64),
    (64, 128),
    (64, 64),
)
_FMA_TILES = (*portable.TILES, *(tile[::-1] for tile in portable.TILES))


def plain_cores(device: Device) -> Unit:
    r = device.rates.contraction
    return Unit(device, r.f32_operations_per_us, _FMA_TILES, 16, r.f32_tile, False)


def tensor_cores(itemsize: int, device: Device) -> Unit:
    r = device.rates.contraction
    rate = r.byte_operations_per_us / itemsize
    return Unit(device, rate, _WGMMA_TILES, 128 // itemsize, r.wgmma_tile, True, itemsize != 2)


def copy_us(moved_bytes: int, device: Device, *, transposes: bool = False) -> float:
    slowdown = _COPY_SLOWDOWN * (_TRANSPOSE_SLOWDOWN if transposes else 1)
    return float(copies.copy_us(moved_bytes * slowdown, device))


def reread_us(size: int, times: int, device: Device) -> float:
    """Return the time to read an operand again for each of the batches that share it."""
    is_cached = size <= _CACHED_SHARE * device.l2_bytes
    return 0 if is_cached else float(copies.moving_us(size * max(times - 1, 0), device))


def product_us(unit: Unit, batches: int, a: MatrixLayout, b: MatrixLayout, out: MatrixLayout) -> float:
    if not batches * a.rows * b.rows:
        return 0
    left, right = (b, a) if out.is_column_major else (a, b)
    least_us = min(_tiles_us(unit, left, right, *tile) for tile in unit.tiles)
    multiplying = batches * least_us / unit.device.multiprocessors
    moving = copies.moving_us(a.moved_bytes + b.moved_bytes + out.moved_bytes, unit.device)
    return float(unit.device.rates.memory.pass_launch + norm(3, multiplying, moving))


def _tiles_us(unit: Unit, a: MatrixLayout, b: MatrixLayout, block_m: int, block_n: int) -> float:
    """Return the time that one SM takes to make one matrix."""
    step_us = 2 * block_m * block_n * unit.block_k / unit.operations_per_us
    step_us *= 0.8 + 16 / block_m + 16 / block_n  # a small tile loads more for each product
    if unit.by_tma:
        step_us = max(step_us, _slow_rows_us(unit, a, block_m) + _slow_rows_us(unit, b, block_n))
    tiles = ceil_div(a.rows, block_m) * ceil_div(b.rows, block_n)
    return tiles * (ceil_div(a.cols, unit.block_k) * step_us + unit.tile_us + 1e-5 * block_m * block_n)


def _slow_rows_us(unit: Unit, x: MatrixLayout, block: int) -> float:
    """TMA's time for a step's rows that straddle two lines of the L2 or reach past an edge."""
    r, block_k = unit.device.rates.contraction, unit.block_k
    blocks, steps = ceil_div(x.rows, block), max(ceil_div(x.cols, block_k), 1)
    inside = x.rows / blocks
    straddling = inside if x.pitch * x.itemsize % 128 else 0
    if x.is_column_major:
        zeros, clipped = inside * (1 - x.cols / (steps * block_k)), block - x.rows // 64 * 64 / blocks
    else:
        zeros, clipped = block - inside, inside / steps if x.cols % block_k else 0
    return float(r.straddling_row * straddling + r.zero_row * zeros + r.clipped_row * clipped)
