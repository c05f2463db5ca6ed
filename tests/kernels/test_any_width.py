"""The kernels that take their tiles' width and their multicast as arguments."""

import math
from dataclasses import replace

import numpy as np
import pytest
from support.compiling import complaints
from support.designs import Variant, programs
from support.layouts import COLUMNS, ROWS, TRANSPOSES
from support.numbers import BF16, F16, F32, integers, operands, product
from support.targets import Target, cases

import gemmsmith as gs
from gemmsmith.backends.device import H200
from gemmsmith.planner.menu import ANY_WIDTH, widths_around

KERNELS = list({x._replace(cluster_m=1, cluster_n=1): None for x in ANY_WIDTH})


def in_tiers(designs, step):
    return [
        pytest.param(x, turn, id="_".join(map(str, x)), marks=[pytest.mark.exhaustive] * (turn % step > 0))
        for turn, x in enumerate(designs)
    ]


def params_for(design, transposes, swap, place):
    """Return the params of one of the kernel's widths."""
    variant = Variant(design, transposes, BF16, False, swap)
    widths = widths_around(design, b_k_major=variant.form().b_k_major)
    variant.design = design._replace(block_n=widths[place % len(widths)])
    return variant.params(widths)


@pytest.mark.parametrize(("design", "turn"), in_tiers(ANY_WIDTH, 13))
def test_each_design_is_exact(target, design, turn):
    transposes, swap = list(TRANSPOSES)[turn % 4], turn % 3 == 0
    params = params_for(design, transposes, swap, turn)
    target.simulate(multiprocessors=design.cluster)  # so that each block takes several tiles
    height, width = params.block_m * params.cluster_m, params.block_n * params.cluster_n
    sizes = [(height + 8, width + 8, 56), (height - 8, width + 8, 64 * 9 * design.split - 24)]
    if target.on_gpu:
        side = math.ceil((2.2 * H200.multiprocessors / design.cluster) ** 0.5)
        sizes += [(side * height - 8, side * width - 8, k) for k in (56, 1000)]
    for rows, cols, k in sizes:
        a, b = operands(*((cols, rows) if swap else (rows, cols)), k, (BF16, F16)[turn % 2])
        target.check_product(a, b, TRANSPOSES[transposes], params=params)


@cases("out", {"rows": (ROWS, BF16), "columns": (COLUMNS, BF16), "fp32": (ROWS, F32)})
def test_a_tile_of_each_width_stores_only_its_own_columns(target, out):
    target.simulate(multiprocessors=1)
    for block_n in range(72, 129, 8):
        params = gs.Params(
            kernel="ping_pong", swap=False, block_m=64, block_n=block_n, cluster_m=1, cluster_n=1
        )
        target.check_product((24, 72), (72, 2 * block_n + 8), (ROWS, COLUMNS), *out, params=params)


@cases("tile", {"persistent": ("persistent", 256, 136), "ping_pong": ("ping_pong", 128, 152)})
def test_warpgroups_store_two_transposed_results_over_several_tiles(target, tile):
    target.simulate(multiprocessors=1)
    kernel, block_m, block_n = tile
    a, b = operands(block_n + 5, block_m + 24, 72)
    outs = [target.output((block_n + 5, block_m + 24), x) for x in (BF16, F16)]
    params = gs.Params(
        kernel=kernel, swap=True, block_m=block_m, block_n=block_n - 64, cluster_m=1, cluster_n=1
    )
    x, y = target.input(a), target.input(b, COLUMNS)
    gs.matmul(x, y, epilogue=lambda acc: (acc, -acc), out=tuple(outs), params=params)
    target.check(outs[0], product(a, b))
    target.check(outs[1], -product(a, b))


@pytest.mark.parametrize("cluster_m", [1, 2])
def test_a_tile_of_each_width_loads_only_its_own_columns_of_a_row_major_b(target, cluster_m):
    target.simulate(multiprocessors=cluster_m)
    for block_n in range(80, 129, 16):
        params = gs.Params(
            kernel="ping_pong", swap=False, block_m=64, block_n=block_n, cluster_m=cluster_m, cluster_n=1
        )
        target.check_product((72, 136), (136, 2 * block_n + 8), (ROWS, ROWS), params=params)


def test_a_short_transposed_operand_that_every_tile_reads_is_multicast():
    """Its rows are parts of a few lines, which the L2 would serve to each block in turn."""
    a, b = np.empty((128, 8), BF16).T, np.empty((27392, 128), BF16).T
    params = gs.explain(a, b, device=H200).params
    assert params.cluster_m * params.cluster_n > 1


@pytest.mark.parametrize("kernel", ["persistent", "ping_pong", "split_k"])
def test_a_narrowed_tile_reads_its_epilogues_arrays_and_has_two_results(target, kernel):
    target.simulate(multiprocessors=1)
    a, b = operands(72, 344, 392)
    bias, residual = integers((344,), seed=2), integers((72, 344), seed=3)
    x, y = target.input(bias), target.input(residual)
    outs = target.output((72, 344), F32), target.output((72, 344), F32)
    params = gs.Params(kernel=kernel, swap=False, block_m=64, block_n=168, cluster_m=1, cluster_n=1, split=1)
    gs.matmul(
        target.input(a),
        target.input(b, COLUMNS),
        epilogue=lambda acc: (acc + x, acc - y),
        out=outs,
        params=params,
    )
    target.check(outs[0], product(a, b) + bias)
    target.check(outs[1], product(a, b) - residual)


def test_widths_and_multicasts_share_one_program():
    a, b = np.empty((512, 512), BF16), np.empty((512, 512), BF16).T
    found = {
        program
        for block_n in range(152, 209, 8)
        for cluster_m, cluster_n in ((1, 1), (2, 1), (1, 4), (4, 2))
        for program in programs(
            a,
            b,
            params=gs.Params(
                kernel="persistent", block_m=128, block_n=block_n, cluster_m=cluster_m, cluster_n=cluster_n
            ),
        )
    }
    assert len(found) == 1


def test_pinned_stages_that_fit_only_that_width_are_kept():
    a, params = np.empty((512, 512), BF16), gs.Params(kernel="persistent", block_m=128, block_n=80, stages=8)
    assert gs.explain(a, a.T, params=params, device=H200).params.stages == 8


def test_a_result_that_is_updated_in_place_has_no_narrowed_tile(target):
    """Its epilogue would read columns that another block is storing."""
    target.simulate()
    a, out = target.input(integers((64, 64))), target.updated(integers((64, 64)))
    params = gs.Params(kernel="persistent", block_n=136)
    with pytest.raises(ValueError, match="block_n must be a multiple of 16"):
        gs.matmul(
            a,
            target.input(integers((64, 64)), COLUMNS),
            out=out,
            epilogue=lambda acc: acc + out,
            params=params,
        )


@pytest.mark.parametrize(("split", "cluster_k"), [(3, 1), (4, 2), (11, 1)])
def test_clusters_share_a_tile_through_scratch_memory(target, split, cluster_k):
    params = gs.Params(block_m=64, block_n=72, cluster_m=1, cluster_n=2, swap=True, split=split)
    params = replace(params, cluster_k=cluster_k)
    target.check_product((136, 64 * split + 8), (64 * split + 8, 72), (ROWS, COLUMNS), params=params)
    a, b = (np.empty(x, BF16) for x in ((136, 4096), (4096, 72)))
    assert f"in {split // cluster_k} parts" in gs.explain(a, b, params=params, device=H200).steps[0]


def test_a_split_must_be_whole_clusters():
    a = np.empty((128, 4096), BF16)
    with pytest.raises(ValueError, match="split=5 must be a multiple of cluster_k=2"):
        gs.explain(a, a.copy().T, params=gs.Params(split=5, cluster_k=2), device=H200)


@pytest.mark.parametrize("kernel", ["mma", "portable", "thin"])
def test_only_hoppers_kernel_splits_k_in_a_cluster(kernel):
    a = np.empty((128, 4096), BF16)
    with pytest.raises(ValueError, match=f"the {kernel} kernel has no clusters"):
        gs.explain(a, a.copy().T, params=gs.Params(kernel=kernel, cluster_k=2), device=H200)


def test_an_invariant_product_is_not_split_in_a_cluster():
    a = np.empty((128, 4096), BF16)
    with pytest.raises(ValueError, match="cluster_k can't be 2"):
        gs.explain(a, a.copy().T, params=gs.Params(cluster_k=2), batch_invariant=True, device=H200)


@pytest.mark.parametrize(("m", "n"), [(285, 5504), (5504, 285)])
def test_neighbouring_tiles_share_the_larger_operand(m, n):
    a, b = np.empty((m, 4096), BF16), np.empty((n + -n % 8, 4096), BF16)
    pins = gs.Params(kernel="persistent", swap=False, block_m=128, block_n=96, cluster_m=1, cluster_n=1)
    assert (gs.explain(a, b.T, params=pins, device=H200).params.group == 1) == (m > n)


@pytest.mark.parametrize("use", ["swapped", "residual", "fp32"])
@pytest.mark.parametrize(("design", "turn"), in_tiers(KERNELS, len(KERNELS) - 1))
def test_a_kernel_compiles_cleanly(design, turn, use):
    transposes, swap = list(TRANSPOSES)[(turn + len(use)) % 4], use == "swapped"
    a, b, _ = Variant(design, transposes, BF16, False, swap).samples()
    out = Target().output((64, 64), F32 if use == "fp32" else BF16)
    bias, residual = Target().output((64,)), Target().output((64, 64))
    epilogues = {"swapped": lambda acc: acc + bias, "residual": lambda acc: gs.relu(acc + bias) + residual}
    params = params_for(design, transposes, swap, 0)
    if use == "fp32" and design.kernel == "split_k":
        params = replace(params, split=2 * design.split, cluster_k=design.split)
    source = gs.explain(a, b, out=out, epilogue=epilogues.get(use), params=params, device=H200).source
    assert complaints(source) == ""
