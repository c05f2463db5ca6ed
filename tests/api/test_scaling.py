"""Scales of fp8 operands: their shapes, and their range."""

import numpy as np
import pytest
from support.layouts import DENSE
from support.numbers import BF16, F32, assert_equal, integers, normal
from support.targets import cases, on

import gemmsmith as gs
from gemmsmith.backends.device import H200
from gemmsmith.lang import E4M3, E5M2


def test_scale_b_is_described_by_its_axes():
    x, weight, scales = np.ones((4, 256), E4M3), np.ones((24, 256), E4M3), np.ones((24, 3), np.float32)
    told = "scale_b has 24 values along N and 3 along K.*24 or 1 along N and 2 along K"
    with pytest.raises(ValueError, match=told):
        gs.linear(x, weight, scale_b=scales)
    with pytest.raises(ValueError, match=told):
        gs.matmul(x, weight.T, scale_b=scales.T)


SHAPES = {"number": None, "tensor": (), "rows": (16, 1), "strips": (16, 2), "blocks": (1, 2)}


def check_scales(target, kinds, values, params=None, element=448.0):
    x = target.input(np.full((16, 256), element, E4M3))
    scale_a, scale_b = (
        value if SHAPES[kind] is None else target.input(np.full(SHAPES[kind], value, np.float32))
        for kind, value in zip(kinds, values, strict=True)
    )
    y = gs.linear(x, x, scale_a=scale_a, scale_b=scale_b, out_dtype="float32", params=params)
    np.testing.assert_allclose(target.result(y), element**2 * 256 * values[0] * values[1], rtol=1e-5)


@on("numpy", "torch_cpu")
@pytest.mark.parametrize("of_a", SHAPES)
def test_a_small_scale_undoes_a_large_one(target, of_a):
    for of_b in SHAPES:
        for values in ((1e36, 1e-36), (1e-36, 1e36), (-1e-21, 1e-21)):
            check_scales(target, (of_a, of_b), values)
        check_scales(target, (of_a, of_b), (1e-37, 1e37), element=2**-9)


@pytest.mark.parametrize("kernel", ["persistent", "portable"])
@pytest.mark.parametrize(
    "kinds",
    [
        ("rows", "rows"),
        ("strips", "strips"),
        ("strips", "rows"),
        ("strips", "blocks"),
        ("rows", "blocks"),
        ("blocks", "number"),
    ],
)
def test_a_small_scale_undoes_a_large_one_in_kernels(target, kinds, kernel):
    for values in ((1e36, 1e-36), (1e-36, 1e36)):
        check_scales(target, kinds, values, gs.Params(kernel=kernel))


@pytest.mark.parametrize("kernel", ["persistent", "split_k"])
def test_scales_by_column_beside_scales_along_k(target, kernel):
    random = np.random.default_rng(0)
    x, w = (random.integers(-2, 3, (rows, 512)).astype(np.float32) for rows in (70, 200))
    of_x = random.integers(1, 4, (70, 4)).astype(np.float32)
    of_w = (random.integers(-3, 4, (200, 1)) * 2.0 ** random.integers(-40, 40, (200, 1))).astype(np.float32)
    of_w[128:], of_w[5] = 0, np.nan
    w[7], of_w[7] = 0, 2.0**-140  # a dead channel's scale must cost its neighbours nothing
    operands = (target.input(y.astype(E4M3)) for y in (x, w))
    scales = {"scale_a": target.input(of_x), "scale_b": target.input(of_w)}
    y = gs.linear(*operands, **scales, out_dtype="float32", params=gs.Params(kernel=kernel))
    np.testing.assert_array_equal(target.result(y), (x * of_x.repeat(128, 1)) @ w.T * of_w.T)


# The shapes of scale_a and scale_b in `linear`, at M x N x K. None is a Python number.
M, N, K = 24, 160, 384
KINDS = {
    "tensors": ((), ()),
    "rows": ((M, 1), (N, 1)),
    "blocks": ((M, 3), (2, 3)),
    "strips": ((M, 3), (N, 3)),
    "strips_by_columns": ((M, 3), (N, 1)),
    "rows_by_blocks": ((M, 1), (2, 3)),
    "number_by_blocks": (None, (2, 3)),
}
SMALL = {"block_m": 64, "block_n": 64, "cluster_m": 1}
KERNELS = {
    "persistent": gs.Params(kernel="persistent", swap=False, **SMALL),
    "split_k": gs.Params(kernel="split_k", swap=True, split=2, block_m=64, block_n=32),
    "portable": gs.Params(kernel="portable", block_m=32, block_n=64),
}


def spread(scales, rows, k=K):
    """Give each element of a [..., rows, k] matrix its scale, in float64."""
    scales = np.atleast_2d(np.asarray(scales, np.float64))
    sharing = next(x for x in (1, 128, 64) if scales.shape[-2] in (1, -(-rows // x)))
    along_rows = scales.take(np.arange(rows) // sharing, -2, mode="clip")
    return along_rows.take(np.arange(k) // 128, -1, mode="clip")


def extreme_scales(random, shapes):
    """Return scales of any sign and exponent, some zero. Most products are near an end of the range."""
    total = random.choice([-150, -135, -120, 0, 125, 135, 150, 240])
    first = random.integers(max(-149, total - 127), min(127, total + 149) + 1)
    found = []
    for shape, centre in zip(shapes, (first, total - first), strict=True):
        size = shape or ()
        exponents = centre + random.integers(-6, 7, size)
        exponents = np.where(random.random(size) < 0.1, random.integers(-149, 128, size), exponents)
        values = random.choice([-1, 0, 1], size, p=[0.45, 0.1, 0.45]) * random.uniform(1, 1.99, size)
        scales = np.asarray(np.ldexp(values, np.clip(exponents, -149, 127)), np.float32)
        found.append(float(scales) if shape is None else scales)
    return found


def extreme_operand(random, rows):
    """Each row has one size, from the least e5m2 to nearly the largest. Its sums are exact in 14 bits."""
    values = random.integers(-2, 3, (rows, K)) * (random.random((rows, 1)) > 0.1)
    return np.ldexp(values, random.choice([-16, -8, 0, 14], (rows, 1)))


def check_whole_range(target, shapes, multiply, rounds):
    """Wherever every K block's term and the result are zero or normal, the result has float32's accuracy."""
    random, checked = np.random.default_rng(0), 0
    for _ in range(rounds):
        x, w, scales = extreme_operand(random, M), extreme_operand(random, N), extreme_scales(random, shapes)
        left, right = (y * spread(scale, len(y)) for y, scale in zip((x, w), scales, strict=True))
        terms = np.einsum("mbk,nbk->bmn", left.reshape(M, 3, 128), right.reshape(N, 3, 128))
        sizes = abs(np.stack([*terms, terms.sum(0), abs(terms).sum(0)]))
        counts = ((sizes == 0) | ((sizes >= 2.0**-126) & (sizes < 2.0**127))).all(0)
        operands = [target.input(y.astype(E5M2)) for y in (x, w)]
        got = target.result(
            multiply(*operands, *(y if type(y) is float else target.input(y) for y in scales))
        )
        assert (abs(got - terms.sum(0)) <= 2.0**-22 * abs(left) @ abs(right).T)[counts].all()
        checked += (counts & (sizes[-1] > 0)).sum()
    assert checked > rounds * M * N // 10


def linear_with(params):
    return lambda x, w, a, b: gs.linear(x, w, scale_a=a, scale_b=b, out_dtype="float32", params=params)


@on("numpy", "torch_cpu")
@cases("shapes", KINDS)
def test_scales_of_any_size(target, shapes):
    check_whole_range(target, shapes, linear_with(None), rounds=24)


@cases("params", KERNELS)
@pytest.mark.parametrize(
    "kind",
    [x if x in ("rows", "blocks") else pytest.param(x, marks=pytest.mark.exhaustive) for x in KINDS],
)
def test_scales_of_any_size_in_kernels(target, kind, params):
    check_whole_range(target, KINDS[kind], linear_with(params), rounds=60 if target.on_gpu else 4)


def test_scales_of_any_size_in_the_mma_kernel(target):
    check_whole_range(target, KINDS["rows"], linear_with(gs.Params(kernel="mma")), 60 if target.on_gpu else 4)


@on("simulator", "numpy", "torch_gpu")
@pytest.mark.parametrize("kind", ["rows", "blocks"])
def test_scales_of_any_size_in_a_grouped_product(target, kind):
    offsets = target.input(np.int32([M]))

    def multiply(x, w, of_x, of_w):
        of_w = of_w.T if kind == "rows" else of_w.T[None]
        return gs.grouped_matmul(x, w.T[None], offsets, scale_a=of_x, scale_b=of_w, out_dtype="float32")

    check_whole_range(target, KINDS[kind], multiply, rounds=60 if target.on_gpu else 4)


@on("simulator", "numpy", "torch_gpu")
@pytest.mark.parametrize(("scale", "element"), [(2.0**65, 2.0**-9), (1.3 * 2.0**-74, 448.0)])
def test_two_scales_whose_product_is_not_normal(target, scale, element):
    check_scales(target, ("strips", "blocks"), (scale, scale), element=element)


def test_an_extreme_scale_leaves_other_rows_their_bits(target):
    x, w = normal((M, K), E4M3, 1), normal((N, K), E4M3, 2)
    of_x, of_w = normal((M, 3), F32, 3), normal((2, 3), F32, 4)
    multiply = linear_with(KERNELS["persistent"])
    usual = target.result(multiply(*map(target.input, (x, w, of_x, of_w))))
    of_x[0] = 2.0**-140
    assert_equal(target.result(multiply(*map(target.input, (x, w, of_x, of_w))))[1:], usual[1:])


def test_a_16_bit_scale_undoes_scales_by_blocks():
    x, of_x, of_w = (
        np.full((16, 256), 448, E4M3),
        np.full(16, 2.0**-120, BF16),
        np.full((1, 2), 2.0**120, F32),
    )
    assert (gs.linear(x, x, scale_a=of_x, scale_b=of_w, out_dtype="float32") == 448**2 * 256).all()


def small_scales(shape, seed):
    return np.asarray(2.0 ** integers(shape, F32, seed), F32)


@on("simulator", "numpy", "torch_gpu")
@cases(
    "shape",
    {
        "tokens": (2, 3, 5, 3),
        "rows": (2, 3, 5, 1),
        "shared": (5, 3),
        "some": (3, 5, 3),
        "blocks": (2, 3, 1, 3),
    },
)
def test_scales_with_batch_axes(target, shape):
    x, w = integers((2, 3, 5, K), E4M3, 1), integers((N, K), E4M3, 2)
    of_x, of_w = small_scales(shape, 3), small_scales((2, 3), 4)
    got = linear_with(None)(*map(target.input, (x, w, of_x, of_w)))
    target.check(got, (x.astype(F32) * spread(of_x, 5)) @ (w.astype(F32) * spread(of_w, N)).T)


@on("simulator", "numpy", "torch_gpu")
@pytest.mark.parametrize("kernel", ["persistent", "portable"])
def test_each_batch_of_b_has_its_own_scales(target, kernel):
    x, w, of_w = integers((5, K), E4M3, 1), integers((2, 16, K), E4M3, 2), small_scales((2, 16, 3), 3)
    right, scale_b = (target.input(y).swapaxes(1, 2) for y in (w, of_w))
    got = gs.matmul(target.input(x), right, scale_b=scale_b, out_dtype=F32, params=gs.Params(kernel=kernel))
    target.check(got, x.astype(F32) @ (w.astype(F32) * spread(of_w, 16)).swapaxes(1, 2))


def test_the_batches_of_a_layer_share_tiles():
    x, w = np.empty((64, 1, K), E4M3), np.empty((N, K), E4M3)
    scales = {"scale_a": np.empty((64, 1, 3), F32), "scale_b": np.empty((3, 2), F32)}
    assert "(3 blocks" in gs.explain(x, w.T, **scales, params=KERNELS["persistent"], device=H200).steps[0]


def gated(gate, up):
    return gs.relu(gate) - up


@on("simulator", "numpy", "torch_gpu")
@pytest.mark.parametrize("is_grouped", [False, True], ids=["dense", "grouped"])
@pytest.mark.parametrize("is_interleaved", [False, True], ids=["apart", "interleaved"])
@pytest.mark.parametrize("kind", ["rows", "blocks"])
def test_gate_and_up_have_their_own_scales(target, kind, is_interleaved, is_grouped):
    n, groups = 256, 2 if is_grouped else 1
    x, w = integers((M, K), E4M3, 1), integers((groups, 2 * n, K), E4M3, 2)
    of_x = small_scales((M, 3 if kind == "blocks" else 1), 3)
    of_w = small_scales((groups, 4, 3) if kind == "blocks" else (groups, 2 * n, 1), 4)

    def halves(y):
        if is_interleaved:  # a block of scales covers rows of both
            return (y, y) if y.shape[1] == 4 else (y[:, 0::2], y[:, 1::2])
        return y[:, : y.shape[1] // 2], y[:, y.shape[1] // 2 :]

    weights, scales = halves(target.input(w)), halves(target.input(of_w))
    keywords = {"scale_a": target.input(of_x), "epilogue": gated, "out_dtype": F32}
    if is_grouped:
        weights, scales = (tuple(y.swapaxes(1, 2) for y in pair) for pair in (weights, scales))
        scales = scales if kind == "blocks" else tuple(y[:, 0] for y in scales)
        offsets = target.input(np.int32([7, M]))
        got = gs.grouped_matmul(target.input(x), weights, offsets, scale_b=scales, **keywords)
    else:
        weights, scales = (tuple(y[0] for y in pair) for pair in (weights, scales))
        got = gs.linear(target.input(x), weights, scale_b=scales, **keywords)
    left = x.astype(F32) * spread(of_x, M)
    gate, up = (left @ y.swapaxes(1, 2) for y in halves(w.astype(F32) * spread(of_w, 2 * n)))
    each = np.maximum(gate, 0) - up
    target.check(got, np.concatenate([each[0, :7], each[-1, 7:]]))


@on("simulator", "numpy", "torch_gpu")
@pytest.mark.parametrize(
    ("widths", "params"),
    [((160, 32, 32), None), ((32, 32, 32), KERNELS["portable"])],
    ids=["qkv", "portable"],
)
def test_each_of_three_weights_has_its_own_scales(target, widths, params):
    x, of_x = integers((M, K), E4M3, 1), small_scales((M, 3), 2)
    ws = [integers((n, K), E4M3, 3 + i) for i, n in enumerate(widths)]
    of_ws = [small_scales((-(-n // 128), 3), 6 + i) for i, n in enumerate(widths)]
    weights, scales = (tuple(map(target.input, group)) for group in (ws, of_ws))
    results = linear_with(params)(target.input(x, DENSE), weights, target.input(of_x), scales)
    for got, w, of_w in zip(results, ws, of_ws, strict=True):
        target.check(got, (x.astype(F32) * spread(of_x, M)) @ (w.astype(F32) * spread(of_w, len(w))).T)


@cases(
    ("keywords", "message"),
    {
        "count": ({"scale_b": (1.0,)}, "1 items for 2 right operands"),
        "kinds": ({"scale_b": (np.ones((2, 3), F32), np.ones((N, 3), F32))}, "equally many along N"),
        "missing": ({"scale_b": (np.ones((2, 3), F32), None)}, "each right operand needs float32 scales"),
        "batch": ({"scale_a": np.ones((2, M, 3), F32)}, r"batch axes \(2,\)"),
    },
)
def test_scales_that_dont_match_their_operands_are_refused(keywords, message):
    w = np.ones((N, K), E4M3)
    with pytest.raises(ValueError, match=message):
        gs.linear(np.ones((M, K), E4M3), (w, w), epilogue=gated, **keywords)
