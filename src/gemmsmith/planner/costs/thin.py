"""How long the thin kernel will take: the slowest of its instructions, caches, bytes and waits."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.backends.device import Device
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.kernels.simt.lane_sums import MOST_TASKS, THREADS
from gemmsmith.planner.costs import copies
from gemmsmith.planner.costs.arithmetic import ceil_div, norm, round_up
from gemmsmith.planner.products import bytes_at

_WARP, _LINE, _SECTOR = 32, 128, 32  # the last two are bytes
_SPAN_STEP = 64  # A part of K is a multiple of this, so that it starts as well aligned as K does.
_MOST_PARTS = 4096
_SHARING_ROWS = 8  # of tiles in a block, which read the same columns of B
_CACHED_BYTES = 2**22  # A smaller B stays in the L2 cache while the tiles sweep the result row by row.


class Traits(NamedTuple):
    """Each is a column, with a row for each way to run the product."""

    height: Any
    width: Any
    step_k: Any
    unroll: Any
    blocks_per_multiprocessor: Any
    arithmetic: Any  # instructions in a step
    a_loads: Any  # in a step
    a_load_bytes: Any
    b_loads: Any
    b_load_bytes: Any
    stored: Any  # neighbours in one store
    lanes: Any
    are_lanes_adjacent: Any
    parts: Any  # a negative number stands for as many parts as fill the GPU that many times


class Estimate(NamedTuple):
    time_us: Any
    span: Any  # of K, for each tile
    band: Any  # columns of tiles


def estimate(x: Traits, problem: Problem, m: Any, n: Any, bytes_moved: Any, device: Device) -> Estimate:
    """`problem` is as the kernel sees it, except that its result is `m` by `n`."""
    r, sms, k = device.rates.thin, device.multiprocessors, problem.k
    down, across, in_block = ceil_div(m, x.height), ceil_div(n, x.width), THREADS / x.lanes
    tiles, stride = problem.a.batches * down * across, x.lanes * x.step_k * x.unroll
    filling = np.clip(
        np.floor(-x.parts * sms * x.blocks_per_multiprocessor * in_block / tiles),
        1,
        np.minimum(ceil_div(k, stride), _MOST_PARTS),
    )
    span = np.minimum(round_up(k / np.where(x.parts > 0, x.parts, filling), _SPAN_STEP), k)
    parts, turns = ceil_div(k, span), ceil_div(span, stride)
    blocks = ceil_div(ceil_div(tiles * parts, in_block), sms)  # on the busiest SM
    warps = blocks * np.minimum(THREADS, round_up(tiles * parts * x.lanes, _WARP)) / _WARP
    is_cached = (x.lanes == 1) & (n * k * problem.b.dtype.itemsize < _CACHED_BYTES) & (k <= 8)
    band = np.minimum(
        across, np.where(is_cached, across, ceil_div(in_block, np.minimum(down, _SHARING_ROWS)))
    )

    def spread(count: Any) -> tuple[Any, Any, Any]:
        """Return how many columns of tiles, rows of tiles and matrices hold `count` neighbouring tiles."""
        cols = np.minimum(count, band)
        rows = np.minimum(count / cols, down)
        cols = np.minimum(count / rows, across)
        return cols, rows, count / (cols * rows)

    lanes = np.where(x.are_lanes_adjacent, np.minimum(x.lanes, _WARP), ceil_div(_WARP, in_block))  # in a warp
    cols, rows, matrices = spread(_WARP / lanes)
    a, b, out = problem.a, problem.b.transposed(), problem.result.out
    a_lines = _touched(a, m, k, (rows, x.height), (lanes, x.step_k), matrices, x.a_load_bytes, _LINE)
    b_lines = _touched(b, n, k, (cols, x.width), (lanes, x.step_k), matrices, x.b_load_bytes, _LINE)
    a_clocks, b_clocks = (
        np.maximum(lines * r.line_clocks, size * _WARP / _LINE)
        for lines, size in ((a_lines, x.a_load_bytes), (b_lines, x.b_load_bytes))
    )
    loading = warps * ceil_div(span, x.lanes * x.step_k) * (x.a_loads * a_clocks + x.b_loads * b_clocks)

    sums = x.height * x.width * problem.accumulators
    stores = np.minimum(x.height, m) * ceil_div(np.minimum(x.width, n), x.stored) * len(problem.result.outs)
    size = x.stored * out.dtype.itemsize
    if problem.result.is_paired:
        stores, out = stores / 2, replace(out, dtype=np.dtype(f"V{2 * out.dtype.itemsize}"))
        size = out.dtype.itemsize
    sectors = stores * _touched(out, m, n, (rows, x.height), (cols, x.width), matrices, size, _SECTOR)
    cols, rows, matrices = spread(in_block)
    fetched = (
        np.minimum(rows * x.height, m) * a.dtype.itemsize + np.minimum(cols * x.width, n) * b.dtype.itemsize
    )
    sectors = (
        warps * sectors * lanes / x.lanes + warps / (THREADS / _WARP) * matrices * span * fetched / _SECTOR
    )

    step = x.arithmetic + r.load_instructions * (x.a_loads + x.b_loads)
    each = r.setup_instructions + turns * x.unroll * step + 2 * sums * np.log2(x.lanes)
    each = each + r.store_instructions * stores * lanes / x.lanes
    exchanges = (x.lanes / lanes - 1) * x.height * r.exchange
    # A warp that is alone issues an instruction every few clocks, so its own instructions are a wait too.
    waiting = r.block + turns * r.latency + exchanges + each * r.lone_clocks / device.rates.sm.clocks_per_us
    clocks = warps * each * r.instruction_clocks, loading, sectors * r.sector_clocks
    # Memory is read at its full rate only if the SMs have like shares of it.
    imbalance = blocks * sms / ceil_div(tiles * parts, in_block)
    limits = (
        ceil_div(blocks, x.blocks_per_multiprocessor) * waiting,
        r.memory_factor
        * np.minimum(imbalance, 2) ** r.imbalance_order
        * copies.moving_us(bytes_moved, device),
        *(count / device.rates.sm.clocks_per_us for count in clocks),
    )
    partial_bytes = (
        parts * problem.a.batches * m * n * problem.accumulators * problem.result.acc_dtype.itemsize
    )
    adding = (parts > 1) * (r.adding + copies.moving_us(2 * partial_bytes, device))
    time_us = r.launch + norm(r.order, *limits) + adding
    return Estimate(np.where(tiles * parts > MOST_TASKS, np.inf, time_us), span, band)


def bytes_moved(problem: Problem, ms: Any) -> Any:
    return bytes_at([problem.a, *problem.result.outs], ms) + problem.b.distinct_bytes


def _touched(
    x: Matrix,
    rows: Any,
    cols: Any,
    down: tuple[Any, Any],
    across: tuple[Any, Any],
    matrices: Any,
    size: Any,
    unit: int,
) -> Any:
    """Return how many units of memory one access of a warp touches, if each thread moves `size` bytes.

    `down` and `across` give the number of different threads along that axis, and the elements between them.
    The matrix is taken to be dense, since its real strides may depend on M.
    """
    (inner, length), outer = ((down, rows), across) if x.strides[-2] == 1 else ((across, cols), down)
    itemsize = x.dtype.itemsize
    along = (inner[0] - 1) * inner[1] * itemsize + size
    in_matrix = along + (outer[0] - 1) * outer[1] * length * itemsize
    units = np.minimum(np.minimum(inner[0], ceil_div(along, unit)) * outer[0], ceil_div(in_matrix, unit))
    if not any(x.strides[:-2]):
        return units
    return np.minimum(units * matrices, ceil_div(in_matrix + (matrices - 1) * rows * cols * itemsize, unit))
