"""The array that needs no framework."""

import numpy as np
import pytest
from support.numbers import (
    BF16,
    F16,
    F32,
    assert_equal,
    assert_same_bits,
    integers,
    normal,
    operands,
    product,
)
from support.targets import cases

import gemmsmith as gs

pytest.importorskip("cuda.bindings.driver")

from gemmsmith.arrays.device_array import DeviceArray

pytestmark = pytest.mark.gpu


@cases(
    "values",
    {
        "bf16": normal((5, 7), BF16),
        "vector": normal((9,), F16),
        "batch": normal((2, 3, 4), F32),
        "column_major": normal((5, 7), F32).T,
        "steps": normal((6, 8), F16)[::-2, ::3],
        "scalar": np.array(3, F32),
        "empty": np.empty((0, 4), F16),
    },
)
def test_a_round_trip_keeps_every_bit(values):
    x = DeviceArray.from_host(values)
    assert x.shape == values.shape
    assert_same_bits(x.to_host(), values)
    assert_same_bits(x.T.to_host(), values.T)


@pytest.mark.parametrize("shape", [(40, 24, 72), (37, 43, 75)], ids=["aligned", "packed"])
def test_products(shape):
    (a, b), bias = operands(*shape), integers(shape[1:2])
    x, weight, y = map(DeviceArray.from_host, (a, b.T, bias))
    result = gs.linear(x, weight, y, out_dtype=F32)
    assert isinstance(result, DeviceArray)
    assert_equal(result.to_host(), product(a, b) + bias)


def test_an_array_can_be_dropped_while_a_kernel_reads_it():
    values = integers((256, 256))
    x, shift = map(DeviceArray.from_host, (values, np.roll(np.identity(256, BF16), 1, axis=1)))
    for _ in range(50):
        x = gs.matmul(x, shift)
    assert_equal(x.to_host(), np.roll(values, 50, axis=1))
