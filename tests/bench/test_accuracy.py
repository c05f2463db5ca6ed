import numpy as np
import pytest

from gemmsmith.bench.accuracy import check_product, tensor_core_slack
from gemmsmith.bench.dtypes import DTYPES


def operands(dtype, batch=3, m=21, n=17, k=512):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(DTYPES[dtype]) for shape in ((batch, m, k), (batch, k, n))]


def product(a, b):
    with np.errstate(all="ignore"):
        return (a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype)


def check(a, b, result, **options):
    return check_product(
        a, b, result, out_dtype=result.dtype, slack=tensor_core_slack(a.shape[-1]), **options
    )


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_passes_a_right_product_and_rejects_zeros_nan_and_a_dropped_step(dtype):
    a, b = operands(dtype)
    right = product(a, b)
    assert check(a, b, right).wrong == 0
    for wrong in (np.zeros_like(right), np.full_like(right, np.nan), product(a[..., 16:], b[:, 16:])):
        assert check(a, b, wrong).wrong > 0.9 * right.size


@pytest.mark.parametrize("block_elements", [64, 1000, 30_000, 2**22])
def test_every_element_is_checked_once_however_the_work_is_cut(block_elements):
    a, b = operands("bf16", k=40)
    right = product(a, b)
    assert check(a, b, right, block_elements=block_elements).wrong == 0
    zeros = check(a, b, np.zeros_like(right), block_elements=block_elements)
    assert (zeros.checked, zeros.wrong, zeros.relative_error) == (right.size, right.size, pytest.approx(1))


@pytest.mark.parametrize(("got", "wrong"), [(3072, 0), (3074, 0), (3070, 1), (3076, 1)])
def test_the_rounding_allowed_is_half_an_ulp(got, wrong):
    a, b = np.float16([[[3072, 1]]]), np.float16([[[1], [1]]])  # 3073, between two fp16 numbers
    assert check(a, b, np.float16([[[got]]])).wrong == wrong


@pytest.mark.parametrize(
    ("value", "right"),
    [(np.nan, np.nan), (np.inf, np.inf), (-np.inf, -np.inf), (60_000, np.inf), (32_752, 65_504), (0, 0)],
)
def test_nan_and_infinity_must_be_where_the_reference_has_them(value, right):
    a, b = np.float16([[[value]]]), np.float16([[[2]]])
    for got in (np.nan, np.inf, -np.inf, 65_504, 0):
        assert check(a, b, np.float16([[[got]]])).wrong == (not np.array_equal(got, right, equal_nan=True))
