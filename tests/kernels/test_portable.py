"""Exact products from every tile of the portable kernel, at every layout and split."""

import numpy as np
import pytest
from support.layouts import AWKWARD, COLUMNS, REVERSED, ROWS, TRANSPOSES
from support.numbers import F32, integers, product
from support.targets import cases, on

import gemmsmith as gs
from gemmsmith.kernels.portable import TILES


def portable(**pins):
    return gs.Params(kernel="portable", **pins)


def variants():
    for i, tile in enumerate(TILES):
        for j, transposes in enumerate(TRANSPOSES):
            for dtype in ["float32", "float64"][: 1 if i == 0 else 2]:
                marks = [] if (i + (dtype == "float64")) % 4 == j else [pytest.mark.exhaustive]
                yield pytest.param(tile, transposes, dtype, id=f"{tile}-{transposes}-{dtype}", marks=marks)


@pytest.mark.parametrize(("tile", "transposes", "dtype"), list(variants()))
def test_every_tile(target, tile, transposes, dtype):
    m, n = tile
    params = portable(block_m=m, block_n=n, swap=False, split=1)
    for more, k in (4, 44), (1, 37):  # whole vectors, and not
        a, b = integers((m + more, k), dtype), integers((k, n + more), dtype, seed=1)
        target.check_product(a, b, TRANSPOSES[transposes], params=params)


@on("simulator", "cupy_gpu")
@cases("layout", AWKWARD | REVERSED)
def test_any_strides_are_read_in_place(target, layout):
    a, b = integers((20, 24), F32), integers((24, 28), F32, seed=1)
    target.check_product(a, b, (layout, layout), params=portable(split=1))
    assert target.on_gpu or len(target.simulator.launches) == 1


@pytest.mark.parametrize("split", [2, 3, 200])
@pytest.mark.parametrize("swap", [False, True])
def test_a_split_applies_the_epilogue_once(target, split, swap):
    (a, b), old = (
        (integers(shape, F32) for shape in [(2, 1, 9, 101), (3, 101, 12)]),
        integers((2, 3, 9, 12), F32),
    )
    c, params = target.updated(old), portable(split=split, swap=swap, block_m=32)
    gs.gemm(target.input(a), target.input(b, COLUMNS), c, alpha=2, beta=3, out=c, params=params)
    target.check(c, 2 * product(a, b) + 3 * old)


@pytest.mark.parametrize("k", [1, 3, 8, 9])
def test_short_k_beside_infinities(target, k):
    a, b = np.ones((5, k), F32), np.ones((k, 7), F32)
    a[-1, 0], b[-1, -1] = np.inf, np.nan
    target.check_product(a, b, (ROWS, ROWS), params=portable())
