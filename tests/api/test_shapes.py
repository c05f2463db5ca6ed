"""NumPy's rules of shape, and the sizes at which kernels tend to go wrong."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from support.designs import PERSISTENT, SPLIT_K, both_kernels
from support.layouts import DENSE, TRANSPOSES
from support.numbers import BF16, F16, F32, integers, operands, product
from support.targets import cases, everywhere, on, with_specialists_too

import gemmsmith as gs

SHAPES = {
    "matrices": ((5, 24), (24, 8)),
    "vector_matrix": ((24,), (24, 8)),
    "matrix_vector": ((5, 24), (24,)),
    "vectors": ((24,), (24,)),
    "batches": ((3, 5, 24), (3, 24, 8)),
    "batch_matrix": ((2, 3, 5, 24), (24, 8)),
    "matrix_batch": ((5, 24), (3, 24, 8)),
    "batch_vector": ((3, 5, 24), (24,)),
    "vector_batch": ((24,), (2, 3, 24, 8)),
    "broadcast": ((2, 1, 5, 24), (3, 24, 8)),
    "batch_of_one": ((1, 1, 5, 24), (1, 24, 8)),
    "outer": ((5, 1), (1, 8)),
}


@everywhere
@cases("shapes", SHAPES)
def test_numpys_rules(target, shapes):
    a, b = map(integers, shapes)
    target.check(gs.matmul(target.input(a, DENSE), target.input(b, DENSE)), product(a, b), BF16)
    target.check_product(a, b)


@on("simulator", "numpy", "torch_simulator", "torch_cpu", "torch_gpu", "cupy_gpu")
@cases("dtype", {"bf16": BF16, "fp16": F16})
@cases("layouts", TRANSPOSES)
def test_transposes(target, layouts, dtype):
    a, b = operands(40, 24, 72, dtype)
    target.check(gs.matmul(*map(target.input, (a, b), layouts)), product(a, b), dtype)


@everywhere
@pytest.mark.parametrize("size", [1, 4])
def test_smaller_than_a_tile(target, size):
    ones = target.input(np.ones((size, size), F16), DENSE)
    target.check(gs.matmul(ones, ones), np.full((size, size), size))


@both_kernels
def test_one_more_and_one_less_than_a_tile(target, params):
    tile = (params.block_n, params.block_m) if params.swap else (params.block_m, params.block_n)
    for m, n, k in itertools.product(*((size - 1, size, size + 1) for size in (*tile, 64))):
        target.check_product(np.ones((m, k), BF16), np.ones((k, n), BF16), params=params)


@with_specialists_too
@pytest.mark.parametrize("size", [8, 16, 32, 64, 128, 192, 256])
def test_sizes_around_every_tile_as_planned(target, size):
    for side in (size - 1, size + 1):
        target.check_product((side, side), (side, side))


@everywhere
@cases(
    "shapes",
    {
        "m": ((0, 8), (8, 8)),
        "n": ((8, 8), (8, 0)),
        "batch": ((0, 8, 8), (8, 8)),
        "inner_batch": ((2, 0, 8, 8), (1, 8, 8)),
        "all": ((0, 0), (0, 0)),
    },
)
def test_empty_result(target, shapes):
    a, b = map(integers, shapes)
    target.check(gs.matmul(target.input(a), target.input(b)), product(a, b), BF16)
    target.check_product(a, b)
    assert target.simulator is None or not target.simulator.launches


@everywhere
def test_empty_k_gives_what_the_epilogue_makes_of_zeros(target):
    target.check_product((2, 5, 0), (0, 7))
    target.check_product((0,), (0,))
    a, b, bias = map(target.input, (*operands(5, 7, 0), integers((7,))))
    result = gs.matmul(a, b, epilogue=lambda acc: (acc + 1) * bias)
    target.check(result, np.broadcast_to(integers((7,)), (5, 7)))


@cases("params", {"as_planned": None, "by_8": replace(SPLIT_K, split=8), "by_3": replace(SPLIT_K, split=3)})
@pytest.mark.parametrize(
    "k", [8200, *(pytest.param(k, marks=pytest.mark.exhaustive) for k in (65544, 100003))]
)
def test_split_k_remainder(target, k, params):
    a, b = target.input(np.ones((16, k), BF16), DENSE), target.input(np.ones((k, 16), BF16), DENSE)
    target.check(gs.matmul(a, b, out_dtype=F32, params=params), np.full((16, 16), k), F32)


@pytest.mark.parametrize("split", range(1, 9))
def test_split_k_epilogue(target, split):
    a, b, c = (target.input(np.ones(shape, BF16)) for shape in [(16, 1024), (1024, 16), (16, 16)])
    result = gs.gemm(a, b, c, alpha=2, beta=3, out_dtype=F32, params=replace(SPLIT_K, split=split))
    target.check(result, np.full((16, 16), 2051), F32)


@with_specialists_too
def test_a_long_thin_result(target):
    target.check_product((3000, 16), (16, 1), params=PERSISTENT)
    target.check_product((1, 16), (16, 3000))
