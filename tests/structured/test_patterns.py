"""Diagonal and Zeros."""

import itertools

import numpy as np
import pytest
from support import pairs
from support.layouts import COLUMNS, ROWS
from support.numbers import BF16, F32, integers
from support.targets import cases, everywhere, on

import gemmsmith as gs
from gemmsmith.backends.device import H200

X, V, W = integers((24, 24), F32), integers((24,), F32, 1), integers((24,), F32, 2)


def dense(v, zero=0):
    return np.where(np.eye(v.shape[-1], dtype=bool), v[..., None], zero).astype(v.dtype)


@everywhere
@pytest.mark.parametrize("layout", [ROWS, COLUMNS], ids=["rows", "columns"])
def test_either_side_is_one_pass(target, layout):
    d, x, bias = (
        gs.Diagonal(target.input(V.astype(BF16))),
        target.input(X.astype(BF16), layout),
        target.input(W),
    )
    target.check(gs.matmul(d, x), dense(V) @ X, BF16)
    result = gs.matmul(x, d, epilogue=lambda acc: gs.relu(acc + bias) + gs.row())
    target.check(result, np.maximum(X @ dense(V) + W, 0) + np.arange(24)[:, None], BF16)
    assert not target.simulator or len(target.simulator.launches) == 2


def test_the_result_lies_as_the_dense_operand():
    assert gs.matmul(gs.Diagonal(V), X.T).flags.f_contiguous
    explanation = gs.explain(gs.Diagonal(V), X, device=H200)
    assert (explanation.kernel, len(explanation.steps), explanation.scratch_bytes) == ("elementwise", 1, 0)


@on("numpy")
def test_any_shapes_and_kinds(target):
    def values(shape, kind):
        x = integers(shape[:-1] if kind == "diagonal" else shape, F32, len(shape))
        if kind == "diagonal":
            return gs.Diagonal(x), dense(x)
        return (gs.Zeros(shape, F32), 0 * x) if kind == "zeros" else (np.asfortranarray(x), x)

    shapes = [(3,), (3, 3), (3, 3, 3), (2, 1, 3, 3)]
    operands = [values(shape, kind) for shape in shapes for kind in ("dense", "zeros")]
    operands += [values(shape, "diagonal") for shape in shapes[1:]]
    for (a, x), (b, y) in itertools.product(operands, repeat=2):
        target.check(gs.matmul(a, b), x @ y, F32)
        for c, z in operands if min(x.ndim, y.ndim) > 1 else ():
            if z.ndim == 2 or z.shape == (x @ y).shape:
                target.check(gs.gemm(a, b, c, alpha=2, beta=3), 2 * x @ y + 3 * z, F32)


@on("simulator", "numpy", "torch_gpu")
def test_zeros_ignore_nan(target):
    x = X.copy()
    x[3, 5] = np.nan
    target.check(gs.matmul(gs.Diagonal(target.input(V)), target.input(x)), V[:, None] * x)
    target.check(gs.matmul(*(gs.Diagonal(target.input(v)) for v in (x[3], W))), dense(x[3] * W))
    target.check(gs.gemm(gs.Zeros((24, 24), F32), target.input(x), gs.Diagonal(target.input(V))), dense(V))


@on("simulator", "numpy", "torch_gpu")
def test_members_of_a_tuple(target):
    x = target.input(X)
    results = gs.matmul(x, (gs.Zeros(X.shape, F32), gs.Diagonal(target.input(V)), x))
    for result, expected in zip(results, (0 * X, X * V, X @ X), strict=True):
        target.check(result, expected, F32)


@on("simulator", "numpy", "torch_gpu")
def test_the_zeros_are_a_semirings_own(target):
    d, x, shift = gs.Diagonal(target.input(V)), target.input(X), 3
    semiring = gs.Semiring(lambda p, q: gs.minimum(p, q + 0), lambda p, q: p - q + shift, np.inf)
    target.check(gs.matmul(x, d, operator=semiring, epilogue=lambda acc: acc * 2), 2 * (X - V + 3))
    target.check(gs.matmul(d, d, operator=gs.MAX_PLUS), dense(2 * V, -np.inf))
    target.check(gs.matmul(x, gs.Zeros((24, 2), F32), operator=gs.MIN_PLUS), np.full((24, 2), np.inf))


def test_semirings_keep_the_types_and_extremes_of_dense_products():
    most = np.iinfo(np.int32).max
    for operator, v, x, zero in (
        (gs.MIN_PLUS, V.astype(np.int32), np.where(X > 1, most, X.astype(np.int32)), most),
        (gs.MAX_PLUS, V.astype(BF16), X.astype(BF16), -np.inf),
        (gs.BOOLEAN, V > 0, X > 0, False),
    ):
        got, expected = (gs.matmul(a, x, operator=operator) for a in (gs.Diagonal(v), dense(v, zero)))
        np.testing.assert_array_equal(got, expected, strict=True)


@on("simulator", "numpy", "torch_gpu")
def test_a_transform_sees_the_dense_matrix(target):
    d, x = gs.Diagonal(target.input(V)), target.input(X)
    target.check(gs.matmul(d, x, transform_a=lambda y: y + 1), (dense(V) + 1) @ X)
    target.check(gs.matmul(d, x, transform_b=lambda y: y * y), dense(V) @ (X * X))
    target.check(gs.linear(x, gs.Zeros(X.shape, F32), transform_b=lambda y: y + d), X @ dense(V))


@on("simulator", "numpy", "torch_gpu")
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_only_the_diagonal_is_stored(target, batch):
    x = integers((*batch, 24, 24), F32)
    out = gs.Diagonal(target.output((*batch, 24), F32))
    assert gs.matmul(target.input(x), target.input(X), out=out) is out
    target.check(out.values, (x @ X).diagonal(0, -2, -1))


@on("simulator", "numpy", "torch_gpu")
def test_values_of_two_parts(target):
    v, z = pairs.gaussian((24,)), pairs.gaussian((24, 24))
    d, x = gs.Diagonal(pairs.put(target, v, "interleaved")), pairs.put(target, z, "interleaved")
    pairs.check(target, gs.matmul(x, d), z * v, "interleaved", F32)
    d, x = gs.Diagonal(pairs.put(target, v, "split", BF16)), pairs.put(target, z, "real", BF16, COLUMNS)
    pairs.check(target, gs.matmul(d, x), v[:, None] * z.real, "split", BF16)
    result = gs.matmul(gs.Diagonal(gs.Dual(target.input(V), target.input(W))), target.input(X))
    target.check(result.tangent, dense(W) @ X)


MISTAKES = {
    "k": (lambda: gs.matmul(gs.Diagonal(V[:1]), X), "has K=1"),
    "types": (lambda: gs.matmul(gs.Diagonal(V.astype(BF16)), X.astype(np.float16)), "Convert one"),
    "c": (lambda: gs.gemm(X, X, gs.Zeros((2, 24), F32)), "doesn't broadcast"),
    "zeros_out": (lambda: gs.matmul(X, X, out=gs.Zeros(X.shape, F32)), "no memory"),
    "not_square": (lambda: gs.matmul(X[:3], X, out=gs.Diagonal(V.copy())), "out has shape"),
    "list": (lambda: gs.Diagonal([1.0]), "not list"),
    "other": (lambda: gs.matmul(gs.Diagonal(V), {}), "not dict"),
    "size": (lambda: gs.Zeros((-1, 2), F32), "negative"),
}


@cases("call, message", MISTAKES)
def test_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_plans(target):
    x = target.input(X)
    run = gs.plan(gs.Diagonal(target.input(V)), x)
    target.check(run(gs.Diagonal(target.input(W)), x), dense(W) @ X)
