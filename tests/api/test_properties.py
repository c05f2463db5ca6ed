"""Seeded random shapes, strides, offsets and batch axes."""

import numpy as np
import pytest
from support.designs import PERSISTENT, SPLIT_K
from support.layouts import strided
from support.numbers import BF16, F16, F32, integers, product
from support.targets import on

import gemmsmith as gs

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

SIZES = st.sampled_from([8, 1, 2, 7, 16, 24, 33, 64, 65, 72, 0])


@st.composite
def layouts(draw, shape, negative):
    """The axes in any order, with gaps, steps and an offset. Often the copy engine can read the result."""
    tidy = draw(st.booleans())
    order = (
        list(reversed(range(len(shape)))) if draw(st.booleans()) else draw(st.permutations(range(len(shape))))
    )
    strides, stride = [0] * len(shape), 1 if tidy else draw(st.integers(1, 2))
    for axis in order:
        strides[axis] = -stride if negative and not tidy and draw(st.booleans()) else stride
        stride *= max(shape[axis], 1)
        stride += -stride % 8 if tidy else draw(st.integers(0, 4))
    return strided(*strides, offset=0 if tidy else draw(st.integers(0, 8)))


@st.composite
def shapes(draw):
    """Of a, b and c."""

    def broadcastable(shape):
        kept = shape[draw(st.integers(0, len(shape))) :]
        return tuple(draw(st.sampled_from([size, size, 1])) for size in kept)

    m, n, k, batch = draw(SIZES), draw(SIZES), draw(SIZES), draw(st.lists(st.integers(2, 3), max_size=3))
    a = (*broadcastable(batch), m, k) if draw(st.integers(0, 5)) < 5 else (k,)
    b = (*broadcastable(batch), k, n) if draw(st.integers(0, 5)) < 5 else (k,)
    return a, b, broadcastable((np.empty(a, bool) @ np.empty(b, bool)).shape)


@on("simulator", "numpy", "torch_gpu", "cupy_gpu")
@pytest.mark.parametrize("tier", ["first", pytest.param("second", marks=pytest.mark.exhaustive)])
def test_gemm_agrees_with_numpy(target, tier):
    # On a GPU nearly every example compiles a kernel, which leaves no time to shrink one.
    examples = 8 if target.on_gpu else {"first": 80, "second": 800}[tier]
    phases = [hypothesis.Phase.generate] if target.on_gpu else list(hypothesis.Phase)

    @hypothesis.seed(tier)
    @hypothesis.settings(max_examples=examples, phases=phases, derandomize=True, deadline=None)
    @hypothesis.given(
        shapes(),
        st.sampled_from([BF16, F16]),
        st.booleans(),
        st.sampled_from([None, PERSISTENT, SPLIT_K]),
        st.data(),
    )
    def check(all_shapes, dtype, wide, params, data):
        def layout(x):
            return data.draw(layouts(x.shape, target.has_negative_strides))

        a, b, c = (integers(shape, dtype, seed) for seed, shape in enumerate(all_shapes))
        expected = 2 * product(a, b) - c
        target.guarded.clear()
        out = target.output(expected.shape, F32 if wide else dtype, layout(expected))
        gs.gemm(*(target.input(x, layout(x)) for x in (a, b, c)), alpha=2, beta=-1, out=out, params=params)
        target.check(out, expected)

    check()
