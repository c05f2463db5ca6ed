"""Tiles of the split_k kernel that use fewer rows than their MMAs have."""

from dataclasses import replace

import numpy as np
import pytest
from support.codebooks import coded
from support.designs import SPLIT_K, programs
from support.layouts import COLUMNS, ROWS
from support.numbers import BF16, F32, integers, operands, product

import gemmsmith as gs
from gemmsmith.backends.device import H200

TRIMMED = replace(SPLIT_K, block_m=40)


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("layout", [ROWS, COLUMNS], ids=["rows", "columns"])
def test_each_element_is_updated_once(target, swap, layout):
    (a, b), c = operands(90, 83, 136), integers((90, 83), F32)
    x, y, out = target.input(a), target.input(b, COLUMNS), target.updated(c, layout)
    params = replace(TRIMMED, swap=swap, block_n=48)
    gs.matmul(x, y, out=out, params=params, epilogue=lambda acc: acc + 2 * out + gs.row() - 3 * gs.column())
    target.check(out, product(a, b) + 2 * c + np.arange(90)[:, None] - 3 * np.arange(83))


def test_a_transform_of_the_trimmed_operand(target):
    (a, b), values = operands(5, 100, 136), integers((1, 100))
    offsets, params = target.input(values), replace(TRIMMED, pack=False)
    result = gs.matmul(
        target.input(a), target.input(b, COLUMNS), transform_b=lambda x: x + offsets, params=params
    )
    target.check(result, product(a, b + values))


def test_a_codebook(target):
    (q, (table, scales)), x = coded(target, (100, 256), 8, 64), integers((5, 256))
    result = gs.linear(target.input(x), q, params=replace(TRIMMED, pack=False))
    target.check(result, product(x, (table * scales).T))


def test_only_the_used_rows_are_fetched_by_one_kernel_for_all_heights():
    a, b = np.ones((16, 128), BF16), np.ones((120, 128), BF16).T
    with gs.simulate("sm_90") as simulator:
        gs.matmul(a, b, params=TRIMMED)
    assert simulator.launches[-1].tma_bytes == b.nbytes + 3 * a.nbytes
    assert programs(a, b, params=TRIMMED) == programs(a, b, params=SPLIT_K)


@pytest.mark.parametrize("m", [1, 16, 32])
@pytest.mark.parametrize("n", [11008, 13824, 18944, 22016])
def test_large_weights_are_shared_evenly(m, n):
    x, weight = np.empty((m, 5120), BF16), np.empty((n, 5120), BF16)
    p = gs.explain(x, weight.T, device=H200).params
    blocks = -(-n // (p.block_m if p.swap else p.block_n)) * p.split
    assert -blocks % H200.multiprocessors <= 0.1 * blocks or blocks <= H200.multiprocessors // 2
