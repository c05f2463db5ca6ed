"""The class QuantizedWeight: its values, its arrays and its refusals."""

import json

import numpy as np
import pytest
from support.numbers import BF16, F16, F32, assert_same_bits, integers, product
from support.quantized import KINDS, quantized
from support.targets import Target, cases, on

import gemmsmith as gs
from gemmsmith.lang import E4M3

each_kind = pytest.mark.parametrize("kind", KINDS)
hosts = on("numpy", "torch_cpu")


@hosts
@each_kind
def test_dequantize_multiplies_in_float32_and_rounds_once(target, kind):
    for shape, dtype in (((131, 272), BF16), ((2, 7, 200), F32)):
        w, values = quantized(target, kind, shape, exact=False)
        assert_same_bits(target.result(w.dequantize(dtype)), values.astype(dtype))
    assert w.mT.shape == (2, 200, 7)
    assert_same_bits(target.result(w.mT.dequantize(F32)), values.swapaxes(1, 2))


@hosts
@each_kind
def test_products_on_the_cpu(target, kind):
    (w, values), x = quantized(target, kind, (3, 20, 144)), integers((9, 144))
    offsets, tokens = target.input(np.array([4, 4, 9], np.int32)), target.input(x)
    expected = np.concatenate([product(x[:4], values[0].T), product(x[4:], values[2].T)])
    target.check(gs.grouped_matmul(tokens, w.mT, offsets, out_dtype=F32), expected)
    target.check(gs.linear(tokens, w[1], out_dtype=F32), product(x, values[1].T))
    target.check(gs.matmul(tokens, w.mT, out_dtype=F32), product(x, values.swapaxes(1, 2)))


@hosts
@each_kind
def test_it_is_rebuilt_from_its_arrays_or_its_keywords(target, kind):
    w, values = quantized(target, kind, (2, 9, 80), exact=False)
    metadata = json.loads(json.dumps(w.metadata))
    for other in gs.QuantizedWeight.from_arrays(metadata, w.arrays), gs.QuantizedWeight(**w.unpacked()):
        assert other.metadata == w.metadata
        assert_same_bits(other.to(None).dequantize(F32), values)


@hosts
@each_kind
def test_experts_and_rows_can_be_picked(target, kind):
    w, values = quantized(target, kind, (3, 261, 64), exact=False)
    for index in np.s_[-1, 1:, ::2, (1, slice(128, None)), (slice(None), slice(1, None, 2))]:
        assert_same_bits(target.result(w[index].dequantize(F32)), values[index])
    assert_same_bits(target.result(w[0][5:40].dequantize(F32)), values[0, 5:40])


def test_packed_codes_have_the_first_in_the_low_bits():
    w = gs.QuantizedWeight(
        "int4", np.array([[0x9F, 0x08]], np.uint8), np.ones(1, F16), block=(1, None), packed=True
    )
    assert w.dtype == F16
    assert w.dequantize().tolist() == [[7, 1, 0, -8]]


@cases(("kind", "bits"), {"int4": ("int4", 4.157), "nvfp4": ("nvfp4", 4.501), "nf4": ("nf4_nested", 4.17)})
def test_it_is_as_small_as_a_checkpoint(kind, bits):
    assert 8 * quantized(Target(), kind, (256, 1024))[0].nbytes <= bits * 256 * 1024


@pytest.mark.parametrize("shape", [(0, 32), (4, 0), (0, 4, 32)])
@pytest.mark.parametrize("kind", ["int4", "fp8", "nf4_nested"])
def test_it_may_be_empty(kind, shape):
    assert quantized(Target(), kind, shape)[0].dequantize().shape == shape


CODES, SCALES = np.zeros((4, 64), np.uint8), np.ones((4, 2), F16)
REFUSED = {
    "format": ({"format": "int3"}, "format must be one of"),
    "code": ({"codes": CODES + 16}, "run from 0 to 15, and one of these is 16"),
    "code_type": ({"codes": CODES.astype(np.int32)}, "must be uint8, not int32"),
    "nan": ({"format": "fp8", "codes": (CODES + 127).view(E4M3)}, "hold NaN"),
    "scale_shape": ({"scales": SCALES.T}, r"has scales of shape \(4, 2\), not \(2, 4\)"),
    "scale_type": ({"format": "mxfp4"}, "must be uint8 or float8_e8m0fnu"),
    "block": ({"block": (1, 24)}, "a multiple of 16 columns"),
    "extra": ({"tensor_scale": 2.0}, "int4 takes nothing or zero_points, not tensor_scale"),
    "order": ({"order": np.zeros(64, int)}, "each column from 0 to 63 once"),
    "activations": ({"activations": "fp8"}, "'fp8' for fp8 weights"),
}


@cases(("changes", "message"), REFUSED)
def test_bad_arguments_are_refused(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gs.QuantizedWeight(**{"format": "int4", "codes": CODES, "scales": SCALES, "block": (1, 32)} | changes)


def test_arrays_that_do_not_fit_are_refused():
    w, _ = quantized(Target(), "int4_symmetric", (4, 64))
    with pytest.raises(ValueError, match=r"scales must be .* of shape \(2, 4\)"):
        w.with_arrays(w.arrays | {"scales": SCALES})
    with pytest.raises(ValueError, match="scales must be contiguous"):
        gs.linear(integers((1, 64)), w.with_arrays(w.arrays | {"scales": SCALES.T}))
    with pytest.raises(TypeError, match="can only be an operand"):
        gs.matmul(integers((4, 8)), integers((8, 64)), out=w)


@on("torch_cpu")
def test_the_activations_get_their_gradient_when_compiled_too(target):
    (w, values), d = quantized(target, "int4_ordered", (2, 24, 128)), integers((5, 24), F32)
    x = target.input(integers((5, 128), F32)).clone().requires_grad_()
    offsets, first = target.input(np.array([2, 5], np.int32)), w[0]

    def both(x):
        return gs.linear(x, first) + gs.grouped_matmul(x, w.mT, offsets)

    expected = product(d, values[0]) + np.concatenate([product(d[:2], values[0]), product(d[2:], values[1])])
    for function in both, target.torch.compile(both, backend="aot_eager", fullgraph=True):
        target.check(target.torch.autograd.grad(function(x), x, target.input(d))[0], expected)
