"""How long a Hopper kernel that decodes its weights will take."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gemmsmith.backends.device import Device
from gemmsmith.backends.rates import Rates
from gemmsmith.core.problem import Problem
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.kernels.wgmma import MMA_M
from gemmsmith.planner.costs import copies
from gemmsmith.planner.costs.arithmetic import ceil_div, norm
from gemmsmith.planner.costs.work import Sizes, Traits, stream_k_rounds, tiles_of


class Count(NamedTuple):
    """What a kernel has to do. Each number has an element for each pair of a kernel and an M."""

    kernel: Traits
    rounds: Any  # tiles that the busiest SM takes. With Stream-K this isn't a whole number.
    later_rounds: Any  # that start only when others have ended
    k_tiles: Any  # of a tile, in one block
    stage_bytes: Any
    busy: Any  # the share of the SMs that work, on average
    memory_us: Any  # for every array to cross the memory bus once
    has_table: Any
    paired_words: Any  # that a lane makes of each two rows of transposed codes
    adding_us: Any  # for parts of K that meet in scratch memory


def count(x: Traits, parts: Any, sizes: Sizes, t: Tiling, problem: Problem, device: Device) -> Count:
    assert t.codes
    clusters, outs = tiles_of(x, sizes.m, sizes.n, problem)[2] * parts, problem.result.outs
    rounds = ceil_div(clusters, x.room)
    streams = (x.is_stream_k > 0) & (rounds > 1)
    rounds = np.where(streams, np.minimum(stream_k_rounds(clusters, x.room), rounds), rounds)
    first_out_bytes = sizes.out_bytes * outs[0].dtype.itemsize / sum(y.dtype.itemsize for y in outs)
    moved = sizes.m * problem.k * t.codes.bits / 8 + sizes.b_bytes / len(problem.bs) + first_out_bytes
    return Count(
        kernel=x,
        rounds=rounds,
        later_rounds=ceil_div(rounds, x.resident) - 1,
        k_tiles=ceil_div(problem.k, x.block_k * x.split * parts),
        stage_bytes=x.block_k * (x.block_m * t.codes.bits / 8 + x.block_n * problem.b.dtype.itemsize),
        busy=clusters * x.cluster_m * x.cluster_n * x.split / (rounds * device.multiprocessors),
        memory_us=copies.moving_us(moved, device),
        has_table=t.codes.table_bytes > 0,
        paired_words=t.codes.is_transposed * (1 if t.codes.is_interleaved else 2),
        adding_us=copies.adding_us(problem, parts, sizes.m * sizes.n / problem.n, device),
    )


def microseconds(c: Count, format: str, r: Rates) -> Any:
    """This is only arithmetic, so that it also takes PyTorch's tensors when the rates are fitted."""
    x = c.kernel
    area, warpgroups = x.block_m * x.block_n, x.block_m / MMA_M
    # A warp decodes and issues its MMAs by turns, and the warps of other warpgroups slow that down.
    each = getattr(r, f"decoding_{format}") * r.early_lookup_factor**c.has_table
    each = each + r.pairing * c.paired_words + x.block_n * r.reading
    turns = (MMA_M * x.block_k * each + r.k_tile) * (1 + r.warpgroup_factor * (warpgroups - 1))
    mma = area * x.block_k * r.mma
    # The clock falls as more SMs work, so both take longer, even where one hides the other.
    k_tile = norm(r.order, turns, mma) + c.busy * (r.decoding_power_factor * turns + r.mma_power_factor * mma)
    loop = c.rounds * c.k_tiles * k_tile + r.memory_factor * c.memory_us
    start = r.launch + r.table * c.has_table + r.multicast * (x.cluster_m > 1)
    start += r.first_byte * c.stage_bytes * c.busy
    later = r.tile + area * (r.later_store + r.exposed_store * (1 - x.defers_store)) + r.block * x.is_split_k
    end = area * (r.store + r.sum * x.is_split_k + r.saved * x.is_stream_k) + r.split * x.split * (
        x.split > 1
    )
    return start + loop + c.later_rounds * later + end + c.adding_us
