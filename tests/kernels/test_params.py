"""Params that aren't on the menu are exact too."""

from dataclasses import replace

import pytest
from support.designs import PERSISTENT, SPLIT_K, both_kernels
from support.layouts import COLUMNS, ROWS, TRANSPOSES
from support.numbers import BF16, F32, operands

import gemmsmith as gs

UNSWAPPED = replace(SPLIT_K, swap=False, block_n=32)
OFF_MENU = {
    "persistent_64x16": replace(PERSISTENT, block_n=16),
    "persistent_64x256": replace(PERSISTENT, block_n=256),
    "persistent_128x80": replace(PERSISTENT, block_m=128, block_n=80),
    "persistent_192x96": replace(PERSISTENT, block_m=192, block_n=96),
    "persistent_256x48": replace(PERSISTENT, block_m=256, block_n=48),
    "persistent_cluster_2x2": replace(PERSISTENT, cluster_m=2, cluster_n=2),
    "persistent_cluster_1x4": replace(PERSISTENT, cluster_n=4),
    "persistent_cluster_4x2": replace(PERSISTENT, cluster_m=4, cluster_n=2, block_n=32),
    "persistent_2_stages": replace(PERSISTENT, stages=2, cluster_m=2),
    "split_k_64x8_by_1": replace(SPLIT_K, block_n=8, split=1),
    "split_k_128x24_by_3": replace(SPLIT_K, block_m=128, block_n=24, split=3),
    "split_k_192x40_by_5": replace(UNSWAPPED, block_m=192, block_n=40, split=5),
    "split_k_256x72_by_2": replace(SPLIT_K, block_m=256, block_n=72),
    "split_k_by_8": replace(SPLIT_K, split=8),
    "split_k_by_3_cluster_2x1": replace(UNSWAPPED, split=3, cluster_m=2),
    "split_k_by_4_cluster_1x2": replace(SPLIT_K, split=4, cluster_n=2),
    "split_k_by_2_cluster_2x2": replace(UNSWAPPED, cluster_m=2, cluster_n=2),
    "split_k_by_1_cluster_1x4": replace(SPLIT_K, split=1, cluster_n=4),
    "split_k_2_stages": replace(UNSWAPPED, stages=2),
    "split_k_8x16_by_1": replace(SPLIT_K, block_m=8, split=1),
    "split_k_104x32_by_2": replace(UNSWAPPED, block_m=104),
    "split_k_216x16_cluster_2x2": replace(SPLIT_K, block_m=216, split=1, cluster_m=2, cluster_n=2),
}


@pytest.mark.parametrize(
    ("params", "transposes", "out_dtype"),
    [
        pytest.param(
            params,
            transposes,
            (BF16, F32)[(turn + i // 2) % 2],
            id=f"{name}-{transposes}",
            marks=[pytest.mark.exhaustive] if i != turn % 4 else [],
        )
        for turn, (name, params) in enumerate(OFF_MENU.items())
        for i, transposes in enumerate(TRANSPOSES)
    ],
)
def test_off_menu_params_are_exact(target, params, transposes, out_dtype):
    split = params.split or 1
    target.simulate(multiprocessors=params.cluster_m * params.cluster_n * split)
    rows, cols = params.block_m * params.cluster_m + 8, params.block_n * params.cluster_n + 8
    m, n = (cols, rows) if params.swap else (rows, cols)
    for k in (1, (params.stages + 1) * 64 * split - 27):
        a, b = operands(m, n, k)
        target.check_product(a, b, TRANSPOSES[transposes], out_dtype=out_dtype, params=params)


@both_kernels
@pytest.mark.parametrize("group", [1, 3, 100])
def test_the_tile_order_visits_every_tile(target, params, group):
    target.simulate(multiprocessors=3)
    target.check_product((2, 200, 16), (2, 16, 200), params=replace(params, group=group, split=1))


@pytest.mark.parametrize("sharers", [1, 2])
@pytest.mark.parametrize(("m", "n"), [(1, 201), (17, 3), (100, 33), (200, 9)])
def test_a_short_side_fetches_only_its_own_rows(target, m, n, sharers):
    target.simulate(multiprocessors=4)
    params = gs.Params(kernel="persistent", block_m=128, block_n=64, cluster_m=sharers, cluster_n=sharers)
    target.check_product((m, 200), (200, n), (ROWS, COLUMNS), params=params)
    if not target.on_gpu and sharers == 1:
        tiles = -(-m // 128) * -(-n // 64)
        assert target.simulator.launches[-1].tma_bytes == tiles * 4 * (min(m, 128) + min(n, 64)) * 128


@pytest.mark.parametrize("parts", [5, 24, 27])
def test_many_parts_of_k_are_all_added(target, parts):
    target.check_product((3, 128 * parts), (128 * parts, 21), params=replace(SPLIT_K, split=2 * parts))
