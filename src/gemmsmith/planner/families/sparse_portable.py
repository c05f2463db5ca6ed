"""Choose the portable block-sparse kernel's tile, and whether to cut long lines into parts."""

from __future__ import annotations

from dataclasses import replace

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Launch
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.schedulers.block_sparse import block_of, format_of
from gemmsmith.kernels.simt.sparse import SparsePortable
from gemmsmith.kernels.simt.sparse_operands import LineOrder
from gemmsmith.lang import F32, F64
from gemmsmith.planner.choice import Choice, reason_for, with_pinned_tile
from gemmsmith.planner.costs.sparse import microseconds, tiles_of
from gemmsmith.planner.families import partial_sums
from gemmsmith.planner.launches import Launches
from gemmsmith.planner.tiled import MOST_PARTS

_SPLITS = 1, 2, 4, 8, 16, 32, 64
_MOST_PARTIAL_BYTES = 2**26  # unless the split is pinned


def menu(problem: Problem, device: Device, pins: Params) -> list[SparsePortable]:
    (height, block_cols), kernels = block_of(problem.a), []
    resident, copies = _reading(problem, device)
    for m in {min(height, 32), min(height, 64)}:
        for n in (32, 64, 128, 256):
            if problem.sum_dtype == F64:  # its sums take twice the registers, so a warp is half as wide
                kernels += [SparsePortable(m, 16, n, 32, 2, dtype=F64)] * (max(m, 32) * n <= 32 * 128)
            elif m * n <= 32 * 256:
                k = min(block_cols, 32 if m + n <= 160 else 16)
                one_more = copies and n >= 128  # in narrower tiles, the teams' sums need those registers
                kernels.append(SparsePortable(m, k, n, min(n, 64), resident + one_more, copies))
    pinned = with_pinned_tile("portable", kernels, pins)
    if problem.batch_invariant:  # the tile decides how teams share K
        return [min(pinned, key=lambda x: (x.block_m, abs(x.block_n - 128)))]
    return pinned


def _reading(problem: Problem, device: Device) -> tuple[int, bool]:
    """Return the blocks that an SM has registers for, and whether B is copied past those registers."""
    b = problem.b
    by_vector = b.strides[-1] == 1 and b.alignment == 16 and not any(x % 4 for x in (*b.strides[:-1], b.cols))
    if not (by_vector and device.architecture.startswith("sm_")):
        return 2, False
    copies = b.dtype == F32 and not b.is_column_major and int(device.architecture.removeprefix("sm_")) >= 80
    return 3, copies


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
    if pins.has_clusters or pins.stages not in (None, 2):
        raise ValueError("params: the portable kernel has 2 stages, and no clusters")
    if (pins.split or 1) > MOST_PARTS:
        raise ValueError(f"params: split can be up to {MOST_PARTS}, not {pins.split}")
    longest, sums = max(format_of(problem.a).longest, 1), 4 * problem.a.batches * problem.m * problem.n
    splits = [pins.split] if pins.split else [x for x in _SPLITS if x == 1 or x * sums <= _MOST_PARTIAL_BYTES]
    splits = [1] if problem.batch_invariant else splits
    ranked = sorted(
        (
            (microseconds(kernel, problem, split, device), split, kernel)
            for kernel in menu(problem, device, pins)
            for split in sorted({ceil_div(longest, ceil_div(longest, x)) for x in splits})
        ),
        key=lambda x: x[0],
    )
    priced = [
        (us, Params(kernel="portable", block_m=x.block_m, block_n=x.block_n, stages=2, split=split))
        for us, split, x in ranked
    ]
    _, split, kernel = ranked[0]
    order = order_of(kernel, problem, split, device, pins.group)
    launch = partial_sums.add(
        launches, problem, split, lambda x: _launch(kernel, x, ceil_div(longest, split), order)
    )
    return Choice(replace(priced[0][1], group=order.group), launch, reason_for(priced), problem)


def _launch(kernel: SparsePortable, problem: Problem, span: int, order: LineOrder) -> Launch:
    # Blocks that start early crowd onto the SMs that are free first, which undoes a fold.
    return replace(kernel.launch(problem, span, order), may_start_early=not order.folded)


def order_of(
    kernel: SparsePortable, problem: Problem, split: int, device: Device, group: int | None
) -> LineOrder:
    (rows, cols), batches = tiles_of(kernel, problem), problem.a.batches * split
    # Every line reads a panel of b, so that should stay in the L2.
    fitting = device.l2_bytes // 3 * split // (problem.k * kernel.block_n * problem.b.dtype.itemsize)
    panels = ceil_div(cols * batches, group or max(fitting, 1))
    order = LineOrder(rows, cols, batches, ceil_div(cols * batches, panels))
    at_once = min(order.blocks, device.multiprocessors * kernel.blocks_per_multiprocessor)
    return order._replace(folded=range(device.multiprocessors, at_once) or range(0))
