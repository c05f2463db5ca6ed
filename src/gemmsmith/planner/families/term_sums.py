"""The kernel that computes the derivatives of semirings."""

from __future__ import annotations

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Launch
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.core.term_sums import TermSumOperator
from gemmsmith.kernels import ceil_div, round_up
from gemmsmith.kernels.simt import term_sums
from gemmsmith.kernels.simt.term_sums import TILING
from gemmsmith.planner.choice import Choice
from gemmsmith.planner.families import partial_sums
from gemmsmith.planner.launches import Fusion, Launches

KERNELS: tuple[str, ...] = ()

_BLOCKS_PER_SM = 4  # K is split until there are this many
_LEAST_SPAN = 64


def refusal(problem: Problem, device: Device) -> str | None:
    return None if type(problem.operator) is TermSumOperator else "takes only a sum of terms"


def fusion(problem: Problem, device: Device, pins: Params) -> Fusion:
    return Fusion(a=True, b=True)


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
    tiles = problem.a.batches * ceil_div(problem.m, TILING.block_m) * ceil_div(problem.n, TILING.block_n)
    wanted = 1 if problem.batch_invariant else max(1, _BLOCKS_PER_SM * device.multiprocessors // tiles)
    span = min(problem.k, max(_LEAST_SPAN, round_up(ceil_div(problem.k, wanted), TILING.block_k)))
    count, of_result = ceil_div(problem.k, span), problem.result.operands
    if count > 1:
        of_result = tuple([x.viewed((count, *x.shape), (0, *x.strides)) for x in of_result])

    def launch_of(x: Problem) -> Launch:
        return term_sums.launch(x, of_result, span)

    params = Params(kernel="portable", block_m=TILING.block_m, block_n=TILING.block_n, split=count)
    return Choice(
        params, partial_sums.add(launches, problem, count, launch_of), "It has one kernel.", problem
    )
