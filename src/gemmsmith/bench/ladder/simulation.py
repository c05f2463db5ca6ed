"""Check a step in the simulator, and count its memory traffic."""

from __future__ import annotations

import gemmsmith as gs
from gemmsmith.backends.simulator.reports import LaunchRecord
from gemmsmith.bench.ladder.entry import ALPHA, BETA, Entry
from gemmsmith.bench.step_rows import COUNTED_K, SHARED_OUT_K, Traffic

SECTOR_BYTES = 32


def simulate(entry: Entry) -> None:
    result, p = entry.result, entry.params
    # With two SMs, a persistent block takes more than one tile.
    with entry.failing_alone(), gs.simulate(entry.device.architecture, multiprocessors=2) as simulator:
        result.relative_error = entry.check(entry.ragged(tiles=1), ALPHA, BETA)
        entry.check(entry.ragged(tiles=1), ALPHA, 0)  # beta = 0 builds a different kernel
        _, cluster = p.grid(p.block_m, p.block_n, simulator.device)
        k = COUNTED_K if entry.step.family.rows is None else SHARED_OUT_K
        shape = entry.shape(cluster * p.block_m, cluster * p.block_n, k)
        simulator.launches.clear()
        entry.check(shape, 1, 0)
        if not result.problem:
            product = next(launch for launch in simulator.launches if launch.name == entry.program.name)
            result.traffic = _traffic(product, shape.flops)


def _traffic(launch: LaunchRecord, flops: int) -> Traffic:
    fetched = launch.global_sectors * SECTOR_BYTES
    return Traffic(
        sectors_per_request=launch.global_sectors / launch.global_requests if fetched else None,
        sector_use=launch.global_bytes / fetched if fetched else None,
        bytes_per_flop=(fetched + launch.tma_bytes) / flops,
        global_requests_per_mflop=1e6 * launch.global_requests / flops,
        shared_requests_per_mflop=1e6 * launch.shared_requests / flops,
        bank_conflicts_per_mflop=1e6 * launch.bank_conflicts / flops,
        texture_requests_per_mflop=1e6 * launch.texture_requests / flops,
        block_syncs_per_mflop=1e6 * launch.block_syncs / flops,
        shared_bytes=launch.shared_bytes,
    )
