"""How long Hopper's grouped kernel will take. The offsets are unknown, so this prices typical groups."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmsmith.backends.device import Device
from gemmsmith.core.problem import Problem
from gemmsmith.kernels.sm90.schedulers.grouped import grain_of, mma_widths
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.planner.costs import coded
from gemmsmith.planner.costs.arithmetic import ceil_div, norm, round_up

_SAMPLES = 16  # sizes of group
_SHAPE = 2  # of the sizes' Weibull distribution, whose deviation is then half its mean


def typical_sizes(tokens: Any, groups: int) -> tuple[Any, Any]:
    """Return how many groups have each size, and the sizes. Those have a column for each number of tokens."""
    if groups == 1:
        return 1, tokens[None]
    used = groups * (1 - (1 - 1 / groups) ** tokens)  # as if each token chose at random
    shares = (-np.log(1 - (np.arange(_SAMPLES) + 0.5) / _SAMPLES)) ** (1 / _SHAPE)
    scale = tokens / used * _SAMPLES / shares.sum()
    return used / _SAMPLES, np.clip(np.round(shares[:, None] * scale), 1, tokens)


def microseconds(t: Tiling, problem: Problem, ms: Any, groups: int, device: Device) -> Any:
    """`ms` replace the problem's M."""
    r = device.rates.grouped
    room = device.clusters[t.multicast_size - 1]
    across, rows = ceil_div(problem.n, t.block_m * t.cluster_m), t.a_count * t.block_m
    steps = t.k_tiles(problem) * t.layers  # of 128 bytes of each token
    latency = r.load_latency + r.multicast_latency * (t.multicast_size > 1)
    count, sizes = typical_sizes(ms, groups)
    pieces = ceil_div(sizes, t.block_n * t.cluster_n)
    width, own = round_up(sizes, grain_of(t) * t.cluster_n) / (pieces * t.cluster_n), count * pieces * across
    step = np.maximum(r.mma * rows * width, r.operand_row * rows / 64 * (64 + width))
    if t.codes:
        step = rows * t.types.block_k * coded.weight_us(t.codes, np.maximum(width, mma_widths(t)[0]), device)
    step = r.step + np.maximum(step, latency / (t.stages * t.layers))
    size = t.types.a.itemsize
    weight_bytes = t.codes.bits / 8 if t.codes else size
    # The builtin adds the rows in order, so a column's sum doesn't depend on how many columns there are.
    tiles, multiplying = sum(own), sum(own * (steps * step + r.tile) / room)
    fetched = sum(own * steps * (rows * t.cluster_m * (weight_bytes / size) + width * t.cluster_n))
    weights = t.a_count * count * len(sizes) * problem.k * problem.n
    moved = weight_bytes * weights + ms * (size * problem.k + 2 * problem.n)
    reading = 1e6 * moved / (r.efficiency_factor * device.memory_bytes_per_s)
    busy = norm(4, multiplying, fetched * r.l2_row, reading)
    idle = np.maximum(room / tiles - 1, room / tiles / 2)  # for part of a tile, at the end
    return r.launch + r.multicast * (t.multicast_size > 1) + busy + idle * multiplying
