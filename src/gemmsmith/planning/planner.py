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


class Choice(NamedTuple):
    params: Params
    launch: Launch
    reason: str


def choose(problem: Problem, device: Device, pins: Params) -> Choice:
    """For a problem with no empty axis, whose operands the copy engine can read."""
    if device.architecture != "sm_90":
        raise NotImplementedError(
            f"gemmsmith's kernels need a Hopper GPU (sm_90), and {device.name} is {device.architecture}"
        )
    swapped = problem.transposed()
    m, n, k, batches = problem.m, problem.n, problem.k, problem.a.batches

    def time_us(candidate: Candidate) -> float:
        rows, cols = (n, m) if candidate.params.swap else (m, n)
        return cost.microseconds(candidate.kernel, rows, cols, k, batches, device)

    ranked = sorted(candidates(Form.of(problem), Form.of(swapped), device, pins), key=time_us)
    best = ranked[0]
    reason = f"The cost model expects {time_us(best):.1f} µs, the least of {len(ranked)} candidates."
    if len(ranked) > 1:
        reason += f" The next, at {time_us(ranked[1]):.1f} µs, is {ranked[1].params}."
    return Choice(*prepare(best, swapped if best.params.swap else problem, device, pins.group), reason)


def prepare(
    candidate: Candidate, problem: Problem, device: Device, group: int | None
) -> tuple[Params, Launch]:
    kernel, tiling = candidate.kernel, candidate.kernel.tiling
    clusters = device.clusters[kernel.cluster - 1] * kernel.blocks_per_multiprocessor
    if group is None:  # the tiles that run together read least when they cover a square
        aspect = tiling.block_n * tiling.cluster_n / (tiling.block_m * tiling.cluster_m)
        group = max(1, round((clusters * aspect) ** 0.5))
    return replace(candidate.params, group=group), kernel.launch(problem, group, clusters)
