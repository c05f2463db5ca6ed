"""A product that the GPU skips, unless a flag in its memory is set. The host never reads the flag."""

from __future__ import annotations

from dataclasses import dataclass

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Region
from gemmsmith.core.problem import Problem
from gemmsmith.lang import I32
from gemmsmith.planner.choice import NO_PINS
from gemmsmith.planner.launches import Launches, Overlap, Recipe, guarded_by
from gemmsmith.planner.schedule import Plan


@dataclass(frozen=True)
class IfFlagged(Recipe):
    """The flag is the first int32 array of the epilogue, and is 0 or 1. NumPy's path ignores it.

    If the product is skipped, its elementwise outs keep their values, and its reduced ones are undefined.
    """

    def launches(
        self, problem: Problem, device: Device, overlap: Overlap, gpu: str | None = None
    ) -> Launches:
        slot = next(x.slot for x in problem.result.operands if x.dtype == I32)
        plan, flag = Plan(problem, device, NO_PINS, overlap), Region(slot, I32, (1,), (1,))
        plan.launches = [guarded_by(flag, 1, x) for x in plan.launches]
        plan.is_pinned = True  # a stand-in would always run
        return plan
