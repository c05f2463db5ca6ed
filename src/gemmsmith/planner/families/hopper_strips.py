"""The choice to walk along strips, for a ping-pong kernel whose epilogue reduces rows."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache, partial

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import Problem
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
        return ceil_div(rows * x.strips, room) * (x.length + strips.WARPGROUPS * _ENDING)

    best = min((Division.of(across, x) for x in range(1, min(across, _MOST_STRIPS) + 1)), key=time)
    return best if time(best) < ceil_div(rows * across, room) * (1 + _ENDING) else None


def add(
    launches: Launches, candidate: Candidate, problem: Problem, device: Device, division: Division
) -> Launch:
    kernel = _along_strips(candidate.kernel)
    launch_of = partial(strips.launch, kernel, division, clusters_at_once(candidate, device))
    layout, parts = warp_layout(kernel.tiling.columns), division.strips * strips.WARPGROUPS
    return reductions.add_fused(launches, problem, layout, launch_of, row_parts=parts)


@lru_cache(maxsize=256)
def _along_strips(kernel: KernelSpec) -> KernelSpec:
    x = kernel.epilogue
    assert isinstance(x, Staged)
    return replace(
        kernel, scheduler=Strips(), epilogue=AlongStrips(x.output, x.store_mode, x.slots, x.load_stages)
    )
