"""How long a kernel will take, from a model of the hardware."""

from __future__ import annotations

from gemmsmith.backends.device import Device
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.persistent import Persistent
from gemmsmith.kernels.split_k import SplitK


def microseconds(kernel: Persistent | SplitK, m: int, n: int, k: int, batches: int, device: Device) -> float:
    t = kernel.tiling
    split = kernel.split if isinstance(kernel, SplitK) else 1
    tiles = batches * ceil_div(m, t.block_m * t.cluster_m) * ceil_div(n, t.block_n * t.cluster_n)
    waves = ceil_div(tiles, device.clusters[kernel.cluster - 1])
    step = max(t.block_m * t.block_n * 128 / 6.2e6, t.stage_bytes / 110e3)
    return 2 + waves * (ceil_div(k, 64 * split) * step + t.block_m * t.block_n / 3e4)
