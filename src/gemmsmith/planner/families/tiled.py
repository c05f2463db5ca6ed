"""Add a kernel that gives each block one tile, and where K is split, the kernel that adds the parts."""

from __future__ import annotations

from functools import partial

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Launch
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.planner import tiled
from gemmsmith.planner.choice import Choice, square_group, updated
from gemmsmith.planner.families import partial_sums
from gemmsmith.planner.launches import Launches


def add(
    name: str, menu: tiled.Menu, launches: Launches, problem: Problem, device: Device, pins: Params
) -> Choice:
    prices = tiled.prices_of(name, menu, problem, device, pins)
    time_us, params, kernel, span = prices.table[problem.m]
    at_once = device.multiprocessors * kernel.blocks_per_multiprocessor
    group = pins.group or square_group(at_once, kernel.block_m, kernel.block_n)

    def launch_of(oriented: Problem) -> Launch:
        launch = kernel.launch(oriented, span, group)
        return partial_sums.spread_evenly(launch, kernel.resident_blocks, time_us, device)

    def stand_in(oriented: Problem) -> Launch:
        other, swap = prices.stand_in_for(kernel)
        return other.launch(oriented if swap == params.swap else oriented.transposed(), span, group)

    oriented = problem.transposed() if params.swap else problem
    launch = partial_sums.add(launches, oriented, params.split or 1, launch_of, stand_in, kernel.warp_layout)
    launches.kinds[prices] = prices.kind_at
    return Choice(updated(params, group=group), launch, partial(prices.reason, problem.m), problem, time_us)
