"""Two recipes that the cross-entropy's products take in place of params."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Region
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.lang import I32
from gemmsmith.planner.choice import NO_PINS
from gemmsmith.planner.launches import Launches, Overlap, Recipe, guarded_by
from gemmsmith.planner.schedule import Plan

_MODEL_ERROR = 1.03  # The cost model can't rank kernels whose prices are closer than this.


@dataclass(frozen=True)
class IfFlagged(Recipe):
    """A product that the GPU skips, unless a flag in its memory is set. The host never reads the flag.

    The flag is the first int32 array of the epilogue, and is 0 or 1. NumPy's path ignores it.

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


@dataclass(frozen=True)
class Preferred(Recipe):
    """These pins hold if the GPU has such a kernel, and the cost model prices it about as low as any."""

    pins: Params

    def launches(
        self, problem: Problem, device: Device, overlap: Overlap, gpu: str | None = None
    ) -> Launches:
        usual = Plan(problem, device, NO_PINS, overlap)
        with contextlib.suppress(ValueError):
            plan = Plan(problem, device, self.pins, overlap)
            if plan.choice and usual.choice and plan.choice.time_us <= _MODEL_ERROR * usual.choice.time_us:
                plan.is_pinned = False
                return plan
        return usual
