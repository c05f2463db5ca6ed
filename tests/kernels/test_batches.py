"""Batch axes that can't be joined into one."""

import numpy as np
from support.designs import both_kernels
from support.layouts import COLUMNS, ROWS, strided
from support.numbers import F32, integers, product
from support.targets import cases

import gemmsmith as gs

# For 2 x 3 x 2 matrices of 16 x 16.
LAYOUTS = {
    "gaps": strided(2000, 600, 272, 16, 1),
    "permuted": strided(256, 1024, 512, 16, 1),
    "batch_inside_rows": strided(96, 32, 16, 192, 1),
    "odd_gaps": strided(2001, 601, 257, 16, 1),
    "batch_innermost": strided(6, 2, 1, 192, 12),
}


@both_kernels
@cases("layout", LAYOUTS)
def test_three_axes_in_every_array(target, params, layout):
    shape = (2, 3, 2, 16, 16)
    target.check_product(shape, shape, (layout, ROWS), params=params)
    target.check_product(shape, shape, (ROWS, layout), out_layout=layout, params=params)


@both_kernels
def test_each_array_broadcasts_along_its_own_axes(target, params):
    a, b, c = integers((2, 1, 3, 1, 9, 24)), integers((2, 1, 2, 24, 16)), integers((2, 2, 1, 1, 9, 1))
    out = target.output((2, 2, 3, 2, 9, 16), F32)
    gs.gemm(target.input(a), target.input(b, COLUMNS), target.input(c), out=out, params=params)
    target.check(out, product(a, b) + c)


@both_kernels
def test_a_ragged_tile_stays_inside_its_own_matrix(target, params):
    a, b = integers((3, 70, 40)), integers((3, 40, 24))
    a[1], b[1] = np.nan, np.nan
    target.check_product(a, b, (strided(2800, 40, 1), strided(960, 24, 1)), params=params)


@cases("shapes", {"into_rows": ((50, 3, 16), (16, 8)), "into_columns": ((8, 16), (50, 16, 1))})
def test_many_small_matrices_times_one(target, shapes):
    target.check_product(*shapes)
