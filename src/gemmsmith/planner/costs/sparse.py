"""How long the portable block-sparse kernel will take."""

from __future__ import annotations

from gemmsmith.backends.device import Device
from gemmsmith.core.problem import Problem
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.schedulers.block_sparse import block_of, format_of, lists_of
from gemmsmith.kernels.simt.sparse import SparsePortable
from gemmsmith.planner.costs.copies import adding_us


def tiles_of(kernel: SparsePortable, problem: Problem) -> tuple[int, int]:
    lines = lists_of(problem.a).order.shape[0]
    return lines * block_of(problem.a)[0] // kernel.block_m, ceil_div(problem.n, kernel.block_n)


def microseconds(kernel: SparsePortable, problem: Problem, split: int, device: Device) -> float:
    """Return the time of all the work shared evenly, or of the longest tile if that is longer."""
    form, (height, block_cols) = format_of(problem.a), block_of(problem.a)
    rows, cols = tiles_of(kernel, problem)
    m, n, k, strips = kernel.block_m, kernel.block_n, kernel.block_k, cols * problem.a.batches
    r = device.rates.sparse
    # In clocks of an SM, which are also instructions of each thread.
    step = m * n * k / 128 * (1 + 2.4 / kernel.warp_m + 3.2 / kernel.warp_n) + (m + n) * k / 100 + 40
    ending = 250 + m * n * (1 + kernel.teams) / 50
    steps = form.count * (height // m) * (block_cols // k)
    shared = strips * (steps * step + rows * split * ending) / device.multiprocessors
    longest = ceil_div(form.longest, split) * (block_cols // k) * max(1.5 * step, r.step_latency_clocks)
    clocks: float = (shared**3 + longest**3) ** (1 / 3) + r.tile_latency_clocks
    return float(clocks / device.rates.sm.clocks_per_us + adding_us(problem, split, problem.m, device))
