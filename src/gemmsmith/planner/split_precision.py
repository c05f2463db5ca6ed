"""The launches of `precision="split"`: a fast way on the tensor cores, and the plain product in reserve.

A check on the GPU sets a flag, and only one of the two ways runs. `halves.py` has the fast way for float32,
and `moduli.py` has that for float64.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gemmsmith.backends.device import Device
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.lang import F32
from gemmsmith.planner import halves, moduli
from gemmsmith.planner.choice import NO_PINS, Choice
from gemmsmith.planner.launches import Launches


def add(
    launches: Launches,
    problem: Problem,
    device: Device,
    pins: Params,
    add_product: Callable[[Problem, Device, Params], Choice | None],
    choice_for: Callable[[Problem], Choice | None],
) -> Choice | None:
    """`add_product` adds any other problem to `launches`, and `choice_for` only prices one."""

    def time_of(x: Problem) -> float:
        choice = choice_for(x)
        return choice.time_us if choice else 0.0

    if problem.sum_dtype == F32:
        is_worth_it = halves.is_worth_it(problem, device, pins, time_of)
    else:
        is_worth_it = moduli.is_worth_it(problem, device, pins, choice_for)
    if not is_worth_it:
        return add_product(replace(problem, precision=None), device, pins)

    problem = launches.packed(problem, True, True)
    if problem.sum_dtype == F32:
        (fast, flag), failed = halves.in_halves(launches, problem), 0
        with launches.only_if(flag, 1):
            choice = add_product(fast, device, pins)
    else:
        (flag, choice), failed = moduli.add(launches, problem, device, pins), 1

    start = len(launches.purposes)
    with launches.only_if(flag, failed):
        add_product(replace(problem, precision=None), device, NO_PINS)
    launches.purposes[start:] = [f"{x}, only if the check fails" for x in launches.purposes[start:]]
    return choice
