import statistics
from dataclasses import replace

import pytest

from gemmsmith.backends.device import H200, MODELS
from gemmsmith.bench.floor import floor_us, peaks_of
from gemmsmith.bench.fresh import fresh_shapes
from gemmsmith.bench.shapes import Shape


def test_fresh_shapes_follow_from_the_seed_and_are_log_uniform():
    assert fresh_shapes(1) == fresh_shapes(1) != fresh_shapes(2)
    assert len(set(fresh_shapes(1))) == 100
    shapes = [x for seed in range(20) for x in fresh_shapes(seed)]
    assert all(1 <= x.m <= 16384 for x in shapes)
    assert {x.size[-2:] for x in fresh_shapes(1)} == {"NN", "NT", "TN", "TT"}
    sides = [side for x in shapes for side in (x.n, x.k)]
    assert all(64 <= side <= 32768 and side % 64 == 0 for side in sides)
    assert statistics.median(x.m for x in shapes) == pytest.approx(128, rel=0.25)
    assert statistics.median(sides) == pytest.approx(1448, rel=0.15)


@pytest.mark.parametrize(
    ("m", "n", "k", "us"),
    [(4096, 4096, 4096, 2 * 4096**3 / 830e6), (1, 4096, 4096, 2 * 4098 * 4096 / 4.4e6), (64, 64, 64, 2)],
)
def test_the_floor_is_the_largest_of_three(m, n, k, us):
    assert floor_us(Shape(m=m, n=n, k=k), peaks_of(H200)) == pytest.approx(us)


def test_only_cards_with_known_arithmetic_have_a_floor():
    h100 = replace(H200, name="NVIDIA H100 80GB HBM3", memory_bytes_per_s=3.352e12)
    assert peaks_of(h100) == {"tflops": 830, "gb_per_s": 3100}
    assert peaks_of(replace(H200, memory_bytes_per_s=4.814e12)) == peaks_of(H200)
    for other in (MODELS["sm_80"], replace(h100, multiprocessors=114), replace(H200, name="NVIDIA H20")):
        assert floor_us(Shape(m=1, n=1, k=1), peaks_of(other)) is None
