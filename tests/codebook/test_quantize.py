"""gs.quantize."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.compiling import complaints
from support.layouts import COLUMNS
from support.numbers import BF16
from support.targets import cases, everywhere, on

import gemmsmith as gs
from gemmsmith import lang
from gemmsmith.kernels.copies import codebook_fit
from gemmsmith.runtime.rounding import program

F16, F32 = np.dtype(np.float16), np.dtype(np.float32)


def weights(shape, dtype=F32):
    return np.random.default_rng(0).standard_t(5, shape).astype(dtype)


def error(q, w):
    return np.linalg.norm(q.dequantize().astype(float) - w.astype(float))


def test_nf4_is_the_published_table():
    below = [-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500]
    above = [0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0]
    assert np.allclose(gs.NF4, [*below, 0, *above], rtol=0, atol=3e-7)


@pytest.mark.parametrize("group", [64, None])
@pytest.mark.parametrize("bits", [8, 4, 2])
def test_it_beats_uniform_integers_and_nf4(bits, group):
    w = weights((64, 512), BF16)
    q, x = gs.quantize(w, bits, group=group), w.astype(float).reshape(-1, group or 512)
    assert (q.shape, q.bits, q.group, q.dtype) == (w.shape, bits, group or 512, BF16)
    assert q.nbytes == w.size * bits // 8 + 2 * 2**bits + 2 * len(x)
    low, step = x.min(1, keepdims=True), np.ptp(x, 1, keepdims=True) / (2**bits - 1)
    assert error(q, w) < np.linalg.norm(np.rint((x - low) / step) * step + low - x)
    if bits == 4:
        assert error(q, w) < error(gs.quantize(w, 4, group=group, table=gs.NF4), w)


@on("simulator", "torch_cpu", "torch_gpu", "cupy_gpu")
@cases(
    ("bits", "group", "dtype", "table"),
    {
        "8 bits": (8, 128, BF16, None),
        "4 bits": (4, None, F16, None),
        "2 bits": (2, 48, F32, None),
        "a short table out of order": (4, 32, BF16, [90, -7, 0, 30, -100]),
    },
)
def test_every_device_gives_the_nearest_codes_and_the_same_bits(target, bits, group, dtype, table):
    w = weights((11, 203), dtype)
    w[3], w[4, :128] = 0, 0
    q = gs.quantize(target.input(w, COLUMNS), bits, group=group, table=table)
    target.close()  # NumPy's turn
    expected = gs.quantize(w, bits, group=group, table=table)
    for name in ("codes", "table", "scales"):
        target.check(getattr(q, name), getattr(expected, name))
    assert table is None or expected.table[:5].tolist() == table
    scales = expected.scales.astype(F32)[:, np.arange(203) // expected.group, None]
    misses = abs(
        (scales * expected.table.astype(F32)).astype(dtype).astype(float) - w.astype(float)[..., None]
    )
    assert np.array_equal(abs(expected.dequantize().astype(float) - w.astype(float)), misses.min(axis=2))
    assert not expected.dequantize()[3].any()


@on("simulator", "numpy", "torch_gpu")
@cases(
    "w",
    {
        "zeros": np.zeros((3, 40), F16),
        "constant": np.full((3, 40), -0.3, F16),
        "one element": np.full((1, 1), 7, F16),
        "the largest": np.array([[65504, -65504, 0, 32752]], F16),
        "the smallest": np.array([[1, -1, 0, 2]], F16) * ml_dtypes.finfo(F16).smallest_subnormal,
        "the largest float32": np.array([[1, -1, 0, 0.5]], F32) * np.finfo(F32).max,
    },
)
def test_few_values_are_kept_exactly(target, w):
    target.check(gs.quantize(target.input(w), 2).dequantize(), w)


@pytest.mark.parametrize("table", [None, gs.NF4, [-1.001, 1.001], [0]])
def test_float16_never_overflows(table):
    w = np.random.default_rng(0).uniform(-65504, 65504, (8, 256)).astype(F16)
    assert np.isfinite(gs.quantize(w, 4, table=table).dequantize()).all()


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_nothing_to_quantize(shape):
    q = gs.quantize(np.ones(shape, F32), 4, group=None)
    assert np.array_equal(gs.linear(np.ones((2, shape[1]), F32), q), np.zeros((2, shape[0])))


@everywhere
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_non_finite_weights_are_refused(target, value):
    w = weights((4, 200), BF16)
    w[2, 150] = w[3, 0] = value
    with pytest.raises(ValueError, match=rf"non-finite.*w\[2, 150\] is {value}. 2 rows"):
        gs.quantize(target.input(w))


def test_what_is_no_weight_is_refused():
    with pytest.raises(ValueError, match="a matrix"):
        gs.quantize(np.ones(4, F32))
    with pytest.raises(TypeError, match="not float64"):
        gs.quantize(np.ones((4, 4)))


def test_a_parameter():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 8)
    q = gs.quantize(layer.weight)
    assert torch.allclose(q.dequantize(), layer.weight, atol=2e-3)


@pytest.mark.exhaustive
def test_the_kernels_compile_cleanly():
    for kernel, *settings in ((codebook_fit.histogram,), (codebook_fit.rescale,), (codebook_fit.encode, 2)):
        assert not complaints(lang.to_cuda(program(kernel, BF16, *settings)))


def test_the_manuals_example_runs():
    manual = (Path(__file__).parents[2] / "docs" / "quantized.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)
    assert abs(names["out"].dequantize() - names["x"] @ names["w"].T).max() < 8


def test_scales_that_their_type_cannot_hold_are_refused():
    codes, table = np.zeros((2, 16), np.uint8), np.ones(4, np.float16)
    with pytest.raises(ValueError, match="would overflow float16"):
        gs.quantize(np.full((2, 16), 5000, np.float16), 2, table=[-0.01, 0, 0.01])
    with pytest.raises(ValueError, match="too large for float16"):
        gs.Codebook(codes, table, 1e6)
    for scales in (None, np.array([1j, 2])):
        with pytest.raises(TypeError, match="real numbers"):
            gs.Codebook(codes, table, scales)


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_at_4_bits_a_zero_among_other_values_stays_zero(dtype):
    w = weights((32, 256), dtype)
    w[::3, ::5] = 0
    assert not gs.quantize(w, 4).dequantize()[::3, ::5].any()
