"""The kernel that takes every problem on every GPU."""

from __future__ import annotations

import numpy as np

from gemmsmith.backends.device import Device
from gemmsmith.core.operators import PLUS_TIMES, working_dtype
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.core.semirings import has_indices
from gemmsmith.kernels.simt.portable import TILES, Portable
from gemmsmith.lang import U64
from gemmsmith.planner.choice import Choice, with_pinned_tile
from gemmsmith.planner.costs import packing
from gemmsmith.planner.costs.tiled import portable_operations_per_us
from gemmsmith.planner.families import tiled
from gemmsmith.planner.launches import NO_FUSION, Fusion, Launches

KERNELS: tuple[str, ...] = ("portable",)


def refusal(problem: Problem, device: Device) -> str | None:
    return None


def fusion(problem: Problem, device: Device, pins: Params) -> Fusion:
    if not problem.reads_through or has_indices(problem.operator):  # the search for them reads by strides
        return NO_FUSION
    fuses = not (packing.is_faster(problem, device) if pins.pack is None else pins.pack)
    return Fusion(fuses, fuses)


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
    return tiled.add("portable", menu, launches, problem, device, pins)


def menu(problem: Problem, device: Device, pins: Params) -> list[Portable]:
    if pins.stages not in (None, 2):
        raise ValueError(f"params: the portable kernel has 2 stages, not {pins.stages}")
    dtype, is_nvidia = working_dtype(problem.sum_dtype), device.architecture.startswith("sm_")
    rates = [portable_operations_per_us(*tile, problem, device.rates.tiled) for tile in TILES]
    kernels = [
        Portable(dtype, *tile, problem.operator, may_fetch_early=is_nvidia, operations_per_us=rate)
        for tile, rate in zip(TILES, rates, strict=True)
    ]
    kernels = [x for x in kernels if x.most_shared_bytes <= device.shared_bytes]
    most = max(_most_sum_registers(problem, device), kernels[-1].sum_registers)
    return with_pinned_tile("portable", [x for x in kernels if x.sum_registers <= most], pins)


def _most_sum_registers(problem: Problem, device: Device) -> int:
    """Widening, scaling, users' functions, 64-bit integers and AMD's compiler each take registers."""
    dtype, operator = working_dtype(problem.sum_dtype), problem.operator
    if operator.cost > 16:
        return 32
    is_light = operator is PLUS_TIMES or (problem.a.dtype == np.complex64 and operator.cost <= 4)
    is_plain = problem.a.dtype.itemsize == dtype.itemsize * operator.parts and not problem.reads_through
    return 128 if is_light and is_plain and dtype != U64 and device.architecture.startswith("sm_") else 64
