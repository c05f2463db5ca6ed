"""A product whose K is split into parts, which meet in scratch memory and are added in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import Matrix, Problem, Result
from gemmsmith.kernels.epilogue import elementwise
from gemmsmith.kernels.epilogue.tile_reduction import WarpLayout
from gemmsmith.kernels.simt import lane_sums
from gemmsmith.planner import reductions
from gemmsmith.planner.launches import Launches

_LONG_US = 12  # A shorter kernel gains more from its early start than it loses by crowding.


def spread_evenly(launch: Launch, resident_blocks: int, time_us: float, device: Device) -> Launch:
    """Blocks that start early go wherever there is room first, so one wave may crowd onto some of the SMs."""
    may_crowd = 1 < launch.blocks / device.multiprocessors < resident_blocks - 0.25
    return replace(launch, may_start_early=False) if may_crowd and time_us > _LONG_US else launch


def add(
    launches: Launches,
    problem: Problem,
    parts: int,
    launch_of: Callable[[Problem], Launch],
    stand_in_of: Callable[[Problem], Launch | None] = lambda problem: None,
    warp_layout: WarpLayout | None = None,
    *,
    in_lanes: bool = False,
) -> Launch:
    """With more than one part, both functions get a problem whose first batch axis counts the parts.

    With `in_lanes`, several threads share each element's parts, which is faster where there are many.
    """
    if problem.result.reductions:
        assert warp_layout  # and the planner has left K whole
        return reductions.add_fused(launches, problem, warp_layout, launch_of)
    if parts == 1:
        launches.add(
            launch := launch_of(problem), "the product and its epilogue", partial(stand_in_of, problem)
        )
        return launch

    def repeated(x: Matrix) -> Matrix:
        return x.viewed((parts, *x.shape), (0, *x.strides))

    out = repeated(problem.result.out)
    like = Matrix(out.slot, problem.result.acc_dtype, out.shape, out.strides)
    sums = [launches.scratch_like(like) for _ in range(problem.accumulators)]
    in_parts = problem.map_operands(repeated)
    in_parts = in_parts.with_matrices(in_parts.a, in_parts.bs, Result.of_sums(sums, problem.result.symmetry))
    launch = launch_of(in_parts)
    launches.add(launch, f"the product, in {parts} parts of K", partial(stand_in_of, in_parts))
    if in_lanes:
        launches.add(lane_sums.launch(problem.result, sums), "add the parts, and apply the epilogue")
        return launch
    adding = partial(elementwise.launch, problem.result, sums, 0, problem.operator, problem.operator_slots)
    launches.add(adding(), "add the parts in order, and apply the epilogue", partial(adding, any_size=True))
    return launch
