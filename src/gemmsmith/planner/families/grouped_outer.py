"""Each group's tokens, transposed, times its rows of another matrix: the gradient of the experts."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from gemmsmith.backends.device import Device
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.kernels import ceil_div, round_up
from gemmsmith.kernels.grids import grouped_k as grouped_k_grid
from gemmsmith.kernels.sm90.schedulers import grouped_k
from gemmsmith.planner.choice import Choice
from gemmsmith.planner.families import grouped
from gemmsmith.planner.launches import Fusion, Launches
from gemmsmith.planner.search import prices_of, with_group


def fusion(problem: Problem, device: Device, pins: Params) -> Fusion:
    return Fusion(a=True)


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
    assert problem.a.storage
    assert not problem.result.operands, "these kernels write an empty group's zeros with no epilogue"
    tokens, offsets = problem.a.storage.arrays
    groups, (m, k), out = offsets.shape[0], tokens.shape, problem.result.out
    if pins.kernel is None and tokens.dtype.itemsize == 1:  # tensor cores can't transpose bytes
        pins = replace(pins, kernel="portable")
    name = grouped.kernel_for(replace(problem, a=tokens), device, pins)
    if pins.swap or (name != "portable" and tokens.dtype.itemsize == 1):
        raise ValueError(
            "params: a grouped outer product isn't swapped, and only its portable kernel takes bytes"
        )

    def for_each_group(x: Matrix, what: str) -> Matrix:
        x = launches.readable(x.viewed((1, m, x.cols), (0, *x.strides[-2:])), what, by_rows=True)
        return x.viewed((groups, m, x.cols))

    a, b = for_each_group(tokens, "a").transposed(), for_each_group(problem.b, "b")
    out = replace(out, shape=(groups, k, out.cols), strides=(k * out.strides[-2], *out.strides[-2:]))
    problem = replace(problem, a=a, bs=(b,), result=problem.result.into(out))
    group_k = round_up(ceil_div(m, groups), 64)
    typical = replace(problem, a=a.viewed((groups, k, group_k)), bs=(b.viewed((groups, group_k, b.cols)),))
    if name == "persistent":
        pins = replace(pins, kernel=name, swap=False, split=1)
        prices = prices_of(typical, device, pins)
        best, why = prices.best(k).candidate, partial(prices.reason, k)
        dense, params = best.kernel, with_group(best, device, pins)
        clusters = device.clusters[dense.cluster - 1] * dense.blocks_per_multiprocessor
        launch = grouped_k.launch(dense, problem, offsets, params.group or 1, clusters)
    else:
        tiles, params, kernel = grouped.best_tile(name, typical, device, pins)
        why = partial(tiles.reason, k)
        launch = grouped_k_grid.launch(kernel, problem, offsets, params.group or 1)
    launches.add(launch, "each group's product")
    return Choice(params, launch, why, problem)
