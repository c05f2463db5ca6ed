"""max_sms: no launch has more blocks, and the result is the same."""

import numpy as np
import pytest
from support.compiling import complaints
from support.numbers import BF16, F32, integers, operands, product
from support.products import PRODUCTS, tokens
from support.targets import Target, on_gpu

import gemmsmith as gs
from gemmsmith.backends.device import H200
from gemmsmith.core.params import Params


def check_limit(target, name, m, n, k, most):
    dtype, make = PRODUCTS[name]
    multiply, x = make(target.input, n, k), tokens(m, k, dtype)
    launches = target.simulator.launches if target.simulator else []
    launches.clear()
    got = target.read(multiply(target.input(x), np.arange(m), max_sms=most))
    assert all(launch.blocks <= most for launch in launches)
    assert launches or target.on_gpu
    return got, x


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["split", "complex", "fused", "4_bits", "sparse", "sparse_fp32", "grouped"])
def test_every_kind_keeps_to_it(name):
    with Target().simulate() as target:
        got, x = check_limit(target, name, 70, 192, 64, 1)
    expected = PRODUCTS[name][1](np.asarray, 192, 64)(x, np.arange(70))
    assert np.abs(got - expected).max() < 1e-3 * np.abs(expected).max()


@on_gpu
@pytest.mark.parametrize("name", ["split", "complex", "4_bits", "sparse", "grouped"])
def test_every_kind_on_the_gpu(target, name):
    got, x = check_limit(target, name, 700, 1024, 512, 21)
    expected = target.read(PRODUCTS[name][1](target.input, 1024, 512)(target.input(x), np.arange(700)))
    assert np.abs(got - expected).max() < 1e-3 * np.abs(expected).max()


@pytest.mark.parametrize(("m", "dtype", "kernel"), [(3, BF16, None), (40, BF16, "mma"), (40, F32, None)])
def test_blocks_take_turns(target, m, dtype, kernel):
    a, b = operands(m, 392, 43, dtype)  # an odd K needs copies too
    out = target.output((m, 392), dtype)
    gs.matmul(target.input(a), target.input(b), out=out, max_sms=2, params=Params(kernel=kernel))
    target.check(out, product(a, b))
    if target.simulator:
        assert max(x.blocks for x in target.simulator.launches) == 2


@pytest.mark.parametrize(("m", "most"), [(1, 100), (4096, 7), (4096, 116)])
def test_it_plans_for_that_many(m, most):
    x, w = np.empty((m, 4096), BF16), np.empty((28672, 4096), BF16)
    (step,) = gs.explain(x, w.T, device=H200, max_sms=most).steps
    assert most / 2 < int(step.split("(")[1].split()[0]) <= most


def test_more_than_the_gpu_has_is_no_limit():
    x = integers((64, 64))
    assert gs.explain(x, x, device=H200, max_sms=1000) == gs.explain(x, x, device=H200)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("m", "dtype", "kernel"), [(1, BF16, None), (4096, BF16, "mma"), (4096, F32, None)])
def test_its_kernels_spill_nothing(m, dtype, kernel):
    x, w = np.empty((m, 4096), dtype), np.empty((28672, 4096), dtype)
    assert not complaints(gs.explain(x, w.T, device=H200, max_sms=100, params=Params(kernel=kernel)).source)


def test_bad_values():
    x = integers((256, 64))
    for value, error in (0, ValueError), (-3, ValueError), (2.0, TypeError), (True, TypeError):
        with pytest.raises(error, match="max_sms must be"):
            gs.matmul(x, x.T, max_sms=value)
    with pytest.raises(ValueError, match="needs more blocks than max_sms=1"):
        gs.explain(x, x.T, device=H200, max_sms=1, params=Params(kernel="split_k"))
