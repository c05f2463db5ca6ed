"""Complex products, on small Gaussian integers."""

import numpy as np
import pytest
from support.layouts import COLUMNS, DENSE, MISALIGNED, ODD_PITCH, ROWS, TRANSPOSES, Layout
from support.numbers import BF16, F16, F32
from support.pairs import C64, F64, blank, check, gaussian, put
from support.targets import cases, everywhere, on

import gemmsmith as gs
from gemmsmith.arrays import COMPLEX32
from gemmsmith.backends.device import H200

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")

A, B, C = gaussian((20, 24), 1), gaussian((24, 36), 2), gaussian((20, 36), 3)
KINDS = {
    "complex32": ("interleaved", F16),
    "complex64": ("interleaved", F32),
    "complex128": ("interleaved", F64),
    "split_bf16": ("split", BF16),
}


@on("simulator", "numpy", "torch_cpu", "torch_gpu")
@cases("kind, part", KINDS)
def test_products(target, kind, part):
    result = gs.matmul(put(target, A, kind, part), put(target, B, kind, part, COLUMNS))
    check(target, result, A @ B, kind, part)


@on("simulator", "default_simulator", "cupy_gpu")
def test_blas_scalars_in_place(target):
    a, b, c = put(target, A, "interleaved"), put(target, B, "interleaved"), put(target, C, "interleaved")
    assert gs.gemm(a, b, c, alpha=2 - 1j, beta=3j, out=c) is c
    check(target, c, (2 - 1j) * A @ B + 3j * C)


@pytest.mark.exhaustive
@cases("layouts", TRANSPOSES)
@pytest.mark.parametrize("out_layout", [ROWS, COLUMNS], ids=["rows", "columns"])
def test_half_precision_in_every_orientation(target, layouts, out_layout):
    a, b = (put(target, x, "interleaved", F16, layout) for x, layout in zip((A, B), layouts, strict=True))
    out = blank(target, C.shape, "interleaved", F16, out_layout)
    check(target, gs.matmul(a, b, out=out, transform_a=np.conj), A.conj() @ B)


def check_random(target, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def layout():
        return pick(ROWS, ROWS, COLUMNS, COLUMNS, DENSE, ODD_PITCH, MISALIGNED, Layout(step=2))

    part, (m, n, k) = pick(F16, F32, F64), (pick(0, 1, 3, 3, 8, 8, 17, 17, 40) for _ in range(3))
    shapes = pick(
        *[[(m, k), (k, n)]] * 3,
        [(2, m, k), (k, n)],
        [(2, 1, m, k), (3, k, n)],
        [(k,), (2, k, n)],
        [(m, k), (k,)],
        [(k,), (k,)],
    )
    kinds = [pick("interleaved", "interleaved", "split", "real") for _ in range(3)]
    a, b = (gaussian(x, seed + i) for i, x in enumerate(shapes))
    shape = (a @ b).shape
    c = gaussian(pick(shape, shape[-1:], ()), 5)
    values = [x.real if kind == "real" else x for x, kind in zip((a, b, c), kinds, strict=True)]
    inputs = [put(target, np.asarray(x), kind, part, layout()) for x, kind in zip(values, kinds, strict=True)]
    keywords = {name: np.conj for name in ("transform_a", "transform_b") if rng.random() < 0.4}
    a, b = (x.conj() if f"transform_{name}" in keywords else x for x, name in zip(values, "ab", strict=False))
    function = pick(
        lambda acc, c: acc,
        lambda acc, c: 2 * acc - c,
        lambda acc, c: (acc + c) * 1j,
        lambda acc, c: acc.real * c - acc.imag,
    )
    out = pick(None, "interleaved", "split")
    out = out and blank(target, shape, out, part, layout())
    if part == F32 and rng.random() < 0.4:
        keywords["precision"] = pick("tf32", "split")
    result = gs.matmul(*inputs[:2], out=out, epilogue=lambda acc: function(acc, inputs[2]), **keywords)
    check(target, result, function(a @ b, values[2]))
    target.guarded.clear()


@on("numpy")
def test_any_mixture(target):
    for seed in range(300):
        check_random(target, seed)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(1000, 1020))
def test_any_mixture_in_kernels(target, seed):
    check_random(target, seed)


@on("torch_simulator", "torch_cpu", "torch_gpu")
@pytest.mark.parametrize("part", [F16, F32], ids=str)
def test_lazy_conjugates_are_not_copied(target, part, monkeypatch):
    a, b, c = (put(target, x, "interleaved", part) for x in (A, B.T, C))
    if target.on_gpu or target.simulator:
        monkeypatch.setattr(target.torch.Tensor, "resolve_conj", None)
    check(target, gs.gemm(a.conj(), b.mH, c.conj()), (A @ B + C).conj())


@on("torch_simulator")
def test_autograd_hears_of_the_write(target):
    a, b, out = (put(target, x, "interleaved") for x in (A, B, C))
    version = out._version
    gs.matmul(a, b, out=out)
    assert out._version > version
    with pytest.raises(NotImplementedError, match="gradient"):
        gs.matmul(a, b.clone().requires_grad_(), out=out)


@on("numpy")
def test_split_views(target):
    a, b = put(target, A, "split"), put(target, B.T, "split")
    assert (a.T.shape, a.dtype) == (A.T.shape, F32)
    np.testing.assert_array_equal(a.conj().imag, -A.imag)
    check(target, gs.matmul(a.conj(), b.T.conj()), (A @ B).conj(), "split")
    check(target, gs.linear(a, b.conj(), put(target, C[0], "split").conj()), A @ B.conj() + C[0].conj())


@everywhere
def test_real_and_complex_outputs(target):
    a, b = put(target, A, "interleaved"), put(target, B, "interleaved")
    power, turned = gs.matmul(a, b, epilogue=lambda acc: ((acc * acc.conj()).real, acc * 1j))
    check(target, power, (A @ B * (A @ B).conj()).real, "real", F32)
    check(target, turned, 1j * A @ B, "interleaved", F32)


@on("simulator", "numpy", "torch_gpu")
def test_complex_outputs_of_a_real_product(target):
    a, b, product = put(target, A, "real", BF16), put(target, B, "real", BF16), A.real @ B.real
    check(target, gs.matmul(a, b, epilogue=lambda acc: acc * 1j + 2), product * 1j + 2, "interleaved", F32)
    check(target, gs.matmul(a, b, out_dtype="complex64"), product, "interleaved", F32)


@on("simulator", "numpy", "torch_gpu")
def test_tuples_transforms_and_layouts(target):
    a, other = put(target, A, "interleaved"), put(target, B[::-1], "split")
    b = gs.Layout(put(target, B.T.ravel(), "interleaved"), B.shape, lambda i, j: j * len(B) + i)
    result = gs.matmul(
        a, (b, other), transform_a=lambda x: x * 1j + gs.row(), epilogue=lambda x, y: x - 2 * y
    )
    check(target, result, (A * 1j + np.arange(len(A))[:, None]) @ (B - 2 * B[::-1]), "split", F32)


@on("simulator", "numpy", "torch_gpu")
def test_out_may_be_an_operand(target):
    values = gaussian((24, 24))
    a = put(target, values, "split", BF16)
    check(target, gs.matmul(a, a, out=a), values @ values)


def test_plans(target):
    a, b, c = (put(target, x, "interleaved", F32) for x in (A, B, C))
    run = gs.plan(a, b, c, epilogue=lambda acc, c: acc + 1j * c)
    assert target.on_gpu or not target.simulator.launches
    check(target, run(a, b, put(target, 2 * C, "interleaved")), A @ B + 2j * C)


@cases("epilogue", {"plain": None, "fused": lambda acc: acc * (1 + 2j)})
def test_complex64_on_the_float64_tensor_cores(target, epilogue):
    a, b = put(target, A, "interleaved"), put(target, B, "interleaved")
    result = gs.matmul(a, b, epilogue=epilogue, params=gs.Params(kernel="mma_f64"))
    assert str(result.dtype).endswith("complex64")
    check(target, result, A @ B * (1 + 2j if epilogue else 1))


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_the_tile_fits_in_64_kb_of_shared_memory(dtype):
    with gs.simulate("gfx942"):
        np.testing.assert_array_equal(gs.matmul(A[:4].astype(dtype), B.astype(dtype)), A[:4] @ B)


def test_a_plan_of_real_arrays_takes_other_kinds(target):
    x, z = put(target, B[:, :24], "real"), put(target, A, "interleaved")
    run = gs.plan(x, x)
    check(target, run(z, x), A @ B[:, :24].real)
    check(target, run(gs.Diagonal(x[0]), x), np.diag(B[0, :24].real) @ B[:, :24].real)


def explained(a, b, **keywords):
    return [step.partition(":")[0] for step in gs.explain(a, b, device=H200, **keywords).steps]


def test_what_is_copied():
    def large(dtype, rows=2048):
        return np.empty((rows, 2048), dtype)

    half, split = large(COMPLEX32), gs.SplitComplex(large(BF16), large(BF16))
    assert "interleaved" not in explained(large(C64, 512), large(C64).T)
    assert len(explained(large(C64), large(C64).T, params=gs.Params(kernel="portable"))) == 1
    assert gs.explain(large(C64), large(C64).T, device=H200).scratch_bytes == 0
    assert [x == "interleaved" for x in explained(half, large(COMPLEX32).T)] == [True, False]
    assert len(explained(large("complex128"), large("complex128"))) == 1
    assert "interleaved" not in explained(split, split.conj().T)
    assert gs.explain(half, half, device=H200).scratch_bytes == 2 * half.nbytes
    assert gs.explain(large(COMPLEX32, 64), half.T, device=H200).scratch_bytes < half.nbytes  # a is expanded


X, Z = np.ones((4, 4), F32), np.ones((4, 4), C64)
SPLIT, SHORT = gs.SplitComplex(X, X), Z[:3]
MISTAKES = {
    "precisions": (lambda out: gs.matmul(SPLIT, Z.astype("complex128"), out=out), "other's precision"),
    "k": (lambda out: gs.matmul(SPLIT, Z[:3], out=out), "has K=3"),
    "real_out": (lambda out: gs.matmul(SPLIT, Z, out=out.real), "drop its imaginary"),
    "real_dtype": (lambda out: gs.matmul(Z, X, out_dtype=F32), "drop its imaginary"),
    "out_shape": (lambda out: gs.matmul(SPLIT, Z[:, :3], out=out), "out has shape"),
    "conjugated_out": (
        lambda out: gs.matmul(Z, Z, out=gs.SplitComplex(out.real, out.imag).conj()),
        "conjugated",
    ),
    "one_plane_twice": (
        lambda out: gs.matmul(Z, Z, out=gs.SplitComplex(out.real, out.real)),
        "shares memory",
    ),
    "bias": (lambda out: gs.matmul(SPLIT, Z, out=out, epilogue=lambda acc: acc + SHORT), "test_complex.py"),
    "ordering": (lambda out: gs.matmul(SPLIT, Z, out=out, epilogue=gs.relu), "`relu` to a complex"),
    "operator": (lambda out: gs.matmul(Z, Z, out=out, operator=gs.MIN_PLUS), "operator= is for real"),
    "mixed_tuple": (lambda out: gs.matmul(Z, (Z, X)), "mix real with complex"),
    "part_shapes": (lambda out: gs.SplitComplex(X, X[:2]), "one shape"),
    "part_types": (lambda out: gs.SplitComplex(Z, Z), "real floats"),
    "tuner": (lambda out: gs.tune(Z, Z), "not of complex64"),
}


@cases("call, message", MISTAKES)
def test_mistakes(call, message):
    out = np.full((4, 4), 7, C64)
    with gs.simulate(), pytest.raises((TypeError, ValueError), match=message):
        call(out)
    assert (out == 7).all()


@pytest.mark.exhaustive
def test_torch_compile_leaves_it_alone():
    torch = pytest.importorskip("torch")
    a, b, v = (torch.from_numpy(x) for x in (A, B, B[0]))

    def function(a, b, v):
        return gs.matmul(gs.matmul(a, b.conj(), epilogue=lambda acc: acc * 1j), gs.Diagonal(v)) + 1

    assert torch.equal(torch.compile(function, backend="eager")(a, b, v), a @ b.conj() * 1j * v + 1)
