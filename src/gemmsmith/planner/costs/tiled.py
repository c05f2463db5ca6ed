"""How long a kernel that gives each block one tile will take."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gemmsmith.backends.device import Device
from gemmsmith.core.problem import Problem
from gemmsmith.lang import F64, DType
from gemmsmith.planner.costs import copies
from gemmsmith.planner.costs.arithmetic import ceil_div, norm
from gemmsmith.planner.products import bytes_at


class Traits(NamedTuple):
    """Each is a column, with a row for each way to run the product. The last five are a TiledKernel's."""

    parts: Any
    span: Any  # of K, for each block
    height: Any  # of a tile, along M even if the kernel swaps the operands
    width: Any
    is_column_major: Any  # whether the result does, as the kernel sees it
    block_k: Any
    stages: Any
    blocks_per_multiprocessor: Any
    operations_per_us: Any
    lone_slowdown: Any


def mma_operations_per_us(block_m: int, block_n: int, dtype: DType, device: Device) -> float:
    """Return one SM's rate in the mma kernel."""
    r, loads = device.rates.tiled, 1 / block_m + 1 / block_n  # for each multiply-add
    if dtype == F64:
        return float(r.f64_operations_per_us / (1 + 6 * loads))
    return float(r.f16_operations_per_us * 2 / dtype.itemsize / (1 + 32 * loads))


def microseconds(x: Traits, problem: Problem, ms: Any, device: Device) -> Any:
    """`ms` replace the problem's M."""
    r, byte_us = device.rates.tiled, copies.moving_us(1, device)
    blocks = x.parts * problem.a.batches * ceil_div(ms, x.height) * ceil_div(problem.n, x.width)
    tiles, steps = ceil_div(blocks, device.multiprocessors), ceil_div(x.span, x.block_k)
    rounds = ceil_div(tiles, x.blocks_per_multiprocessor)
    multiplying = np.maximum(tiles, x.lone_slowdown) * steps * 2 * x.height * x.width * x.block_k
    waiting = rounds * steps * r.step_latency / (x.stages - 1)
    reading = (bytes_at([problem.a], ms) + problem.b.distinct_bytes) * byte_us
    storing = (
        bytes_at([problem.result.out], ms) * byte_us * (1 + 3 * x.is_column_major)
    )  # which wastes sectors
    main_loop = norm(3, multiplying / x.operations_per_us, waiting, reading)
    return main_loop + rounds * r.tile + storing + copies.adding_us(problem, x.parts, ms, device)
