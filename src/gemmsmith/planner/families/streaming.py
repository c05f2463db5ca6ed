"""The kernel for a codebook times a few rows, on the tensor cores of sm_80 and later."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from gemmsmith.backends.device import Device
from gemmsmith.core.operators import PLUS_TIMES
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.kernels import ceil_div, round_up
from gemmsmith.kernels.operands.decoders import can_pair_rows
from gemmsmith.kernels.operands.lookup import Codes, can_decode
from gemmsmith.kernels.sm80.gemv import Streaming
from gemmsmith.kernels.sm80.gemv_operands import BoxStream, Shape, Stream
from gemmsmith.planner.choice import Choice
from gemmsmith.planner.families import mma
from gemmsmith.planner.launches import Fusion, Launches
from gemmsmith.planner.products import REMEMBERED

KERNELS: tuple[str, ...] = ("streaming",)

_WARPS, _PIECE_ROWS = 8, 32
_MOST_COLUMNS, MOST_ROWS, _MOST_DEPTH = 16, 128, 2**30
_ROWS_IN_FLIGHT = 80  # for each warp. They cover DRAM's latency, and more would delay the first.
_BARRIER_BYTES = 2048
_START = 2**17  # codes that take as long as a block's start


def _swaps(problem: Problem) -> bool:
    """The codebook is the kernel's A. Of two, that is the larger."""
    return problem.b.storage is not None and (problem.a.storage is None or problem.n >= problem.m)


def refusal(problem: Problem, device: Device) -> str | None:
    if reason := mma.architecture_refusal(device):
        return reason
    if problem.batch_invariant or problem.max_sms:
        return "takes neither batch_invariant=True nor max_sms"
    swaps = _swaps(problem)
    coded, columns = ([x.transposed() for x in problem.bs], problem.m) if swaps else ([problem.a], problem.n)
    if not all(map(can_decode, coded)) or problem.transforms[swaps] or problem.sum_dtype.itemsize != 4:
        return "takes a 16-bit product with a codebook whose rows run along K"
    if columns > _MOST_COLUMNS or problem.a.batches > 1 or problem.k > _MOST_DEPTH:
        return f"multiplies a codebook by one matrix of up to {_MOST_COLUMNS} rows"
    kinds = [codes for x in coded if (codes := Codes.of(x))]
    if columns > 8 and any(x.bits == 2 for x in kinds):
        return "multiplies 2-bit codes by up to 8 rows"  # a step of more wouldn't fit in registers
    if any(x.span * x.bits < 128 and not x.quantized for x in kinds):
        return "needs each 16 bytes of codes to share a scale"
    if problem.operator is not PLUS_TIMES or problem.result.tile:
        return "takes no operator and no tile epilogue"
    return None


def fusion(problem: Problem, device: Device, pins: Params) -> Fusion:
    return Fusion(a=not _swaps(problem), b=_swaps(problem))


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
    swap = _swaps(problem)
    oriented = launches.in_stored_order(problem.transposed() if swap else problem)
    b = launches.readable(oriented.b.transposed(), "a" if swap else "b", by_rows=True).transposed()
    params, kernel = _best(oriented.a, round_up(oriented.n, 8), swap, device, pins)
    launch = kernel.launch(oriented.with_matrices(oriented.a, [b]))
    launches.add(launch, "the product and its epilogue")
    reason = "So few rows wait only for the codes, which this tile shares out most evenly."
    return Choice(params, launch, reason, problem)


@lru_cache(maxsize=REMEMBERED)
def _best(a: Matrix, columns: int, swap: bool, device: Device, pins: Params) -> tuple[Params, Streaming]:
    codes, width = Codes.of(a), pins.block_n or columns
    assert codes
    has_boxes, fitting = int(device.architecture.removeprefix("sm_")) >= 90, []
    half = device.shared_bytes_per_multiprocessor // 2
    for rows in range(16, MOST_ROWS + 1, 16):
        for stages in [pins.stages] if pins.stages else range(max(1, round(_ROWS_IN_FLIGHT / rows)), 0, -1):
            shape = Shape(
                a.dtype, codes.bits, rows, width, stages, _PIECE_ROWS, can_pair_rows(a) and rows <= a.rows
            )
            kernel = Streaming(codes, shape, _WARPS, BoxStream if has_boxes else Stream, half)
            if _fits(kernel, device) and pins.block_m in (None, rows):
                fitting.append(kernel)
                break
    fixed = Params(swap=swap, cluster_m=1, cluster_n=1, split=1, group=1, pack=False)
    if (
        not fitting
        or width not in (8, 16)
        or width < columns
        or any(fixed.pinned().get(x, y) != y for x, y in pins.pinned().items())
    ):
        raise ValueError(
            f"params: the streaming kernel has a block_m of 16, 32 and so on to {MOST_ROWS}, a block_n "
            "of 8 or 16 that covers the rows, and the stages that fit. Pin nothing else."
        )

    def relative_time(x: Streaming) -> float:
        """The unit is the time of one row of codes. A column of B takes two."""
        rounds = ceil_div(ceil_div(a.rows, x.shape.block_m), device.multiprocessors)
        return rounds * (x.shape.block_m + 2 * width + _START / a.cols)

    kernel = min(fitting, key=relative_time)
    params = replace(
        fixed, kernel="streaming", block_m=kernel.shape.block_m, block_n=width, stages=kernel.shape.stages
    )
    return params, kernel


def _fits(kernel: Streaming, device: Device) -> bool:
    return kernel.data_bytes + kernel.codes.table_bytes + _BARRIER_BYTES <= device.shared_bytes
