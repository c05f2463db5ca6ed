"""Real-valued products, with every element bounded against float64."""

from dataclasses import replace

import numpy as np
import pytest
from support.designs import PERSISTENT, SPLIT_K
from support.numbers import BF16, F16, F32, assert_within_bound, normal, operands, product
from support.targets import cases, on, on_gpu

import gemmsmith as gs

types = cases(
    ("dtype", "out_dtype"),
    {"bf16": (BF16, BF16), "fp16": (F16, F16), "bf16_fp32": (BF16, F32), "fp16_fp32": (F16, F32)},
)


def check(target, a, b, out_dtype, params=None):
    result = gs.matmul(target.input(a), target.input(b), out_dtype=out_dtype, params=params)
    assert_within_bound(target.result(result), a, b)


@types
@cases("params", {"persistent": PERSISTENT, "split_k": replace(SPLIT_K, split=8)})
def test_normal_inputs(target, params, dtype, out_dtype):
    check(target, *operands(15, 56, 2000, dtype, normal), out_dtype, params)


@on("numpy", "torch_cpu")
@types
def test_normal_inputs_in_numpy(target, dtype, out_dtype):
    check(target, *operands(15, 56, 2000, dtype, normal), out_dtype)


@types
def test_inputs_of_one_sign_whose_errors_add_up(target, dtype, out_dtype):
    check(target, *map(np.abs, operands(15, 56, 2000, dtype, normal)), out_dtype, PERSISTENT)


def test_subnormal_inputs_and_results(target):
    a, b = operands(15, 56, 72, F32, normal)
    check(target, (a * 2.0**-18).astype(F16), b.astype(F16), F16, PERSISTENT)


@on_gpu
@pytest.mark.parametrize("shape", [(1024, 1536, 2048), (16, 4096, 4096), (1023, 1025, 1027)], ids=str)
def test_large_products_as_planned(target, shape):
    check(target, *operands(*shape, BF16, normal), BF16)


@types
@pytest.mark.parametrize("k", [128, 2000, 8192])
@cases(
    "spoil",
    {
        "zeros": lambda a, b: 0 * product(a, b),
        "one_nan": lambda a, b: np.where(np.arange(15 * 56).reshape(15, 56) == 99, np.nan, product(a, b)),
        "dropped_step": lambda a, b: product(a[:, 64:], b[64:]),
        "dropped_mma": lambda a, b: product(a[:, 16:], b[16:]),
    },
)
def test_the_bound_rejects_a_wrong_result(spoil, k, dtype, out_dtype):
    a, b = operands(15, 56, k, dtype, normal)
    assert_within_bound(product(a, b).astype(out_dtype), a, b)
    with pytest.raises(AssertionError, match="times the bound"):
        assert_within_bound(spoil(a, b).astype(out_dtype), a, b)
