"""How long the thin kernel will take: the slowest of its instructions, caches, bytes and waits."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.backends.device import Device
from gemmsmith.backends.rates import Rates
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.kernels.simt.lane_sums import THREADS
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
    run: Any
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
    parts: Any  # a negative number stands for as many parts as fill the GPU that many times


class Grid(NamedTuple):
    span: Any  # of K, for each tile
    are_lanes_adjacent: Any
    band: Any  # columns of tiles
    tasks: Any


class Work(NamedTuple):
    """The counts are those of one thread, unless they say otherwise."""

    warps: Any  # on the busiest SM
    rounds: Any  # of as many blocks as that SM holds
    turns: Any  # of the main loop. Each waits for memory once.
    arithmetic: Any  # instructions
    loads: Any
    pointers: Any
    shuffles: Any
    exchanges: Any  # of sums between warps
    stores: Any
    lines: Any  # of the L1 cache, that a warp's loads touch
    conflicting_lines: Any  # those of them that are read in the same banks
    loaded_bytes: Any
    fetched_sectors: Any  # from the L2 cache, by the busiest SM
    stored_sectors: Any  # likewise
    stored_lines: Any
    memory_us: Any  # this and the rest are for the whole product
    imbalance: Any  # the busiest SM's share of the blocks over the mean share, less 1
    scattering: Any  # a thread's runs after the first, times the result's share of the bytes
    overfetching: Any  # a sector over the bytes that a block reads in a row, unless those are whole lines
    is_split: Any
    parts_us: Any  # for the parts' sums to cross the memory bus


def microseconds(w: Work, r: Rates) -> Any:
    """This is only arithmetic, so that it also takes PyTorch's tensors when the rates are fitted."""
    instructions = r.setup_instructions + w.arithmetic + r.load_instructions * w.loads
    instructions = instructions + r.pointer_instructions * w.pointers + r.shuffle_instructions * w.shuffles
    instructions = instructions + r.store_instructions * w.stores
    # A warp that is alone issues an instruction every few clocks, so its own instructions are a wait too.
    waiting = r.block + w.turns * r.latency + w.exchanges * r.exchange + instructions * r.lone_instruction
    in_sm = norm(
        r.sm_order,
        w.rounds * waiting,
        w.warps * instructions * r.instruction,
        w.warps
        * (w.lines * r.line + w.conflicting_lines * r.conflicting_line + w.loaded_bytes * r.loaded_byte),
        w.fetched_sectors * r.fetched_sector
        + w.stored_sectors * r.stored_sector
        + w.stored_lines * r.stored_line,
    )
    slowdown = r.imbalance_factor * w.imbalance + r.scattering_factor * w.scattering
    memory = (r.memory_factor + slowdown + r.overfetching_factor * w.overfetching) * w.memory_us
    return r.launch + norm(r.order, in_sm, memory) + w.is_split * (r.adding + r.parts_factor * w.parts_us)


def count(x: Traits, problem: Problem, m: Any, n: Any, bytes_moved: Any, device: Device) -> tuple[Grid, Work]:
    """`problem` is as the kernel sees it, except that its result is `m` by `n`."""
    sms, k, a, b, out = (
        device.multiprocessors,
        problem.k,
        problem.a,
        problem.b.transposed(),
        problem.result.out,
    )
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

    # Neighbouring threads should read neighbouring parts of the larger operand.
    is_adjacent = np.where(
        m > n,
        (a.strides[-1] == 1) | (down * x.lanes <= _WARP),
        (b.strides[-1] == 1) | (across * x.lanes <= _WARP),
    )
    lanes = np.where(is_adjacent, np.minimum(x.lanes, _WARP), ceil_div(_WARP, in_block))  # in a warp
    cols, rows, matrices = spread(_WARP / lanes)
    a_lines = _touched(a, m, k, (rows, x.height), (lanes, x.step_k), matrices, x.a_load_bytes, _LINE)
    b_lines = _touched(b, n, k, (cols, x.run), (lanes, x.step_k), matrices, x.b_load_bytes, _LINE)
    steps = ceil_div(span, x.lanes * x.step_k)

    stores = np.minimum(x.height, m) * ceil_div(np.minimum(x.width, n), x.stored) * len(problem.result.outs)
    stores, size = stores * lanes / x.lanes, x.stored * out.dtype.itemsize  # only some warps store
    if problem.result.is_paired:
        stores, out = stores / 2, replace(out, dtype=np.dtype(f"V{2 * out.dtype.itemsize}"))
        size = out.dtype.itemsize
    sectors, lines = (
        _touched(out, m, n, (rows, x.height), (cols, x.run), matrices, size, unit)
        for unit in (_SECTOR, _LINE)
    )
    cols, rows, matrices = spread(in_block)
    fetched = (
        np.minimum(rows * x.height, m) * a.dtype.itemsize + np.minimum(cols * x.width, n) * b.dtype.itemsize
    )
    partial_bytes = parts * a.batches * m * n * problem.accumulators * problem.result.acc_dtype.itemsize
    sums = x.height * x.width * problem.accumulators
    # If lanes aren't adjacent, a block reads a short piece of each row of the larger operand.
    piece = in_block * np.where(m > n, x.height, x.width) * a.dtype.itemsize
    splits_lines = (piece < _LINE) | (
        np.where(m > n, a.strides[-1], b.strides[-1]) * a.dtype.itemsize % _LINE > 0
    )
    return Grid(span, is_adjacent, band, tiles * parts), Work(
        warps=warps,
        rounds=ceil_div(blocks, x.blocks_per_multiprocessor),
        turns=turns + (k % x.step_k > 0),
        arithmetic=turns * x.unroll * x.arithmetic,
        loads=turns * x.unroll * (x.a_loads + x.b_loads),
        pointers=x.a_loads + x.b_loads,
        shuffles=sums * np.log2(lanes),
        exchanges=(x.lanes / lanes - 1) * x.height,
        stores=stores,
        lines=steps * (x.a_loads * a_lines + x.b_loads * b_lines),
        conflicting_lines=steps
        * (
            x.a_loads * (a_lines - 1) * _conflicts(a, x.height)
            + x.b_loads * (b_lines - 1) * _conflicts(b, x.run)
        ),
        loaded_bytes=steps * (x.a_loads * x.a_load_bytes + x.b_loads * x.b_load_bytes),
        fetched_sectors=warps / (THREADS / _WARP) * matrices * span * fetched / _SECTOR,
        stored_sectors=warps * stores * sectors,
        stored_lines=warps * stores * lines,
        memory_us=copies.moving_us(bytes_moved, device),
        imbalance=np.minimum(blocks * sms / ceil_div(tiles * parts, in_block), 2) - 1,
        scattering=(x.width / x.run - 1) * a.batches * m * n * out.dtype.itemsize / bytes_moved,
        overfetching=(~is_adjacent & (x.lanes > 1) & splits_lines) * _SECTOR / piece,
        is_split=parts > 1,
        parts_us=copies.moving_us(2 * partial_bytes, device),
    )


def bytes_moved(problem: Problem, ms: Any) -> Any:
    return bytes_at([problem.a, *problem.result.outs], ms) + problem.b.distinct_bytes


def _conflicts(x: Matrix, rows: Any) -> Any:
    """Return the share of a warp's lines that meet in the banks, if threads start that many rows apart."""
    apart = (rows * x.cols * x.dtype.itemsize).astype(int)
    return np.gcd(apart, _LINE) / _LINE * (x.strides[-1] == 1)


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
