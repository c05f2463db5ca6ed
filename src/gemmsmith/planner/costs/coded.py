"""How long a Hopper kernel that decodes its weights will take."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmsmith.backends.device import Device
from gemmsmith.core.problem import Problem
from gemmsmith.kernels.operands.lookup import Codes
from gemmsmith.planner.costs import copies
from gemmsmith.planner.costs.arithmetic import ceil_div, norm
from gemmsmith.planner.costs.work import Sizes, Traits, tiles_of


def weight_us(codes: Codes, columns: Any, device: Device) -> Any:
    """Return an SM's time to decode one weight and multiply it by that many columns."""
    r = device.rates.coded
    return np.maximum(r.decoding[codes.name] + columns * r.reading, columns * r.multiplying)


def microseconds(x: Traits, parts: Any, sizes: Sizes, codes: Codes, problem: Problem, device: Device) -> Any:
    r = device.rates.coded
    tiles = ceil_div(tiles_of(x, sizes.m, sizes.n, problem)[2] * parts, x.room)
    weights = tiles * x.block_m * x.block_k * ceil_div(problem.k, x.block_k * x.split * parts)
    outs = problem.result.outs
    first_out_bytes = sizes.out_bytes * outs[0].dtype.itemsize / sum(y.dtype.itemsize for y in outs)
    moved = sizes.m * problem.k * codes.bits / 8 + sizes.b_bytes / len(problem.bs) + first_out_bytes
    memory = copies.moving_us(moved, device)
    each = weight_us(codes, x.block_n, device)
    rounds = ceil_div(tiles, x.resident)
    ends = rounds * (r.tile + r.store * x.block_m * x.block_n + r.split * (x.split > 1))
    ends += r.start * (rounds - 1) * x.is_split_k  # each of its tiles is a block
    ends += r.multicast * (x.cluster_m > 1) + r.reduction * x.is_split_k
    each = each * (1 + r.unshared_factor * (x.cluster_m == 1))
    adding = copies.adding_us(problem, parts, sizes.m * sizes.n / problem.n, device)
    return r.start + norm(6, weights * each, memory) + ends + adding
