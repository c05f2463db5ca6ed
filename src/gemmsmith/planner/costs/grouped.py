"""How long Hopper's grouped kernel will take. The offsets are unknown, so this prices typical groups."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmsmith.backends.device import Device
from gemmsmith.core.problem import Problem
from gemmsmith.kernels.sm90.gemm import KernelSpec
from gemmsmith.kernels.sm90.schedulers.grouped import GroupEpilogue, mma_widths
from gemmsmith.kernels.wgmma import MMA_M
from gemmsmith.planner.costs import coded, effort, hopper
from gemmsmith.planner.costs.arithmetic import ceil_div
from gemmsmith.planner.costs.work import Count, Round, Work

_SAMPLES = 16  # sizes of group
_SHAPE = 2  # of the sizes' Weibull distribution, whose deviation is then half its mean


def typical_sizes(tokens: Any, groups: int) -> tuple[Any, Any]:
    """Return how many groups have each size, and the sizes. Those have a column for each number of tokens."""
    if groups == 1:
        return 1, tokens[None]
    used = groups * (1 - (1 - 1 / groups) ** tokens)  # as if each token chose at random
    shares = (-np.log(1 - (np.arange(_SAMPLES) + 0.5) / _SAMPLES)) ** (1 / _SHAPE)
    scale = tokens / used * _SAMPLES / shares.sum()
    return used / _SAMPLES, np.clip(np.round(shares[:, None] * scale), 1, tokens)


def microseconds(kernel: KernelSpec, problem: Problem, ms: Any, groups: int, device: Device) -> Any:
    """Price a dense product with as many tiles, each of the mean width. `ms` replace the problem's M."""
    t, x, rates = kernel.tiling, kernel.epilogue, device.rates.hopper
    assert isinstance(x, GroupEpilogue)
    count, sizes = typical_sizes(ms, groups)
    pieces, widths = ceil_div(sizes, t.block_n * t.cluster_n), np.array(mma_widths(t))
    places = widths.searchsorted(ceil_div(sizes, pieces * t.cluster_n))
    # The builtin adds the rows in order, so a column's sum doesn't depend on how many columns there are.
    width, down = sum(pieces * widths[places]) / sum(pieces), count * sum(pieces)
    across, room = ceil_div(problem.n, t.block_m * t.cluster_m), device.clusters[t.multicast_size - 1]
    tiles, rows, used = down * across, t.a_count * t.block_m, count * len(sizes)
    at_once, rounds = np.minimum(tiles, room), np.maximum(1, tiles / room + 0.5)  # the last is half full

    def round_of(clusters: Any) -> Round:
        blocks = clusters * t.multicast_size
        is_paired = 2 * blocks > device.multiprocessors
        return Round(blocks, 1, device.multiprocessors / blocks, is_paired, clusters / tiles)

    size = t.types.a.itemsize
    weight_size = t.codes.bits / 8 if t.codes else size
    weight_rows, byte_us = rows * weight_size / size, 1e6 / device.memory_bytes_per_s
    weights_us = t.a_count * used * problem.k * problem.n * weight_size * byte_us
    tokens_us, result_us = (
        ms * y * byte_us for y in (size * problem.k, x.output.out.dtype.itemsize * problem.n)
    )
    stored, instructions = t.block_m * ms / (down * t.cluster_n), effort.of_epilogue(x.output)
    decoding_us = rows * t.types.block_k * coded.weight_us(t.codes, width, device) if t.codes else 0
    if t.consumers == 1:  # no other warp decodes while this one waits
        decoding_us = decoding_us * device.rates.coded.lone_factor
    work = Work(*[0] * len(Work._fields))._replace(
        area=rows * width,
        operand_rows=rows / MMA_M * (MMA_M + width),
        received_rows=weight_rows + width,
        fetched_rows=weight_rows / t.cluster_n + width / t.cluster_m,
        cold=1,
        steps=t.k_tiles(problem) * t.layers,
        stored=stored,
        thread_columns=t.mma_tiles * width,
        rounds=rounds,
        exposed_stores=1 if t.ping_pong or x.defers(t) else rounds,
        memory_us=weights_us + tokens_us + result_us,
        a_reread_us=weights_us * np.log2(np.maximum(1, down / used)),
        b_reread_us=tokens_us * np.log2(across),
        stages=t.stages * t.layers,
        ping_pong=t.ping_pong,
        promotes=t.types.promotes,
        multicasts=t.multicast_size > 1,
        turns=1,
        split=1,
        exposed_epilogue=stored * instructions * (not t.ping_pong),
        hidden_epilogue=stored * instructions * t.ping_pong,
        transform=decoding_us / rates.transform,
    )
    last = np.maximum(1, tiles - (rounds - 1) * at_once)
    us = hopper.microseconds(Count(work, round_of(at_once), round_of(last)), rates)
    # Without multicast, uneven groups measure slower than these rates say, probably as blocks drift apart.
    drifts = t.multicast_size == 1 and t.types.is_plain and not t.codes
    return us * (1 + rates.drift_factor * drifts * (width >= MMA_M / 2))
