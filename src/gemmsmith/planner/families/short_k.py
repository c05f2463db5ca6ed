"""The kernel that reduces the rows or the columns of a product with a short K, on every GPU."""

from __future__ import annotations

import math
from functools import partial

from gemmsmith.backends.device import Device
from gemmsmith.core.operators import PLUS_TIMES, working_dtype
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.kernels import ceil_div, round_up
from gemmsmith.kernels.batches import fits_tma
from gemmsmith.kernels.epilogue import passes
from gemmsmith.kernels.epilogue.tile_reduction import WarpLayout
from gemmsmith.kernels.simt import short_k
from gemmsmith.kernels.simt.short_k import MOST_LANES, RUN, THREADS
from gemmsmith.lang import BF16, F16, F32, F64
from gemmsmith.planner import reductions
from gemmsmith.planner.choice import NO_PINS, Choice, updated
from gemmsmith.planner.launches import NO_FUSION, Fusion, Launches

KERNELS: tuple[str, ...] = ("short_k",)

_LONGEST_K = 64
_WINNING_K = {2: 7, 4: 32, 8: 16}  # by the bytes of an element
# A row's copy, and an element's epilogue, take about as long as this many multiply-adds.
_COPY_TERMS, _EPILOGUE_TERMS = 2000, 6
_ALL_LANES = tuple(1 << i for i in range(MOST_LANES.bit_length()))
_ALL_PARTS = tuple(1 << i for i in range(12))
# A block takes this long for each instruction of its threads where it shares an SM, and where it is alone.
_INSTRUCTION_US, _LONE_INSTRUCTION_US = 0.00075, 0.0015
_LOAD_US, _PASS_US = 0.4, 2.5


def may_win(problem: Problem, device: Device) -> bool:
    """With a longer K, tensor cores or larger tiles win, unless they would first copy an operand."""
    if not problem.result.reductions:
        return False
    few, many = sorted((problem.a, problem.b.transposed()), key=lambda x: x.rows)
    needs_copy = not (fits_tma(many) or fits_tma(many.transposed()))
    is_short = problem.k <= _WINNING_K.get(problem.a.dtype.itemsize, 0)
    return is_short or (needs_copy and few.rows * (problem.k + _EPILOGUE_TERMS) <= _COPY_TERMS)


def refusal(problem: Problem, device: Device) -> str | None:
    result = problem.result
    if result.whole_outs or len({x.axis for x in result.reductions}) > 1:
        return "takes only an epilogue whose outputs are all reduced, along one axis"
    if problem.k > _LONGEST_K:
        return f"takes a K of up to {_LONGEST_K}, not {problem.k:,}"
    if problem.operator is not PLUS_TIMES or not {problem.a.dtype, problem.b.dtype} <= {F16, BF16, F32, F64}:
        return "takes only the ordinary product of floats of 16 bits or more"
    is_special = problem.reads_through or problem.format_family or any(problem.scales) or problem.precision
    if is_special or problem.has_several_bs or passes.are_needed(problem) or problem.batch_invariant:
        return "takes two plain matrices, with no transform, scales, precision or batch_invariant=True"
    return None


def is_chosen(problem: Problem, device: Device, pins: Params) -> bool:
    is_wanted = pins.kernel in KERNELS or (pins == NO_PINS and may_win(problem, device))
    return is_wanted and not refusal(problem, device)


def fusion(problem: Problem, device: Device, pins: Params) -> Fusion:
    return NO_FUSION


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
    if pins.lanes not in (None, *_ALL_LANES) or (pins.block_m or 1) > 8:
        raise ValueError(
            "params: the short_k kernel takes a block_m of up to 8, and lanes that are a power of two up to "
            f"{MOST_LANES}"
        )
    swap = problem.result.is_column_major
    x = problem.transposed() if swap else problem
    height, spans = pins.block_m or _height(x), {round_up(ceil_div(x.n, y), RUN) for y in _ALL_PARTS}
    time_us, lanes, span = min(
        (_time_us(x, height, lanes, span, device), lanes, span)
        for lanes in ([pins.lanes] if pins.lanes else _ALL_LANES)
        for span in spans
    )
    launch_of = partial(short_k.launch, height, lanes, span)
    launch = reductions.add_fused(launches, x, WarpLayout(height, span, ()), launch_of)
    params = updated(NO_PINS, kernel=KERNELS[0], swap=swap, block_m=height, lanes=lanes)
    return Choice(
        params, launch, "K is short enough for each thread to keep its rows in registers.", problem, time_us
    )


def _time_us(problem: Problem, height: int, lanes: int, span: int, device: Device) -> float:
    """More lanes or shorter spans give more blocks, but each loads its own rows of A and columns of B."""
    k, parts, reductions = problem.k, ceil_div(problem.n, span), len(problem.result.reductions)
    blocks = problem.a.batches * ceil_div(problem.m * lanes, height * THREADS) * parts
    steps, copies = ceil_div(span, lanes * RUN), ceil_div(span, THREADS)
    instructions = height * (
        steps * RUN * (k + 5 * reductions) + 6 * k + reductions * (50 + 15 * lanes.bit_length())
    )
    instructions += copies * (80 + 8 * k)
    shared = ceil_div(blocks, device.multiprocessors) * instructions * _INSTRUCTION_US
    alone = instructions * _LONE_INSTRUCTION_US + (copies if k else steps) * _LOAD_US
    states_us = problem.a.batches * problem.m * parts * reductions * 32e6 / device.memory_bytes_per_s
    return math.hypot(shared, alone) + (_PASS_US + states_us if parts > 1 else 0)


def _height(problem: Problem) -> int:
    """More rows share each load of B, until they take too many registers."""
    registers = (
        (problem.k + RUN * len(problem.result.reductions)) * working_dtype(problem.sum_dtype).itemsize // 4
    )
    return 1 if not problem.k else 4 if registers <= 24 else 2 if registers <= 72 else 1
