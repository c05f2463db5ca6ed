"""How long a Hopper kernel that decodes its weights will take."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gemmsmith.backends.device import Device
from gemmsmith.backends.rates import Rates
from gemmsmith.core.problem import Problem
from gemmsmith.kernels.operands.lookup import Codes
from gemmsmith.kernels.wgmma import MMA_M
from gemmsmith.planner.costs import copies
from gemmsmith.planner.costs.arithmetic import ceil_div, norm
from gemmsmith.planner.costs.work import Sizes, Traits, stream_k_rounds, tiles_of

_SHARP = 16  # the order of a norm that is nearly a maximum


def weight_us(codes: Codes, columns: Any, device: Device) -> Any:
    """Return an SM's time to decode one weight and multiply it by that many columns."""
    r = device.rates.coded
    return np.maximum(r.decoding[codes.name] + columns * r.reading, columns * r.multiplying)


class Count(NamedTuple):
    """What a kernel has to do. Each number has an element for each pair of a kernel and an M."""

    rounds: Any  # tiles that the busiest SM takes. With Stream-K this isn't a whole number.
    k_tiles: Any  # of a tile, in one block
    stage_bytes: Any
    busy: Any  # the share of the SMs that work, on average
    memory_us: Any  # for every array to cross the memory bus once
    has_table: Any
    adding_us: Any  # for parts of K that meet in scratch memory


def count(x: Traits, parts: Any, sizes: Sizes, codes: Codes, problem: Problem, device: Device) -> Count:
    clusters, outs = tiles_of(x, sizes.m, sizes.n, problem)[2] * parts, problem.result.outs
    rounds = ceil_div(clusters, x.room)
    streams = (x.is_stream_k > 0) & (rounds > 1)
    rounds = np.where(streams, np.minimum(stream_k_rounds(clusters, x.room), rounds), rounds)
    first_out_bytes = sizes.out_bytes * outs[0].dtype.itemsize / sum(y.dtype.itemsize for y in outs)
    moved = sizes.m * problem.k * codes.bits / 8 + sizes.b_bytes / len(problem.bs) + first_out_bytes
    return Count(
        rounds=rounds,
        k_tiles=ceil_div(problem.k, x.block_k * x.split * parts),
        stage_bytes=x.block_k * (x.block_m * codes.bits / 8 + x.block_n * problem.b.dtype.itemsize),
        busy=clusters * x.cluster_m * x.cluster_n * x.split / (rounds * device.multiprocessors),
        memory_us=copies.moving_us(moved, device),
        has_table=codes.table_bytes > 0,
        adding_us=copies.adding_us(problem, parts, sizes.m * sizes.n / problem.n, device),
    )


def price(x: Traits, c: Count, decoding: Any, r: Rates) -> Any:
    """`decoding` is the format's rate. This is only arithmetic, so that the rates can be fitted."""
    area, warpgroups = x.block_m * x.block_n, x.block_m / MMA_M
    # A warp decodes and issues its MMAs by turns, and the warps of other warpgroups slow that down.
    each = decoding * np.where(c.has_table, r.early_lookup_factor, 1) + x.block_n * r.reading
    turns = (MMA_M * x.block_k * each * r.turn_factor + r.k_tile) * (
        1 + r.warpgroup_factor * (warpgroups - 1)
    )
    k_tile = norm(_SHARP, turns, area * x.block_k * r.mma, r.load_latency / (x.stages - 1))
    loop = norm(r.memory_order, c.rounds * c.k_tiles * k_tile, r.memory_factor * c.memory_us)
    start = r.start + r.table * c.has_table + r.multicast * (x.cluster_m > 1)
    start += r.first_byte * c.stage_bytes * c.busy
    later = r.tile + area * (r.later_store + r.exposed_store * (1 - x.defers_store)) + r.block * x.is_split_k
    end = area * (r.store + r.sum * x.is_split_k + r.saved * x.is_stream_k) + r.split * x.split * (
        x.split > 1
    )
    return start + loop + (ceil_div(c.rounds, x.resident) - 1) * later + end + c.adding_us


def microseconds(x: Traits, parts: Any, sizes: Sizes, codes: Codes, problem: Problem, device: Device) -> Any:
    r = device.rates.coded
    return price(x, count(x, parts, sizes, codes, problem, device), r.decoding[codes.name], r)
