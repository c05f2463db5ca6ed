"""How long Hopper's grouped kernel will take for groups of certain sizes, and some sizes that are likely.

Small groups wait for memory and large ones for the tensor cores, so each size is priced by itself. The last
axis of every array has a few of the sizes, or has length 1.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.backends.device import Device
from gemmsmith.backends.rates import Rates
from gemmsmith.core.problem import Problem
from gemmsmith.kernels.sm90.gemm import KernelSpec
from gemmsmith.kernels.sm90.schedulers.group_tiles import GroupSchedulerSpec
from gemmsmith.kernels.sm90.schedulers.grouped import GroupEpilogue, mma_widths
from gemmsmith.kernels.wgmma import MMA_M
from gemmsmith.planner.costs import effort
from gemmsmith.planner.costs.arithmetic import ceil_div, norm, round_up

_SAMPLES = 8  # sizes that stand for all the groups
# In each draw the experts' popularity is log-normal, with one of these deviations.
_UNEVENNESS = np.linspace(0.05, 0.9, 12)
_UNSWAPPED_SHARE = 0.5  # of the time for adding up fp8's sums, where a thread reads only its rows' scales
_SHARP = 8  # the order of a norm that is nearly a maximum


class Work(NamedTuple):
    """A step is 128 bytes of each token, and a row is 128 bytes of a stage."""

    # Of one step in one block
    area: Any  # of the MMAs
    operand_rows: Any  # that they read from shared memory
    received_rows: Any
    fetched_rows: Any  # its share of those
    decoding_us: Any  # by the dense kernel's rates
    scaled_area: Any  # whose sums are added up in float32
    # Of one tile
    k_tiles: Any
    stored: Any  # elements
    instructions: Any  # of the epilogue
    # Of all the groups of one size
    tiles: Any  # for each SM
    memory_us: Any  # for their arrays to cross the memory bus once, at its peak
    reread_us: Any  # the same for the experts, times the logarithm of how often they are fetched
    # Of the whole product. Each factor is the busiest one's number of tiles over the mean number.
    sm_factor: Any
    block_factor: Any
    idle_factor: Any  # the part of the last that is due to blocks with no tile at all
    groups_at_once: Any
    # Of the kernel
    blocks: Any  # on an SM
    k_tiles_ahead: Any  # that the pipeline holds
    is_lone: Any  # 1 if a block has one consumer warpgroup
    ping_pong: Any
    defers_store: Any
    multicasts: Any
    gathers: Any


class Groups(NamedTuple):
    sizes: Any  # of all the groups, in rising order
    used: Any  # the number that aren't empty
    samples: Any  # evenly spaced among those

    @classmethod
    def of(cls, sizes: Any) -> Groups:
        sizes, used = np.sort(sizes).astype(float), _total(sizes > 0)
        places = sizes.shape[-1] - used + (np.arange(_SAMPLES) + 0.5) / _SAMPLES * used
        return cls(sizes, used, np.take_along_axis(sizes, places.astype(int), -1))


@lru_cache(maxsize=256)
def likely_sizes(tokens: int, groups: int) -> Any:
    """Return a row of sizes for each of several draws, which are the same at every call."""
    rng = np.random.default_rng(groups)
    popularity = np.exp(_UNEVENNESS[:, None] * rng.standard_normal((len(_UNEVENNESS), groups)))
    return rng.multinomial(tokens, popularity / _total(popularity))


def _total(x: Any) -> Any:
    return x.sum(-1)[..., None]


def count(kernel: KernelSpec, problem: Problem, groups: Groups, device: Device) -> Work:
    t, epilogue, blocks = kernel.tiling, kernel.epilogue, kernel.blocks_per_multiprocessor
    assert isinstance(kernel.scheduler, GroupSchedulerSpec)
    (tokens, columns), is_swapped = kernel.scheduler.sides(t), kernel.scheduler.is_swapped
    sizes, used, height = groups.samples, groups.used, tokens.total
    pieces, rows = ceil_div(sizes, height), len(problem.bs) * columns.size
    if is_swapped:
        widths = np.array(mma_widths(t))
        width = received = widths[widths.searchsorted(ceil_div(sizes, pieces * tokens.blocks))]
        operand_rows = rows / MMA_M * (MMA_M * (not t.codes) + width)
    else:
        width = round_up(sizes, MMA_M * tokens.blocks) / (pieces * tokens.blocks)
        received = np.full_like(width, tokens.size)
        operand_rows = width / MMA_M * (MMA_M * t.pieces + rows)
    across, room = ceil_div(problem.n, columns.total), device.clusters[t.multicast_size - 1]
    all_tiles, each = across * _total(ceil_div(groups.sizes, height)), used / _SAMPLES
    size, byte_us = t.types.a.itemsize, 1e6 / device.memory_bytes_per_s
    weight_size = t.codes.bits / 8 if t.codes else size
    weight_rows, stored = rows * weight_size / size, columns.size * sizes / (pieces * tokens.blocks)
    weights_us = each * len(problem.bs) * problem.k * problem.n * weight_size * byte_us
    token_bytes = size * problem.k + epilogue.output.out.dtype.itemsize * problem.n
    at_once = np.minimum(all_tiles, room * blocks)
    r = device.rates.coded
    weight_us = getattr(r, f"decoding_{t.codes.name}") + width * r.reading if t.codes else 0 * width
    return Work(
        area=rows * width,
        operand_rows=operand_rows,
        received_rows=weight_rows + received,
        fetched_rows=weight_rows / tokens.blocks + received / columns.blocks,
        decoding_us=rows * t.types.block_k * weight_us,
        scaled_area=rows * width * t.types.promotes * (1 if is_swapped else _UNSWAPPED_SHARE),
        k_tiles=t.k_tiles(problem) * t.layers,
        stored=stored,
        instructions=stored * effort.of_epilogue(epilogue.output),
        tiles=all_tiles / room * pieces / _total(pieces),
        memory_us=weights_us + each * sizes * token_bytes * byte_us,
        reread_us=weights_us * np.log2(pieces),
        sm_factor=round_up(all_tiles, room) / all_tiles,
        block_factor=round_up(all_tiles, room * blocks) / all_tiles,
        idle_factor=room * blocks / at_once,
        groups_at_once=at_once * used / all_tiles,
        blocks=blocks,
        k_tiles_ahead=(t.stages - 1) * t.layers,
        is_lone=t.consumers == 1,
        ping_pong=t.ping_pong,
        defers_store=isinstance(epilogue, GroupEpilogue) and epilogue.defers(t),
        multicasts=t.multicast_size > 1,
        gathers=bool(t.gather),
    )


def microseconds(w: Work, r: Rates) -> Any:
    """This is only arithmetic, so that it also takes PyTorch's tensors when the rates are fitted."""
    mma = (r.mma + r.coded_mma * (w.decoding_us > 0)) * w.area
    step = norm(_SHARP, mma, r.operand_row * w.operand_rows, r.decoding_factor * w.decoding_us)
    step = step + r.promotion * w.scaled_area
    hidden = r.ping_pong_factor**w.ping_pong * r.deferred_factor**w.defers_store
    store = (r.store * w.stored + r.instruction * w.instructions) * hidden
    on_sm = w.k_tiles * norm(r.sm_order, step, r.received_row * w.received_rows) + store

    # A block that waits leaves its SM to the others there.
    latency = r.latency + r.multicast_latency * w.multicasts + r.gather_latency * w.gathers
    alone = r.step + step * (r.block_factor + r.lone_factor * w.is_lone)
    in_block = w.k_tiles * norm(r.sm_order, alone, latency / w.k_tiles_ahead) + store + r.tile
    block_factor = w.idle_factor + r.tail_factor * (w.block_factor - w.idle_factor)
    sm_factor = 1 + r.sm_tail_factor * (w.sm_factor - 1)
    busy = w.tiles * norm(r.sm_order, on_sm * sm_factor, in_block * block_factor / w.blocks)
    # Blocks take tiles in a fixed order, so one may get more than its share of the wide ones.
    rounds = _total(w.tiles)
    variance = _total(w.tiles * (on_sm - _total(w.tiles * on_sm) / rounds) ** 2) + 1e-6
    unlike = w.groups_at_once / (w.groups_at_once + r.unlike_groups)
    spread = r.spread_factor * variance**0.5 * unlike

    rereads = r.reread_factor * w.reread_us
    memory = w.memory_us * (r.memory_factor + r.imbalance_factor * (w.sm_factor - 1)) + rereads
    # Under load the clock falls until the power fits, so energy limits the whole GPU as time does.
    energy = r.mma_energy * w.area + r.fetch_energy * w.fetched_rows
    energy = w.tiles * w.k_tiles * energy + r.memory_energy_factor * memory

    # One group's wait for memory hides behind another's MMAs only if they run at the same time.
    apart = _total(norm(r.order, busy, memory, energy))
    together = norm(r.order, _total(busy), _total(memory), _total(energy))
    mixing = w.groups_at_once / (w.groups_at_once + r.mixed_groups)
    return r.launch + spread + apart + mixing * (together - apart)
