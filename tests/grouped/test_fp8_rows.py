"""Large groups of fp8 keep their tokens as a tile's rows."""

import ml_dtypes
import numpy as np
import pytest
from support.codebooks import BYTES
from support.compiling import complaints
from support.layouts import Layout
from support.numbers import BF16, F32, integers
from support.targets import cases

import gemmsmith as gs
from gemmsmith.backends.device import H200

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
COLUMNS = Layout(column_major=True, grain=16, gap=16)
OFFSETS = np.array(
    [21, 21, 160, 230], np.int32
)  # some tiles leave a warpgroup idle, and some a part of a warp
M, G, N, K = 236, len(OFFSETS), 264, 272
CLUSTERS = {
    "alone": (1, 1),
    "sharing_weights": (2, 1),
    "sharing_tokens": pytest.param((1, 2), marks=pytest.mark.exhaustive),
}


def rows(cluster=(1, 1)):
    return gs.Params(swap=False, cluster_m=cluster[0], cluster_n=cluster[1])


def scales(shape, seed):
    return np.asarray(2.0 ** integers(shape, F32, seed), F32)


def expected(tokens, of_tokens, experts, of_experts, offsets=OFFSETS):
    _, k, n = experts.shape
    a = tokens.astype(float) * of_tokens.repeat(128, 1)[:, :k]
    b = experts.astype(float) * of_experts.repeat(128, 1).repeat(128, 2)[:, :k, :n]
    sums = np.zeros((len(a), n))
    for expert, start, stop in zip(b, [0, *offsets], offsets, strict=False):
        sums[start:stop] = a[start:stop] @ expert
    return sums


@cases("cluster", CLUSTERS)
def test_scales_and_a_bias_for_each_group(target, cluster):
    target.simulate(multiprocessors=2)
    tokens, experts, bias = integers((M, K), E4M3, 1), integers((G, K, N), E4M3, 2), integers((G, N), F32, 5)
    of_tokens, of_experts, placed = scales((M, 3), 3), scales((G, 3, 3), 4), target.input(bias)
    result = gs.grouped_matmul(
        target.input(tokens, BYTES),
        target.input(experts, COLUMNS),
        target.input(OFFSETS),
        scale_a=target.input(of_tokens),
        scale_b=target.input(of_experts),
        epilogue=lambda acc: acc + gs.per_group(placed),
        params=rows(cluster),
    )
    sums = expected(tokens, of_tokens, experts, of_experts)
    sums[: OFFSETS[-1]] += bias.repeat(np.diff(OFFSETS, prepend=0), 0)
    target.check(result, sums, BF16)


def test_gathered_tokens_with_gate_and_up(target):
    target.simulate(multiprocessors=2)
    x, stacks = integers((50, K), E4M3, 1), integers((2, G, K, 136), E4M3, 2)
    of_tokens, of_stacks, index = scales((M, 3), 3), scales((2, G, 3, 2), 4), np.arange(M) * 7 % 50
    result = gs.grouped_matmul(
        gs.gather(target.input(x, BYTES), target.input(index)),
        tuple(target.input(y, COLUMNS) for y in stacks),
        target.input(OFFSETS),
        scale_a=target.input(of_tokens),
        scale_b=tuple(map(target.input, of_stacks)),
        epilogue=lambda g, u: g - 2 * u,
        out_dtype=F32,
        params=rows(),
    )
    gate, up = (expected(x[index], of_tokens, *y) for y in zip(stacks, of_stacks, strict=True))
    target.check(result, gate - 2 * up, F32)


@pytest.mark.parametrize("count", [1, 2])
def test_a_scale_for_each_column_takes_a_narrower_tile(target, count):
    x, w = integers((M, K), E4M3, 1), integers((G, K, 136), E4M3, 2)
    of_x, of_w = scales((M, 3), 3), scales((G, 3, 136), 4)
    arrays = target.input(x, BYTES), (target.input(w, COLUMNS),) * count, target.input(OFFSETS)
    given = {"scale_a": target.input(of_x), "scale_b": (target.input(of_w),) * count, "out_dtype": F32}
    result = gs.grouped_matmul(*arrays, epilogue=lambda *accs: sum(accs), params=rows(), **given)
    target.check(result, count * expected(x, of_x, w * of_w.repeat(128, 1)[:, :K], np.ones((G, 3, 2))), F32)


def test_an_update_in_place_with_no_scales(target):
    tokens, experts, old = integers((M, 48), E4M3, 1), integers((G, 48, N), E4M3, 2), integers((M, N), F32, 3)
    out, arrays = target.updated(old), (target.input(tokens, BYTES), target.input(experts, COLUMNS))
    gs.grouped_matmul(*arrays, target.input(OFFSETS), epilogue=lambda acc: acc + out, out=out, params=rows())
    sums = expected(tokens, np.ones((M, 1)), experts, np.ones((G, 1, 3))) + old
    sums[OFFSETS[-1] :] = 0
    target.check(out, sums)


@pytest.mark.exhaustive
def test_a_column_major_residual_with_a_group_that_starts_at_an_odd_token(target):
    tokens, experts, residual = (
        integers((16, 48), E4M3, 1),
        integers((2, 48, 16), E4M3, 2),
        integers((16, 16)),
    )
    arrays = target.input(tokens, BYTES), target.input(experts, COLUMNS)
    offsets, placed = np.array([5, 16], np.int32), target.input(residual, COLUMNS)
    result = gs.grouped_matmul(
        *arrays, target.input(offsets), epilogue=lambda acc: acc + placed, out_dtype=F32, params=rows()
    )
    target.check(
        result, expected(tokens, np.ones((16, 1)), experts, np.ones((2, 1, 1)), offsets) + residual, F32
    )


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (1, 2)], ids=str)
def test_many_uneven_groups_give_the_bits_of_the_swapped_kernel(cluster):
    """So either kernel can stand in for the other."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    offsets = torch.randint(0, 300, (96,), device="cuda").cumsum(0)
    m, n, k = int(offsets[-1]) + 5, 896, 2304
    x, w = (torch.randn(y, device="cuda").to(torch.float8_e4m3fn) for y in ((m, k), (96, n, k)))
    given = {"scale_a": torch.rand(m, 18, device="cuda"), "scale_b": torch.rand(96, 18, 7, device="cuda")}
    swapped = gs.grouped_matmul(x, w.mT, offsets, params=gs.Params(swap=True), **given)
    assert swapped[:-5].any(1).all()
    order = torch.randperm(m, device="cuda")
    gathered = gs.gather(x.view(torch.uint8)[order].view(x.dtype), order.argsort())
    for tokens in [x, gathered if cluster[1] == 1 else x] * 10:
        assert torch.equal(gs.grouped_matmul(tokens, w.mT, offsets, params=rows(cluster), **given), swapped)


def layer(m, *, gathers, **keywords):
    """Explain the first product of a layer of 128 experts."""
    w, of_w = np.empty((128, 768, 2048), E4M3).swapaxes(1, 2), np.empty((128, 16, 6), F32)
    x = (
        gs.gather(np.empty((m // 8, 2048), E4M3), np.zeros(m, np.int32))
        if gathers
        else np.empty((m, 2048), E4M3)
    )
    keywords |= {"scale_a": np.empty((m, 16), F32), "scale_b": (of_w, of_w), "device": H200}
    offsets = np.zeros(128, np.int32)
    return gs.explain(x, (w, w), offsets=offsets, epilogue=lambda g, u: gs.silu(g) * u, **keywords)


def test_only_large_groups_take_it_unasked():
    assert not layer(32768, gathers=True).params.swap
    assert layer(256, gathers=True).params.swap
    assert layer(32768, gathers=True, params=gs.Params(block_m=128)).params.swap


@pytest.mark.exhaustive
@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("cluster", [(1, 1), (2, 1)], ids=str)
def test_it_compiles_cleanly(cluster, gathers):
    assert complaints(layer(32768, gathers=gathers, params=rows(cluster)).source) == ""


def test_gate_and_up_share_a_launch_that_gathers():
    plan = layer(32768, gathers=True, params=gs.Params(swap=False, block_n=256))
    assert (len(plan.steps), plan.scratch_bytes) == (1, 0)
    with pytest.raises(ValueError, match="cluster_n must be 1"):
        layer(32768, gathers=True, params=rows((1, 2)))
