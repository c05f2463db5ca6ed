"""How long a Hopper kernel will take: its work, priced at the hardware's rates."""

from __future__ import annotations

from typing import Any

from gemmsmith.backends.rates import Rates
from gemmsmith.planner.costs.arithmetic import norm
from gemmsmith.planner.costs.work import Count, Round, Work

_SHARP = 16  # the order of a norm that is nearly a maximum


def microseconds(count: Count, r: Rates) -> Any:
    """This is only arithmetic, so that it also takes PyTorch's tensors when the rates are fitted."""
    w, full, last = count
    x, multicast_size = w.traits, w.traits.cluster_m * w.traits.cluster_n
    store = w.stored * (r.store + r.transposed_store * x.transposes + r.sector_store * x.stores_sectors)
    store += r.summed_store * w.area * x.is_split_k + r.thread_column * w.thread_columns
    store += r.narrow_box * w.narrow_boxes + r.misaligned_store * w.misaligned
    step = norm(_SHARP, r.mma * w.area, r.operand_row * w.operand_rows, r.transform * w.transform)
    rounds = (w.rounds - 1) * _round_us(w, full, step, store, r) + _round_us(w, last, step, store, r)
    start = r.launch + r.persistent_launch * (1 - x.is_split_k) + r.widths * (x.width_step > 0)
    start += r.multicast * (multicast_size > 1) + r.multicast_block * (multicast_size - 1)
    start += r.cold_start * w.cold + r.first_row * w.loads.received + r.cleared_row * w.cleared_rows
    start += (r.waiting_for_room + r.stage * x.stages) * w.waits_for_room
    start += r.crowding_factor * w.may_crowd * w.memory_us
    end = w.exposed_stores * store + r.hidden_epilogue * w.hidden_epilogue
    end += w.rounds * (r.split * (x.split > 1) + r.split_block * x.split + r.tile * (1 - x.ping_pong))
    end += r.saved * w.saved + r.transposed_tile * x.transposes * w.rounds
    adding = r.adding * (w.parts > 0) + r.part * w.parts + r.parts_factor * w.parts_us
    least = r.least + r.least_block * full.blocks + r.least_cleared_row * w.cleared_rows
    return norm(r.start_order, least, start + rounds + end) + adding


def _round_us(w: Work, tiles: Round, step: Any, store: Any, r: Rates) -> Any:
    x, multicast_size = w.traits, w.traits.cluster_m * w.traits.cluster_n
    cluster = multicast_size * x.split
    rows = r.received_row * w.loads.received + r.straddling_row * w.loads.straddling
    rows += r.clipped_row * w.loads.clipped
    imbalance = tiles.imbalance * (r.imbalance_factor + r.paired_imbalance_factor * tiles.paired)
    rereads = r.far_reread_factor * w.far_reread_us + r.near_reread_factor * w.near_reread_us
    rereads *= 1 + r.cluster_reread_factor * (cluster > 1)
    memory = (r.memory_factor + imbalance) * w.memory_us + rereads / multicast_size**r.multicast_order
    memory += r.short_run_factor * w.short_run_us + r.partial_run_factor * w.partial_run_us
    pairing = 1 + tiles.paired * (r.paired_factor + r.small_cluster_factor * (cluster <= 2))
    # Single blocks start in step, so their common loads are merged. They drift apart in later rounds.
    drifting_rows = w.loads.fetched * (1 - 1 / w.rounds) ** 3 * (multicast_size == 1)
    l2_rows = w.distinct_rows * (r.l2_distinct_row + r.l2_single_row * (cluster == 1))
    l2_rows += r.l2_row * w.loads.fetched + r.l2_drifting_row * drifting_rows
    l2_rows += r.l2_contended_row * w.loads.contended
    loading = norm(
        r.load_order,
        w.k_tiles * tiles.crowd * rows * pairing,
        w.k_tiles * (r.load_latency + r.multicast_latency * (multicast_size > 1)) / (x.stages - 1),
        w.k_tiles * tiles.blocks * l2_rows,
        tiles.share * memory,
    )
    energy = r.mma_energy * w.area + r.operand_energy * w.operand_rows
    energy += r.received_energy * w.loads.received + r.drift_energy * drifting_rows
    alone = r.step + r.promotion * w.promotes
    hidden, exposed = store * x.ping_pong, store * (1 - x.ping_pong)
    overlapping = norm(
        r.order,
        tiles.crowd * (w.k_tiles * step + r.shared_store_factor * exposed),  # an SM's limit
        w.k_tiles * alone + r.turn_store_factor * hidden,  # one block's
        loading,
        tiles.blocks * (w.k_tiles * (energy + r.transform_energy * w.transform) + r.store_energy * w.stored),
        tiles.crowd * r.hidden_epilogue * w.hidden_epilogue,
    )
    by_threads = r.ragged_store * w.ragged_stores + r.scattered_store * w.scattered_stores
    return overlapping + tiles.crowd * (r.epilogue * w.exposed_epilogue + by_threads)
