"""A user's operator for tensor cores."""

import numpy as np
import pytest
from support.compiling import complaints
from support.layouts import COLUMNS
from support.numbers import BF16, F16, F32, integers, normal, operands, product
from support.targets import cases, on

import gemmsmith as gs

F64 = np.dtype(np.float64)
TYPES = {
    "bfloat16": (BF16, {}),
    "float16": (F16, {}),
    "tf32": (F32, {"precision": "tf32"}),
    "float64": (F64, {}),
    "wide_sums": (F32, {"acc_dtype": F64}),
}


def shared_coordinates(a, b, mma):
    has_a, has_b = a == a, b == b
    a, b = gs.where(has_a, a, 0), gs.where(has_b, b, 0)
    return mma(a * a, has_b) + mma(has_a, b * b) - mma(2 * a, b), mma(has_a, has_b)


DISTANCES = gs.MmaOperator(shared_coordinates)


def with_gaps(m, n, k, dtype):
    """Operands with missing values, the squared distances over the others, and how many those are."""
    a, b = operands(m, n, k, dtype)
    for x in (a, b):
        x[integers(x.shape, F32, seed=8) == 2] = np.nan
    terms = (a.astype(F32)[:, :, None] - b.astype(F32)) ** 2
    return a, b, np.nansum(terms, axis=1), np.isfinite(terms).sum(axis=1)


@on("simulator", "numpy", "torch_gpu")
@cases(("dtype", "keywords"), TYPES)
def test_distances_with_missing_values(target, dtype, keywords):
    a, b, squares, counts = with_gaps(40, 72, 139, dtype)
    found = gs.matmul(
        target.input(a), target.input(b, COLUMNS), operator=DISTANCES, out_dtype=F32, **keywords
    )
    target.check(found[0], squares)
    target.check(found[1], counts)
    assert not target.simulator or any(x.name.startswith("mma") for x in target.simulator.launches)


@cases(
    "params",
    {
        "swapped": gs.Params(kernel="mma", swap=True, block_m=64, block_n=64, split=1),
        "split": gs.Params(kernel="mma", swap=False, block_m=128, block_n=64, split=3),
        "small": gs.Params(kernel="mma", block_m=32, block_n=64, split=1),
        "portable": gs.Params(kernel="portable", swap=True, block_m=32, block_n=64, split=2),
    },
)
def test_with_transforms_numbers_and_an_epilogue(target, params):
    (a, b), bias, shift = operands(37, 40, 333), integers((40,)), 3.0
    given = target.input(bias)
    found = gs.matmul(
        target.input(a, COLUMNS),
        target.input(b),
        operator=gs.MmaOperator(lambda x, y, mma: (mma(x + shift, gs.relu(y) + 1), mma(x, 1), mma(1, y))),
        transform_a=lambda x: 1 - x,
        epilogue=lambda both, rows, columns: both + 2 * rows - columns + given,
        out_dtype=F32,
        params=params,
    )
    a, b = 1 - a.astype(F32), b.astype(F32)
    both = product(a + shift, np.maximum(b, 0) + 1)
    target.check(found, both + 2 * a.sum(axis=1, keepdims=True) - b.sum(axis=0) + bias)


def test_the_largest_tile_with_whole_k_tiles(target):
    a, b, squares, counts = with_gaps(128, 128, 256, F16)
    params = gs.Params(block_m=128, block_n=128, split=1)
    found = gs.matmul(target.input(a), target.input(b), operator=DISTANCES, out_dtype=F32, params=params)
    target.check(found[0], squares)
    target.check(found[1], counts)


@on("simulator", "numpy", "torch_gpu")
@pytest.mark.parametrize("kernel", ["mma", "portable"])
def test_factors_are_rounded_to_the_operands_type(target, kernel):
    a, identity = normal((16, 16)), np.eye(16, dtype=BF16)
    operator = gs.MmaOperator(lambda x, y, mma: mma(x * x, y))
    given = target.input(a), target.input(identity)
    found = gs.matmul(*given, operator=operator, out_dtype=F32, params=gs.Params(kernel=kernel))
    target.check(found, (a.astype(F32) ** 2).astype(BF16))


@pytest.mark.parametrize("architecture", ["sm_80", "gfx942"])
def test_on_other_gpus(architecture):
    a, b, squares, counts = with_gaps(5, 24, 19, F16)
    with gs.simulate(architecture):
        found = gs.matmul(a, b, operator=DISTANCES, epilogue=lambda x, y: x - y, out_dtype=F32)
    np.testing.assert_array_equal(found, squares - counts)


def test_under_jax_jit():
    jax = pytest.importorskip("jax")
    a, b, *expected = with_gaps(5, 8, 19, F32)
    with jax.default_device(jax.devices("cpu")[0]):
        found = jax.jit(lambda x, y: gs.matmul(x, y, operator=DISTANCES))(a, b)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.exhaustive
@cases(("dtype", "keywords"), TYPES)
@pytest.mark.parametrize("shape", [(2048, 2048), (2040, 2048), (2040, 2040)])
def test_the_example_does_not_spill(dtype, keywords, shape):
    a = np.empty(shape, dtype)
    assert not complaints(gs.explain(a, a.T, operator=DISTANCES, device="sm_90", **keywords).source)


@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [
        (lambda a, b, mma: a * b, F16, "returns `mma"),
        (lambda a, b, mma: 2 * mma(a, b), F16, "other arithmetic"),
        (lambda a, b, mma: mma(b, a), F16, "x can depend only on a"),
        (lambda a, b, mma: mma(a + gs.row(), b), F16, "can't use an array"),
        (lambda a, b, mma: (mma(a, b),) * 5, F16, "5 accumulators and 5 MMAs"),
        (lambda a, b, mma: mma(a, b), np.int8, "real floats, not int8"),
    ],
)
def test_mistakes(function, dtype, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gs.matmul(*operands(4, 4, 4, dtype), operator=gs.MmaOperator(function))
