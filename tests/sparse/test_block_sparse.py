"""Building a BlockSparse, and converting it back."""

import copy
import operator
import pickle

import numpy as np
import pytest
import scipy.sparse
from support.memory import memory_limit
from support.numbers import BF16, F16, F32, assert_equal, integers
from support.targets import cases, on

import gemmsmith as gs

libraries = on("numpy", "torch_cpu", "torch_gpu", "cupy_gpu")


def holed(shape, dtype=F32):
    dense = integers(shape, dtype)
    dense[:32, 32:] = 0
    return dense


def test_a_write_to_a_copy_of_the_values_raises():
    dense = holed((70, 100), F32)
    sparse = gs.BlockSparse.from_dense(dense, block=(16, 32))
    for values in (sparse.T.values, gs.SplitComplex(dense, dense).conj().imag):
        with pytest.raises(ValueError, match="read-only"):
            values[:] = 0
    sparse.T.T.values[:] = 0
    assert not sparse.T.to_dense().any()


@pytest.mark.parametrize("in_inference_mode", [False, True])
def test_a_write_to_a_tensor_that_copies_the_values_raises(in_inference_mode):
    torch = pytest.importorskip("torch")
    dense = torch.from_numpy(holed((70, 100), F32))
    sparse = gs.BlockSparse.from_dense(dense, block=(16, 32))
    writes = (
        lambda x: operator.setitem(x, ..., 0),
        lambda x: operator.imul(x, 2),
        lambda x: x[:1].mT.zero_(),
        lambda x: x.data.zero_(),
        lambda x: x.detach().unbind()[0].add_(1),
        lambda x: x.requires_grad_(),
        lambda x: x.numpy().fill(0),
        lambda x: torch.neg(x, out=x),
        lambda x: torch.nn.init.normal_(x),
        lambda x: torch.nn.functional.relu(x, inplace=True),
    )
    with torch.inference_mode(in_inference_mode):
        values = sparse.T.values
        for write in writes:
            with pytest.raises(ValueError, match="read-only"):
                write(values)
        assert type(values * 2) is torch.Tensor
        assert torch.equal(torch.empty(values.shape).copy_(values), values.clone().mul_(1))
        gs.SplitComplex(dense, dense).conj().imag.fill_(3)
    assert (dense == -3).all()
    assert torch.equal(sparse.T.values, sparse.T.to(sparse).values)


@libraries
@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_it_converts_back_in_its_own_library(target, dtype):
    dense = holed((70, 100), dtype)
    sparse = gs.BlockSparse.from_dense(target.input(dense), block=(16, 32))
    assert (sparse.shape, sparse.block, sparse.density) == ((70, 100), (16, 32), 14 / 20)
    for x, expected in ((sparse, dense), (sparse.T, dense.T)):
        target.check(x.to_dense(), expected, dtype)
        has_read_only = isinstance(sparse.values, np.ndarray) or hasattr(sparse.values, "is_cuda")
        values = x.values if x is sparse or has_read_only else x.to(x).values
        target.check(gs.BlockSparse(values, x.indices, x.indptr, x.shape).to_dense(), expected, dtype)
        assert_equal(x.to(dense).to_dense(), expected)
        assert_equal(x.to_scipy().toarray(), expected)


def test_nan_keeps_a_block_and_negative_zero_does_not():
    dense = np.full((32, 48), -0.0, F32)
    dense[20, 40] = np.nan
    sparse = gs.BlockSparse.from_dense(dense, 16)
    assert (sparse.indices.tolist(), sparse.indptr.tolist()) == ([2], [0, 0, 1])


def test_a_mask_gives_the_size_of_the_blocks():
    mask = np.array([[True, False, True], [False, False, True]])
    sparse = gs.BlockSparse.from_mask(np.ones((128, 90), F16), mask)
    assert_equal(sparse.to_dense(), np.kron(mask, np.ones((64, 32)))[:, :90])


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", (2, 2), (16, 64)])
def test_from_scipy(form):
    dense = holed((64, 128))
    m = scipy.sparse.coo_array(dense)
    sparse = gs.BlockSparse.from_scipy(m.asformat(form) if isinstance(form, str) else m.tobsr(form))
    assert sparse.block == sparse.to_scipy().blocksize == (form if form == (16, 64) else (32, 32))
    assert_equal(sparse.to_dense(), dense)


@pytest.mark.parametrize("form", ["bsr", "coo"])
def test_duplicates_keep_float64(form):
    values = np.random.default_rng(0).random((3, 16, 16))
    m = scipy.sparse.bsr_array((values, [0, 1, 0], [0, 3]), shape=(16, 32)).asformat(form)
    expected = np.hstack([values[0] + values[2], values[1]])
    assert (gs.BlockSparse.from_scipy(m, 16).to_dense() == expected).all()


def test_float64_is_rounded_only_when_asked():
    m = scipy.sparse.eye_array(40) * 0.1
    assert (gs.BlockSparse.from_scipy(m).to_dense() == m.toarray()).all()
    with pytest.raises(TypeError, match='dtype="float32"'):
        gs.BlockSparse.from_scipy(m.astype(int))
    assert_equal(gs.BlockSparse.from_scipy(m, dtype="bf16").to_dense(), m.toarray())


@on("torch_cpu", "torch_gpu")
@pytest.mark.filterwarnings("ignore:Sparse")
def test_to_and_from_torch(target):
    dense = holed((64, 96), BF16)
    sparse = gs.BlockSparse.from_torch(target.input(dense).contiguous().to_sparse_bsr((32, 16)))
    assert sparse.block == (32, 16)
    target.check(sparse.T.to_torch().to_dense(), dense.T, BF16)
    ragged = gs.BlockSparse.from_dense(target.input(dense[:50, :70]))
    target.check(gs.BlockSparse.from_torch(ragged.to_torch()).to_dense(), dense[:50, :70], BF16)


def test_unsorted_and_repeated_indices_are_put_right(target):
    values, indices, indptr = integers((3, 16, 16), F32), np.array([1, 0, 1]), np.array([0, 3])
    dense = np.hstack([values[1], values[0] + values[2]])[:10, :20]
    values[0, :, 4:] = values[1, 10:] = np.nan  # past the edges
    sparse = gs.BlockSparse(target.input(values), indices, indptr, (10, 20))
    indices[:] = indptr[:] = sparse.indices[:] = sparse.indptr[:] = 10**6
    b = integers((20, 8), F32)
    target.check(gs.matmul(sparse, target.input(b)), dense @ b)


@cases(
    ("change", "cause"),
    {
        "past_the_end": ({"indices": [0, 2]}, "index 2 is out of range"),
        "negative": ({"indices": [-1, 0]}, "index -1 is out of range"),
        "wide": ({"indices": [2**32, 0]}, "out of range"),
        "fractions": ({"indices": [0.0, 1.0]}, "integers"),
        "too_few": ({"indices": [0]}, "1 indices for 2 blocks"),
        "falling": ({"indptr": [0, 3, 2]}, "must rise"),
        "short": ({"indptr": [0, 2]}, "needs 3 entries"),
        "block": ({"values": np.ones((2, 24, 16), F32)}, "16, 32, 64 or 128"),
        "integers": ({"values": np.ones((2, 16, 16), np.int64)}, "not int64"),
        "shape": ({"shape": (32, 32, 1)}, "two integers"),
    },
)
def test_bad_structure_is_refused(change, cause):
    good = {"values": np.ones((2, 16, 16), F32), "indices": [0, 1], "indptr": [0, 1, 2], "shape": (32, 32)}
    with pytest.raises((TypeError, ValueError), match=cause):
        gs.BlockSparse(**good | change)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_at_home_in_its_library(copied):
    torch = pytest.importorskip("torch")
    other = copied(gs.BlockSparse.from_dense(torch.ones(32, 64))).with_values(torch.full((2, 32, 32), 3.0))
    assert torch.equal(gs.matmul(other, torch.ones(64)), torch.full((32,), 192.0))
    assert torch.equal(gs.BlockSparse.from_dense(np.eye(4, dtype=F32)).to(other).to_dense(), torch.eye(4))


def test_building_costs_what_the_blocks_take_whatever_the_shape():
    import scipy.sparse

    huge, one = 2 * 10**9, np.ones(1, np.float32)
    with memory_limit(2**22):
        wide = gs.BlockSparse(np.ones((1, 16, 16), np.float32), [7], [0, 1], (16, huge))
        square = gs.BlockSparse.from_scipy(scipy.sparse.coo_array((one, ([5], [huge - 1])), (huge, huge)))
        assert wide.with_values(wide.values * 2).T.to(one).shape == (huge, 16)
        assert square.indices.tolist() == [huge // 32 - 1]
        assert gs.BlockSparse.from_dense(np.empty((0, huge), np.float32)).density == 0


def test_a_matrix_with_far_more_lines_than_blocks_multiplies_on_both_sides():
    block, columns = np.arange(256, dtype=np.float32).reshape(1, 16, 16), 400_000
    matrix = gs.BlockSparse(block, [columns // 16 - 1], [0, 1], (16, columns))
    doubled, x = matrix.with_values(2 * block), np.arange(columns, dtype=np.float32) % 5
    for each, values in ((matrix, block[0]), (doubled, 2 * block[0])):
        np.testing.assert_array_equal(gs.matmul(each, x), values @ x[-16:])
        np.testing.assert_array_equal(gs.matmul(x[:16], each), np.pad(x[:16] @ values, (columns - 16, 0)))
