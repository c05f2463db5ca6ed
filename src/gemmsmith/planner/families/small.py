"""The kernel for many small matrices, and for a tall matrix times a small one, on every GPU."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

from gemmsmith.backends.device import RESERVED_SHARED_BYTES, Device
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.kernels import ceil_div, round_up
from gemmsmith.kernels.simt.small import PADDING_BYTES, Run, Small, copied_bytes
from gemmsmith.kernels.simt.thin import Sharing, stand_in
from gemmsmith.kernels.simt.thread_tile import ThreadTile, widest_vector
from gemmsmith.planner.choice import NO_PINS, Choice, reason_for, updated, with_pinned_tile
from gemmsmith.planner.costs import small as costs
from gemmsmith.planner.costs.thread_tile import loads_of, sum_registers
from gemmsmith.planner.families import thin
from gemmsmith.planner.launches import Launches

KERNELS: tuple[str, ...] = ("small",)
fusion = thin.fusion

# A thread's tile, and the threads of a block.
TILES = {(1, 1): 256, (4, 1): 256, (1, 4): 256, (2, 2): 256, (3, 3): 256, (4, 4): 256, (8, 4): 128}
_MOST_SUM_REGISTERS, _LOADED_REGISTERS = 64, 48
_SHARED_ELEMENTS, _MOST_SHARED_BYTES = 8192, 60 * 1024
# With a B of so few elements, a block has 128 threads. An SM then holds more, and some are always loading.
_TINY_ELEMENTS = 256
_FEWEST_ROWS = 1024  # in all the matrices together


class Way(NamedTuple):
    time_us: float
    params: Params
    kernel: Small
    run: Run
    work: costs.Work


def may_win(problem: Problem, device: Device) -> bool:
    return problem.n * problem.k < _SHARED_ELEMENTS and problem.a.batches * problem.m >= _FEWEST_ROWS


def refusal(problem: Problem, device: Device) -> str | None:
    if reason := thin.refusal(problem, device):
        return reason
    if len(problem.a.shape) > 3 or min(*problem.a.strides, *problem.b.strides) < 0:
        return "takes matrices that are evenly spaced, and no negative strides"
    if not problem.reads_through and not any(_fitted(problem, *tile, device) for tile in TILES):
        return "takes matrices that fit in shared memory, with the gaps between their rows"
    return None


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
    ways = priced(problem, device, pins)
    time_us, params, kernel, run, _ = ways[0]
    launch, in_order = kernel.launch(problem, run), partial(stand_in, problem, Sharing(problem.k), 1)
    launches.add(launch, "the product and its epilogue", in_order)
    return Choice(params, launch, partial(reason_for, [x[:2] for x in ways]), problem, time_us)


def priced(problem: Problem, device: Device, pins: Params) -> list[Way]:
    """Return every way to run the product, the fastest first."""
    ones = dict.fromkeys(("stages", "split", "cluster_m", "cluster_n", "cluster_k", "lanes"), 1)
    if pins.swap or any(ones.get(name, x) != x for name, x in pins.pinned().items()):
        raise ValueError("params: the small kernel takes only block_m and block_n. Pin nothing else.")
    ways = []
    for height, width in TILES:
        if found := _fitted(problem, height, width, device):
            kernel, tile, run = found
            params = updated(NO_PINS, kernel="small", block_m=height, block_n=width)
            work = costs.count(kernel, tile, run, problem, device)
            ways.append(Way(costs.microseconds(work, device.rates.small), params, kernel, run, work))
    return sorted(with_pinned_tile("small", ways, pins, lambda x: x.params), key=lambda x: x.time_us)


def _fitted(
    problem: Problem, height: int, width: int, device: Device
) -> tuple[Small, ThreadTile, Run] | None:
    step_k = math.gcd(problem.k, max(widest_vector(problem.a), widest_vector(problem.b.transposed())))
    threads = 128 if problem.n * problem.k <= _TINY_ELEMENTS else TILES[height, width]
    tile = ThreadTile.of(problem, height, width, step_k)
    while sum(x.registers for x in loads_of(tile)) > _LOADED_REGISTERS and tile.step_k > 1:
        tile = ThreadTile.of(problem, height, width, tile.step_k // 2)
    accumulators = sum_registers(tile)
    room = _SHARED_ELEMENTS * problem.a.dtype.itemsize * threads // TILES[height, width]
    room = max(min(room, _MOST_SHARED_BYTES), 4 * accumulators * threads)
    run = _run(problem, height, threads // ceil_div(problem.n, width), room, device)
    if not run or accumulators > _MOST_SUM_REGISTERS or room + PADDING_BYTES > device.shared_bytes:
        return None
    registers = round_up(max(48, accumulators + sum(x.registers for x in loads_of(tile)) + 32), 8)
    by_memory = device.shared_bytes_per_multiprocessor // (room + PADDING_BYTES + RESERVED_SHARED_BYTES)
    blocks = max(1, min(by_memory, 2**16 // (registers * threads)))
    return Small(height, width, tile.step_k, threads, room + PADDING_BYTES, blocks), tile, run


def _run(problem: Problem, height: int, bands: int, room: int, device: Device) -> Run | None:
    """Return the most that a block can take, with threads for `bands` rows of tiles and `room` bytes."""
    m, a, b = problem.m, problem.a, problem.b
    if ceil_div(m, height) <= bands and (spare := room - sum(copied_bytes(problem, Run(1, m)))) >= 0:
        each = a.strides[0] * a.dtype.itemsize + b.strides[0] * b.dtype.itemsize
        share = ceil_div(a.batches, device.multiprocessors)
        count = min(bands // ceil_div(m, height), 1 + spare // max(each, 1), round_up(share, 8))
        return Run(count if count < 16 else count - count % 8, m)  # a multiple of 8 aligns the stores
    spare = room - sum(copied_bytes(problem, Run(1, 1)))
    rows = min(bands * height, 1 + spare // max(a.strides[1] * a.dtype.itemsize, 1)) // 8 * 8
    return Run(1, round_up(ceil_div(m, ceil_div(m, rows)), 8)) if 0 < rows < m else None
