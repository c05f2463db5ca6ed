"""The params that the tuner tries for the library's kernels: far more than the menu has."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from gemmsmith.backends.device import Device
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.wgmma import Types
from gemmsmith.planner.candidates import MenuItem, orientations
from gemmsmith.planner.menu import TileConfig
from gemmsmith.planner.search import Search, priced_candidates, with_group, within_a_cluster

_AXES = {
    "kernel": ("persistent", "ping_pong", "split_k"),
    "block_m": (64, 128, 192, 256),
    "block_n": (8, 24, *range(16, 257, 16)),
    "cluster_m": (1, 2, 4),
    "cluster_n": (1, 2, 4),
    "split": range(1, 9),
    "blocks": (1, 2),
}
# The model errs alike on variants of one tile, so each further one counts as this much slower.
_SAME_TILE = 1.03
_MOST_SPLIT_WAVES = 4


def promising(problem: Problem, device: Device, pins: Params, budget: int) -> list[Params]:
    """Return the planner's own choice, its runners-up, then the cheapest of the wider space."""
    menu = priced_candidates(problem, device, pins)[: ceil_div(budget, 6)]
    items, priced = list[MenuItem](), []
    for swap, oriented in orientations(problem).items():
        if pins.swap in (None, swap):
            items += [MenuItem(x, swap) for x in _configs(oriented, device, within_a_cluster(pins))]
    with contextlib.suppress(ValueError):  # none is valid
        priced = Search(problem, device, pins, items).ranked(problem.m) if items else []
    wide = {x.candidate.params: x for x in priced}
    seen: Counter[object] = Counter()
    ranked = []
    for x in sorted(wide.values(), key=lambda x: x.time_us):
        tile = x.candidate.params.block_m, x.candidate.params.block_n
        ranked.append(x._replace(time_us=x.time_us * _SAME_TILE ** seen[tile]))
        seen[tile] += 1
    ranked.sort(key=lambda x: x.time_us)
    return list(dict.fromkeys(with_group(x.candidate, device, pins) for x in menu + ranked))[:budget]


def _configs(problem: Problem, device: Device, pins: Params) -> Iterator[TileConfig]:
    """Yield every tile that has no idle block, and no more splitting than can pay."""
    pinned, types = pins.pinned(), Types.of(problem)
    for values in itertools.product(*([pinned[x]] if x in pinned else _AXES[x] for x in TileConfig._fields)):
        x = TileConfig._make(values)
        down, across = ceil_div(problem.m, x.block_m), ceil_div(problem.n, x.block_n)
        blocks = problem.result.out.batches * down * across * x.split
        if (
            (x.block_m < problem.m + 64 or pins.block_m)
            and (x.block_n < problem.n + 16 or pins.block_n)
            and (x.kernel != "ping_pong" or not types.promotes)
            and x.cluster_m <= down
            and x.cluster_n <= across
            and x.cluster_m * x.cluster_n <= 4
            and x.split <= ceil_div(problem.k, types.block_k)
            and (x.split == 1 or pins.split or blocks <= _MOST_SPLIT_WAVES * device.multiprocessors)
        ):
            yield x


def other_clusters(params: Params) -> list[Params]:
    """Return the params with each small cluster. Some of them may be invalid."""
    return [replace(params, cluster_m=m, cluster_n=n) for m, n in ((1, 1), (2, 1), (1, 2), (2, 2))]


def fewer_stages(params: Params) -> list[Params]:
    """Fewer stages leave room for a larger store buffer, or for the next kernel's block."""
    stages = params.stages or 0
    counts = {stages - 1, stages - 2, stages // 2, 4}
    return [replace(params, stages=count) for count in sorted(counts) if 2 <= count < stages]


def other_groups(params: Params, problem: Problem) -> list[Params]:
    rows = ceil_div(problem.n if params.swap else problem.m, (params.block_m or 1) * (params.cluster_m or 1))
    groups = {min(group, rows) for group in (1, 2, 4, 8, 16, 32)} - {min(params.group or 1, rows)}
    return [replace(params, group=group) for group in sorted(groups)]
