"""The kernels of one call, in order: any packing, the product, and a copy if `out` overlaps an input."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from gemmsmith.backends.device import Device
from gemmsmith.components.params import Params
from gemmsmith.components.problem import Matrix, Problem
from gemmsmith.engine.arithmetic import is_fp8
from gemmsmith.engine.families import family_for
from gemmsmith.engine.launches import Launches, Overlap
from gemmsmith.kernels import elementwise
from gemmsmith.lang.types import C_NAMES
from gemmsmith.planning import winners
from gemmsmith.planning.planner import Choice


class Schedule(Launches):
    def __init__(self, problem: Problem, device: Device, pins: Params, overlap: Overlap = "none") -> None:
        super().__init__(problem)
        _check_types(problem)
        result = problem.result
        self.choice: Choice | None = None
        self.product = problem  # as its kernel sees it, after any packing
        if 0 in result.out.shape:
            return
        if overlap == "any":
            result = replace(result, out=self._scratch_like(result.out))
        result = replace(result, in_place=overlap == "in place")
        if problem.k == 0:
            self.add(elementwise.launch(result), "the epilogue of zeros, since K is 0")
        else:
            product = replace(problem, result=result)
            self.choice = family_for(product, device, pins).add(self, product, device, pins)
            self.product = self.choice.problem
        if overlap == "any":
            self.copy(result.out, problem.result.out, "copy the result into out, which overlaps an input")

    def _scratch_like(self, x: Matrix) -> Matrix:
        return self.scratch_rows(x.transposed()).transposed() if x.runs_down else self.scratch_rows(x)


def best_schedule(
    problem: Problem, device: Device, pins: Params, overlap: Overlap = "none", gpu: str | None = None
) -> Schedule:
    """With the winner that is saved under the label `gpu` if there is a valid one, else by the planner."""
    if gpu and (winner := winners.find(winners.key_of(gpu, winners.LIBRARY, problem, pins.pinned()))):
        with contextlib.suppress(TypeError, ValueError):
            schedule = Schedule(problem, device, Params(**winner.params), overlap)
            reason = f"The tuner chose this kernel, which took {winner.us:.1f} µs"
            if winner.default_us is not None:
                reason += f" where the planner's choice took {winner.default_us:.1f} µs"
            schedule.choice = schedule.choice and schedule.choice._replace(reason=f"{reason}.")
            return schedule
    return Schedule(problem, device, pins, overlap)


def _check_types(problem: Problem) -> None:
    for dtype in (problem.a.dtype, problem.b.dtype):
        if dtype not in C_NAMES or dtype.kind == "b":
            raise TypeError(f"on a GPU, gemmsmith multiplies integers, floats, e4m3fn and e5m2, not {dtype}")
    if (dtype := problem.result.out.dtype) not in C_NAMES or is_fp8(dtype):
        raise TypeError(f"on a GPU, the result can be of integers, or floats of 16 bits or more, not {dtype}")
    for x in problem.result.operands:
        if x.dtype not in C_NAMES:
            raise TypeError(f"on a GPU, an epilogue can't read an array of {x.dtype}")
