"""Choose the candidate that the cost model likes best."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Launch
from gemmsmith.components.params import Params
from gemmsmith.components.problem import Problem
from gemmsmith.planning import cost
from gemmsmith.planning.candidates import Candidate, Form, candidates


class Priced(NamedTuple):
    candidate: Candidate
    work: cost.Work
    time_us: float


class Choice(NamedTuple):
    params: Params
    launch: Launch
    reason: str
    problem: Problem  # after any packing


def priced_candidates(problem: Problem, device: Device, pins: Params) -> list[Priced]:
    """The fastest first. The problem has no empty axis, and the copy engine can read its operands."""
    swapped = problem.transposed()
    found = candidates(Form.of(problem), Form.of(swapped), device, pins)
    priced = (price(x, swapped if x.params.swap else problem, device) for x in found)
    return sorted(priced, key=lambda x: x.time_us)


def price(candidate: Candidate, problem: Problem, device: Device) -> Priced:
    """`problem` is as the kernel sees it: transposed, if the candidate swaps."""
    work = cost.work_of(candidate.kernel, problem, device)
    return Priced(candidate, work, cost.microseconds(work))


def _clusters_at_once(candidate: Candidate, device: Device) -> int:
    return device.clusters[candidate.kernel.cluster - 1] * candidate.kernel.blocks_per_multiprocessor


def with_group(candidate: Candidate, device: Device, pins: Params) -> Params:
    """The tiles that run together read least when they cover a square."""
    tiling = candidate.kernel.tiling
    aspect = tiling.block_n * tiling.cluster_n / (tiling.block_m * tiling.cluster_m)
    square = max(1, round((_clusters_at_once(candidate, device) * aspect) ** 0.5))
    return replace(candidate.params, group=pins.group or square)


def reason_for(ranked: Sequence[tuple[float, Params]]) -> str:
    (time_us, _), *others = ranked
    reason = f"The cost model expects this kernel to take {time_us:.1f} µs."
    if others:
        reason += f" The best of {len(others)} others, at {others[0][0]:.1f} µs, is {others[0][1]}."
    return reason


def choose(problem: Problem, device: Device, pins: Params) -> Choice:
    ranked = priced_candidates(problem, device, pins)
    best, reason = ranked[0], reason_for([(x.time_us, x.candidate.params) for x in ranked])
    params, clusters = with_group(best.candidate, device, pins), _clusters_at_once(best.candidate, device)
    turned = problem.transposed() if params.swap else problem
    return Choice(params, best.candidate.kernel.launch(turned, params.group or 1, clusters), reason, problem)
