"""Searches in other types than 16-bit floats, and on the kernels that give each block one tile."""

import numpy as np
import pytest
from support.rigs import simulate

import gemmsmith as gs
from gemmsmith.tuning import samples


@pytest.mark.parametrize(
    ("dtype", "kernel", "keywords"),
    [
        ("uint8", "mma", {}),
        ("float32", "mma", {"precision": "tf32"}),
        ("float64", "mma", {}),
        ("int16", "portable", {}),
    ],
)
def test_later_calls_use_the_winner(card, dtype, kernel, keywords):
    a, b = np.ones((8, 32), dtype), np.ones((32, 16), dtype)
    keywords |= {"params": gs.Params(kernel=kernel, stages=2, group=1)}
    with simulate():
        result = gs.tune(a, b, budget=2, **keywords)
        assert [(x.status, x.params.kernel) for x in result.trials] == [("timed", kernel)] * 2
        assert "The tuner chose" in gs.explain(a, b, **keywords).reason


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_the_check_sees_the_last_bit(card, monkeypatch, dtype):
    exact = samples.exact

    def one_bit_off(problem):
        a, b, expected = exact(problem)
        bits = expected.view(np.int64)
        bits[np.flatnonzero((bits != -1) & (bits != 0))[0]] ^= 1
        return a, b, expected

    monkeypatch.setattr(samples, "exact", one_bit_off)
    a = np.ones((4, 4), dtype)
    with simulate(), pytest.warns(RuntimeWarning, match="in 1 elements"), pytest.raises(RuntimeError):
        gs.tune(a, a, budget=1)


def test_a_product_that_it_cannot_check_is_refused(card):
    with pytest.raises(TypeError, match="not of int8 into float16"):
        gs.tune((8, 8, 8), dtype="int8", out_dtype="float16")
