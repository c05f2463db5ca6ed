"""The families of kernels. Each says which problems it takes, and adds the launches for one."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Protocol

from gemmsmith.backends.device import Device
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.planner.choice import NO_PINS, Choice
from gemmsmith.planner.families import (
    booleans,
    hopper,
    mma,
    mma_f64,
    portable,
    short_k,
    small,
    streaming,
    term_sums,
    thin,
)
from gemmsmith.planner.launches import Fusion, Launches


class Family(Protocol):
    KERNELS: tuple[str, ...]  # its values of `Params.kernel`

    def refusal(self, problem: Problem, device: Device) -> str | None:
        """Return why the family can't take the problem, as in "needs a Hopper GPU"."""

    def fusion(self, problem: Problem, device: Device, pins: Params) -> Fusion:
        """Return what the kernel does for itself. The plan does the rest in passes before `add`."""

    def add(self, launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
        """Add any copies, and the product. No axis of the problem is empty."""


class Specialist(Family, Protocol):
    """A family that is fast only at some shapes."""

    def may_win(self, problem: Problem, device: Device) -> bool:
        """Return whether the problem is worth pricing. It answers at once for most."""


_FASTEST_FIRST: tuple[Family, ...] = (streaming, hopper, mma, booleans, term_sums, portable)
# These are priced against the fastest of the above.
_SPECIALISTS: tuple[Specialist, ...] = (thin, small, mma, mma_f64, short_k)


@cache
def _named(name: str) -> Family:
    family: Family = importlib.import_module(f"{__name__}.{name}")
    return family


def families_for(problem: Problem, device: Device, pins: Params) -> list[Family]:
    """Return the families that are worth pricing for a problem. Most problems have one."""
    if name := problem.format_family:
        return [_named(name)]
    if pins.kernel is not None:
        return [_pinned(problem, device, pins.kernel)]
    may_stream = (problem.a.storage or problem.b.storage) and pins == NO_PINS
    general = next(
        x for x in _FASTEST_FIRST if (may_stream or x is not streaming) and not x.refusal(problem, device)
    )
    others = [x for x in _SPECIALISTS if x is not general] if pins == NO_PINS else []
    return [general, *(x for x in others if x.may_win(problem, device) and not x.refusal(problem, device))]


def _pinned(problem: Problem, device: Device, kernel: str) -> Family:
    for family in _FASTEST_FIRST + _SPECIALISTS:
        if kernel in family.KERNELS:
            if refusal := family.refusal(problem, device):
                raise ValueError(f"params: the {kernel} kernel {refusal}")
            return family
    raise ValueError(f"params: there is no kernel {kernel!r}")
