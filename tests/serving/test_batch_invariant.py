"""batch_invariant=True: a row's bits are the same in any company."""

import numpy as np
import pytest
from support.layouts import COLUMNS, ROWS
from support.numbers import BF16, F32, normal
from support.products import PRODUCTS, tokens
from support.targets import Target, on, on_gpu

import gemmsmith as gs
from gemmsmith.backends.device import H200, MODELS

EXHAUSTIVE = pytest.mark.exhaustive


def check_invariance(target, name, sizes, n, k, **keywords):
    """Each size takes rows of the last one's in another order, and spoils one of them."""
    dtype, make = PRODUCTS[name]
    multiply, x, random = make(target.input, n, k), tokens(sizes[-1], k, dtype), np.random.default_rng(0)
    whole = target.read(multiply(target.input(x), np.arange(len(x)), batch_invariant=True, **keywords))
    assert np.isfinite(whole).all()
    assert len(np.unique(whole)) > 32
    for turn, m in enumerate(sizes[:-1]):
        rows = random.permutation(len(x))[:m]
        some, kept = x[rows], slice(m > 1, None)
        some[: m > 1] = np.nan
        given = target.input(some, COLUMNS if turn == 2 else ROWS)
        got = target.read(multiply(given, rows, batch_invariant=True, **keywords))
        assert got[kept].tobytes() == whole[rows][kept].tobytes(), f"M = {m}"
    return whole, lambda: target.read(multiply(target.input(x), np.arange(len(x))))


@pytest.mark.parametrize(
    "name", [x if x in ("bf16", "4_bits") else pytest.param(x, marks=EXHAUSTIVE) for x in PRODUCTS]
)
def test_rows_keep_their_bits(name):
    with Target().simulate() as target:
        check_invariance(target, name, (1, 70), 64, 320 if "bits" in name else 200)
    assert target.simulator.launches


@on_gpu
@pytest.mark.parametrize("name", PRODUCTS)
def test_rows_keep_their_bits_on_the_gpu(target, name):
    sizes = (1, 7, 16, 33, 64, 130, 700, 4100) if name == "bf16" else (1, 30, 200, 2100)
    got, usual = check_invariance(target, name, sizes, 2048, 2112 if "bits" in name else 2088)
    assert np.abs(got - usual()).max() < 0.05 * np.abs(got).max()


@on_gpu
@pytest.mark.parametrize(("name", "kernel"), [("bf16", "mma"), ("4_bits", "mma"), ("fp32", "portable")])
def test_other_gpus_kernels_keep_them_too(target, name, kernel):
    check_invariance(target, name, (1, 40, 1500), 1024, 1088, params=gs.Params(kernel=kernel))


@pytest.mark.parametrize("architecture", ["sm_80", pytest.param("gfx942", marks=EXHAUSTIVE)])
def test_other_gpus(architecture):
    with gs.simulate(architecture, multiprocessors=1):
        check_invariance(Target(), "bf16", (1, 130), 128, 168)


@on("numpy")
@pytest.mark.parametrize("name", ["fp32", pytest.param("complex", marks=EXHAUSTIVE)])
def test_cpu_arrays_keep_it_too(target, name):
    got, usual = check_invariance(target, name, (1, 9), 16, 50)
    np.testing.assert_allclose(got, usual(), atol=1e-4)


@on("torch_simulator")
def test_it_holds_where_pytorch_wants_gradients(target):
    x, w = target.input(normal((40, 1024))), target.input(normal((64, 1024), seed=1)).requires_grad_()
    one, many = (gs.linear(y, w, out_dtype="float32", batch_invariant=True) for y in (x[:1], x))
    assert one.requires_grad
    assert target.read(one).tobytes() == target.read(many[:1]).tobytes()


def explained(m, dtype=BF16, device=H200, **keywords):
    x, w = np.empty((m, 4096), dtype), np.empty((4096, 4096), dtype)
    return gs.explain(x, w.T, device=device, **keywords)


@pytest.mark.parametrize(("dtype", "architecture"), [(BF16, "sm_90"), (BF16, "sm_80"), (F32, "sm_90")])
def test_k_is_never_split(dtype, architecture):
    usual = explained(1, dtype, MODELS[architecture]).params
    assert usual.split * (usual.lanes or 1) > 1
    assert explained(1, dtype, MODELS[architecture], batch_invariant=True).params.split == 1


def test_refusals():
    x = normal((8, 8))
    with pytest.raises(TypeError, match="batch_invariant must be True or False"):
        gs.matmul(x, x, batch_invariant="yes")
    with pytest.raises(ValueError, match="batch_invariant=True sums K in one part"):
        gs.matmul(x, x, batch_invariant=True, params=gs.Params(split=2))
    with pytest.raises(TypeError, match="batch_invariant=True takes no tile_epilogue"):
        gs.matmul(x, x, batch_invariant=True, tile_epilogue=gs.TileEpilogue(lambda fragment: None))
    with pytest.raises(TypeError, match="takes no batch_invariant="):
        gs.einsum("ij,jk", x, x, batch_invariant=True)
