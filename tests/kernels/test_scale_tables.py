"""The Hopper kernel's tables of scales, over a K that takes several of them."""

import ml_dtypes
import numpy as np
import pytest
from support.layouts import AWKWARD, Layout
from support.numbers import F32, integers
from support.targets import cases

import gemmsmith as gs

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
ALIGNED = Layout(grain=4, gap=4)
SMALL = {"block_m": 64, "block_n": 32, "cluster_m": 1, "cluster_n": 1}
PERSISTENT = gs.Params(kernel="persistent", swap=False, **SMALL)


def check(target, k_tiles, layout, params):
    target.simulate(multiprocessors=2)
    x, w = integers((70, 128 * k_tiles), E4M3, 1), integers((32, 128 * k_tiles), E4M3, 2)
    of_x, of_w = (np.asarray(2.0 ** integers((n, k_tiles), F32, n), F32) for n in (70, 1))
    scales = {"scale_a": target.input(of_x, layout), "scale_b": target.input(of_w)}
    y = gs.linear(target.input(x), target.input(w), out_dtype=F32, params=params, **scales)
    target.check(y, (x.astype(float) * of_x.repeat(128, 1)) @ (w.astype(float) * of_w.repeat(128, 1)).T, F32)


LAYOUTS = {"vectors": ALIGNED, "columns": Layout(column_major=True), "elements": AWKWARD["odd_pitch"]}


@cases("layout", LAYOUTS)
def test_each_way_of_copying(target, layout):
    check(target, 18, layout, PERSISTENT)


def test_a_part_of_k_may_start_inside_a_vector(target):
    check(target, 10, ALIGNED, gs.Params(kernel="split_k", swap=True, split=2, **SMALL))


@pytest.mark.parametrize("k_tile", [pytest.param(3, marks=pytest.mark.exhaustive), 17])
def test_one_table_has_a_product_of_scales_that_overflows(target, k_tile):
    target.simulate(multiprocessors=2)
    x, w = np.zeros((70, 2304), E4M3), np.zeros((32, 2304), E4M3)
    x[:, ::128] = w[:, ::128] = 2.0**-6
    of_x, of_w = np.ones((70, 18), F32), np.ones((1, 18), F32)
    of_x[69], of_x[:, k_tile], of_w[0, k_tile] = 0, 2.0**-60, 2.0**60
    of_x[69, k_tile] = 2.0**70
    scales = {"scale_a": target.input(of_x, ALIGNED), "scale_b": target.input(of_w)}
    y = gs.linear(target.input(x), target.input(w), out_dtype=F32, params=PERSISTENT, **scales)
    target.check(y, (of_x.astype(float) @ of_w.T.astype(float) * 2.0**-12).repeat(32, 1), F32)
