"""What people who come from NumPy write: mixed types, lists, `@`, and einsum's other spellings."""

import numpy as np
import opt_einsum
import pytest
import scipy.sparse
from support.layouts import COLUMNS, ROWS
from support.numbers import BF16, F32, integers, normal
from support.targets import everywhere, on

import gemmsmith as gs

A, B = integers((5, 19), np.float64), integers((19, 7), np.float64, seed=1)


def common_dtype(target, x, y):
    if not hasattr(target, "torch"):
        return np.promote_types(x.dtype, y.dtype)
    return np.dtype(str(target.torch.promote_types(x.dtype, y.dtype)).removeprefix("torch."))


@everywhere
@pytest.mark.parametrize("pair", ["f2 f4", "i4 f4", "f2 i1", "? i2", "f8 c8", "c8 i2"])
def test_mixed_types_promote_by_their_librarys_rule(target, pair):
    a, b = (x.astype(dtype) for x, dtype in zip((A, B), pair.split(), strict=True))
    x, y = target.input(a), target.input(b)
    found = target.result(gs.matmul(x, y))
    np.testing.assert_array_equal(
        found, (a.astype(complex) @ b).real.astype(common_dtype(target, x, y)), strict=True
    )


def test_the_portable_kernel_converts_as_it_loads():
    explanation = gs.explain(np.ones((4, 256), F32), np.ones((256, 512), np.float16), device="sm_90")
    assert not any("copy" in step for step in explanation.steps)


def test_other_functions_and_matrices_promote():
    a, b = A.astype(np.int64), B.astype(F32)
    for found, expected in [
        (gs.linear(a, b.T, b[0]), A @ B + B[0]),
        (gs.gemm(a, b, alpha=0.5), A @ B / 2),
        (gs.plan(a, b)(a, b), A @ B),
        (gs.matmul(a[0], (b, b))[1], A[0] @ B),
        (gs.einsum("ij,jk,lk", a, b, b.astype(np.float16)), A @ B @ B.T),
        (gs.matmul(gs.Diagonal(a[0]), b), A[0, :, None] * B),
        (gs.matmul(a, gs.BlockSparse.from_dense(b)), A @ B),
        (gs.matmul(a, b, operator=gs.MIN_PLUS), (A[..., None] + B).min(1)),
    ]:
        np.testing.assert_array_equal(found, expected, strict=True)
    with pytest.raises(TypeError, match="Convert one of them"):  # NumPy has no common type for these
        gs.matmul(A.astype(BF16), B.astype(np.float16))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    "function", [gs.matmul, lambda a, b: gs.einsum(a, [..., 0], b, [0, 1])], ids=["matmul", "einsum"]
)
@pytest.mark.exhaustive
def test_mixed_tensors_have_gradients(function, is_compiled):
    torch = pytest.importorskip("torch")
    a, b = (
        torch.tensor(x, dtype=y, requires_grad=True) for x, y in ((A, torch.bfloat16), (B, torch.float16))
    )
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if is_compiled else function
    found, expected = (
        (y, *torch.autograd.grad(y.sum(), (a, b))) for y in (function(a, b), a.float() @ b.float())
    )
    torch.testing.assert_close(found, expected)


def test_mixed_arrays_in_jax():
    jax = pytest.importorskip("jax")
    a, b, whole = (jax.numpy.asarray(x, y) for x, y in ((A, BF16), (B, F32), (A, np.int32)))
    np.testing.assert_array_equal(gs.matmul(whole, b), whole @ b, strict=True)
    found, expected = (
        jax.jit(jax.grad(lambda *x, f=f: f(*x).sum(), (0, 1)))(a, b) for f in (gs.matmul, jax.numpy.matmul)
    )
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_array_equal(x, y, strict=True)


@everywhere
def test_lists_take_the_other_operands_library(target):
    x, c = target.input(A.astype(F32)), B[0].tolist()
    target.check(gs.matmul(x, B.tolist()), A @ B)
    target.check(gs.linear(x, B.T.tolist(), c), A @ B + c)
    target.check(gs.gemm(B.T.tolist(), x.T, [1.0]), (A @ B).T + 1)
    target.check(gs.einsum("ij,j", x, B[:, 0].tolist()), A @ B[:, 0])


def test_lists_alone_are_numpys():
    assert gs.matmul([[1, 2]], [0.5, 2]).tolist() == [4.5]
    assert gs.plan(np.eye(2), np.ones(2))([[1, 2]], [0.5, 2]).tolist() == [4.5]
    with pytest.raises(TypeError, match="as an array or a list"):
        gs.matmul(np.eye(2), (0.5, 2))


def test_a_list_keeps_its_digits_beside_a_float64_tensor():
    torch = pytest.importorskip("torch")
    x = torch.eye(2, dtype=torch.float64)
    assert gs.matmul(x, [0.1, 1e-60]).tolist() == [0.1, 1e-60]
    assert gs.linear(0 * x[0], x, [0.1, 0.2]).tolist() == [0.1, 0.2]
    assert gs.matmul(x + 0j, [0.1j, 0.2]).tolist() == [0.1j, 0.2]


SQUARE = integers((32, 32), F32)
MATRICES = {
    "sparse": lambda: (gs.BlockSparse.from_dense(SQUARE), SQUARE),
    "diagonal": lambda: (gs.Diagonal(SQUARE[0]), np.diag(SQUARE[0])),
    "layout": lambda: (gs.Layout(SQUARE, (32, 32), lambda i, j: (j, i)), SQUARE.T),
    "codebook": lambda: (x := gs.quantize(SQUARE, bits=4, group=32), x.dequantize()),
    "int8": lambda: (x := gs.quantize(SQUARE, format="int8"), x.dequantize()),
}


@pytest.mark.parametrize("name", MATRICES)
def test_our_matrices_take_the_operator_and_are_no_object_arrays(name):
    ours, dense = MATRICES[name]()
    np.testing.assert_allclose(ours @ SQUARE, dense @ SQUARE, atol=1e-4)
    np.testing.assert_allclose(SQUARE @ ours.T, SQUARE @ dense.T, atol=1e-4)
    with pytest.raises(TypeError, match="isn't converted to an array"):
        np.asarray(ours)


@pytest.mark.parametrize("name", MATRICES)
def test_an_array_is_multiplied_in_place_by_our_matrices(name):
    ours, dense = MATRICES[name]()
    for array in SQUARE.copy(), SQUARE[0].copy():
        alias, expected = array, array @ dense
        alias @= ours
        np.testing.assert_allclose(array, expected, atol=1e-4)
    with pytest.raises(TypeError):
        SQUARE * ours


def test_our_matrices_can_be_found_among_arrays():
    ours = gs.Diagonal(np.ones(3))
    assert [np.ones(3), ours].index(ours) == 1


def test_a_product_in_place_keeps_the_arrays_shape_and_kind():
    whole, row = np.ones((2, 3), int), np.ones((1, 3))
    with pytest.raises(TypeError, match="same_kind"):
        whole @= gs.Diagonal(np.full(3, 0.5))
    with pytest.raises(ValueError, match="can't replace"):
        row @= gs.Zeros((3, 1), float)


@on("torch_cpu", "cupy_gpu")
def test_other_libraries_leave_the_operator_to_us(target):
    x = target.input(SQUARE)
    target.check(x @ gs.BlockSparse.from_dense(x), SQUARE @ SQUARE)


@on("simulator", "numpy", "torch_gpu")
@pytest.mark.parametrize(("block", "layout"), [(16, ROWS), ((64, 32), COLUMNS)])
def test_sparse_blocks_of_float64(target, block, layout):
    a, b = normal((70, 75), np.float64), normal((75, 38), np.float64, seed=1)
    a[:64, 32:64] = 0
    sparse, x = gs.BlockSparse.from_dense(target.input(a), block), target.input(b, layout)
    np.testing.assert_allclose(target.result(sparse @ x), a @ b, rtol=0, atol=1e-13)
    np.testing.assert_allclose(target.result(x.T @ sparse.T), (a @ b).T, rtol=0, atol=1e-13)


@on("torch_simulator", "torch_gpu")
@pytest.mark.exhaustive
def test_gradients_of_float64_blocks(target):
    pattern, x = gs.BlockSparse.from_dense(target.input(A), 32), target.input(B).requires_grad_()
    values = pattern.values.clone().requires_grad_()
    (pattern.with_values(values) @ x).sum().backward()
    target.check(values.grad[0, :5, :19], np.ones((5, 7)) @ B.T, np.float64)
    target.check(x.grad, A.T @ np.ones((5, 7)))


def test_scipys_matrices_are_told_how_to_convert(tmp_path):
    matrix = scipy.sparse.random_array((40, 19), density=0.2, random_state=np.random.default_rng(0))
    for call in lambda: gs.matmul(matrix, B), lambda: gs.linear(A, matrix.tocsr()):
        with pytest.raises(TypeError, match="from_scipy"):
            call()
    gs.save(tmp_path / "a.safetensors", gs.BlockSparse.from_scipy(matrix))
    assert (gs.load(tmp_path / "a.safetensors").to_scipy() != matrix).nnz == 0


@everywhere
def test_einsums_other_spellings(target):
    x, y, cube = (target.input(z.astype(F32)) for z in (A, B, A.reshape(5, 19, 1) * B))
    target.check(gs.einsum(x, [100, 7], y, [7, 3], optimize="greedy"), (A @ B).T)
    target.check(gs.einsum("α1,1β->βα", x, y), (A @ B).T)  # noqa: RUF001
    target.check(gs.einsum(cube, [0, ...], [0]), (A @ B).sum(1))
    target.check(gs.tensordot(cube, y, ([2, 1], [1, 0])), A @ (B * B).sum(1))
    target.check(opt_einsum.contract("ij,jk,lk->li", x, y, y, backend="gemmsmith"), (A @ B @ B.T).T)


def test_einsum_takes_more_labels_than_there_are_letters():
    swap, labels = np.eye(2, dtype=F32)[::-1], list(map(opt_einsum.get_symbol, range(56)))
    subscripts = ",".join(map(str.__add__, labels, labels[1:]))
    np.testing.assert_array_equal(gs.einsum(subscripts, *[swap] * 55), swap)
    np.testing.assert_array_equal(gs.einsum(*(x for i in range(55) for x in (swap, [i, i + 1]))), swap)


def test_a_repeated_product_of_vectors_has_gradients_for_new_arrays_and_numbers():
    torch = pytest.importorskip("torch")

    def scaled_dot(a, b, factor):
        return gs.matmul(a, b, epilogue=lambda acc: acc * factor)

    x, y = (torch.arange(5.0).add(i).requires_grad_() for i in (1, 3))
    for a, b, factor in (x, x, 2.0), (x, y, 3.0), (y, x, -1.0):
        found, expected = (torch.autograd.grad(z, x) for z in (scaled_dot(a, b, factor), a @ b * factor))
        assert torch.equal(*found, *expected)
