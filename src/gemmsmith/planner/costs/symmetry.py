"""Whether a symmetric product gains from computing one triangle and mirroring it."""

from __future__ import annotations

import math

from gemmsmith.backends.device import Device
from gemmsmith.core.view import View
from gemmsmith.planner.costs import copies

_MARGIN = 1.5  # by which the saving must beat the mirroring, since half the tiles may fill the GPU less well


def is_triangle_faster(a: View, precision: str | None, moved_bytes: int, device: Device) -> bool:
    """`moved_bytes` is the further traffic for each element of the result."""
    r, (*batch, m, k) = device.rates.contraction, a.shape
    uses_tensor_cores = a.dtype.itemsize <= 2 or precision == "tf32"
    rate = r.byte_operations_per_us / a.dtype.itemsize if uses_tensor_cores else r.f32_operations_per_us
    tile = 256 if uses_tensor_cores else 64  # the tiles on the diagonal are computed whole
    saved_us = math.prod(batch) * m * (m - tile) * k / (rate * device.multiprocessors)
    return bool(saved_us > _MARGIN * copies.copy_us(math.prod(batch) * m * m * moved_bytes, device))
