"""Stream-K hands tiles from block to block, and gives the persistent kernel's bits."""

from dataclasses import replace

import numpy as np
import pytest
from support.layouts import COLUMNS
from support.numbers import BF16, F32, assert_same_bits, integers, normal, operands, product
from support.quantized import quantized
from support.targets import cases

import gemmsmith as gs
from gemmsmith.backends.simulator.threads import Threads

SINGLE = gs.Params(kernel="stream_k", swap=False, block_m=64, block_n=32, stages=2, cluster_m=1, cluster_n=1)
PAIR = replace(SINGLE, block_m=128, cluster_m=2)
both_clusters = cases("params", {"single": SINGLE, "pair": PAIR})
SMS = 8


def shape(params, tiles, k=328):
    """Ragged at every edge. The GPU's clusters take `tiles` tiles from one row of them."""
    return params.block_m * params.cluster_m - 5, params.block_n * tiles - 8, k


def multiply(target, a, b, params, **keywords):
    target.simulate(multiprocessors=2 * SMS)
    return gs.matmul(target.input(a), target.input(b, COLUMNS), params=params, max_sms=SMS, **keywords)


@both_clusters
@pytest.mark.parametrize("waves", [0.5, 1, 1.25, 1.5, 1.7, 2.3, 3.1])
def test_the_bits_are_the_persistent_kernels(target, params, waves):
    tiles = round(waves * SMS / params.cluster_m)
    a, b = operands(*shape(params, tiles), values=normal)
    got, expected = (
        multiply(target, a, b, x, out_dtype=F32) for x in (params, replace(params, kernel="persistent"))
    )
    assert_same_bits(target.read(got), target.read(expected))


@pytest.mark.parametrize(("kind", "block_n"), [("fp8", 16), ("nf4", 32)])
def test_quantized_weights_have_the_persistent_kernels_bits(target, kind, block_n):
    """An fp8 weight's accumulators are scaled at the end of a tile, and must not be scaled twice."""
    target.simulate(multiprocessors=2 * SMS)
    params = replace(SINGLE, swap=True, block_n=block_n, pack=False)
    (w, values), x = quantized(target, kind, (64 * 11, 776), exact=False), normal((13, 776), BF16)
    got, expected = (
        target.read(gs.linear(target.input(x), w, out_dtype=F32, params=y, max_sms=SMS))
        for y in (params, replace(params, kernel="persistent"))
    )
    assert (abs(got - product(x, values.T)) <= 2**-6 * product(abs(x), abs(values.T))).all()
    assert_same_bits(got, expected)


@pytest.mark.parametrize("k", [8, 72, 136])
@pytest.mark.parametrize("tiles", [9, 11, 14])
def test_a_k_too_short_to_share_evenly(target, tiles, k):
    a, b = operands(*shape(SINGLE, tiles, k))
    target.check(multiply(target, a, b, SINGLE), product(a, b), BF16)


@both_clusters
def test_an_epilogue_that_updates_its_result_in_place_runs_once(target, params):
    a, b = operands(*shape(params, 11 // params.cluster_m))
    before = integers((len(a), b.shape[1]), F32, seed=3)
    out = target.updated(before)
    multiply(target, a, b, params, epilogue=lambda acc: acc + out, out=out)
    target.check(out, product(a, b) + before)


def test_integers_and_batches(target):
    a, b = integers((3, 60, 528), np.int8), integers((3, 528, 96), np.int8, seed=1)
    target.check(multiply(target, a, b, SINGLE), a.astype(np.int64) @ b, np.int32)


@both_clusters
def test_a_head_is_multiplied_once_if_it_is_saved_in_time_and_else_again(params, monkeypatch):
    a, b = operands(*shape(params, 12 // params.cluster_m, k=384))

    def flops(params):
        with gs.simulate() as sim:
            got = gs.matmul(a, np.asfortranarray(b), params=params, out_dtype=F32, max_sms=SMS)
        np.testing.assert_array_equal(got, product(a, b))
        return sim.launches[0].mma_flops

    needed = flops(replace(params, kernel="persistent"))
    assert flops(params) == needed
    monkeypatch.setattr(Threads, "let_others_run", lambda self: None)  # each cluster runs alone
    assert flops(params) == needed * 7 // 6


@pytest.mark.gpu
@pytest.mark.parametrize("m", [2304, 2816, 3072, 3500, 4608])
def test_a_whole_gpu_gives_the_same_bits_with_stale_flags_and_beside_other_work(m):
    torch = pytest.importorskip("torch")
    torch.manual_seed(m)
    params = gs.Params(kernel="stream_k", swap=False, block_m=128, block_n=256, cluster_m=2, cluster_n=1)
    w, other = (torch.randn(2048, 4096, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    xs, side = torch.randn(6, m, 4096, device="cuda", dtype=torch.bfloat16), torch.cuda.Stream()
    expected = [gs.linear(x, w, params=replace(params, kernel="persistent")) for x in xs]
    torch.cuda.synchronize()
    for is_crowded in (False, True):
        with torch.cuda.stream(side):
            for _ in range(20 * is_crowded):
                gs.linear(other, other, max_sms=40)
        got = [gs.linear(x, w, params=params) for x in xs]
        assert all(map(torch.equal, got, expected))
