"""The kernels of one call, in order: any packing, the product, and a copy if `out` overlaps an input."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from gemmsmith.backends.device import Device
from gemmsmith.components.params import Params
from gemmsmith.components.problem import Matrix, Problem
from gemmsmith.engine.launches import Launches, Overlap
from gemmsmith.kernels import elementwise
from gemmsmith.kernels.batches import fits_copy_engine
from gemmsmith.lang import BF16, F16, F32
from gemmsmith.lang.types import C_NAMES
from gemmsmith.planning import winners
from gemmsmith.planning.planner import Choice, choose

_SHORT_ROW = 64  # elements. Padding would swell a copy of shorter rows, so it is made of columns.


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
            self._add(elementwise.launch(result), "the epilogue of zeros, since K is 0")
        else:
            self.product = Problem(self._readable(problem.a, "a"), self._readable(problem.b, "b"), result)
            self.choice = choose(self.product, device, pins)
            self._add(self.choice.launch, "the product and its epilogue")
        if overlap == "any":
            self._copy(result.out, problem.result.out, "copy the result into out, which overlaps an input")

    def _readable(self, x: Matrix, name: str) -> Matrix:
        if fits_copy_engine(x) or fits_copy_engine(x.transposed()):
            return x
        # Copy each distinct matrix and row once. The copy engine can repeat them, but not a row's elements.
        is_turned = x.runs_down or (x.strides[-1] == 0 and x.strides[-2] != 0)
        length, count = (x.rows, x.cols) if is_turned else (x.cols, x.rows)
        if length < min(count, _SHORT_ROW) and 0 not in x.strides[-2:]:
            is_turned = not is_turned
        source = x.transposed() if is_turned else x
        outer = (
            size if stride else 1 for size, stride in zip(source.shape[:-1], source.strides, strict=False)
        )
        distinct = replace(source, shape=(*outer, source.cols))
        packed = self._scratch_rows(distinct)
        self._copy(distinct, packed, f"copy {name}, whose address or strides aren't multiples of 16 bytes")
        packed = replace(packed, shape=source.shape)
        return packed.transposed() if is_turned else packed

    def _scratch_like(self, x: Matrix) -> Matrix:
        return self._scratch_rows(x.transposed()).transposed() if x.runs_down else self._scratch_rows(x)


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
    if problem.a.dtype not in (F16, BF16):
        raise TypeError(f"on a GPU, gemmsmith multiplies float16 and bfloat16, not {problem.a.dtype}")
    if problem.result.out.dtype not in (F16, BF16, F32):
        raise TypeError(
            f"on a GPU, the result can be float16, bfloat16 or float32, not {problem.result.out.dtype}"
        )
    for x in problem.result.operands:
        if x.dtype not in C_NAMES:
            raise TypeError(f"on a GPU, an epilogue can't read an array of {x.dtype}")
