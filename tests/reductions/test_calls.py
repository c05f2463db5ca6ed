"""Spellings, shapes, types and refusals of reductions, on the CPU."""

import tracemalloc

import numpy as np
import pytest
from support.numbers import BF16, F32, integers, normal, operands, product
from support.reductions import KINDS, check_reduction, reference
from support.targets import cases, on

import gemmsmith as gs

A, B = operands(5, 7, 4, F32)
C = product(A, B)

SPELLINGS = {
    "functions": lambda x: (
        np.sum(x, 0),
        np.amax(x, axis=-1, keepdims=True),
        np.argmin(x, 1),
        np.min(x, (0,)),
    ),
    "methods": lambda x: (x.mean(axis=0), x.max(-1), x.argmax(0), x.sum(1, np.float64)),
    "ufuncs": lambda x: (np.add.reduce(x), np.maximum.reduce(x, axis=1), np.logaddexp.reduce(x, -1)),
    "operands by keyword": lambda x: (np.sum(a=x, axis=1), np.minimum.reduce(array=x)),
    "ours": lambda x: (gs.sum(x, dim=1, keepdim=True), gs.logsumexp(x, 0), gs.argmax(x, -2, keepdims=True)),
    "arithmetic": lambda x: (x.max(1) - x.min(-1), (x * x).sum(0) ** 0.5 * B[0], x.argmax(1) + 10, x),
    "repeats": lambda x: (x.sum(1), x.sum(1), 2 * x.sum(1), (x > 0).sum(0)),
}


@cases("function", SPELLINGS)
def test_an_epilogue_gives_what_it_would_on_the_stored_product(function):
    for got, expected in zip(gs.matmul(A, B, epilogue=function), function(C), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(got, expected, rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_merge_along_either_axis(kind, monkeypatch):
    monkeypatch.setattr("gemmsmith.lowering.reductions.MOST_SCRATCH_BYTES", 2**18)
    a, b, extra = integers((2, 1100, 4), F32), integers((4, 9), F32), np.zeros((1100, 9), F32)
    extra[[1050, 700], 6], extra[:, 2], extra[5] = np.nan, -np.inf, np.inf
    reduce = getattr(gs, kind)
    found = gs.matmul(a, b, epilogue=lambda x: (reduce(x + extra, -1), reduce(x + extra, -2)))
    for got, axis in zip(found, (-1, -2), strict=True):
        check_reduction(got, kind, product(a, b) + extra, axis)


def test_the_cpu_never_holds_the_product():
    a, b = operands(6000, 6000, 2, F32)
    tracemalloc.start()
    gs.matmul(a, b, epilogue=lambda x: gs.argmax(x, -1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000 * 6000 * 4 // 8


@on("numpy", "simulator")
@pytest.mark.parametrize(
    "shapes", [[(4,), (4, 7)], [(2, 5, 4), (4,)], [(2, 1, 1, 4), (3, 4, 7)], [(5, 0), (0, 7)]], ids=str
)
def test_vectors_batches_and_an_empty_k(target, shapes):
    a, b = (integers(x, F32) for x in shapes)
    axes = (-1, -2)[: min(a.ndim, b.ndim)]
    found = gs.matmul(a, b, epilogue=lambda x: tuple(gs.max(x + 1, i) for i in axes))
    for got, axis in zip(found, axes, strict=True):
        target.check(got, (a @ b + 1).max(axis))


@on("numpy", "simulator")
@pytest.mark.parametrize("kind", KINDS)
def test_empty_axes_follow_numpy(target, kind):
    def run(axis):
        return gs.matmul(A, B[:, :0], epilogue=lambda x: getattr(gs, kind)(x, axis))

    assert run(0).shape == (0,)
    if "m" + kind[-2:] in ("max", "min"):
        with pytest.raises(ValueError, match="of an empty axis has no value"):
            run(1)
    else:
        target.check(run(1), np.full(5, {"sum": 0, "mean": np.nan, "logsumexp": -np.inf}[kind]))


def test_values_are_reduced_before_they_are_rounded():
    a, b = operands(3, 500, 16, values=normal)
    narrow, wide, asked = gs.matmul(
        a, b, epilogue=lambda x: (x.sum(1), x.float().sum(1), x.sum(1)), out_dtype=(None, None, F32)
    )
    assert (narrow.dtype, wide.dtype) == (BF16, F32)
    np.testing.assert_allclose(wide, reference("sum", product(a, b), 1), rtol=1e-5)
    np.testing.assert_array_equal(asked, wide)
    np.testing.assert_array_equal(narrow, wide.astype(BF16))


@on("numpy", "simulator")
def test_outs_may_overlap_the_inputs(target):
    a, scale = integers((6, 6), F32), integers((6,), F32)
    expected = a @ a.T, (a @ a.T).sum(1) * a[0], (a @ a.T * scale).max(0)
    outs = a, np.zeros(12, F32)[::2], scale
    gs.matmul(a, a.T, epilogue=lambda x: (x, x.sum(1) * a[0], (x * scale).max(0)), out=outs)
    for out, values in zip(outs, expected, strict=True):
        target.check(out, values)


@on("numpy", "simulator")
@pytest.mark.exhaustive
def test_complex_products_einsums_tuples_and_plans(target):
    z = (A + 1j * A[::-1]).astype(np.complex64)
    found = gs.matmul(z, z.T, epilogue=lambda x: (x.imag.sum(0), (x.real * x.real).argmax(1)))
    target.check(found[0], (z @ z.T).imag.sum(0), F32)
    target.check(found[1], ((z @ z.T).real ** 2).argmax(1))
    target.check(gs.einsum("mk,kn->nm", A, B, epilogue=lambda x: x.argmin(0)), C.argmin(1))
    target.check(gs.matmul(A, (B, -B), epilogue=lambda g, u: (g * u).sum(-1)), -(C * C).sum(1))
    target.check(gs.plan(A, B, C, epilogue=lambda x, c: (x * c).sum(0))(A, B, -C), -(C * C).sum(0))


@on("numpy", "simulator")
@pytest.mark.exhaustive
def test_pieces_of_an_fp8_product_take_their_own_scales(target, monkeypatch):
    monkeypatch.setattr("gemmsmith.lowering.reductions.MOST_SCRATCH_BYTES", 1024)
    x, w = integers((16, 256), "float8_e4m3fn"), integers((300, 256), "float8_e4m3fn")
    of_x, of_w = integers((16, 2), F32), integers((3, 2), F32)
    expected = (x.astype(F32) * of_x.repeat(128, 1)) @ (
        w.astype(F32) * of_w.repeat(128, 0).repeat(128, 1)[:300]
    ).T
    found = gs.linear(x, w, scale_a=of_x, scale_b=of_w, epilogue=lambda acc: acc.float().sum(0))
    target.check(found, expected.sum(0))


def test_using_a_reduced_value_for_each_element_is_refused_at_the_line():
    def softmax(acc):
        largest = gs.max(acc, -1, keepdims=True)
        return gs.exp(acc - largest)

    with pytest.raises(
        TypeError, match=r"(?s)Return both.*test_calls.py:\d+: return gs.exp\(acc - largest\)"
    ) as error:
        gs.matmul(A, B, epilogue=softmax)
    assert "softmax" in [entry.name for entry in error.traceback]


REFUSALS = {
    "a whole array": (
        lambda x: x.sum(1, keepdims=True) * C,
        ValueError,
        "(?s)used again for each.*is used at",
    ),
    "a position": (lambda x: x.argmax(1) == gs.column(), TypeError, "used again for each"),
    "a new axis": (lambda x: x / x.sum(1)[:, None], TypeError, "used again for each"),
    "twice": (lambda x: x.sum(1).sum(0), TypeError, "reduced again"),
    "no axis": (lambda x: x.sum(), TypeError, "takes one axis, not None"),
    "no such axis": (lambda x: x.sum(2), ValueError, r"axis 2 of its shape \(5, 7\) is neither"),
    "two axes": (lambda x: x.sum(0) + x.sum(1), ValueError, "same `axis` and `keepdims`"),
    "a mask": (lambda x: x.sum(1, where=C > 0), TypeError, r"no `where=`.*gs\.where"),
    "softmax": (lambda x: x.softmax(-1), AttributeError, "used again for each"),
    "a norm": (lambda x: np.linalg.norm(x, axis=1), TypeError, r"Write `gs\.sum\(x \* x"),
    "complex": (lambda x: (x * 1j).sum(0), TypeError, "can't reduce complex"),
}


@cases(("epilogue", "kind", "message"), REFUSALS)
def test_a_mistake_is_refused_with_its_remedy(epilogue, kind, message):
    with pytest.raises(kind, match=message):
        gs.matmul(A, B, epilogue=epilogue)


def test_other_functions_and_wrong_outs_are_refused():
    with pytest.raises(TypeError, match="Only an epilogue can use a reduction"):
        gs.matmul(A, B, transform_a=lambda x: x.sum(0))
    with pytest.raises(ValueError, match=r"out has shape \(5, 7\), and its output has shape \(5,\)"):
        gs.matmul(A, B, epilogue=lambda x: x.sum(1), out=C.copy())
    with pytest.raises(ValueError, match="is neither"):
        gs.matmul(A[None], B, epilogue=lambda x: x.sum(0))
    for pair in gs.Dual, gs.SplitComplex:
        with pytest.raises(TypeError, match=f"takes no {pair.__name__}. Reduce each part"):
            gs.matmul(pair(A, A), B, epilogue=lambda x: x.sum(1))


def test_pytorch_takes_its_operands_by_keyword():
    torch = pytest.importorskip("torch")

    def function(x):
        chosen = torch.where(x > 0, input=torch.add(input=x, other=x), other=x)
        return *torch.max(input=x, dim=-1), torch.sum(input=chosen, dim=0)

    a, b = torch.from_numpy(A), torch.from_numpy(B)
    torch.testing.assert_close(gs.matmul(a, b, epilogue=function), function(a @ b))
