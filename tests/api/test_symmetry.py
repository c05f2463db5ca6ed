"""A matrix times its own transpose: half the tiles, and an exactly symmetric result."""

import ml_dtypes
import numpy as np
import pytest
from support.layouts import COLUMNS, ODD_PITCH, ROWS
from support.numbers import BF16, F32, integers, normal, product
from support.targets import cases, on, with_specialists_too

import gemmsmith as gs
from gemmsmith.backends.device import H200
from gemmsmith.kernels.schedulers.tile_order import Tiles
from gemmsmith.lowering import symmetry

F64 = np.dtype(np.float64)
KERNELS = {
    "persistent": (BF16, gs.Params(kernel="persistent", block_m=64, block_n=32, swap=False)),
    "swapped": (BF16, gs.Params(kernel="ping_pong", block_m=64, block_n=64, swap=True)),
    "multicast": (BF16, gs.Params(kernel="persistent", block_m=64, block_n=32, cluster_m=2)),
    "split_k": (BF16, gs.Params(kernel="split_k", block_m=64, block_n=32, split=2)),
    "mma": (F64, gs.Params(kernel="mma", block_m=32, block_n=64, split=1)),
    "portable": (F32, gs.Params(kernel="portable", block_m=32, block_n=64, split=2, swap=True)),
}


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(symmetry, "is_triangle_faster", lambda *arguments: True)


def mirrors(target):
    return target.on_gpu or "mirror" in [x.name for x in target.simulator.launches]


def transpose(x):
    return x.swapaxes(-1, -2)


@pytest.mark.usefixtures("at_any_size")
@cases(("dtype", "params"), KERNELS)
def test_every_kernel_computes_a_triangle(target, dtype, params):
    values = integers((500, 72), dtype)
    x, out = target.input(values), target.output((500, 500), F32)
    gs.matmul(x, x.T, out=out, params=params)
    target.check(out, product(values, values.T))
    assert mirrors(target)
    if target.simulator and params.kernel != "portable":
        half = target.simulator.launches[0].mma_flops
        gs.matmul(x, target.input(values).T, out=out, params=params)
        assert half < 0.85 * target.simulator.launches[-1].mma_flops


@with_specialists_too
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(("dtype", "size"), [(BF16, 136), (F32, 67), (F64, 33), ("int8", 70)])
@cases("layout", {"rows": ROWS, "columns": COLUMNS, "odd": ODD_PITCH})
def test_batches_and_layouts_of_out(target, dtype, size, layout):
    values = integers((2, 16, size), dtype)
    x, out = target.input(values), target.output((2, size, size), F32 if dtype == "int8" else dtype, layout)
    gs.matmul(transpose(x), x, out=out)
    target.check(out, product(transpose(values), values))
    assert mirrors(target)


@pytest.mark.usefixtures("at_any_size")
def test_an_epilogue_sees_each_element_at_its_own_place(target):
    values, old, per_column = integers((70, 24), F32), integers((70, 70), F32, seed=1), integers((70,), F32)
    x, c, bias = target.input(values), target.updated(old), target.input(per_column)
    result = gs.linear(x, x, epilogue=lambda acc: (acc + bias + 2 * gs.row(), acc - 1))
    target.check(result[0], values @ values.T + per_column + 2 * np.arange(70)[:, None])
    target.check(result[1], values @ values.T - 1)
    gs.gemm(x, x.T, c, alpha=2, beta=3, out=c)
    target.check(c, 2 * values @ values.T + 3 * old)
    assert mirrors(target)


@pytest.mark.usefixtures("at_any_size")
def test_only_equal_transforms_are_symmetric(target):
    values = integers((40, 24), F32)
    x = target.input(values)

    def shifted(by_a, by_b):
        return gs.matmul(x, x.T, transform_a=lambda v: v + by_a, transform_b=lambda v: v + by_b)

    target.check(shifted(1.5, 2.5), (values + 1.5) @ (values + 2.5).T)
    target.check(gs.matmul(x, x.T, transform_a=lambda v: v * v), values**2 @ values.T)
    assert target.on_gpu or not mirrors(target)
    target.check(shifted(1.5, 1.5), (values + 1.5) @ (values + 1.5).T)
    assert mirrors(target)


@pytest.mark.usefixtures("at_any_size")
def test_a_plan_stays_right_for_other_arrays(target):
    first, second = integers((40, 24), F32), integers((40, 24), F32, seed=1)
    x, y = target.input(first), target.input(second)
    plan = gs.plan(x, x.T)
    target.check(plan(x, x.T), first @ first.T)
    target.check(plan(x, y.T), first @ second.T)
    target.check(plan(y, y.T), second @ second.T)


@on("torch_simulator", "torch_cpu", "torch_gpu")
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("is_tall", [False, True])
def test_complex_results_are_exactly_symmetric_or_hermitian(target, dtype, is_tall):
    values = (normal((70, 20), F64) + 1j * normal((70, 20), F64, seed=1)).astype(dtype)
    x = target.input(values.T.copy()).T if is_tall else target.input(values)
    for flip, expected in (
        (lambda y: y.T, values @ values.T),
        (lambda y: y.T.conj(), values @ values.T.conj()),
    ):
        result = target.result(gs.matmul(x, flip(x)))
        np.testing.assert_array_equal(result, flip(result))
        np.testing.assert_allclose(result, expected, atol=1e3 * np.finfo(dtype).eps)
    result = target.result(gs.matmul(x, x.T.conj(), epilogue=lambda acc: acc * 1j))
    np.testing.assert_allclose(result, 1j * expected, atol=1e3 * np.finfo(dtype).eps)


def test_only_equal_scales_are_symmetric(target):
    values, scales = integers((48, 256), ml_dtypes.float8_e4m3fn), integers((48, 2), F32)
    x, own, other = target.input(values), target.input(scales), target.input(scales + 1)
    scaled, differently = (values.astype(F32) * y.repeat(128, axis=1) for y in (scales, scales + 1))
    target.check(gs.linear(x, x, scale_a=own, scale_b=other, out_dtype=F32), scaled @ differently.T)
    assert target.on_gpu or not mirrors(target)
    target.check(gs.linear(x, x, scale_a=own, scale_b=own, out_dtype=F32), scaled @ scaled.T)
    assert mirrors(target)


@on("numpy", "simulator", "torch_gpu")
def test_equal_scales_of_rows_keep_the_symmetry(target):
    values, scales = integers((48, 32), ml_dtypes.float8_e4m3fn), normal((48,), F32)
    x, own, other = target.input(values), target.input(scales), target.input(scales[::-1].copy())
    rows = product(values, values.T) * scales[:, None]

    def scaled(scale_b, **keywords):
        return target.result(gs.linear(x, x, scale_a=own, scale_b=scale_b, out_dtype=F32, **keywords))

    result = scaled(own)
    np.testing.assert_array_equal(result, result.T)
    np.testing.assert_allclose(result, rows * scales, rtol=1e-6)
    np.testing.assert_allclose(scaled(other), rows * scales[::-1], rtol=1e-6)
    np.testing.assert_allclose(scaled(own, epilogue=lambda acc: acc * own), rows * scales**2, rtol=1e-6)


CPU_CASES = {
    "every other column": (lambda x: x[:, ::2], {}),
    "reversed": (lambda x: x[::-1], {}),
    "overlapping rows": (lambda x: np.lib.stride_tricks.sliding_window_view(x.ravel()[:900], 700), {}),
    "tf32": (lambda x: x, {"precision": "tf32"}),
    "wider sums": (lambda x: x, {"acc_dtype": F64, "out_dtype": F64}),
}


@cases(("view", "keywords"), CPU_CASES)
def test_arrays_that_numpy_copies_for_blas_are_exactly_symmetric(view, keywords):
    x = view(normal((203, 700), F32))
    result = gs.matmul(x, x.T, **keywords)
    np.testing.assert_array_equal(result, result.T)
    np.testing.assert_allclose(result, x @ x.T, atol=0.2)


@with_specialists_too
@pytest.mark.parametrize(("dtype", "precision"), [(BF16, None), (F32, None), (F32, "split"), (F64, None)])
def test_small_results_are_exactly_symmetric_too(target, dtype, precision):
    x = target.input(normal((200, 24), dtype))
    result = target.result(gs.matmul(x.T, x, precision=precision, out_dtype=F32))
    np.testing.assert_array_equal(result, result.T)


@pytest.mark.parametrize(("k", "is_mirrored"), [(8192, True), (64, False)])
def test_only_a_long_k_pays_for_mirroring(k, is_mirrored):
    x, y = np.empty((2, 8192, k), BF16)
    assert any("mirror" in step for step in gs.explain(x, x.T, device=H200).steps) is is_mirrored
    assert len(gs.explain(x, y.T, device=H200).steps) == 1


@pytest.mark.parametrize("aspect", [(1, 1), (1, 2), (2, 1)])
@pytest.mark.parametrize("tile", [(128, 256), (256, 128), (192, 160), (72, 8), (64, 64)])
def test_the_folded_rows_have_room_for_every_tile_of_the_triangle(aspect, tile):
    for size in range(1, 1500, 37):
        tiles = Tiles(size * aspect[0], size * aspect[1], *tile, "lower")
        ends = [min(stop, tiles.rows) for stop in range(tile[0], tiles.rows + tile[0], tile[0])]
        needed = [-(-(-(-end // aspect[0]) * aspect[1]) // tile[1]) for end in ends]
        assert tiles.shape[1] >= max(x + y for x, y in zip(needed, reversed(needed), strict=True))
