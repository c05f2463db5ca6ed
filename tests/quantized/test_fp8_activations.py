"""Products by a weight with activations="fp8", which quantize their other operand."""

import numpy as np
import pytest
from support.layouts import AWKWARD, COLUMNS, DENSE
from support.numbers import BF16, F16, F32, assert_equal, integers, normal
from support.targets import cases, everywhere, on

import gemmsmith as gs
from gemmsmith.backends.device import H200
from gemmsmith.lang import E4M3

usual = on("simulator", "numpy", "torch_gpu")
BLOCKS = {"blocks": (128, 128), "channels": (1, None), "tensor": (None, None)}
RARE_BLOCKS = {"strips": (1, 128), "bands": (128, None), "half_blocks": (64, 128)}


def weight(target, shape, block, seed=1, dtype=F32):
    """Return a weight of small integers times powers of two, and its values."""
    *stack, n, k = shape
    rows, cols = block[0] or n, block[1] or k
    codes = integers(shape, E4M3, seed)
    scales = 2.0 ** integers((*stack, -(-n // rows), -(-k // cols)), F32, seed + 1)
    arrays = target.input(codes), target.input(scales.astype(dtype))
    values = codes.astype(float) * scales[..., np.arange(n) // rows, :][..., np.arange(k) // cols]
    return gs.QuantizedWeight("fp8", *arrays, block=block, activations="fp8"), values


def rounded(x, block):
    """Return what a product sees of `x`: the largest of each span becomes 448, and all round to e4m3."""
    x, span = x.astype(F32), block[1] or x.shape[-1]
    found = np.empty(x.shape)
    for start in range(0, x.shape[-1], span):
        part = x[..., start : start + span]
        scale = abs(part).max(-1, keepdims=True) / F32.type(448)
        found[..., start : start + span] = (part / np.where(scale, scale, 1)).astype(E4M3).astype(
            float
        ) * scale
    return found


def tokens(shape, dtype=BF16, seed=0):
    """Return values that fp8 must round, with another size in each row and in each 128 of K.

    Every span's largest is 7 times a power of two, so its scale is a power of two and the sums are exact.
    """
    random, k = np.random.default_rng(seed), shape[-1]
    values = random.choice([0, 1, -2, 4.25, -4.75], shape)
    values[..., ::128] = 7
    sizes = random.integers(0, 2, (*shape[:-1], -(-k // 128))).repeat(128, -1)[..., :k]
    return np.ldexp(values, sizes + random.integers(-2, 3, (*shape[:-1], 1))).astype(dtype)


def identity(target, k, block):
    scales = np.ones([-(-k // (size or k)) for size in block], F32)
    arrays = target.input(np.eye(k, dtype=E4M3)), target.input(scales)
    return gs.QuantizedWeight("fp8", *arrays, block=block, activations="fp8")


@everywhere
@cases("block", BLOCKS | RARE_BLOCKS)
def test_a_layer_quantizes_its_input(target, block):
    x, bias, (w, values) = tokens((2, 5, 300)), integers((136,), F32, 3), weight(target, (136, 300), block)
    got = gs.linear(
        target.input(x), w, target.input(bias), epilogue=lambda y: gs.relu(y) * 0.5, out_dtype=F32
    )
    assert (rounded(x, block) != x).any()
    target.check(got, np.maximum(rounded(x, block) @ values.T + bias, 0) * 0.5, F32)


@usual
@cases("block", {name: BLOCKS[name] for name in ("blocks", "channels")})
@cases(
    ("dtype", "k", "layout"),
    {
        "bf16": (BF16, 272, DENSE),
        "fp16_ragged": (F16, 131, DENSE),
        "fp32": (F32, 136, DENSE),
        "columns": (BF16, 144, COLUMNS),
        "misaligned": (BF16, 144, AWKWARD["misaligned"]),
    },
)
def test_each_value_is_rounded_as_a_division_would(target, block, dtype, k, layout):
    x = normal((3, 333 if target.on_gpu else 7, k), dtype)
    got = gs.linear(target.input(x, layout), identity(target, k, block), out_dtype=F32)
    target.check(got, rounded(x, block).astype(F32))


@usual
@pytest.mark.parametrize("k", [1536, 4104, 9000])
def test_a_long_token_has_one_scale(target, k):
    x, picks = normal((3, k), BF16), [0, k // 2, k - 1]
    x[range(3), picks] = 9  # each token's largest is with another thread
    codes = (np.arange(k) == np.array([*picks, 1, k - 2])[:, None]).astype(E4M3)
    arrays = target.input(codes), target.input(np.ones((1, 1), F32))
    w = gs.QuantizedWeight("fp8", *arrays, block=(None, None), activations="fp8")
    expected = rounded(x, (1, None)) @ codes.astype(float).T
    target.check(gs.linear(target.input(x, DENSE), w, out_dtype=F32), expected.astype(F32))


@usual
@cases("block", {name: BLOCKS[name] for name in ("blocks", "channels")})
def test_zeros_infinities_and_extremes(target, block):
    x, w = np.ones((7, 256), F32), np.tile(F32.type([[1], [-2], [0], [1]]), (1, 256))
    w[3, 1:] = 0
    x[0], x[1, 3], x[2, 200], x[3, 5], x[4], x[5] = 0, np.nan, np.inf, -np.inf, 2.0**-124, 2.0**117
    arrays = target.input(w.astype(E4M3)), target.input(np.ones((1, 2) if block[1] else (4, 1), F32))
    got = gs.linear(target.input(x), gs.QuantizedWeight("fp8", *arrays, block=block, activations="fp8"))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(target.result(got), (x[:, None] * w).sum(-1), rtol=1e-6)


@usual
@cases("block", {name: BLOCKS[name] for name in ("blocks", "channels")})
@pytest.mark.parametrize("shape", [(256,), (9, 256), (0, 256)], ids=str)
def test_the_weight_can_be_on_either_side(target, block, shape):
    x, (w, values) = tokens(shape, F32), weight(target, (136, 256), block)
    target.check(gs.linear(target.input(x), w), rounded(x, block) @ values.T, F32)
    target.check(
        gs.matmul(w, target.input(x).T if len(shape) > 1 else target.input(x)),
        values @ rounded(x, block).T,
        F32,
    )


@usual
@cases("block", {name: BLOCKS[name] for name in ("blocks", "channels")})
def test_a_tuple_of_weights_quantizes_once(target, block):
    x = tokens((9, 256), F32)
    (q, k, v), values = zip(*(weight(target, (n, 256), block, n) for n in (136, 32, 32)), strict=True)
    given, exact = target.input(x, DENSE), [rounded(x, block) @ y.T for y in values]
    for got, expected in zip(gs.linear(given, (q, k, v)), exact, strict=True):
        target.check(got, expected)
    target.check(
        gs.linear(given, (k, v), epilogue=lambda g, u: gs.relu(g) - u), np.maximum(exact[1], 0) - exact[2]
    )
    steps = gs.explain(given, (q.T, k.T, v.T), device=H200).steps
    assert [x.startswith("quantize") for x in steps[:2]] == [True, False]
    assert "float8_e4m3fn" in steps[1]


@usual
@cases("block", BLOCKS)
@pytest.mark.parametrize("is_gathered", [False, True], ids=["sorted", "gathered"])
def test_experts(target, block, is_gathered):
    x, index, bias = tokens((12, 256)), np.int32([3, 3, 0, 11, -1, 7] * 4), integers((3, 136), F32, 9)
    (gate, up), values = zip(*(weight(target, (3, 136, 256), block, seed) for seed in (1, 5)), strict=True)
    rows, own = np.where(index[:, None] < 0, 0, x[index]).astype(BF16), target.input(bias)
    given = gs.gather(target.input(x), target.input(index)) if is_gathered else target.input(rows)
    got = gs.grouped_matmul(
        given,
        (gate.mT, up.mT),
        target.input(np.int32([5, 5, 22])),
        epilogue=lambda g, u: gs.relu(g + gs.per_group(own)) - u,
        out_dtype=F32,
    )
    g, u = (rounded(rows, block) @ y.swapaxes(1, 2) for y in values)
    each = np.maximum(g + bias[:, None], 0) - u
    target.check(got, np.concatenate([each[0, :5], each[2, 5:22], np.zeros((2, 136))]))


@usual
def test_a_transform_comes_first_and_out_may_be_the_input(target):
    x, (w, values), factor = tokens((9, 256), F32), weight(target, (256, 256), (128, 128), dtype=BF16), 2.0
    given = target.updated(x)
    gs.linear(
        given, w, transform_a=lambda y: abs(y) * factor, epilogue=lambda y: y + 3.0, out=given, max_sms=2
    )
    target.check(given, rounded(abs(x) * 2, (128, 128)) @ values.T + 3)


@usual
def test_blocks_that_the_tensor_cores_cant_scale_keep_exact_activations(target):
    x, (w, values) = tokens((9, 256), F32), weight(target, (32, 256), (1, 64))
    target.check(gs.linear(target.input(x), w), x @ values.T)


def test_other_gpus_quantize_alike():
    from support.targets import Target

    for block in ((128, 128), (1, None)):
        x, (w, values) = tokens((9, 256), F32), weight(Target(), (32, 256), block)
        with gs.simulate("sm_80"):
            assert_equal(gs.linear(x, w), rounded(x, block) @ values.T)


@on("torch_cpu", "torch_simulator", "torch_gpu")
@cases("block", {name: BLOCKS[name] for name in ("blocks", "channels")})
def test_derivatives_pass_straight_through_the_rounding(target, block):
    x, d, (w, values) = (
        tokens((2, 5, 256), F32),
        tokens((2, 5, 136), F32, 1),
        weight(target, (136, 256), block),
    )
    given = target.input(x).requires_grad_()
    gs.linear(given, w, epilogue=gs.relu).backward(target.input(d))
    target.check(given.grad, (d * (rounded(x, block) @ values.T > 0)) @ values)
    tangent = target.torch.func.jvp(lambda y: gs.linear(y, w), (target.input(x),), (target.input(x),))[1]
    target.check(tangent, x @ values.T)


@on("torch_cpu", "torch_gpu")
@pytest.mark.exhaustive
def test_a_compiled_layer_of_experts(target):
    x, block = tokens((6, 256), F32), (128, 128)
    (up, ups), (down, downs) = weight(target, (2, 128, 256), block), weight(target, (2, 256, 128), block, 5)
    ids, factors = target.input(np.int32([[0, 1]] * 6)), target.input(np.ones((6, 2), F32))
    layer = target.torch.compile(
        lambda y: gs.moe(y, up, down, ids, factors), fullgraph=True, backend="aot_eager"
    )
    given = target.input(x).requires_grad_()
    got = layer(given)
    expected = (rounded(rounded(x, block) @ ups.swapaxes(1, 2), block) @ downs.swapaxes(1, 2)).sum(0)
    np.testing.assert_allclose(target.result(got), expected, atol=2e-3 * abs(expected).max())
    got.sum().backward()
    target.check(given.grad, np.tile((downs.sum(1, keepdims=True) @ ups).sum(0), (6, 1)))
