"""A product that only adds up some rows of B. One kernel does that on every GPU."""

from __future__ import annotations

from gemmsmith.backends.device import Device
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.kernels.copies import row_sums
from gemmsmith.planner.choice import NO_PINS, Choice
from gemmsmith.planner.launches import Fusion, Launches


def fusion(problem: Problem, device: Device, pins: Params) -> Fusion:
    return Fusion(a=True)


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
    launches.add(launch := row_sums.launch(problem), "add up each row's terms in order")
    return Choice(NO_PINS, launch, "Each row of the result has only a few terms.", problem)
