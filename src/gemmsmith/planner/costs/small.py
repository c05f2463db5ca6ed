"""How long the small kernel will take: the slowest of its instructions, its bytes and its waits."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gemmsmith.backends.device import Device
from gemmsmith.backends.rates import Rates
from gemmsmith.core.problem import VECTOR_BYTES, Problem
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.simt.small import Run, Small, copied_bytes
from gemmsmith.kernels.simt.thread_tile import ThreadTile
from gemmsmith.planner.costs import copies
from gemmsmith.planner.costs.arithmetic import norm
from gemmsmith.planner.costs.thread_tile import arithmetic_instructions, loads_of

_WARP, _BANK_BYTES = 32, 128


class Work(NamedTuple):
    """The counts are those of one block, unless they say otherwise."""

    blocks: Any  # on the busiest SM
    rounds: Any  # of as many blocks as that SM holds
    warps: Any
    working_warps: Any  # that have tiles
    steps: Any
    arithmetic: Any  # instructions of one thread, in a step
    loads: Any  # likewise
    accumulators: Any  # of one thread
    vectors: Any  # that are copied in or stored
    passes: Any  # over the banks of shared memory
    memory_us: Any  # of the whole kernel


def microseconds(w: Work, r: Rates) -> Any:
    """This is only arithmetic, so that it also takes PyTorch's tensors when the rates are fitted."""
    multiplying = (
        w.steps * (w.arithmetic + r.load_instructions * w.loads) + r.sum_instructions * w.accumulators
    )
    instructions = w.working_warps * multiplying + w.warps * r.setup_instructions
    instructions = instructions + w.vectors * r.store_instructions / _WARP
    waiting = r.block + w.steps * r.step + multiplying * r.lone_instruction
    waiting = waiting + r.vector * w.vectors / (w.warps * _WARP)
    in_sm = norm(
        r.sm_order,
        w.rounds * waiting,
        w.blocks * instructions * r.instruction,
        w.blocks * w.passes * r.bank_pass,
    )
    return r.launch + norm(r.order, in_sm, r.memory_factor * w.memory_us)


def count(kernel: Small, tile: ThreadTile, run: Run, problem: Problem, device: Device) -> Work:
    outs = problem.result.outs
    all_blocks = ceil_div(problem.a.batches, run.matrices) * ceil_div(problem.m, run.rows)
    blocks = ceil_div(all_blocks, device.multiprocessors)  # on the busiest SM
    tiles = run.matrices * ceil_div(run.rows, tile.height) * ceil_div(problem.n, tile.width)
    warps, steps, loads = ceil_div(tiles, _WARP), problem.k // tile.step_k, loads_of(tile)
    a_bytes, b_bytes = copied_bytes(problem, run)
    accumulators = run.matrices * run.rows * problem.n * problem.accumulators

    vectors = a_bytes / problem.a.alignment + b_bytes / problem.b.alignment
    vectors += (
        accumulators * outs[0].dtype.itemsize / VECTOR_BYTES if outs[0].strides[-1] <= 1 else accumulators
    )
    down, across, size = ceil_div(run.rows, tile.height), ceil_div(problem.n, tile.width), tile.dtype.itemsize
    cols, rows = min(across, _WARP), min(down, ceil_div(_WARP, across))  # of the tiles in a warp
    matrices = min(run.matrices, ceil_div(_WARP, down * across))

    def passes_of(size: int, *axes: tuple[int, int]) -> float:
        """Count a warp's passes over the banks. An axis is a number of addresses, and their step."""
        axes = tuple([(count, step) for count, step in axes if count > 1 and step])
        apart = max(math.gcd(_BANK_BYTES, *(step for _, step in axes)), size) if axes else size
        conflicts = min(_WARP, math.prod(count for count, _ in axes)) * apart / _BANK_BYTES
        return float(max(1, size / 4, conflicts))

    passes = 0.0
    for x, load, count, step in (
        (problem.a, loads[0], rows, tile.height),
        (problem.b.transposed(), loads[1], cols, tile.width),
    ):
        between, apart = (stride * x.dtype.itemsize for stride in x.strides[:2])
        passes += (
            warps * steps * load.number * passes_of(load.size, (count, step * apart), (matrices, between))
        )
    staged, line = math.gcd(problem.n, tile.width, VECTOR_BYTES // size), problem.n * size
    axes = (cols, tile.width * size), (rows, tile.height * line), (matrices, run.rows * line)
    passes += accumulators / staged / _WARP * passes_of(staged * size, *axes)
    passes += (a_bytes + b_bytes + accumulators * size) / _BANK_BYTES
    # A copy takes the gaps between rows and matrices too. An operand that blocks share comes from the cache.
    moved = sum(x.distinct_bytes for x in outs)
    for x, size in ((problem.a, a_bytes), (problem.b, b_bytes)):
        moved += min(all_blocks * size, copied_bytes(problem, Run(x.batches, problem.m))[x is not problem.a])
    return Work(
        blocks=blocks,
        rounds=ceil_div(blocks, kernel.blocks_per_multiprocessor),
        warps=kernel.threads // _WARP,
        working_warps=warps,
        steps=steps,
        arithmetic=arithmetic_instructions(tile, device),
        loads=sum(x.number for x in loads),
        accumulators=tile.height * tile.width * problem.accumulators,
        vectors=vectors,
        passes=passes,
        memory_us=copies.moving_us(moved, device),
    )
