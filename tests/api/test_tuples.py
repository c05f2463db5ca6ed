"""Several right operands, several outputs, and the element's position."""

from dataclasses import replace

import numpy as np
import pytest
from support.designs import PERSISTENT
from support.kernels import every_kernel
from support.layouts import COLUMNS
from support.numbers import BF16, F32, integers, operands, product
from support.targets import everywhere, on

import gemmsmith as gs

A, B = operands(70, 40, 72)
B2, B3 = (integers(B.shape, seed=i) for i in (5, 6))
AB, AB2, AB3 = (product(A, x) for x in (B, B2, B3))


@every_kernel
def test_two_accumulators_and_two_outputs(target, params):
    values = integers((40,))
    a, b, b2, bias = map(target.input, (A, B, B2, values))
    out = target.output(AB.shape), target.output(AB.shape, F32)
    result = gs.matmul(
        a, (b, b2), epilogue=lambda x, y: (gs.relu(x + bias) * y, x - y), out=out, params=params
    )
    assert result is out
    target.check(out[0], np.maximum(AB + values, 0) * AB2)
    target.check(out[1], AB - AB2)


@everywhere
def test_a_tuple_with_no_epilogue_gives_each_product(target):
    results = gs.matmul(target.input(A), (target.input(B), target.input(B2, COLUMNS), target.input(B3)))
    for result, expected in zip(results, (AB, AB2, AB3), strict=True):
        target.check(result, expected, BF16)


@on("simulator", "numpy", "torch_gpu")
def test_each_output_has_its_own_type(target):
    a, b = target.input(A), target.input(B)
    first, second, third = gs.matmul(
        a, b, epilogue=lambda x: (x, gs.cast(x, "int32"), x), out_dtype=[None, None, F32]
    )
    for result, dtype in ((first, BF16), (second, np.int32), (third, F32)):
        target.check(result, AB, dtype)


@on("simulator", "numpy", "torch_gpu")
def test_linear_takes_tuples_and_batches(target):
    x, biases = integers((3, 5, 72)), [integers((40,), seed=i) for i in range(2)]
    weights = tuple(target.input(np.ascontiguousarray(w.T)) for w in (B, B2))
    result = gs.linear(
        target.input(x), weights, tuple(map(target.input, biases)), epilogue=lambda g, u: g * u
    )
    target.check(result, (product(x, B) + biases[0]) * (product(x, B2) + biases[1]))


@on("simulator", "numpy", "torch_gpu")
def test_tuples_with_no_k(target):
    a, b = target.input(A[:, :0]), target.input(B[:0])
    for result, expected in zip(
        gs.matmul(a, (b, b), epilogue=lambda x, y: (x + 1, y - 2)), (1, -2), strict=True
    ):
        target.check(result, np.full(AB.shape, expected))


@on("simulator", "numpy", "torch_gpu")
def test_outs_may_interleave_and_replace_inputs(target):
    square = integers((40, 40))
    both = target.updated(np.concatenate([square, B[:40]], axis=1))
    left, right = both[:, :40], both[:, 40:]
    gs.matmul(left, right, epilogue=lambda acc: (acc + right, acc - left), out=(left, right))
    expected = product(square, B[:40])
    target.check(both, np.concatenate([expected + B[:40], expected - square], axis=1))


@on("simulator", "numpy", "torch_gpu")
def test_outs_that_share_memory_are_refused(target):
    out = target.updated(np.full((71, 40), 7, BF16))
    with pytest.raises(ValueError, match="shares memory with another out"):
        gs.matmul(target.input(A), target.input(B), epilogue=lambda x: (x, -x), out=(out[:70], out[1:]))
    assert (target.read(out) == 7).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gs.matmul(A, ()), ValueError, "empty"),
        (lambda: gs.matmul(A, (B, B.astype(F32))), ValueError, "must be alike"),
        (lambda: gs.matmul(A, (B, B2), out=AB), TypeError, "out must be a tuple"),
        (lambda: gs.matmul(A, B, out=(AB,)), TypeError, "out must be a tuple"),
        (lambda: gs.matmul(A, (B, B2), out=(AB.copy(),)), ValueError, "2 outputs, and out is for 1"),
        (lambda: gs.gemm(A, (B, B2)), TypeError, "one right operand"),
        (lambda: gs.linear(A, (B.T, B2.T), AB[0]), TypeError, "tuple of as many"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_plan_takes_tuples():
    run = gs.plan(A, (B, B2), AB, epilogue=lambda x, y, c: (x + c, y))
    for result, expected in zip(run(A, (B2, B3), AB), (AB2 + AB, AB3), strict=True):
        np.testing.assert_array_equal(result.astype(F32), expected)
    with pytest.raises(TypeError, match="takes 2 right operands"):
        run(A, B, AB)


def _masked(acc):
    return gs.where(gs.column() <= gs.row(), acc + (gs.row() - 2 * gs.column()), -1)


def _expected_masked(acc):
    row, column = np.indices(acc.shape[-2:])
    return np.where(column <= row, acc + (row - 2 * column), -1)


@every_kernel
def test_row_and_column_count_within_each_matrix(target, params):
    a = integers((2, 70, 72))
    result = gs.matmul(target.input(a), target.input(B), epilogue=_masked, params=params)
    target.check(result, _expected_masked(product(a, B)), BF16)


@on("simulator", "numpy", "torch_gpu")
def test_row_and_column_of_a_transposed_result_and_of_vectors(target):
    a, b, out = target.input(A), target.input(B), target.output(AB.shape, BF16, COLUMNS)
    gs.matmul(a, b, epilogue=_masked, out=out, params=replace(PERSISTENT, swap=True))
    target.check(out, _expected_masked(AB))
    target.check(gs.matmul(a[0], b, epilogue=_masked), _expected_masked(AB[:1])[0])
    target.check(gs.matmul(a, b[:, 0], epilogue=_masked), _expected_masked(AB[:, :1])[:, 0])


@pytest.mark.parametrize("keyword", ["epilogue", "transform_a"])
def test_an_array_of_the_wrong_shape_is_blamed_on_the_users_line(keyword):
    wrong = np.ones(70, F32)

    def function(x):
        doubled = x * 2
        return doubled + wrong

    with pytest.raises(ValueError, match=r"(?s)v\[:, None\].*test_tuples.py:\d+: return doubled \+ wrong"):
        gs.matmul(A, B, **{keyword: function})


def test_an_array_of_another_library_is_blamed_on_the_users_line():
    stray = pytest.importorskip("torch").ones(40)
    with pytest.raises(TypeError, match=r"(?s)one library.*test_tuples.py:\d+: .*acc \+ stray"):
        gs.linear(A, B.T, AB[0], epilogue=lambda acc: acc + stray)
