"""The result's type, gemm, linear and plan."""

import numpy as np
import pytest
from support.designs import both_kernels
from support.layouts import COLUMNS, DENSE
from support.numbers import BF16, F16, F32, assert_equal, integers, operands, product
from support.targets import cases, everywhere, on

import gemmsmith as gs

A, B = operands(20, 24, 40)
C, BIAS, AB = integers((20, 24)), integers((24,)), product(A, B)


@everywhere
@pytest.mark.parametrize("dtype", ["float32", np.float32, F16, BF16], ids=repr)
def test_out_dtype(target, dtype):
    target.check(gs.matmul(target.input(A), target.input(B), out_dtype=dtype), AB, np.dtype(dtype))


@on("torch_simulator", "torch_cpu", "torch_gpu")
def test_out_dtype_can_be_pytorchs(target):
    target.check(gs.matmul(target.input(A), target.input(B), out_dtype=target.torch.float32), AB, F32)


@everywhere
def test_outs_dtype_comes_first_and_the_sum_is_rounded_once(target):
    a, b = target.input(np.ones((8, 264), BF16)), target.input(np.tri(264, 264, dtype=BF16))
    out = target.output((8, 264), F32)
    assert gs.matmul(a, b, out=out, out_dtype=BF16) is out
    target.check(out, np.tile(np.arange(264, 0, -1), (8, 1)))  # bf16 has no 257


@everywhere
def test_a_new_result_is_row_major(target):
    result = gs.matmul(target.input(A, COLUMNS), target.input(B, COLUMNS))
    assert target.read(result).flags.c_contiguous


@on("numpy", "torch_cpu")
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_other_dtypes_on_the_cpu_lose_nothing(target, dtype):
    b = np.arange(2116, dtype=dtype).reshape(46, 46)
    target.check(gs.matmul(target.input(np.identity(46, dtype)), target.input(b)), b, dtype)


@everywhere
@cases(
    ("keywords", "expected"),
    {
        "defaults": ({}, AB + C),
        "both": ({"alpha": 2.0, "beta": 3.0}, 2 * AB + 3 * C),
        "numpy_scalars": ({"alpha": np.float32(-0.5), "beta": np.int64(2)}, 2 * C - AB / 2),
        "epilogue_last": ({"alpha": 2.0, "beta": 3.0, "epilogue": gs.relu}, np.maximum(2 * AB + 3 * C, 0)),
    },
)
def test_gemm(target, keywords, expected):
    a, b, c = map(target.input, (A, B, C))
    target.check(gs.gemm(a, b, c, **keywords), expected, BF16)
    assert_equal(target.read(c), C)


@everywhere
def test_gemm_without_c(target):
    target.check(gs.gemm(target.input(A), target.input(B), alpha=-2), -2 * AB, BF16)


@everywhere
@both_kernels
def test_gemm_updates_in_place(target, params):
    a, b, c = target.input(A), target.input(B), target.updated(C.astype(F32))
    for turn in (1, 2):
        assert gs.gemm(a, b, c, out=c, params=params) is c
        target.check(c, turn * AB + C)
    assert target.simulator is None or len(target.simulator.launches) == 2


@everywhere
def test_unread_operands(target):
    a, b, c = map(target.input, (A, B, C))
    nan_a, nan_b, nan_c = (target.output(x.shape) for x in (A, B, C))
    target.check(gs.gemm(nan_a, nan_b, c, alpha=0, beta=2), 2 * C)
    target.check(gs.gemm(nan_a, b, nan_c, alpha=0.0, beta=0.0), 0 * AB)
    target.check(gs.gemm(a, b, nan_c, beta=0, out=nan_c), AB)


@everywhere
def test_linear(target):
    values = integers((2, 5, 40))
    x, weight, bias = map(target.input, (values, B.T, BIAS))
    plain = product(values, B)
    target.check(gs.linear(x, weight), plain, BF16)
    target.check(gs.linear(x, weight, bias), plain + BIAS, BF16)
    target.check(gs.linear(x[0, 0], weight, bias), plain[0, 0] + BIAS, BF16)


@everywhere
def test_linear_adds_the_bias_before_the_epilogue(target):
    x, weight, bias, residual = map(target.input, (A, B.T, BIAS, C))
    out = target.output(C.shape, F32)
    assert gs.linear(x, weight, bias, out=out, epilogue=lambda y: gs.relu(y) + residual) is out
    target.check(out, np.maximum(AB + BIAS, 0) + C)


@everywhere
def test_plan_runs_on_new_arrays(target):
    examples = [target.output(x.shape) for x in (A, B, BIAS)]
    run = gs.plan(*examples, epilogue=lambda acc, bias: acc + bias)
    assert target.simulator is None or not target.simulator.launches
    a, b, bias = map(target.input, (A, B, BIAS))
    target.check(run(a, b, bias), AB + BIAS, BF16)
    target.check(run(a, b, bias, out=target.output(C.shape)), AB + BIAS)


@everywhere
def test_plan_freezes_its_numbers(target):
    a, b, scale = target.input(A), target.input(B), [2.0]
    run = gs.plan(a, b, epilogue=lambda acc: acc * scale[0])
    scale[0] = 3.0
    target.check(run(a, b), 2 * AB)


@everywhere
def test_plan_takes_its_dtype_from_out_and_leaves_it_alone(target):
    a, b, out = target.input(A), target.input(B), target.updated(C.astype(F32))
    target.check(gs.plan(a, b, out=out)(a, b), AB, F32)
    target.check(out, C)


@everywhere
@cases("prepare", {"plan": gs.plan, "matmul": lambda a, b: gs.matmul})
def test_plan_reuse(target, prepare):
    ones = np.ones((128, 128), F16)
    a, shifted = target.input(ones, DENSE), target.input(ones, DENSE._replace(offset=1))
    run = prepare(a, a)
    target.check(run(a, a), 128 * ones)
    target.check(run(a[:, :126], a[:126]), 126 * ones)
    target.check(run(shifted, a), 128 * ones)


@both_kernels
def test_calls_of_one_shape_each_use_their_own_arrays(target, params):
    calls = [(integers(A.shape, seed=i), integers(B.shape, seed=i)) for i in range(4)]
    placed = [(target.input(a), target.input(b)) for a, b in calls]
    results = [gs.matmul(a, b, params=params) for a, b in placed]
    for result, (a, b) in zip(results, calls, strict=True):
        target.check(result, product(a, b))


@on("torch_simulator", "torch_cpu", "torch_gpu")
def test_autograd_learns_that_out_has_changed(target):
    out = target.updated(C)
    loss = (target.torch.ones_like(out, requires_grad=True) * out).sum()
    gs.matmul(target.input(A), target.input(B), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
