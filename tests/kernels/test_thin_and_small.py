"""Exact products from the two kernels whose threads each own a small tile."""

import ml_dtypes
import numpy as np
import pytest
from support.layouts import AWKWARD, COLUMNS, DENSE, REVERSED, ROWS, TRANSPOSES, Layout
from support.numbers import BF16, F32, assert_within_bound, integers, normal, product
from support.targets import cases, on

import gemmsmith as gs
from gemmsmith.planner.families import small, thin

DENSE_COLUMNS = Layout(column_major=True, grain=1, gap=0)
both = cases("kernel", {"thin": "thin", "small": "small"})


def variants(tiles):
    for i, tile in enumerate(tiles):
        for j, transposes in enumerate(TRANSPOSES):
            marks = [] if i % 4 == j else [pytest.mark.exhaustive]
            dtype = (F32, BF16, np.dtype("float64"))[(i + j) % 3]
            yield pytest.param(tile, transposes, dtype, id=f"{tile}-{transposes}-{dtype}", marks=marks)


@pytest.mark.parametrize(("tile", "transposes", "dtype"), list(variants(thin.TILES)))
def test_every_thin_tile(target, tile, transposes, dtype):
    params = gs.Params(kernel="thin", block_m=tile[0], block_n=tile[1], lanes=4, split=1)
    for m, n, k in (8, 16, 80), (5, 9, 37), (9, 22, 5):  # whole vectors, and not, and runs of columns
        a, b = integers((m, k), dtype), integers((k, n), dtype, seed=1)
        target.check_product(a, b, TRANSPOSES[transposes], out_dtype=F32, params=params)


@pytest.mark.parametrize("lanes", [1, 2, 32, 64, 256])
@pytest.mark.parametrize("transposes", ["nt", "tn"])
def test_lanes_and_parts_share_k(target, lanes, transposes):
    a, b = integers((2, 3, 301), F32), integers((2, 301, 4), F32, seed=1)
    params = gs.Params(kernel="thin", block_m=2, block_n=2, lanes=lanes, split=2 if lanes < 64 else 1)
    target.check_product(a, b, TRANSPOSES[transposes], params=params)


@pytest.mark.parametrize(("tile", "transposes", "dtype"), list(variants(small.TILES)))
def test_every_small_tile(target, tile, transposes, dtype):
    params = gs.Params(kernel="small", block_m=tile[0], block_n=tile[1])
    layouts = [DENSE if x is ROWS else DENSE_COLUMNS for x in TRANSPOSES[transposes]]
    for count, m, n, k in (11, 8, 16, 8), (19, 3, 5, 3):
        a, b = integers((count, m, k), dtype), integers((count, k, n), dtype, seed=1)
        target.check_product(a, b, layouts, DENSE, params=params)


@pytest.mark.parametrize("shapes", [((1203, 3), (3, 3)), ((2, 301, 5), (2, 5, 17)), ((3, 4), (21, 4, 2))])
def test_a_block_takes_some_of_a_matrix_and_shares_an_operand(target, shapes):
    target.check_product(*shapes, (DENSE, DENSE), DENSE, params=gs.Params(kernel="small"))


@on("simulator", "cupy_gpu")
@cases("layout", AWKWARD | REVERSED)
@both
def test_any_strides_are_read_in_place(target, layout, kernel):
    a, b = integers((3, 6, 12), F32), integers((3, 12, 4), F32, seed=1)
    if kernel == "small" and layout.reversed_axes:
        with pytest.raises(ValueError, match="no negative strides"):
            target.check_product(a, b, (layout, layout), params=gs.Params(kernel=kernel))
        return
    target.check_product(a, b, (layout, layout), layout, params=gs.Params(kernel=kernel))
    assert target.on_gpu or len(target.simulator.launches) == 1


@both
@cases("layout", {"dense": DENSE, "columns": COLUMNS})
def test_an_epilogue_sees_each_element_at_its_place(target, kernel, layout):
    a, b, old = (integers(shape, F32, seed=i) for i, shape in enumerate([(9, 3, 5), (9, 5, 6), (9, 3, 6)]))
    x, y, c, bias = target.input(a), target.input(b), target.updated(old, layout), target.input(b[0, 0])
    params = gs.Params(kernel=kernel)
    gs.gemm(x, y, c, alpha=2, beta=3, out=c, params=params)
    target.check(c, 2 * a @ b + 3 * old)
    gs.matmul(x, y, out=c, epilogue=lambda acc: acc + bias + 8 * gs.row() - gs.column(), params=params)
    target.check(c, a @ b + b[0, 0] + 8 * np.arange(3)[:, None] - np.arange(6))


@both
@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.float8_e4m3fn, "int8", "int32", "int64"])
def test_types(target, kernel, dtype):
    a, b = integers((5, 4, 16), dtype), integers((5, 16, 3), dtype, seed=1)
    result = gs.matmul(target.input(a, DENSE), target.input(b, DENSE), params=gs.Params(kernel=kernel))
    target.check(result, product(a, b))


@both
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_numbers(target, kernel, dtype):
    a, b = ((integers(x, F32) + 1j * integers(x, F32, seed=1)).astype(dtype) for x in [(5, 4, 6), (5, 6, 1)])
    result = gs.matmul(target.input(a, DENSE), target.input(b, DENSE), params=gs.Params(kernel=kernel))
    np.testing.assert_array_equal(target.result(result), a @ b)


@both
def test_an_infinity_reaches_only_its_own_row_and_column(target, kernel):
    a, b = np.ones((2, 5, 9), F32), np.ones((2, 9, 7), F32)
    a[0, -1, -1], b[1, -1, -1] = np.inf, np.nan
    target.check_product(a, b, params=gs.Params(kernel=kernel))


@both
def test_max_sms_and_batch_invariant(target, kernel):
    a, b, params = integers((600, 4, 4), F32), integers((600, 4, 4), F32, seed=1), gs.Params(kernel=kernel)
    x, y = target.input(a, DENSE), target.input(b, DENSE)
    target.check(gs.matmul(x, y, max_sms=2, params=params), a @ b)
    assert target.on_gpu or target.simulator.launches[-1].blocks <= 2
    with pytest.raises(ValueError, match="batch_invariant"):
        gs.matmul(x, y, batch_invariant=True, params=params)


@on("torch_gpu")
def test_an_operand_of_more_than_2_to_the_31_elements(target):
    torch = pytest.importorskip("torch")
    a = torch.zeros(2**11 + 1, 2**20, dtype=torch.int8, device="cuda")
    a[-1, -3:], a[0, 0] = 2, 5
    result = gs.matmul(a, torch.ones_like(a[0]), params=gs.Params(kernel="thin"))
    assert result.tolist() == [5, *[0] * (2**11 - 1), 6]


def test_a_dot_product_keeps_the_bound(target):
    a, b = normal((1, 20_001), F32), normal((20_001, 1), F32, seed=1)
    result = gs.matmul(target.input(a), target.input(b), params=gs.Params(kernel="thin", split=5))
    assert_within_bound(target.result(result), a, b)


@both
@pytest.mark.parametrize("architecture", ["gfx942", "sm_75"])
def test_other_gpus(kernel, architecture):
    a, b = integers((3, 2, 520), F32), integers((3, 520, 2), F32, seed=1)
    with gs.simulate(architecture):
        result = gs.matmul(a, b, params=gs.Params(kernel=kernel, lanes=128 if kernel == "thin" else None))
    np.testing.assert_array_equal(result, a @ b)
