"""Choose the candidate that the cost model likes best."""

from __future__ import annotations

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


def priced_candidates(problem: Problem, device: Device, pins: Params) -> list[Priced]:
    """The fastest first. The problem has no empty axis, and the copy engine can read its operands."""
    if device.architecture != "sm_90":
        raise NotImplementedError(
            f"gemmsmith's kernels need a Hopper GPU (sm_90), and {device.name} is {device.architecture}"
        )
    swapped, priced = problem.transposed(), []
    for candidate in candidates(Form.of(problem), Form.of(swapped), device, pins):
        work = cost.work_of(candidate.kernel, swapped if candidate.params.swap else problem, device)
        priced.append(Priced(candidate, work, cost.microseconds(work)))
    return sorted(priced, key=lambda x: x.time_us)


def choose(problem: Problem, device: Device, pins: Params) -> Choice:
    best, *others = priced_candidates(problem, device, pins)
    reason = f"The cost model expects this kernel to take {best.time_us:.1f} µs."
    if others:
        second = others[0]
        reason += (
            f" The best of {len(others)} others, at {second.time_us:.1f} µs, is {second.candidate.params}."
        )
    params, kernel = best.candidate
    tiling, clusters = kernel.tiling, device.clusters[kernel.cluster - 1] * kernel.blocks_per_multiprocessor
    # The tiles that run together read least when they cover a square.
    aspect = tiling.block_n * tiling.cluster_n / (tiling.block_m * tiling.cluster_m)
    group = pins.group or max(1, round((clusters * aspect) ** 0.5))
    launch = kernel.launch(problem.transposed() if params.swap else problem, group, clusters)
    return Choice(replace(params, group=group), launch, reason)
