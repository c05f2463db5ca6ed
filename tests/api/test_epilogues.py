"""Epilogues give NumPy's values, whatever they close over and whichever kernel runs them."""

from dataclasses import replace

import numpy as np
import pytest
from support.designs import PERSISTENT, SPLIT_K, both_kernels
from support.layouts import AWKWARD, COLUMNS, ROWS
from support.numbers import BF16, F16, F32, assert_same_bits, integers, normal, operands, product
from support.targets import cases, everywhere, on

import gemmsmith as gs
from gemmsmith import lang

A, B = operands(70, 24, 16)
AB = product(A, B)
SHIFT = 0.0


@both_kernels
@pytest.mark.parametrize(
    "shape", [(), (1,), (24,), (70, 1), (70, 24), (2, 1, 1), (2, 1, 24), (2, 70, 24)], ids=str
)
def test_every_broadcast_shape(target, params, shape):
    a, values = integers((2, 70, 16)), integers(shape) + np.array(3, BF16)
    x = target.input(np.asarray(values))
    result = gs.matmul(target.input(a), target.input(B), epilogue=lambda acc: acc * x, params=params)
    target.check(result, product(a, B) * values, BF16)


@both_kernels
@cases("layout", {"rows": ROWS, "columns": COLUMNS, "odd_pitch": AWKWARD["odd_pitch"]})
def test_an_array_with_ragged_rows(target, params, layout):
    (a, b), c = operands(67, 29, 16), integers((67, 29))
    target.check(
        gs.gemm(target.input(a), target.input(b), target.input(c, layout), params=params), product(a, b) + c
    )


@on("simulator", "torch_cpu", "torch_gpu")
@both_kernels
@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool"]
)
def test_an_array_of_any_dtype(target, params, dtype):
    values = np.abs(integers(AB.shape, F32)).astype(dtype)
    a, b, x = map(target.input, (A, B, values))
    target.check(gs.matmul(a, b, epilogue=lambda acc: acc - x * 0.5, params=params), AB - values * 0.5, BF16)


@everywhere
def test_several_arrays_at_once(target):
    values = [integers((24,)), integers((70, 1), F32), integers(AB.shape, F16), integers(AB.shape) > 0]

    def function(acc, bias, scale, residual, mask):
        return gs.where(mask, gs.relu(acc + bias) * scale, -1) + residual

    a, b, *arrays = map(target.input, (A, B, *values))
    target.check(gs.matmul(a, b, epilogue=lambda acc: function(acc, *arrays)), function(AB, *values), BF16)


@everywhere
def test_the_epilogue_sees_the_whole_accumulator(target):
    a, b = target.input(np.full((8, 257), 256, F16)), target.input(np.ones((257, 8), F16))
    target.check(gs.matmul(a, b, epilogue=lambda acc: acc - 65791), np.ones((8, 8)), F16)


@on("simulator", "default_simulator", "numpy", "torch_gpu")
@cases(
    "function",
    {
        "where_with_an_integer": lambda acc, i: gs.where(acc < 0, 0, acc / 4),
        "integer_times_half": lambda acc, i: acc + i * 0.5,
        "integer_choice_times_half": lambda acc, i: gs.where(acc > 0, 3, 1) * 0.5,
        "floor_divide": lambda acc, i: i // 3 + acc // -4,
        "remainder": lambda acc, i: i % 3 + acc % -4,
        "comparison": lambda acc, i: (acc > i) & ~(acc == 2),
        "constant": lambda acc, i: 5,
    },
)
def test_promotion(target, function):
    values = np.arange(-12, 12, dtype=np.int32)
    a, b, i = map(target.input, (A, B, values))
    result = gs.matmul(a, b, out_dtype=F32, epilogue=lambda acc: function(acc, i))
    target.check(result, np.broadcast_to(function(AB, values), AB.shape), F32)


@on("simulator", "numpy", "torch_gpu")
@cases(
    ("epilogue", "in_numpy"),
    {
        "plain": (None, lambda x: x),
        "relu": (gs.relu, lambda x: np.maximum(x, 0)),
        "maximum": (lambda x: gs.maximum(1, x), lambda x: np.maximum(1, x)),
        "minimum": (lambda x: gs.minimum(x, 1), lambda x: np.minimum(x, 1)),
        "where": (lambda x: gs.where(x < 0, 0, x), lambda x: np.where(x < 0, 0, x)),
    },
)
@both_kernels
def test_nan_and_infinity(target, params, epilogue, in_numpy):
    a, b = operands(20, 24, 75)
    a[1, 74], a[2, 0], a[3, 70], b[5, 23] = np.nan, np.inf, -np.inf, np.inf
    with np.errstate(invalid="ignore"):
        expected = (a.astype(F32)[:, :, None] * b.astype(F32)).sum(axis=1)
    target.check(
        gs.matmul(target.input(a), target.input(b), epilogue=epilogue, params=params), in_numpy(expected)
    )


@cases("out_dtype", {"bf16": BF16, "fp32": F32})
def test_the_same_bits_in_every_kernel_and_in_numpy(target, out_dtype):
    values = [normal((24,), F32), normal(AB.shape, F32)]
    a, b, *arrays = map(target.input, (A, B, *values))

    def function(acc, bias, scale):
        return (acc * 0.1 + bias) * scale + acc / (abs(scale) + 0.3)

    for params in (PERSISTENT, SPLIT_K, replace(SPLIT_K, swap=False)):
        result = gs.matmul(a, b, out_dtype=out_dtype, epilogue=lambda x: function(x, *arrays), params=params)
        assert_same_bits(target.result(result), function(AB, *values).astype(out_dtype))


@everywhere
def test_stale_closure(target, monkeypatch):
    a, b = target.input(A), target.input(B)

    def epilogue(acc):
        return acc * scale + bias + SHIFT

    for turn, scale in enumerate([2.0, 0.0, 1.0, -0.5]):
        values = integers((24,), seed=turn)
        bias = target.input(values)
        monkeypatch.setitem(globals(), "SHIFT", float(turn))
        target.check(gs.matmul(a, b, epilogue=epilogue), AB * scale + values + turn)
        monkeypatch.setattr(lang, "trace", lambda *_, **__: pytest.fail("a new kernel was made"))
