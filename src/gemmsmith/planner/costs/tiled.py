"""How long a kernel that gives each block one tile will take."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gemmsmith.backends.device import Device
from gemmsmith.backends.rates import Rates
from gemmsmith.core.arithmetic import is_fp8
from gemmsmith.core.operators import working_dtype
from gemmsmith.core.problem import VECTOR_BYTES, Matrix, Problem
from gemmsmith.kernels.operands.strided import planes_of, real_dtype
from gemmsmith.kernels.sm80.accumulators import stored_run
from gemmsmith.kernels.sm80.operands import row_alignment
from gemmsmith.lang import F32, F64
from gemmsmith.planner.costs import copies
from gemmsmith.planner.costs.arithmetic import ceil_div, norm, triangle_tiles
from gemmsmith.planner.products import bytes_at

_LINE_BYTES, _SECTOR_BYTES = 128, 32
_ROOMY_SHARE = 0.65  # of an SM's shared memory. If the stages take more, they leave the L1 cache too little.


class Traits(NamedTuple):
    """Each is a column, with a row for each way to run the product. The last seven describe the kernel."""

    parts: Any
    span: Any  # of K, for each block
    height: Any  # of a tile, along M even if the kernel swaps the operands
    width: Any
    is_column_major: Any  # whether the result does, as the kernel sees it
    block_k: Any
    mma_k: Any
    stages: Any
    resident_blocks: Any
    operations_per_us: Any
    threads: Any
    is_portable: Any


class Work(NamedTuple):
    """The counts are those of one block, unless they say otherwise."""

    tiles: Any  # on the busiest SM
    rounds: Any  # of as many blocks as that SM holds
    spare_places: Any  # in the last of several rounds
    schedulers: Any  # the block's warps, over the four that an SM can issue at once
    k_tiles: Any
    full_k_tiles: Any  # the same, less the MMAs that a ragged one skips
    blocking_loads: Any  # operands in a step that pass through registers
    stages: Any
    operations: Any  # in a step, as are the next two
    narrow_loads: Any
    staged_bytes: Any
    operations_per_us: Any
    accumulators: Any
    stores: Any  # of all its threads
    stored_bytes: Any
    restored_bytes: Any  # of sectors that a later store touches again
    column_stores: Any  # elements whose neighbours in memory are in other rows
    fetched_bytes: Any
    straddling_bytes: Any  # those of them in rows that aren't aligned to the cache's lines
    crowded_bytes: Any  # all of them, if they need more of the L1 cache than the stages leave
    blocks: Any  # this and the rest are for the whole product
    memory_us: Any
    imbalance: Any  # the busiest SM's share of the blocks over the mean share, less 1
    is_split: Any
    elements: Any  # of the result
    parts_us: Any  # for the parts' sums to cross the memory bus


def mma_operations_per_us(warp_m: Any, warp_n: Any, problem: Problem, r: Rates) -> Any:
    """Return one SM's rate in the mma kernel. A complex multiply-add counts as two operations."""
    read, loads = problem.a.dtype, 1 / warp_m + 1 / warp_n  # of fragments, for each multiply-add
    if problem.sum_dtype != F64:
        size = 2 if is_fp8(read) else read.itemsize
        slowdown = (1 + r.f16_load_factor * loads) / (1 + r.f16_load_factor / 32)  # from a warp of 64 x 64
        return r.f16_operations_per_us * 2 / size / slowdown
    factor, planes = r.widened_load_factor if real_dtype(read) == F32 else r.f64_load_factor, planes_of(read)
    return r.f64_operations_per_us / planes**2 / (1 + factor * loads / planes)


def portable_operations_per_us(block_m: Any, block_n: Any, problem: Problem, r: Rates) -> Any:
    """Loads from shared memory take the slots of multiply-adds, and small tiles need more of them."""
    slots = problem.operator.cost + r.f32_load_factor * (1 / block_m + 1 / block_n)
    return r.f32_operations_per_us * 4 / working_dtype(problem.sum_dtype).itemsize / slots


def microseconds(w: Work, r: Rates) -> Any:
    """This is only arithmetic, so that it also takes PyTorch's tensors when the rates are fitted."""
    multiplying = w.full_k_tiles * w.operations / w.operations_per_us
    loop = multiplying + w.k_tiles * (r.narrow_load * w.narrow_loads + r.staged_byte * w.staged_bytes)
    ends = r.block + r.sum * w.accumulators + r.store * w.stores
    fetched = w.fetched_bytes + r.straddling_factor * w.straddling_bytes + r.crowded_factor * w.crowded_bytes
    stored = r.stored_byte * w.stored_bytes + r.restored_byte * w.restored_bytes
    stored = stored + r.column_store * w.column_stores
    work = norm(r.work_order, loop + w.k_tiles * r.step + ends, r.fetched_byte * fetched + stored)
    # A block that has the SM to itself has few warps to fill its waits, and may leave tensor cores idle.
    alone = loop * norm(r.lone_order, r.lone_factor, r.lone_warp_factor / w.schedulers)
    alone = alone + w.k_tiles * (r.lone_step + r.lone_narrow_load * w.narrow_loads / w.schedulers)
    alone = norm(r.step_order, alone, w.k_tiles * r.step_latency / (w.stages - 1), r.fetched_byte * fetched)
    alone = alone + w.k_tiles * w.blocking_loads * r.blocking_load + r.tile + stored
    alone = alone + r.lone_end_factor * ends / w.schedulers
    # Further blocks on the SM fill those waits, and then each adds its work.
    together = (w.tiles + r.crowding_factor * w.spare_places) / w.rounds
    in_sm = w.rounds * (alone**r.sm_order + (together**r.sm_order - 1) * work**r.sm_order) ** (1 / r.sm_order)
    # In a long kernel the clock falls until the power fits, and fetching bytes takes power.
    in_sm = in_sm + w.tiles * fetched * r.throttling_byte * in_sm / (in_sm + r.throttling)
    memory = (r.memory_factor + r.imbalance_factor * w.imbalance) * w.memory_us
    adding = w.is_split * (r.adding + r.added_element * w.elements + r.parts_factor * w.parts_us)
    return r.launch + norm(r.order, in_sm, memory, w.blocks * fetched * r.l2_byte) + adding


def count(x: Traits, problem: Problem, ms: Any, device: Device) -> Work:
    """`ms` replace the problem's M."""
    size, result = problem.a.dtype.itemsize, problem.result
    if result.triangle:
        in_matrix = triangle_tiles(ms, problem.n, x.height, x.width, result.triangle)
    else:
        in_matrix = ceil_div(ms, x.height) * ceil_div(problem.n, x.width)
    blocks, is_split = x.parts * problem.a.batches * in_matrix, x.parts > 1
    tiles = ceil_div(blocks, device.multiprocessors)
    rounds = ceil_div(tiles, x.resident_blocks)
    # Rows that start at multiples of fewer than 16 bytes take more instructions to load.
    narrow_loads = sum(
        side * x.block_k * size / width * (width < VECTOR_BYTES)
        for side, width in ((x.height, _load_bytes(problem.a)), (x.width, _load_bytes(problem.b)))
    )
    rows, cols = ms / ceil_div(ms, x.height), problem.n / ceil_div(problem.n, x.width)  # that a tile uses
    dtype = working_dtype(problem.sum_dtype)
    run, longest = stored_run(result, dtype), VECTOR_BYTES // dtype.itemsize
    stored_bytes = rows * cols * sum(y.dtype.itemsize for y in result.outs)
    moved = bytes_at([problem.a, *result.outs], ms) + problem.b.distinct_bytes
    shared_bytes = x.resident_blocks * x.stages * (x.height + x.width) * x.block_k * size
    is_crowded = (shared_bytes > _ROOMY_SHARE * device.shared_bytes) & needs_l1(problem, x.height, x.width)
    # Where a tile ends within a sector of the result, its neighbour writes that sector again.
    pitch = result.out.strides[-2] * result.out.dtype.itemsize * (not result.out.is_column_major)
    shared_sectors = rows * (problem.n > x.width) * (pitch % _SECTOR_BYTES > 0)
    return Work(
        tiles=tiles,
        rounds=rounds,
        spare_places=(rounds > 1) * (rounds * x.resident_blocks - tiles),
        schedulers=x.threads / 128,
        k_tiles=ceil_div(x.span, x.block_k),
        full_k_tiles=ceil_div(x.span, x.mma_k) * x.mma_k / x.block_k,
        blocking_loads=sum(_load_bytes(y) < 4 for y in (problem.a, problem.b)),
        stages=x.stages,
        operations=2 * x.height * x.width * x.block_k,
        narrow_loads=narrow_loads,
        staged_bytes=(x.height + x.width) * x.block_k * size,  # the zeros past the edges too
        operations_per_us=x.operations_per_us,
        accumulators=problem.accumulators * x.height * x.width,
        stores=x.height * x.width / run,
        stored_bytes=stored_bytes,
        restored_bytes=np.where(
            x.is_portable, stored_bytes * (longest / run - 1), shared_sectors * _SECTOR_BYTES
        ),
        column_stores=rows * cols * problem.accumulators * x.is_column_major,
        fetched_bytes=x.span * size * (rows + cols),
        straddling_bytes=x.span * size * (rows * _straddles(problem.a) + cols * _straddles(problem.b)),
        crowded_bytes=x.span * size * (rows + cols) * is_crowded * (1 - x.is_portable),
        blocks=blocks,
        memory_us=copies.moving_us(moved, device),
        imbalance=np.minimum(tiles * device.multiprocessors / blocks, 2) - 1,
        is_split=is_split,
        elements=problem.a.batches * ms * problem.n,
        parts_us=copies.moving_us(2 * copies.partial_bytes(problem, x.parts, ms), device),
    )


def needs_l1(problem: Problem, height: Any, width: Any) -> Any:
    """Return whether the size of the L1 cache limits a tile's loads.

    Float64 rows that aren't aligned to 16 bytes are copied through that cache. The narrowest tiles wait only
    for those copies, and wider ones gain more from their stages.
    """
    a, b = (
        not x.indexing and x.dtype == F64 and row_alignment(x) == 8
        for x in (problem.a, problem.b.transposed())
    )
    return (a & (width == 16) & (height > 16)) | (b & (height == 16) & (width > 16))


def _straddles(x: Matrix) -> bool:
    return not x.indexing and max(x.strides[-2:]) * x.dtype.itemsize % _LINE_BYTES != 0


def _load_bytes(x: Matrix) -> int:
    return (
        VECTOR_BYTES if x.indexing else max(row_alignment(x), row_alignment(x.transposed()), x.dtype.itemsize)
    )
