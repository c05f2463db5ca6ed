"""Every kernel reduces its own tiles, or leaves its values to a pass. Ragged edges hold NaNs past them."""

import tracemalloc

import numpy as np
import pytest
from support.layouts import COLUMNS
from support.numbers import BF16, F32, integers, normal, operands, product
from support.reductions import KINDS, check_reduction
from support.targets import cases, on

import gemmsmith as gs
from gemmsmith.lowering import reductions as lowering

PARAMS = {
    "persistent": gs.Params(kernel="persistent", block_m=128, block_n=144, cluster_m=2),
    "ping_pong": gs.Params(kernel="ping_pong", block_m=128, block_n=96),
    "stream_k": gs.Params(kernel="stream_k", block_m=64, block_n=64),
    "swapped": gs.Params(kernel="persistent", block_m=64, block_n=48, swap=True),
    "split_k": gs.Params(kernel="split_k", block_m=64, block_n=64, split=2),
    "mma": gs.Params(kernel="mma", block_m=64, block_n=128, split=1),
    "portable": gs.Params(kernel="portable", block_m=64, block_n=64, split=1),
    "portable in parts": gs.Params(kernel="portable", block_m=32, block_n=64, split=2),
}


def run(target, a, b, value, wanted, **keywords):
    """Return the reductions in `wanted`, which are pairs of a kind and an axis."""

    def epilogue(acc):
        x = gs.cast(value(acc), "float32")
        return tuple(getattr(gs, kind)(x, axis) for kind, axis in wanted)

    found = gs.matmul(target.input(a), target.input(b), epilogue=epilogue, **keywords)
    return list(map(target.result, found))


def check(target, a, b, wanted, value=lambda x: x, values=None, **keywords):
    values = value(product(a, b)) if values is None else values
    for got, (kind, axis) in zip(run(target, a, b, value, wanted, **keywords), wanted, strict=True):
        check_reduction(got, kind, values, axis)


@cases("params", PARAMS)
def test_each_kernel_reduces_rows_and_columns_beside_a_result(target, params):
    a, b = operands(133, 170, 72)
    bias = integers((170,), F32) - 60  # the padding's values would win, and change every sum
    on_device = target.input(bias)

    def epilogue(acc):
        x = acc.float() + on_device
        return acc, gs.argmax(x, -1), gs.sum(x, -2)

    y, best, sums = gs.matmul(
        target.input(a), target.input(b), epilogue=epilogue, params=params, out_dtype=(None, None, F32)
    )
    target.check(y, product(a, b), BF16)
    check_reduction(target.result(best), "argmax", product(a, b) + bias, -1)
    check_reduction(target.result(sums), "sum", product(a, b) + bias, -2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("kinds", [KINDS[:3] + KINDS[5:6], KINDS[3:5] + KINDS[6:]], ids=["first", "second"])
@cases("params", PARAMS)
def test_each_kernel_takes_each_reduction_of_a_batch(target, params, kinds, axis):
    a, b = integers((2, 70, 72)), integers((2, 72, 168), seed=1)
    check(target, a, b, [(kind, axis) for kind in kinds], lambda x: x - 40, params=params)


@on("numpy", "simulator", "torch_gpu")
@pytest.mark.parametrize("name", ["ping_pong", "split_k"])
def test_nan_infinities_and_ties_follow_numpy(target, name):
    a, b = operands(12, 200, 16)
    extra = np.zeros((12, 200), F32)
    extra[1, [199, 37, 38]] = np.nan
    extra[2], extra[3] = -np.inf, np.inf
    extra[4, [170, 5]], extra[5, [190, 66]] = np.inf, -np.inf
    extra[6, [3, 180, 181]] = np.inf, np.nan, -np.inf
    extra[7, :199] = -np.inf
    a[8:] = 0  # every element ties
    on_device, wanted = (
        target.input(extra),
        [(x, -1) for x in ("sum", "max", "argmax", "argmin", "logsumexp")],
    )
    check(target, a, b, wanted, lambda x: x + on_device, product(a, b) + extra, params=PARAMS[name])


@pytest.mark.parametrize(("rows", "cluster"), [(300, 1), (40, 1), (300, 2)])
@pytest.mark.exhaustive
def test_a_block_keeps_its_rows_states_along_a_strip(target, rows, cluster):
    a, b = integers((2, rows, 72)), integers((2, 72, 410), seed=1)
    params = gs.Params(kernel="ping_pong", block_m=128, block_n=32, cluster_m=cluster, cluster_n=1)
    keywords = {"params": params, "max_sms": 4}
    found = gs.explain(a, b, epilogue=lambda acc: acc.argmin(-1), device="sm_90", **keywords)
    assert "strips" in found.steps[1]
    check(target, a, b, [("argmin", -1), ("logsumexp", -1)], lambda x: x + 90, **keywords)


def test_the_spare_strip_of_a_column_major_operand_is_aligned(target):
    a, b = integers((9, 16)), integers((16, 130), seed=1)
    given = target.input(a, COLUMNS), target.input(b)
    params = gs.Params(kernel="ping_pong", block_m=64, block_n=48, cluster_m=1, cluster_n=1, swap=False)
    keywords = {"epilogue": lambda acc: acc.argmax(-1), "params": params, "max_sms": 1}
    assert "strips_bfloat16_m" in gs.explain(*given, device="sm_90", **keywords).steps[0]
    check_reduction(target.result(gs.matmul(*given, **keywords)), "argmax", product(a, b), -1)


@pytest.mark.parametrize("columns", [48, 160])
def test_an_index_along_a_strip_is_the_first(target, columns):
    a, b = integers((24, 16)), integers((16, 900), seed=1)
    a[:8], extra = 0, np.zeros((24, 900), F32)
    extra[1], extra[2], extra[3, ::2] = np.inf, -np.inf, -0.0
    extra[4, [331, 332, 899]], extra[5, 899], extra[6, :700], extra[7, 25::7] = np.nan, np.nan, np.inf, -1
    params = gs.Params(kernel="ping_pong", block_m=64, block_n=columns, cluster_m=1, cluster_n=1)
    keywords, on_device = {"params": params, "max_sms": 1}, target.input(extra)
    found = gs.explain(a, b, epilogue=lambda acc: acc.argmin(-1), device="sm_90", **keywords)
    assert "strips" in found.steps[0] + found.steps[1]
    wanted = [("argmin", -1), ("argmax", -1)]
    check(target, a, b, wanted, lambda x: on_device - x, extra - product(a, b), **keywords)


@pytest.mark.exhaustive
def test_an_index_tells_neighbouring_floats_apart(target):
    tiny, most = np.finfo(F32).smallest_subnormal, np.finfo(F32).max
    pairs = [
        (0.0, -0.0),
        (-0.0, 0.0),
        (tiny, 0),
        (0, -tiny),
        (-0.0, -tiny),
        (1 + 2**-23, 1),
        (-1, -1 - 2**-23),
    ]
    pairs += [(np.inf, most), (-most, -np.inf), (-np.inf, np.nan), (np.inf, np.inf)]
    values = np.array([[x] * 17 + [y] * 15 for x, y in pairs], F32)
    values = np.concatenate([values, -values])
    a, b, on_device = *operands(len(values), 32, 16), target.input(values)
    check(
        target,
        a,
        b,
        [("argmin", -1), ("argmax", -1)],
        lambda _: on_device,
        values,
        params=PARAMS["ping_pong"],
    )


def test_a_fused_reduction_never_stores_the_product():
    a, b = np.broadcast_to(np.zeros((), BF16), (4096, 64)).copy(), np.zeros((64, 4096), BF16)
    for axis in (-1, -2):
        found = gs.explain(a, b, epilogue=lambda acc, axis=axis: gs.argmin(acc, axis), device="sm_90")
        assert len(found.steps) == 2
        assert found.scratch_bytes < 4096 * 4096 // 8


@pytest.mark.parametrize(("dtype", "axes"), [(BF16, (-1,)), (F32, (-2,)), (BF16, (-1, -2))], ids=str)
@pytest.mark.exhaustive
def test_scratch_is_bounded_for_a_product_that_no_card_could_hold(dtype, axes):
    a, b = np.empty((10**6, 16), dtype), np.empty((10**5, 16), dtype)
    found = gs.explain(a, b.T, epilogue=lambda acc: tuple(gs.argmin(acc, i) for i in axes), device="sm_90")
    assert found.scratch_bytes < 3 * lowering.MOST_SCRATCH_BYTES


def test_the_pieces_of_a_complex_product_share_their_scratch():
    a, b = np.empty((2**16, 8), np.complex64), np.empty((8, 4096), np.complex64)
    found = gs.explain(a, b, epilogue=lambda acc: acc.real.argmax(-1), device="sm_90")
    assert found.scratch_bytes < 3 * lowering.MOST_SCRATCH_BYTES


@on("numpy", "simulator", "torch_gpu")
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.exhaustive
def test_an_einsum_is_reduced_in_pieces(target, monkeypatch, axis):
    monkeypatch.setattr(lowering, "MOST_SCRATCH_BYTES", 1024)
    a, b = operands(800, 8, 16)
    found = gs.einsum("mk,kn->nm", target.input(a), target.input(b), epilogue=lambda x: x.argmax(axis))
    target.check(found, product(a, b).T.argmax(axis))


@pytest.mark.parametrize("shape", [(600, 24), (24, 600)], ids=str)
@pytest.mark.exhaustive
def test_pieces_merge_their_results_and_keep_their_positions(target, monkeypatch, shape):
    monkeypatch.setattr(lowering, "MOST_SCRATCH_BYTES", 1024)
    a, b = operands(*shape, 16)
    values = product(a, b) + (np.arange(shape[0])[:, None] - np.arange(shape[1])) % 3
    long = -2 if shape[0] > shape[1] else -1
    wanted = [("argmax", long), ("mean", long), ("logsumexp", long), ("min", -3 - long)]
    found = run(target, a, b, lambda x: x + (gs.row() - gs.column()) % 3, wanted)
    for got, (kind, axis) in zip(found, wanted, strict=True):
        if kind == "mean":  # each piece's is rounded
            np.testing.assert_allclose(got, values.mean(axis), atol=1e-6)
        else:
            check_reduction(got, kind, values, axis)


@pytest.mark.exhaustive
def test_a_long_row_is_reduced_in_two_passes(target):
    values = integers((2, 17000), F32)
    values[0, 16999] = values[1, [16500, 16600]] = 3
    on_device, a, b = target.input(values), np.zeros((2, 0), F32), np.zeros((0, 17000), F32)
    check(target, a, b, [("argmax", -1), ("sum", -1)], lambda x: x + on_device, values)


@on("numpy", "simulator", "torch_gpu")
def test_a_semiring_and_integers_reduce_exactly(target):
    a, b = operands(40, 70, 8, F32)
    paths = (a[:, :, None] + b).min(1)
    check(target, a, b, [("argmin", -1), ("max", -2)], values=paths, operator=gs.MIN_PLUS)

    a, b = np.full((3, 64), 127, np.int8), np.full((64, 4096), 127, np.int8)
    b[:, 77] = -128
    sums, least, count = gs.matmul(
        target.input(a), target.input(b), epilogue=lambda x: (x.sum(1), x.argmin(1), (x > 0).sum(1))
    )
    target.check(sums, (a.astype(np.int64) @ b).sum(1), np.int64)  # past the range of int32
    target.check(least, [77] * 3, np.int64)
    target.check(count, [4095] * 3, np.int64)


@on("numpy", "simulator", "torch_gpu")
@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.exhaustive
def test_quantized_weights_are_reduced(target, rows):
    x, w = integers((rows, 128)), integers((72, 128), seed=1)
    coded = gs.quantize(target.input(w), bits=4)
    values = product(x, target.read(coded.dequantize()).T)
    best = gs.linear(target.input(x), coded, epilogue=lambda acc: acc.float().amax(-1))
    np.testing.assert_allclose(target.result(best), values.max(-1), rtol=1e-5)


@on("numpy", "simulator", "torch_gpu")
@pytest.mark.exhaustive
def test_grouped_and_sparse_products_are_reduced(target):
    tokens, experts = integers((20, 32)), integers((2, 32, 40), seed=1)
    values = np.concatenate(
        [product(tokens[:7], experts[0]), product(tokens[7:18], experts[1]), np.zeros((2, 40))]
    )
    offsets = target.input(np.array([7, 18], np.int32))
    found = gs.grouped_matmul(
        target.input(tokens), target.input(experts), offsets, epilogue=lambda acc: acc.argmax(-1)
    )
    target.check(found, values.argmax(-1))

    dense = integers((32, 48))
    dense[:16, 16:] = 0
    sparse = gs.BlockSparse.from_dense(target.input(dense), block=(16, 16))
    found = gs.matmul(target.input(tokens), sparse, epilogue=lambda acc: acc.float().sum(0))
    target.check(found, product(tokens, dense).sum(0))


@pytest.mark.exhaustive
def test_batch_invariant_sums_do_not_depend_on_m(target):
    a, b = operands(130, 7000, 16, values=normal)

    def sums(rows):
        return run(target, a[:rows], b, lambda x: x * x, [("sum", -1)], batch_invariant=True)[0]

    np.testing.assert_array_equal(sums(130)[:3], sums(3))


WEIGHTS = {"codebook": {"bits": 4}, **{x: {"format": x} for x in ("int4", "fp8", "mxfp4", "nvfp4", "nf4")}}


@on("simulator", "torch_gpu")
@cases("keywords", WEIGHTS)
@pytest.mark.exhaustive
def test_a_quantized_weight_is_cut_into_pieces(target, monkeypatch, keywords):
    x, w = (
        target.input(normal((3, 128), BF16)),
        gs.quantize(target.input(normal((601, 128), BF16)), **keywords),
    )
    values = target.result(gs.linear(x, w, out_dtype=F32))
    monkeypatch.setattr(lowering, "MOST_SCRATCH_BYTES", 1024)
    found = gs.linear(x, w, epilogue=lambda acc: (acc.argmax(-1), acc.float().amax(0)))
    target.check(found[0], values.argmax(-1))
    np.testing.assert_allclose(target.result(found[1]), values.max(0), rtol=1e-5, atol=1e-5)


def test_a_quantized_weight_that_is_copied_for_many_rows_is_copied_in_pieces(monkeypatch):
    monkeypatch.setattr(lowering, "MOST_SCRATCH_BYTES", 2**20)
    x, w = np.zeros((4096, 256), BF16), gs.quantize(np.ones((2**14, 256), BF16), format="int4")
    found = gs.explain(x, w.T, epilogue=lambda acc: acc.max(-1), device="sm_90", params=gs.Params(pack=True))
    assert found.scratch_bytes < 3 * lowering.MOST_SCRATCH_BYTES < 2 * 2**14 * 256


def test_numpy_never_holds_a_whole_quantized_weight(monkeypatch):
    monkeypatch.setattr(lowering, "MOST_SCRATCH_BYTES", 2**17)
    x, w = normal((2, 128), F32), gs.quantize(normal((2**13, 128), F32), format="int4")
    expected = gs.linear(x, w).argmax(-1)
    gs.linear(x, w, epilogue=lambda acc: acc.argmax(-1))
    tracemalloc.start()
    found = gs.linear(x, w, epilogue=lambda acc: acc.argmax(-1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found == expected).all()
    assert peak < 4 * 2**13 * 128 // 2


@pytest.mark.parametrize("name", ["codebook", "int4"])
def test_scratch_is_bounded_for_a_few_rows_times_a_large_quantized_weight(monkeypatch, name):
    monkeypatch.setattr(lowering, "MOST_SCRATCH_BYTES", 2**15)
    x, w = np.zeros((32, 128), BF16), gs.quantize(normal((2048, 128), BF16), **WEIGHTS[name])
    found = gs.explain(x, w.T, epilogue=lambda acc: acc.argmax(-1), device="sm_90", params=PARAMS["split_k"])
    assert found.scratch_bytes < 3 * lowering.MOST_SCRATCH_BYTES < 4 * 32 * 2048


def test_k_is_not_split_for_less_gain_than_storing_the_values_costs():
    a, b = np.empty((1000, 1000), BF16), np.empty((1001, 1000), BF16)
    found = gs.explain(a, b.T, epilogue=lambda acc: (acc, (acc * acc).sum(-1)), device="sm_90")
    assert found.scratch_bytes < 1000 * 1001
