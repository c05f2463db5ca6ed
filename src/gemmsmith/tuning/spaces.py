"""The search spaces: the params of the library's kernels, or of one step of the ladder."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from gemmsmith.backends.device import Device
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.ladder import Step
from gemmsmith.ladder.tile import Tile
from gemmsmith.planner import space, tiled
from gemmsmith.planner.families import hopper, mma, portable, small, thin
from gemmsmith.planner.launches import Launches
from gemmsmith.planner.schedule import Plan
from gemmsmith.planner.search import priced_candidates
from gemmsmith.planner.winners import LIBRARY

BUDGET = 96  # the default number of candidates for the library's kernels


class Space(Protocol):
    name: str
    problem: Problem
    pins: Mapping[str, Any]
    candidates: list[Any]  # params, the default first
    # Each maps a fast candidate to variants, and they run in order.
    refinements: list[Callable[[Any], list[Any]]]
    choices: object  # a description of the space as JSON; saved trials are ignored if it changes

    def params(self, settings: Mapping[str, Any]) -> Any: ...

    def schedule(self, params: Any) -> Launches:
        """Return the launches, or raise ValueError if no kernel can be built from the params."""


def planned(default: Plan, device: Device, pins: Params) -> list[Params]:
    """Return every candidate in the kernel family that the planner chose, fastest first by its estimate."""
    assert default.choice is not None
    name, product = str(default.choice.params.kernel), default.product
    if name in hopper.KERNELS:
        return [x.candidate.params for x in priced_candidates(product, device, pins)]
    for family in thin, small:
        if name in family.KERNELS:
            return list(dict.fromkeys(x.params for x in family.priced(product, device, pins)))
    menu = portable.menu if name in portable.KERNELS else mma.dense_menu
    return [x.params for x in tiled.priced(name, menu, product, device, pins)]


class LibrarySpace(Space):
    def __init__(self, problem: Problem, device: Device, pins: Mapping[str, Any], budget: int | None) -> None:
        self.name, self.problem, self.device, self.pins, self.choices = LIBRARY, problem, device, pins, None
        pinned, budget, self.refinements = self.params(pins), budget or BUDGET, []
        default = self.schedule(pinned)
        assert default.choice is not None
        product, chosen = default.product, default.choice.params
        if chosen.kernel in hopper.KERNELS:
            self.candidates = space.promising(product, device, pinned, budget)
            if not pins.keys() & {"cluster_m", "cluster_n"}:
                self.refinements.append(space.other_clusters)
        else:
            self.candidates = [
                replace(x, group=chosen.group) for x in planned(default, device, pinned)[:budget]
            ]
        if "stages" not in pins:
            self.refinements.append(space.fewer_stages)
        if "group" not in pins:
            self.refinements.append(partial(space.other_groups, problem=product))

    def params(self, settings: Mapping[str, Any]) -> Params:
        return Params(**settings)

    def schedule(self, params: Params) -> Plan:
        return Plan(self.problem, self.device, params)


class StepSpace(Space):
    """A step's params. Only tracing shows which are valid, so the search itself drops the invalid ones."""

    def __init__(
        self, step: Step, problem: Problem, device: Device, pins: Mapping[str, Any], budget: int | None
    ) -> None:
        self.step, self.name = step, step.full_name
        self.problem, self.device, self.pins = problem, device, pins
        pinned = []
        for params in step.module.Params.combinations():
            with contextlib.suppress(ValueError):
                pinned.append(replace(params, **pins))
        pinned = list(dict.fromkeys(pinned)) or [self.params(pins)]
        default = next(filter(self._is_valid, pinned), None)
        if default is None:
            self.schedule(pinned[0])  # raises the reason
        others = pinned[pinned.index(default) + 1 :]
        if budget is not None:  # no cost model ranks a step's params, so take a seeded random sample
            shuffled = random.Random(0).sample(others, len(others))
            others = list(itertools.islice(filter(self._is_valid, shuffled), budget - 1))
        self.candidates, self.refinements = [default, *others], []
        self.choices = sorted(map(repr, pinned))

    def _is_valid(self, params: Tile) -> bool:
        try:
            self.schedule(params)  # the trace is cached for the search
        except ValueError:
            return False
        return True

    def params(self, settings: Mapping[str, Any]) -> Tile:
        return self.step.params(**settings)

    def schedule(self, params: Tile) -> Launches:
        return self.step.schedule(self.problem, self.device, params)
