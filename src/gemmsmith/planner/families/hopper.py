"""The kernels that use TMA and wgmma."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache, partial

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Launch
from gemmsmith.core.operators import PLUS_TIMES
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.kernels.epilogue.output import Output
from gemmsmith.kernels.epilogue.warp_epilogue import warp_layout
from gemmsmith.kernels.operands import block_scales
from gemmsmith.kernels.sm90.gemm import KernelSpec
from gemmsmith.kernels.sm90.schedulers import dense, split_k, stream_k
from gemmsmith.kernels.sm90.schedulers.split_k import RUN, SplitK, SplitKEpilogue
from gemmsmith.lang import BF16, E4M3, E5M2, F16, F32, I8, I32, U8
from gemmsmith.planner import skew, stand_ins
from gemmsmith.planner.candidates import Candidate
from gemmsmith.planner.choice import NO_PINS, Choice
from gemmsmith.planner.families import hopper_reductions, partial_sums
from gemmsmith.planner.families.hopper_fusion import fusion as fusion
from gemmsmith.planner.families.hopper_fusion import would_copy_codebook
from gemmsmith.planner.launches import Launches
from gemmsmith.planner.search import Prices, Search, clusters_at_once, parts_of, prices_of, with_group

KERNELS: tuple[str, ...] = ("persistent", "ping_pong", "split_k", "stream_k")
_FLOATS = frozenset((F16, BF16, F32))
_SHORT_ROW_BYTES = 64  # TMA moves rows this short more slowly than the model says, whatever the tile
_OPERAND_TYPES = _FLOATS | {E4M3, E5M2, I8, U8}


def refusal(problem: Problem, device: Device) -> str | None:
    if device.architecture != "sm_90":
        return f"needs a Hopper GPU (sm_90), and {device.name} is {device.architecture}"
    if problem.operator is not PLUS_TIMES:
        return "takes no operator"
    dtype = problem.a.dtype
    if dtype == F32 and not problem.precision:
        return "multiplies float32 only with precision='split' or 'tf32'"
    outs = _FLOATS | {I32} if dtype.kind in "iu" else _FLOATS
    for out in [x.dtype for x in problem.result.whole_outs] or [F32]:
        if dtype not in _OPERAND_TYPES or (out not in outs and out.itemsize > 1):
            return f"doesn't multiply {dtype} into {out}"
    if problem.reads_through and would_copy_codebook(problem) and not problem.batch_invariant:
        return "would make a dense copy of this codebook, for a product that is too thin to pay for one"
    if any(problem.scales) and not block_scales.can_index(problem):
        if problem.batch_invariant:  # another family's sums would differ
            raise ValueError("batch_invariant=True takes scales that span fewer than 2 ** 31 elements")
        return "takes scales that span fewer than 2 ** 31 elements"
    return None


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
    problem = launches.in_stored_order(problem)
    start = len(launches.launches)
    a = _packed(launches, problem.a, "a")
    bs = [_packed(launches, x.transposed(), "b") for x in problem.bs]
    if len(launches.launches) > start:
        launches.join_pair(start)
        problem = problem.with_matrices(a, [x.transposed() for x in bs])
    prices = prices_of(problem, device, pins)
    if pieces := skew.pieces(problem):
        *edges, main = pieces
        times = [prices_of(x, device, NO_PINS).best(x.m).time_us for x in edges]
        try:
            times.append(prices_of(main, device, pins).best(main.m).time_us)
        except ValueError:  # the pins suit only the whole, which has fewer tiles and another way out
            times.append(math.inf)
        if sum(times) < prices.best(problem.m).time_us:
            for edge in edges:
                _add_best(launches, edge, prices_of(edge, device, NO_PINS))
                launches.purposes[-1] += ", for the edges of a result with unaligned rows"
            return _add_best(launches, main, prices_of(main, device, pins))._replace(problem=problem)
    choice = _add_best(launches, problem, prices)
    if problem.k * problem.a.dtype.itemsize > _SHORT_ROW_BYTES:
        return choice
    return choice._replace(time_us=choice.time_us * device.rates.memory.short_row_factor)


def _packed(launches: Launches, x: Matrix, name: str) -> Matrix:
    """`x` has K as its last axis."""
    if x.indexing:  # the kernel decodes or gathers it
        return x
    return launches.readable(x, name, by_rows=x.dtype.itemsize != 2)  # wgmma transposes only 16-bit values


def _add_best(launches: Launches, problem: Problem, prices: Prices) -> Choice:
    search = prices.search
    best, time_us = search.named or prices.best(problem.m)
    params = with_group(best, search.device, search.pins)
    count, group = parts_of(params), params.group or 1
    launch_of = partial(_launch, best, count, group, search.device)
    if isinstance(best.kernel.scheduler, stream_k.StreamK):
        launch_of = partial(_stream_k_launch, launches, best, group, search.device)
    oriented = problem.transposed() if params.swap else problem
    stand_in = partial(_stand_in_launch, best, count, search)
    if division := hopper_reductions.division_for(best, oriented, search.device):
        launch = hopper_reductions.add(launches, best, oriented, search.device, division)
    else:
        launch = partial_sums.add(
            launches, oriented, count, launch_of, stand_in, warp_layout(best.kernel.tiling.columns)
        )
    launches.kinds[prices] = partial(_kind_at, prices)
    return Choice(params, launch, partial(prices.reason, problem.m), problem, time_us)


def _kind_at(prices: Prices, m: int) -> Hashable:
    index, parts, *_, time_us = prices.table[m]
    if time_us == math.inf:
        return None
    return *stand_ins.kind_of(prices.search.menu[int(index)], int(parts), prices.search), parts > 1


def _launch(candidate: Candidate, count: int, group: int, device: Device, problem: Problem) -> Launch:
    """`problem` is as the kernel sees it. If `count` is above 1, its first batch axis counts parts of K."""
    kernel = hopper_reductions.for_result(candidate.kernel, problem.result)
    if not isinstance(kernel.scheduler, SplitK):
        return dense.launch(kernel, problem, group, clusters_at_once(candidate, device))
    if count > 1:
        is_transposed = problem.result.out.is_column_major
        output = Output.of(
            problem.result.transposed() if is_transposed else problem.result, reads=RUN, writes=RUN
        )
        kernel = _in_parts(kernel, output, is_transposed)
    return split_k.launch(kernel, problem, group)


def _stream_k_launch(
    launches: Launches, best: Candidate, group: int, device: Device, problem: Problem
) -> Launch:
    clusters = clusters_at_once(best, device)
    scratch = launches.scratch_rows(Matrix(0, I32, (stream_k.scratch_words(best.kernel, clusters),), (1,)))
    kernel = hopper_reductions.for_result(best.kernel, problem.result)
    return stream_k.launch(kernel, problem, group, clusters, scratch)


@lru_cache(maxsize=1024)
def _in_parts(kernel: KernelSpec, output: Output, is_transposed: bool) -> KernelSpec:
    assert isinstance(kernel.scheduler, SplitK)
    scheduler = replace(kernel.scheduler, in_parts=True)
    return replace(kernel, scheduler=scheduler, epilogue=SplitKEpilogue(output, is_transposed))


def _stand_in_launch(best: Candidate, count: int, search: Search, problem: Problem) -> Launch | None:
    """`problem` is as `best` sees it."""
    if not (other := stand_ins.stand_in_for(best, search)):
        return None
    oriented = problem if other.params.swap == best.params.swap else problem.transposed()
    launch = _launch(
        other, count, with_group(other, search.device, search.pins).group or 1, search.device, oriented
    )
    if problem.max_sms and launch.blocks > problem.max_sms:
        return None
    # A codebook's kernels take K tiles of different lengths. The parts must end where those of `best` do.
    own, its = best.kernel.tiling, other.kernel.tiling
    if own.block_k != its.block_k:
        k_tiles = own.k_tiles(problem, best.params.split or 1) * own.block_k // its.block_k
        launch = replace(launch, arguments={**launch.arguments, "k_tiles": k_tiles})
    return launch
