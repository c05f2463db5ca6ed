"""How long a kernel that gives each block one tile will take."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gemmsmith.backends.device import Device
from gemmsmith.core.operators import working_dtype
from gemmsmith.core.problem import VECTOR_BYTES, Matrix, Problem
from gemmsmith.kernels.operands.strided import planes_of, real_dtype
from gemmsmith.kernels.sm80.operands import row_alignment
from gemmsmith.lang import F64, DType
from gemmsmith.planner.costs import copies
from gemmsmith.planner.costs.arithmetic import ceil_div, norm, triangle_tiles
from gemmsmith.planner.products import bytes_at

MOST_ADDED_IN_ORDER = 16  # parts of K. Several threads share each element's sum of more.


class Traits(NamedTuple):
    """Each is a column, with a row for each way to run the product. The last five are a TiledKernel's."""

    parts: Any
    span: Any  # of K, for each block
    height: Any  # of a tile, along M even if the kernel swaps the operands
    width: Any
    is_column_major: Any  # whether the result does, as the kernel sees it
    block_k: Any
    stages: Any
    resident_blocks: Any
    operations_per_us: Any
    lone_slowdown: Any


def mma_operations_per_us(
    block_m: int, block_n: int, read: DType, multiplied: DType, device: Device
) -> float:
    """Return one SM's rate in the mma kernel. A complex multiply-add counts as two operations."""
    r, loads = device.rates.tiled, 1 / block_m + 1 / block_n  # for each multiply-add
    if multiplied != F64:
        return float(r.f16_operations_per_us * 2 / multiplied.itemsize / (1 + r.f16_load_factor * loads))
    factor, planes = r.f64_load_factor if real_dtype(read) == F64 else r.widened_load_factor, planes_of(read)
    return float(r.f64_operations_per_us / planes**2 / (1 + factor * loads / planes))


def microseconds(x: Traits, problem: Problem, ms: Any, device: Device) -> Any:
    """`ms` replace the problem's M."""
    r, size = device.rates.tiled, problem.a.dtype.itemsize
    if triangle := problem.result.triangle:
        in_matrix = triangle_tiles(ms, problem.n, x.height, x.width, triangle)
    else:
        in_matrix = ceil_div(ms, x.height) * ceil_div(problem.n, x.width)
    blocks, steps = x.parts * problem.a.batches * in_matrix, ceil_div(x.span, x.block_k)
    tiles = ceil_div(blocks, device.multiprocessors)  # on the busiest SM
    rounds = ceil_div(tiles, x.resident_blocks)
    # The first SMs to finish a round each take as many further blocks as they have room for.
    tiles = tiles + r.crowding_factor * (rounds > 1) * (rounds * x.resident_blocks - tiles)

    # Rows that start at multiples of fewer than 16 bytes take more instructions to load.
    narrow = sum(
        side * x.block_k * size / width * (width < VECTOR_BYTES)
        for side, width in ((x.height, _load_bytes(problem.a)), (x.width, _load_bytes(problem.b)))
    )
    step = 2 * x.height * x.width * x.block_k / x.operations_per_us + r.narrow_load * narrow + r.step
    step = step + r.staged_byte * (x.height + x.width) * x.block_k * size  # the zeros past the edges too
    used_rows, used_cols = np.minimum(x.height, ms), np.minimum(x.width, problem.n)
    sums = problem.accumulators * x.height * x.width
    work = steps * step + r.block + r.sum * sums
    # Stores down the columns, or into rows that aren't aligned, waste part of each sector.
    waste = np.where(x.is_column_major, r.column_store, r.narrow_store * _wasted_bytes(problem))
    stored = used_rows * used_cols * problem.accumulators * (r.store + waste * (x.parts == 1))
    stored_bytes = used_rows * used_cols * sum(y.dtype.itemsize for y in problem.result.outs)
    moved = bytes_at([problem.a, *problem.result.outs], ms) + problem.b.distinct_bytes
    limits = (
        np.maximum(tiles, x.lone_slowdown) * work,
        rounds * (steps * r.step_latency / (x.stages - 1) + r.tile + r.stored_byte * stored_bytes),
        r.memory_factor * copies.moving_us(moved, device),
        tiles * (x.span * (used_rows + used_cols) * size * r.fetched_byte + stored),
    )
    partial_us = copies.moving_us(2 * copies.partial_bytes(problem, x.parts, ms), device)
    adding = (x.parts > 1) * (
        r.adding + r.part * np.minimum(x.parts, MOST_ADDED_IN_ORDER) + r.parts_factor * partial_us
    )
    return r.launch + norm(r.order, *limits) + adding


def _wasted_bytes(problem: Problem) -> int:
    """A thread's neighbours that take several stores each touch the same sectors. Count that for one sum."""
    result, run = problem.result, VECTOR_BYTES // working_dtype(problem.sum_dtype).itemsize
    size = result.out.dtype.itemsize
    vector = (
        2 * size
        if result.is_paired
        else max(size, row_alignment(result.out), row_alignment(result.out.transposed()))
    )
    return size * max(0, run * size * len(result.outs) // vector - 1)


def _load_bytes(x: Matrix) -> int:
    return (
        VECTOR_BYTES if x.indexing else max(row_alignment(x), row_alignment(x.transposed()), x.dtype.itemsize)
    )
