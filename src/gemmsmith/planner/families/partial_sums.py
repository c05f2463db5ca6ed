"""A product whose K is split into parts, which meet in scratch memory and are added in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Launch
from gemmsmith.core.operators import is_sum_of_products
from gemmsmith.core.problem import Matrix, Problem, Result
from gemmsmith.kernels.epilogue import elementwise
from gemmsmith.kernels.epilogue.tile_reduction import WarpLayout
from gemmsmith.kernels.simt import lane_sums
from gemmsmith.planner import reductions
from gemmsmith.planner.launches import Launches

_LONG_US = 5  # A shorter kernel gains more from its early start than it loses by crowding.
_MANY_ROUNDS = 4  # of blocks, in which the SMs' shares even out


def spread_evenly(launch: Launch, resident_blocks: int, time_us: float, device: Device) -> Launch:
    """Blocks that start early go wherever there is room first, so they may crowd onto some of the SMs."""
    each = launch.blocks / device.multiprocessors
    is_even = resident_blocks == 1 or 0.9 < each <= 1 or each > _MANY_ROUNDS * resident_blocks
    return launch if is_even or time_us < _LONG_US else replace(launch, may_start_early=False)


def add(
    launches: Launches,
    problem: Problem,
    parts: int,
    launch_of: Callable[[Problem], Launch],
    stand_in_of: Callable[[Problem], Launch | None] = lambda problem: None,
    warp_layout: WarpLayout | None = None,
) -> Launch:
    """With more than one part, both functions get a problem whose first batch axis counts the parts."""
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
    if is_sum_of_products(problem.operator) and not problem.result.tile:
        launches.add(lane_sums.launch(problem.result, sums), "add the parts, and apply the epilogue")
        return launch
    adding = partial(elementwise.launch, problem.result, sums, 0, problem.operator, problem.operator_slots)
    launches.add(adding(), "add the parts in order, and apply the epilogue", partial(adding, any_size=True))
    return launch
