"""gs.quantize with a format."""

import contextvars

import numpy as np
import pytest
from support.layouts import COLUMNS
from support.numbers import BF16, F16, F32, assert_same_bits, normal
from support.quantized import E2M1
from support.targets import cases, on

import gemmsmith as gs
from gemmsmith.lang import E4M3

# Each format's default block, its bits for a 16-bit weight, and its relative error on normal weights
FORMATS = {
    "int4": ((1, 128), 4.157, 0.105),
    "int8": ((1, 128), 8.125, 0.007),
    "fp8": ((128, 128), 8.003, 0.028),
    "mxfp4": ((1, 32), 4.251, 0.116),
    "nvfp4": ((1, 16), 4.501, 0.097),
    "nf4": ((1, 64), 4.26, 0.094),
}
VALUES = {
    "int4": np.arange(16),
    "int8": np.arange(-128, 128),
    "fp8": np.delete(np.arange(256, dtype=np.uint8), [127, 255]).view(E4M3),
    "mxfp4": E2M1,
    "nvfp4": E2M1,
    "nf4": np.array(gs.NF4),
}
each_format = pytest.mark.parametrize("format", FORMATS)


@each_format
def test_the_defaults_their_size_and_their_error(format):
    (block, bits, error), w = FORMATS[format], normal((256, 512), BF16)
    q = gs.quantize(w, format=format)
    assert (q.format, q.shape, q.dtype, q.block) == (format, w.shape, BF16, block)
    assert 8 * q.nbytes <= bits * w.size
    assert np.linalg.norm(q.dequantize(F32) - w.astype(F32)) < error * np.linalg.norm(w.astype(F32))


@each_format
def test_each_weight_gets_the_nearest_value(format):
    w = normal((2, 5, 16), F32)
    q = gs.quantize(w, format=format)
    parts = q.unpacked()
    scales = parts["scales"]
    if format == "mxfp4":
        scales = 2.0 ** (scales - 127.0)
    if format == "nvfp4":
        scales = scales.view(E4M3).astype(F32) * parts["tensor_scale"][..., None]
    zeros = parts["zero_points"][..., None] if format == "int4" else 0
    values = (VALUES[format].astype(float) - zeros) * scales[..., None]
    assert (abs(q.dequantize() - w) <= abs(values - w[..., None]).min(axis=-1) + 1e-6).all()


@each_format
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_zero_stays_zero_beside_weights_of_any_size(format, dtype):
    w = (abs(normal((4, 96), F32)) * np.array([[0], [1e-7], [-1], [8000]])).astype(dtype)
    w[:, ::3] = 0
    values = gs.quantize(w, format=format).dequantize().astype(F32)
    assert not values[w == 0].any()
    assert np.isfinite(values).all()


@on("simulator", "torch_cpu", "torch_gpu", "cupy_gpu")
@each_format
def test_every_device_gives_the_same_bits(target, format):
    w, group = normal((2, 35, 72), F16), {} if "fp4" in format else {"group": 32}
    w[0, 3] = 0
    expected = contextvars.Context().run(gs.quantize, w, format=format, **group)  # outside any simulation
    for name, x in gs.quantize(target.input(w, COLUMNS), format=format, **group).arrays.items():
        assert_same_bits(target.result(x), expected.arrays[name])


@on("simulator", "numpy", "torch_gpu")
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite_is_named(target, bad):
    w = normal((2, 3, 40), BF16)
    w[1, 2, 33] = bad
    with pytest.raises(ValueError, match=rf"w\[1, 2, 33\] is {bad}"):
        gs.quantize(target.input(w), format="int4", group=None)


@each_format
def test_an_empty_weight(format):
    for shape in (0, 32), (4, 0), (0, 4, 32):
        assert gs.quantize(np.zeros(shape, F16), format=format).dequantize().shape == shape


REFUSED = {
    "format": ({"format": "int2"}, "format must be one of"),
    "bits": ({"format": "int4", "bits": 8}, "int4 has 4 bits"),
    "group": ({"format": "int4", "group": 24}, "a multiple of 16 columns"),
    "fixed_group": ({"format": "mxfp4", "group": 64}, "a scale for each 32 weights"),
    "activations": ({"activations": "fp8"}, "no format was given"),
}


@cases(("keywords", "message"), REFUSED)
def test_bad_keywords_are_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        gs.quantize(normal((4, 64), F16), **keywords)
