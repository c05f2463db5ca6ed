"""The branches of one call, such as q, k and v, in one launch.

The planner chooses a kernel as for one product with all their columns. Each branch is then planned with those
params, and gets a share of the launch's blocks. There it has its own tensor maps, epilogue and result, so any
family of kernels and any loader will do.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Launch
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.kernels import ceil_div
from gemmsmith.lang import Program
from gemmsmith.planner.choice import NO_PINS, Choice, updated
from gemmsmith.planner.families import hopper, streaming
from gemmsmith.planner.launches import Launches, Overlap, can_join, joined
from gemmsmith.planner.other_rows import programs_for_other_rows
from gemmsmith.planner.schedule import Plan
from gemmsmith.planner.search import prices_of, shared_waves, with_group

MOST_BRANCHES = 6  # in one launch. Each has a copy of the kernel's code, which takes time to compile.


class JointPlan(Launches):
    def __init__(
        self, problems: Sequence[Problem], device: Device, pins: Params, overlap: Overlap = "none"
    ) -> None:
        super().__init__(problems[0])
        self.problems, self.device, self.overlap = problems, device, overlap
        self.choice: Choice | None = None
        self.is_pinned = pins != NO_PINS
        problems = [x for x in problems if 0 not in x.result.out.shape]
        # An out may be another branch's input, so no result is copied there until all are done.
        copies = list[tuple[Launch, str]]()
        for start in range(0, len(problems), MOST_BRANCHES):
            plans = self._plans(problems[start : start + MOST_BRANCHES], pins)
            if overlap != "none":
                copies += [(x.launches.pop(), x.purposes.pop()) for x in plans]
            self._add_all(plans)
        for launch, purpose in copies:
            self.add(launch, purpose)

    def programs_for_other_rows(self) -> list[Program]:
        return programs_for_other_rows(
            self.problems, lambda problems: JointPlan(problems, self.device, NO_PINS, self.overlap)
        )

    def _plans(self, problems: Sequence[Problem], pins: Params) -> list[Plan]:
        if _are_alike(problems):
            whole = Plan(_as_one(problems), self.device, pins)
            assert whole.choice
            params = _fitted(whole.choice, [x.n for x in problems], self.device, pins)
            with contextlib.suppress(ValueError):  # some branch's epilogue or layout rules them out
                plans = self._planned_with(problems, params)
                self.kinds |= whole.kinds
                self.layer = whole.layer
                self.choice = whole.choice._replace(params=params)
                return plans
        plans = self._planned_with(problems, pins)
        for plan in plans:
            self.kinds |= plan.kinds
            self.layer = plan.layer
            self.choice = plan.choice or self.choice
        return plans

    def _planned_with(self, problems: Sequence[Problem], pins: Params) -> list[Plan]:
        """Each plan's scratch memory follows that of the one before."""
        plans, scratch = list[Plan](), list(self.scratch_bytes)
        for x in problems:
            x = replace(x, value_count=self.first_scratch_slot + len(scratch)) if scratch else x
            plans.append(Plan(x, self.device, pins, "none" if self.overlap == "none" else "any"))
            scratch += plans[-1].scratch_bytes
        self.scratch_bytes = scratch
        return plans

    def _add_all(self, plans: Sequence[Plan]) -> None:
        """Add the plans' first launches, then their second ones, and so on, counting from their last."""
        for behind in range(max(len(x.launches) for x in plans), 0, -1):
            places = [(x, len(x.launches) - behind) for x in plans if len(x.launches) >= behind]
            launches = [plan.launches[i] for plan, i in places]
            if self.max_sms or not can_join(launches):
                for plan, i in places:
                    self.add(plan.launches[i], plan.purposes[i], partial(plan.stand_in, i))
                continue
            purpose = ", and ".join(dict.fromkeys(plan.purposes[i] for plan, i in places))
            launch, stand_in = (
                _sharing_the_gpu(launches, self.device),
                partial(_stand_in, places, self.device),
            )
            self.add(launch, f"{purpose}, for {len(places)} right operands", stand_in)
            if self.choice and any(x.choice and x.choice.launch is x.launches[i] for x, i in places):
                self.choice = self.choice._replace(launch=launch)


def _stand_in(places: Sequence[tuple[Plan, int]], device: Device) -> Launch | None:
    launches = [plan.stand_in(i) or plan.launches[i] for plan, i in places]
    return _sharing_the_gpu(launches, device) if can_join(launches) else None


def _are_alike(problems: Sequence[Problem]) -> bool:
    """Return whether one product with all their columns would cost what they do together."""
    first = problems[0]
    kinds = {(x.a.shape, type(x.b.indexing), x.b.is_column_major) for x in problems}
    return (
        len(problems) > 1 and len(kinds) == 1 and first.k > 0 and not (first.format_family or first.max_sms)
    )


def _as_one(problems: Sequence[Problem]) -> Problem:
    """Return the widest problem with as many columns as all of them, to plan and never to run."""
    problem, columns = max(problems, key=lambda x: x.n), sum(x.n for x in problems)

    def widened(x: Matrix) -> Matrix:
        return x.viewed((*x.shape[:-1], columns))

    whole = problem.with_matrices(problem.a, [widened(problem.b)], problem.result.map(widened))
    of_a, of_b = problem.transforms
    whole.transforms = of_a, of_b and of_b.map(widened)
    return whole


def _fitted(choice: Choice, widths: Sequence[int], device: Device, pins: Params) -> Params:
    """No tile or block spans two branches, which may cost the whole product's best params another wave."""
    params, problem = choice.params, choice.problem
    if params.kernel in streaming.KERNELS and params.block_m and params.swap and pins == NO_PINS:
        blocks = ceil_div(sum(widths), params.block_m), sum(ceil_div(n, params.block_m) for n in widths)
        waves = [ceil_div(x, device.multiprocessors) for x in blocks]
        if waves[0] < waves[1] and params.block_m < streaming.MOST_ROWS:
            return updated(params, block_m=params.block_m + 16, stages=None)
    if params.kernel not in hopper.KERNELS:
        return params
    best = prices_of(problem, device, pins, tuple(widths)).best(problem.m).candidate
    return updated(with_group(best, device, pins), pack=params.pack)


def _sharing_the_gpu(launches: Sequence[Launch], device: Device) -> Launch:
    """Join the launches. Persistent ones each take only a share of the SMs, in proportion to their tiles."""
    tiles = [count for x in launches if isinstance(count := x.arguments.get("tiles"), int)]
    if len(tiles) == len(launches):
        cluster, resident = launches[0].cluster, launches[0].program.blocks_per_multiprocessor
        waves = int(shared_waves(tiles, device.clusters[cluster - 1] * resident))
        launches = [
            replace(x, blocks=cluster * ceil_div(n, waves)) for x, n in zip(launches, tiles, strict=True)
        ]
    return joined(launches)
