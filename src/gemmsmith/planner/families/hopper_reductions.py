"""The forms of a Hopper kernel whose epilogue reduces: it may walk along strips, or write the results."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import Problem, Reducing, Result
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.epilogue.tile_reduction import RunningRows
from gemmsmith.kernels.epilogue.warp_epilogue import warp_layout
from gemmsmith.kernels.sm90.gemm import KernelSpec
from gemmsmith.kernels.sm90.schedulers import strips
from gemmsmith.kernels.sm90.schedulers.dense import Persistent
from gemmsmith.kernels.sm90.schedulers.strips import Division, Strips
from gemmsmith.kernels.sm90.staged_epilogue import Staged
from gemmsmith.kernels.sm90.strip_epilogue import AlongStrips
from gemmsmith.planner import reductions
from gemmsmith.planner.candidates import Candidate
from gemmsmith.planner.launches import Launches
from gemmsmith.planner.search import clusters_at_once

# With a longer K, the MMAs hide the epilogue anyway, and the blocks' rows of A would crowd the L2.
_MOST_K_TILES = 6
_MOST_STRIPS = 64  # in a row of tiles
_ENDING = 0.5  # of a tile's time, for a warpgroup to shuffle and store its states
_PASS_ELEMENTS = 18_000  # that a warpgroup reduces in the time of a second launch


def for_result(kernel: KernelSpec, result: Result) -> KernelSpec:
    """Return the kernel that finishes those of the result's reductions that have only one part."""
    if not any(x.final_dtypes for x in result.reductions):
        return kernel
    return _with_reductions(kernel, tuple([x._replace(partials=()) for x in result.reductions]))


@lru_cache(maxsize=256)
def _with_reductions(kernel: KernelSpec, reductions: tuple[Reducing, ...]) -> KernelSpec:
    x = kernel.epilogue
    assert isinstance(x, Staged)
    return replace(kernel, epilogue=replace(x, output=replace(x.output, reductions=reductions)))


def division_for(candidate: Candidate, problem: Problem, device: Device) -> Division | None:
    """Return the quickest way to cut the rows of tiles, or None if single tiles are quicker."""
    kernel, t = candidate.kernel, candidate.kernel.tiling
    if not (t.ping_pong and RunningRows.can_hold(kernel.epilogue.output)):
        return None
    if type(kernel.scheduler) is not Persistent or t.cluster_n > 1:
        return None
    if t.loader_warps or problem.a.indexing or t.k_tiles(problem) > _MOST_K_TILES:
        return None
    (down, across), room = t.tiles(problem), clusters_at_once(candidate, device)
    rows = down * problem.a.batches

    def time(x: Division) -> float:
        passing = _PASS_ELEMENTS / (t.rows * t.columns) if x.strips > 1 else 0
        return ceil_div(rows * x.strips, room * strips.WARPGROUPS) * (x.length + _ENDING) + passing

    best = min((Division.of(across, x) for x in range(1, min(across, _MOST_STRIPS) + 1)), key=time)
    return best if time(best) < time(Division(across, 1)) else None


def add(
    launches: Launches, candidate: Candidate, problem: Problem, device: Device, division: Division
) -> Launch:
    kernel, room = _along_strips(candidate.kernel), clusters_at_once(candidate, device)

    def launch_of(x: Problem) -> Launch:
        return strips.launch(for_result(kernel, x.result), division, room, x)

    return reductions.add_fused(
        launches, problem, warp_layout(kernel.tiling.columns * division.length), launch_of
    )


@lru_cache(maxsize=256)
def _along_strips(kernel: KernelSpec) -> KernelSpec:
    x = kernel.epilogue
    assert isinstance(x, Staged)
    return replace(
        kernel, scheduler=Strips(), epilogue=AlongStrips(x.output, x.store_mode, x.slots, x.load_stages)
    )
