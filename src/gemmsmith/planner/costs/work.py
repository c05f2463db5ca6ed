"""What a Hopper kernel has to do for a product, counted. `hopper.py` prices it.

Each number is an array, with an element for each pair of a kernel and an M.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.backends.device import Device
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.kernels.sm90 import dense_operands
from gemmsmith.kernels.sm90.gemm import KernelSpec
from gemmsmith.kernels.sm90.schedulers.split_k import RUN, SplitK
from gemmsmith.kernels.sm90.schedulers.stream_k import TEAMS, Shares, StreamK
from gemmsmith.kernels.sm90.staged_epilogue import Staged
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.kernels.wgmma import ROW_BYTES
from gemmsmith.planner.costs import effort
from gemmsmith.planner.costs.arithmetic import ceil_div, triangle_tiles
from gemmsmith.planner.products import bytes_at

_FLATTEST_WAVE = 2.25  # its width over its height
_GPC_BLOCKS, _SCATTERED_BLOCKS = 16, 10  # whose common loads are merged. See `_distinct_rows`.


class Traits(NamedTuple):
    """The numbers in which the kernels for one product differ."""

    block_m: Any
    block_n: Any
    narrowest: Any  # that the same kernel can make its tiles
    width_step: Any  # 0 if it has only one width
    rows: Any  # of the result, in a tile
    block_k: Any
    mma_tiles: Any
    stages: Any
    cluster_m: Any
    cluster_n: Any
    split: Any
    resident: Any  # blocks on an SM
    room: Any  # clusters that run at once, with one block on each SM
    is_split_k: Any
    is_stream_k: Any
    ping_pong: Any
    defers_store: Any
    boxes: Any  # that store 64 columns
    transposes: Any  # each tile, on its way to TMA
    stores_sectors: Any  # and not whole lines, since each warp transposes its own rows
    stores_by_threads: Any
    epilogue: Any  # instructions for an element
    may_go_across: Any  # see `goes_across`

    @classmethod
    def of(cls, kernel: KernelSpec, device: Device) -> Traits:
        t, epilogue, split = kernel.tiling, kernel.epilogue, kernel.scheduler.split
        if isinstance(epilogue, Staged):
            boxes, mode = 1 if t.widths else 64 // math.gcd(t.columns, 64), epilogue.store_mode
            in_sectors = mode == "transposed" and not epilogue.subtiles(t).by_warpgroup
            store = bool(epilogue.held(t)), boxes, mode == "transposed", in_sectors, mode == "threads"
        else:
            store = False, 1, False, False, epilogue.output.out.vector < RUN
        is_split_k = isinstance(kernel.scheduler, SplitK)
        widths = (t.widths[0], t.widths[1] - t.widths[0]) if t.widths else (t.block_n, 0)
        return cls(
            t.block_m, t.narrowed or t.block_n, *widths, t.rows, t.block_k, t.mma_tiles, t.stages,
            t.cluster_m, t.cluster_n, split, kernel.blocks_per_multiprocessor,
            device.clusters[kernel.cluster - 1], is_split_k, isinstance(kernel.scheduler, StreamK),
            t.ping_pong, *store, effort.of_epilogue(epilogue.output), t.is_plain and not t.triangle,
        )  # fmt: skip


class Sizes(NamedTuple):
    """A problem's sizes as its kernel sees them: transposed, if the kernel swaps the operands."""

    m: Any
    n: Any
    a_bytes: Any
    b_bytes: Any
    out_bytes: Any
    input_bytes: Any

    @classmethod
    def of(cls, problem: Problem, swap: bool, ms: Any) -> Sizes:
        """`problem` isn't transposed, and `ms` replace its M."""
        a_bytes, b_bytes = bytes_at([problem.a], ms), sum(x.distinct_bytes for x in problem.bs)
        others = bytes_at(problem.result.outs, ms), bytes_at(problem.result.inputs, ms)
        if swap:
            return cls(problem.n, ms, b_bytes, a_bytes, *others)
        return cls(ms, problem.n, a_bytes, b_bytes, *others)


class Round(NamedTuple):
    """Tiles that run at the same time."""

    blocks: Any
    crowd: Any  # blocks on the busiest SM
    imbalance: Any  # its work over an even share of the round's, counting the idle ones too
    paired: Any  # 1 if both SMs of some pair are busy. They share a port to the L2.
    share: Any  # of the whole product


class Loads(NamedTuple):
    """The rows of a stage, 128 bytes each, that one block loads for a K tile."""

    received: Any
    fetched: Any  # its share of those
    straddling: Any  # that touch two lines of the L2
    clipped: Any  # that end in zeros
    # The L2 serves each load of a part of a line by itself, so many of them wait for each other.
    contended: Any  # such rows, over the lines that all the blocks have in flight


class Work(NamedTuple):
    """With halves, a stage counts as 1.5 K tiles."""

    # Of one K tile in one block
    area: Any  # of the tile
    operand_rows: Any  # that the MMAs read from shared memory
    loads: Loads
    distinct_rows: Any  # its share of the different ones that its GPC fetches
    # Of one tile
    cold: Any  # the share of its loads that no prefetch has brought into the L2
    k_tiles: Any
    stored: Any  # elements
    thread_columns: Any  # that one thread converts
    misaligned: Any  # stored elements, if rows of tiles start in the middle of a sector
    narrow_boxes: Any  # more than those columns would need if each box were whole
    # Of the whole product
    rounds: Any  # not a whole number with Stream-K
    saved: Any  # accumulators that a block saves for a neighbour, with Stream-K
    exposed_stores: Any  # tiles of an SM whose store no MMA overlaps
    waits_for_room: Any  # how often a block can't start until another has ended
    may_crowd: Any  # 1 if blocks that could each have an SM may start in pairs instead
    memory_us: Any  # for every array to cross the memory bus once, at its peak
    # The same for an operand, times the logarithm of how often it is fetched
    far_reread_us: Any
    near_reread_us: Any  # for the one whose readers are neighbours in the order of tiles
    # The same for the operands that aren't K-major, over the length in lines of what a cluster reads of a row
    short_run_us: Any
    partial_run_us: Any  # the same, if such a run ends inside a line
    parts: Any  # of K whose sums meet in scratch memory, or 0
    parts_us: Any  # for those sums to cross the bus
    # Of the kernel
    traits: Traits
    cleared_rows: Any  # of all stages, which no copy fills
    promotes: Any  # how often, in a K tile, a warpgroup waits for all its MMAs
    # Of the user's functions, in instructions
    exposed_epilogue: Any  # for a tile, where no MMA overlaps it
    hidden_epilogue: Any
    transform: Any  # for a K tile
    # Elements of a tile that threads store in small pieces
    ragged_stores: Any  # along the result's rows
    scattered_stores: Any  # across them


class Count(NamedTuple):
    work: Work
    full: Round  # every round but the last
    last: Round


def tiles_of(x: Traits, m: Any, n: Any, problem: Problem) -> tuple[Any, Any, Any]:
    """Return the rows and the columns of tiles in one matrix, and the number of tiles in all."""
    down = ceil_div(m, x.rows * x.cluster_m)
    across = ceil_div(n, x.block_n * x.cluster_n / len(problem.bs))
    if triangle := problem.result.triangle:
        tile = x.rows * x.cluster_m, x.block_n * x.cluster_n / len(problem.bs)
        return down, across, triangle_tiles(m, n, *tile, triangle) * problem.a.batches
    return down, across, down * across * problem.a.batches


def goes_across(x: Traits, m: Any, n: Any) -> Any:
    """Return whether tiles are numbered row by row, and not down the columns of a band.

    Blocks with neighbouring numbers start together, and the L2 serves their common loads as one. So they
    should share the larger operand, unless a wave would then be much wider than it is tall.
    """
    wave = x.room * x.resident * x.rows * x.cluster_m * x.block_n * x.cluster_n
    return (x.may_go_across > 0) & (m / x.cluster_n > n / x.cluster_m) & (n * n <= _FLATTEST_WAVE * wave)


def stream_k_rounds(clusters: Any, room: Any) -> Any:
    """Return the time of Stream-K's best shares, if one tile takes 1. There are more tiles than `room`."""
    return np.minimum.reduce([Shares.of(clusters, room, np.minimum(x, room)).duration for x in TEAMS])


def count(x: Traits, parts: Any, sizes: Sizes, t: Tiling, problem: Problem, device: Device) -> Count:
    """`parts` of K each have clusters of their own. `t` and `problem` give what all the elements share."""
    m, n, a_bytes, b_bytes, out_bytes, input_bytes = sizes
    out, columns, multicast_size = problem.result.out, x.block_n / t.b_count, x.cluster_m * x.cluster_n
    tile_rows, tile_cols, tile_count = tiles_of(x, m, n, problem)
    clusters, is_split_k = tile_count * parts, x.is_split_k > 0
    tiles = ceil_div(clusters, x.room)
    rounds = ceil_div(tiles, x.resident)
    at_once = np.where(is_split_k, np.minimum(clusters, x.room * x.resident), ceil_div(clusters, rounds))
    in_last = clusters - (rounds - 1) * at_once
    if np.any(x.is_stream_k):
        streams = (x.is_stream_k > 0) & (tiles > 1)
        rounds = np.where(streams, np.minimum(stream_k_rounds(clusters, x.room), rounds), rounds)
        at_once, in_last = (np.where(streams, clusters / rounds, y) for y in (at_once, in_last))
    scatters = x.stores_by_threads * (1 - x.is_split_k) * out.is_column_major

    def round_of(active: Any) -> Round:
        crowd, blocks = ceil_div(active, x.room), active * multicast_size * x.split
        imbalance = crowd * device.multiprocessors / blocks
        return Round(blocks, crowd, imbalance, 2 * blocks > device.multiprocessors, active / clusters)

    of_a = _loads(problem.a, t.a_k_major, x.rows if t.a_k_major else x.block_m, m, x.cluster_n, x.stages)
    of_b = _loads(problem.b.transposed(), t.b_k_major, columns, n, x.cluster_m, x.stages)
    loads = Loads(*((y + t.b_count * z) / t.types.products for y, z in zip(of_a, of_b, strict=True)))
    each_fetched = of_a.fetched / t.types.products, t.b_count * of_b.fetched / t.types.products
    is_across = goes_across(x, m, n)
    shares_a = is_across & (tile_cols > 1) | (tile_rows == 1)
    distinct = _distinct_rows(x, each_fetched, (tile_rows, tile_cols), parts, is_across)
    used_rows = np.minimum(x.rows, m)
    # A tile's partial reductions cost about as much as its stores would, unless they stay in registers.
    staged = used_rows * columns * (1 if problem.result.whole_outs else 1 - x.ping_pong)
    stored = staged * np.minimum(1, n / columns)
    epilogue = x.block_m * columns * x.epilogue / x.split
    hides_epilogue = (x.ping_pong > 0) | ((x.resident > 1) & (tiles > 1))
    promotes = t.types.promotes and not t.types.in_halves  # which leaves no idle time to hide a store in
    overlaps = (x.resident > 1) | (x.ping_pong + x.defers_store > 0)  # its stores with MMAs
    other_bytes = np.maximum(0, out_bytes - device.l2_bytes // 2) + input_bytes
    byte_us, parts_apart = 1e6 / device.memory_bytes_per_s, parts * (parts > 1)
    k_tiles = ceil_div(problem.k, x.block_k * x.split * parts)
    ahead = np.minimum(dense_operands.prefetched_k_tiles(a_bytes + b_bytes), k_tiles)  # one for each reader
    prefetched = a_bytes * np.minimum(tile_cols, ahead) + b_bytes * np.minimum(tile_rows, ahead)
    unused = t.a_k_major * (x.block_m - used_rows) + t.b_k_major * t.b_count * np.maximum(0, columns - n)
    transform = effort.of_transform(t.transform.output) if t.transform else 0
    a_rereads, b_rereads = a_bytes * np.log2(tile_cols), b_bytes * np.log2(tile_rows)
    a_run, b_run = x.block_m * x.cluster_m / 64, columns * x.cluster_n / 64
    a_runs, b_runs = a_bytes / a_run * (not t.a_k_major), b_bytes / b_run * (not t.b_k_major)
    work = Work(
        area=x.block_m * x.block_n,
        operand_rows=x.block_m / 64 * (64 + x.block_n),
        loads=loads,
        distinct_rows=distinct,
        cold=1 - prefetched / (k_tiles * (a_bytes + b_bytes)),
        k_tiles=k_tiles * t.types.products,
        stored=stored,
        thread_columns=x.mma_tiles * columns,
        misaligned=stored * (columns % 16 > 0) * (1 - x.transposes) * (1 - x.is_split_k),
        narrow_boxes=x.mma_tiles * columns * (x.boxes - 1) / 64,
        rounds=rounds,
        saved=x.is_stream_k * x.block_m * x.block_n,
        exposed_stores=tiles if promotes else np.where(overlaps, np.minimum(tiles, x.resident), rounds),
        waits_for_room=np.where(is_split_k, rounds, 1) - (2 * clusters <= x.room * x.resident),
        may_crowd=(x.resident > tiles) & (not promotes),  # fp8's menu has no larger blocks to prefer
        memory_us=(a_bytes + b_bytes + other_bytes) * byte_us,
        far_reread_us=np.where(shares_a, b_rereads, a_rereads) * byte_us,
        near_reread_us=np.where(shares_a, a_rereads, b_rereads) * byte_us,
        short_run_us=(a_runs + b_runs) * byte_us,
        partial_run_us=b_runs * (b_run % 1 > 0) * byte_us,
        parts=parts_apart,
        parts_us=parts_apart * out.batches * m * n * 4 * byte_us,
        traits=x,
        cleared_rows=unused * x.stages,
        promotes=promotes,
        exposed_epilogue=epilogue * ~hides_epilogue,
        hidden_epilogue=epilogue * hides_epilogue,
        transform=x.block_m * t.types.block_k * transform if transform else 0,
        ragged_stores=staged / x.split * (x.stores_by_threads - scatters) * (parts == 1),
        scattered_stores=x.block_m * columns * scatters,
    )
    return Count(work, round_of(at_once), round_of(in_last))


def _distinct_rows(
    x: Traits, fetched: tuple[Any, Any], tiles: tuple[Any, Any], parts: Any, is_across: Any
) -> Any:
    """Return a block's share of the different rows that its GPC fetches, given its own of A and of B.

    Single blocks fill one GPC after another, so each GPC has a patch of tiles. Clusters are dealt out to the
    GPCs in turn, so theirs share an operand's rows only by chance.
    """
    (of_a, of_b), (down, across), size = fetched, tiles, x.cluster_m * x.cluster_n
    band = np.where(
        is_across, 1, np.clip(np.sqrt(x.room * x.block_n / x.rows), 1, np.minimum(down, _GPC_BLOCKS))
    )
    columns = np.minimum(across, _GPC_BLOCKS / band)
    in_patch = of_a / columns + of_b / np.minimum(down, _GPC_BLOCKS / columns)

    def new_share(tiles: Any) -> Any:
        draws = _SCATTERED_BLOCKS / (size * x.split * parts * np.minimum(tiles, x.room))
        return -np.expm1(-draws) / draws

    return np.where(size * x.split == 1, in_patch, of_a * new_share(down) + of_b * new_share(across))


def _loads(x: Matrix, k_major: bool, rows: Any, size: Any, multicast_size: Any, stages: Any) -> Loads:
    """Return one block's loads of `x`, whose last axis is K. A tile has `rows` of its `size` rows."""
    inside, k = np.minimum(rows, size), x.shape[-1] * x.dtype.itemsize / ROW_BYTES  # K is in K tiles
    fetched = inside / multicast_size
    has_whole_lines = x.strides[-2 if k_major else -1] * x.dtype.itemsize % ROW_BYTES == 0
    if k_major:
        received, straddling = inside, fetched * (not has_whole_lines)
        clipped = fetched * (k % 1 > 0) / math.ceil(k)
    else:
        received, straddling = rows, fetched * ((rows % 64 > 0) | (not has_whole_lines))
        clipped = np.maximum(0, rows - np.floor(size / 64) * 64) / multicast_size
    partial = np.maximum(straddling, clipped if k_major else (size < 64) * 64 / multicast_size)
    return Loads(received, fetched, straddling, clipped, partial / (size * np.minimum(k, stages)))
