"""Each kernel that decodes a QuantizedWeight."""

import contextvars

import numpy as np
import pytest
from support.compiling import complaints
from support.layouts import COLUMNS
from support.numbers import BF16, F16, F32, assert_same_bits, integers, normal, product
from support.quantized import KINDS, quantized
from support.targets import Target, cases

import gemmsmith as gs
from gemmsmith.backends.device import MODELS


def kinds(*quick):
    """The first tier has these kinds, and the exhaustive tier has the others."""
    marked = [pytest.param(x, marks=[] if x in quick else [pytest.mark.exhaustive]) for x in KINDS]
    return pytest.mark.parametrize("kind", marked)


def ran(target, name):
    assert not target.simulator or target.simulator.launches[-1].name.startswith(name)


def check_linear(target, kind, m, n, k, params, dtype=BF16):
    (w, values), x = quantized(target, kind, (n, k)), integers((m, k), dtype)
    out = target.output((m, n), F32)
    target.check(gs.linear(target.input(x), w, out=out, params=params), product(x, values.T))
    ran(target, params.kernel)


@kinds("int4", "int4_ordered", "int8", "fp8", "nvfp4", "nf4_nested")
@pytest.mark.parametrize("n", [41, 44])  # with 44, a lane takes neighbouring rows and a block moves back
def test_streaming(target, kind, n):
    check_linear(target, kind, 9, n, 1109, gs.Params(kernel="streaming", block_m=32))


@kinds("int4", "int8_zero_points", "mxfp4", "nf4")
def test_split_k(target, kind):
    check_linear(target, kind, 50, 137, 1300, gs.Params(kernel="split_k", block_m=128, block_n=64, split=2))


@kinds("int4_ordered", "fp8", "nvfp4_divided")
def test_persistent(target, kind):
    params = gs.Params(kernel="persistent", block_m=128, block_n=128, cluster_m=2)
    check_linear(target, kind, 70, 261, 328, params, F16)


@kinds("nvfp4", "int8_zero_points")
@pytest.mark.parametrize("block_n", [80, 144])
def test_long_k_tiles_and_fewer_tokens_than_columns(target, kind, block_n):
    params = gs.Params(kernel="persistent", block_m=128, block_n=block_n, cluster_m=1, pack=False)
    check_linear(target, kind, 37, 130, 1096, params)


@kinds("int4_symmetric", "nvfp4")
@pytest.mark.parametrize("kernel", ["mma", "portable"])
def test_kernels_that_load_by_position(target, kind, kernel):
    check_linear(target, kind, 5, 21, 72, gs.Params(kernel=kernel, pack=False, split=1))


@kinds("int4", "fp8", "mxfp4", "nf4_nested")
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_every_kernel_rounds_as_the_cpu_does(target, kind, dtype):
    w, _ = quantized(target, kind, (24, 64), exact=False)
    eye = np.eye(64, dtype=dtype)
    expected = contextvars.Context().run(gs.linear, eye, w.to(None))  # outside any simulation
    error = abs(expected.T.astype(F32) - (exact := target.result(w.dequantize(F32))))
    assert (error <= abs(exact) * {BF16: 3.1 * 2**-8, F16: 3.1 * 2**-11, F32: 0}[dtype]).all()
    for rows, params in (
        (16, None),
        (64, gs.Params(pack=False)),
        (64, gs.Params(kernel="portable", pack=True)),
    ):
        got = target.result(gs.linear(target.input(eye[-rows:]), w, params=params))
        np.testing.assert_array_equal(got.astype(F32), expected[-rows:].astype(F32))


@kinds(*KINDS)
def test_dequantize(target, kind):
    for shape, dtype in (((2, 21, 136), BF16), ((5, 67), F32)):
        w, values = quantized(target, kind, shape, exact=False)
        assert_same_bits(target.result(w.dequantize(dtype)), values.astype(dtype))


@kinds("int4_ordered", "mxfp4")
def test_the_weight_may_lie_either_way_round(target, kind):
    (w, values), d, b = quantized(target, kind, (40, 128)), integers((7, 40)), integers((2, 128, 20))
    target.check(gs.matmul(target.input(d), w, out_dtype=F32), product(d, values))
    target.check(gs.matmul(w, target.input(b, COLUMNS), out_dtype=F32), product(values, b))


@kinds("int4", "int8", "fp8", "nvfp4", "nf4_nested")
@cases(
    ("params", "dtype"),
    {
        "narrow": (gs.Params(kernel="split_k", block_m=128, block_n=16, split=2), F16),
        "wide": (gs.Params(kernel="persistent", block_m=128, block_n=88), BF16),
    },
)
def test_a_gradient_decodes_the_weight_in_its_main_loop(target, kind, params, dtype):
    (w, values), d = quantized(target, kind, (555, 264)), integers((13, 555), dtype)
    if kind == "int4_ordered":  # which has a dense copy, or another kernel
        params = None
    target.check(gs.matmul(target.input(d), w, out_dtype=F32, params=params), product(d, values))
    assert not (target.simulator and params) or "_mk_" in target.simulator.launches[-1].name


def test_the_gradient_of_a_weight_with_fewer_rows_than_a_group_has_columns(target):
    (w, values), d = quantized(target, "int4", (24, 200), block=(1, 48)), integers((13, 24))
    params = gs.Params(kernel="persistent", pack=False)
    target.check(gs.matmul(target.input(d), w, out_dtype=F32, params=params), product(d, values))


@kinds("nvfp4", "int4_ordered")
def test_a_stack_is_a_batch(target, kind):
    (w, values), x = quantized(target, kind, (2, 24, 64)), integers((2, 20, 64))
    target.check(gs.matmul(target.input(x), w.mT, out_dtype=F32), product(x, values.swapaxes(1, 2)))
    target.check(gs.matmul(target.input(x[..., :24]), w, out_dtype=F32), product(x[..., :24], values))


@kinds("int4", "int4_ordered", "fp8", "nvfp4", "nf4_nested")
def test_gate_and_up_of_experts(target, kind):
    (w, values), x = quantized(target, kind, (3, 144, 320)), integers((45, 320))
    offsets, groups = target.input(np.array([7, 7, 45], np.int32)), np.repeat([0, 2], [7, 38])
    pair = w[:, ::2].mT, w[:, 1::2].mT
    got = gs.grouped_matmul(target.input(x), pair, offsets, epilogue=lambda g, u: g - 2 * u, out_dtype=F32)
    both = product(x, values.swapaxes(1, 2))[groups, np.arange(45)]
    target.check(got, both[:, ::2] - 2 * both[:, 1::2])
    assert not target.simulator or kind == "int4_ordered" or len(target.simulator.launches) == 1


@pytest.mark.parametrize("kernel", ["streaming", "persistent", "portable"])
def test_codes_kept_for_the_fp8_tensor_cores_decode_too(target, kernel):
    """They stay in their natural order. Blocks of 32 columns rule those tensor cores out."""
    (w, values), x = quantized(target, "fp8", (40, 224), block=(8, 32)), integers((9, 224))
    natural = gs.QuantizedWeight(**w.unpacked() | {"activations": "fp8"})
    got = gs.linear(target.input(x), natural, out_dtype=F32, params=gs.Params(kernel=kernel, pack=False))
    target.check(got, product(x, values.T))
    assert (target.result(natural.arrays["codes"]) != target.result(w.arrays["codes"])).any()
    assert_same_bits(target.result(natural.dequantize(F32)), values)


def test_zero_points_may_be_for_blocks_of_rows(target):
    (w, values), x = quantized(target, "int4", (50, 160), block=(3, 32)), integers((20, 160))
    for rows in (4, 20):
        target.check(gs.linear(target.input(x[:rows]), w, out_dtype=F32), product(x[:rows], values.T))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["int4", "fp8", "nvfp4", "nf4_nested"])
@cases("m", {"16": 16, "64": 64, "2048": 2048})
def test_the_planners_choices_compile_cleanly(kind, m):
    w, _ = quantized(Target(), kind, (16, 256))
    metadata = w.metadata | {"shape": (14336, 4096)}
    shapes = gs.api.quantized_weight.quantization_of(*list(metadata.values())[:-1]).array_shapes
    w = w.from_arrays(metadata, {name: np.empty(shapes[name], x.dtype) for name, x in w.arrays.items()})
    assert complaints(gs.explain(np.empty((m, 4096), BF16), w.T, device=MODELS["sm_90"]).source) == ""


def test_an_order_keeps_its_sums_at_any_m_with_batch_invariant(target):
    (w, _), x = (
        quantized(target, "int4_ordered", (16, 256), exact=False),
        target.input(normal((400, 256), BF16)),
    )
    few, many = (gs.linear(y, w, out_dtype=F32, batch_invariant=True, max_sms=4) for y in (x[:3], x))
    assert_same_bits(target.result(few), target.result(many)[:3])


@kinds("int4", "fp8", "nvfp4")
def test_narrow_tiles_have_the_bits_of_wide_ones(target, kind):
    (w, values), x = quantized(target, kind, (137, 600), exact=False), normal((13, 600), BF16)
    narrow, wide = (
        target.result(gs.linear(target.input(x), w, out_dtype=F32, params=gs.Params(block_n=n, split=1)))
        for n in (16, 256)
    )
    assert (abs(narrow - product(x, values.T)) <= 2**-6 * product(abs(x), abs(values.T))).all()
    assert_same_bits(narrow, wide)


@cases("shift", {"tiny": -100, "four": 1, "huge": 100})
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "fp8"])
def test_floats_take_scales_of_any_size(target, kind, shift):
    w, values = quantized(target, kind, (24, 64))
    parts = w.to(None).unpacked()
    if kind == "mxfp4":
        parts["scales"] = (parts["scales"].astype(int) + shift).astype(np.uint8)
    else:
        name = "scales" if kind == "fp8" else "tensor_scale"
        parts[name] = parts[name] * 2.0**shift
    w, x = gs.QuantizedWeight(**parts).to(w), integers((40, 64))
    for rows in (2, 40):
        expected = product(x[:rows], values.T) * 2.0**shift
        target.check(gs.linear(target.input(x[:rows]), w, out_dtype=F32), expected)
