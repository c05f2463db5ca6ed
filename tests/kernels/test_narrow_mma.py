"""The mma kernel's narrow tiles, its narrow copies of unaligned rows, and float32 summed in float64."""

import numpy as np
import pytest
from support.layouts import DENSE, Layout
from support.numbers import BF16, F32, assert_within_bound, integers, normal

import gemmsmith as gs
from gemmsmith.backends.device import H200

TILES = (128, 32), (128, 16), (64, 64), (32, 128), (32, 64), (32, 32), (16, 128), (16, 16)
TILES += (64, 32), (64, 16), (16, 64)
KINDS = ("mma", BF16), ("mma", np.dtype("float64")), ("mma_f64", F32)


def variants():
    for i, tile in enumerate(TILES):
        for j, (kernel, dtype) in enumerate(KINDS):
            for layouts in range(4):
                for is_aligned in True, False:
                    is_quick = (i + j) % 4 == layouts and is_aligned == ((i // 4 + j) % 2 == 0)
                    if (i + j + layouts + is_aligned) % 2 and not is_quick:
                        continue
                    marks = [] if is_quick and (i + j) % 2 else [pytest.mark.exhaustive]
                    name = f"{tile}-{dtype}-{layouts}-{is_aligned}"
                    yield pytest.param(tile, kernel, dtype, layouts, is_aligned, id=name, marks=marks)


@pytest.mark.parametrize(("tile", "kernel", "dtype", "layouts", "is_aligned"), list(variants()))
def test_every_tile_reads_its_operands_in_place(target, tile, kernel, dtype, layouts, is_aligned):
    (m, n), gap = tile, 8 if is_aligned else 2 if dtype == BF16 else 1
    params = gs.Params(kernel=kernel, block_m=m, block_n=n, swap=False, split=1)
    orders = [Layout(column_major=bool(layouts & bit), gap=gap) for bit in (1, 2)]
    for k in 13, 640 // dtype.itemsize + 3:
        a, b = integers((m + 3, k), dtype), integers((k, n - 1), dtype, seed=1)
        target.check_product(a, b, orders, out_dtype=F32, params=params)
    assert target.on_gpu or len(target.simulator.launches) == 2


@pytest.mark.parametrize("layouts", range(4))
def test_16_bit_rows_at_odd_addresses_need_no_copy(target, layouts):
    tile = [(64, 64), (32, 32), (128, 64), (64, 16)][layouts]
    params = gs.Params(kernel="mma", block_m=tile[0], block_n=tile[1], swap=False, split=1)
    a, b = integers((35, 301), BF16), integers((301, 21), BF16, seed=1)
    orders = [Layout(column_major=bool(layouts & bit), grain=1, gap=2) for bit in (1, 2)]
    target.check_product(a, b, orders, DENSE, params=params)
    assert target.on_gpu or len(target.simulator.launches) == 1


@pytest.mark.parametrize(("tile", "dtype"), [((64, 128), "float64"), ((128, 64), "complex128")])
def test_eight_warps_take_a_long_k(target, tile, dtype):
    a, b = integers((9, 1027), "float64").astype(dtype), integers((1027, 40), "float64", seed=1).astype(dtype)
    params = gs.Params(kernel="mma", block_m=tile[0], block_n=tile[1], split=1)
    result = gs.matmul(target.input(a), target.input(b), params=params)
    np.testing.assert_array_equal(target.result(result), a @ b)


@pytest.mark.parametrize("stages", [2, 3, 7])
def test_k_may_end_anywhere_in_the_pipeline(target, stages):
    params = gs.Params(kernel="mma", block_m=16, block_n=16, stages=stages, split=1)
    for k in 1, 16, 25, 16 * stages, 16 * stages + 1, 32 * stages + 8:
        a, b = integers((5, k), "float64"), integers((k, 9), "float64", seed=1)
        target.check_product(a, b, params=params)


def complex_variants():
    for i, tile in enumerate(TILES):
        for j, (kernel, dtype) in enumerate([("mma_f64", "complex64"), ("mma", "complex128")]):
            for layouts in range(4):
                marks = [] if (i + j) % 12 == layouts else [pytest.mark.exhaustive]
                yield pytest.param(tile, kernel, dtype, layouts, id=f"{tile}-{dtype}-{layouts}", marks=marks)


@pytest.mark.parametrize(("tile", "kernel", "dtype", "layouts"), list(complex_variants()))
def test_complex_numbers_are_read_in_place(target, tile, kernel, dtype, layouts):
    (m, n), flips = tile, [layouts in (1, 2), layouts > 1]
    a, b = (
        (integers(x, F32) + 1j * integers(x, F32, seed=2)).astype(dtype) for x in [(m + 3, 77), (77, n - 1)]
    )
    x, y = (target.input(z, Layout(column_major=bool(layouts & bit), gap=bit)) for z, bit in ((a, 1), (b, 2)))
    params = gs.Params(kernel=kernel, block_m=m, block_n=n, swap=layouts == 1, split=1)
    of_a, of_b = (np.conj if flip else None for flip in flips)
    result = gs.matmul(x, y, transform_a=of_a, transform_b=of_b, params=params)
    np.testing.assert_array_equal(
        target.result(result), (a.conj() if of_a else a) @ (b.conj() if of_b else b)
    )
    assert target.on_gpu or len(target.simulator.launches) == 1


@pytest.mark.parametrize("split", [1, 20])
def test_float64_sums_keep_the_bound_and_the_type_of_float32(target, split):
    a, b = normal((9, 640), F32), normal((640, 11), F32, seed=1)
    params = gs.Params(kernel="mma_f64", block_m=16, block_n=16, split=split)
    result = target.result(gs.matmul(target.input(a), target.input(b), params=params))
    assert result.dtype == F32
    assert_within_bound(result, a, b)


@pytest.mark.parametrize(("k", "stages"), [(173, 2), (176, 3)])
def test_narrow_copies_leave_room_for_the_l1_cache(k, stages):
    a, b = np.empty((200_000, k)), np.empty((13, k))
    params = gs.Params(kernel="mma", block_m=128, block_n=16, swap=False)
    assert gs.explain(a, b.T, params=params, device=H200).params.stages == stages
