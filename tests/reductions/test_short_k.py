"""The kernel whose threads keep whole rows of A, and kernels that finish a reduction with no second pass."""

import numpy as np
import pytest
from support.numbers import BF16, F32, integers, operands, product
from support.reductions import KINDS, check_reduction
from support.targets import cases, on

import gemmsmith as gs

SHORT_K = gs.Params(kernel="short_k")


def steps(a, b, epilogue, **keywords):
    return gs.explain(a, b, epilogue=epilogue, device="sm_90", **keywords).steps


@cases(
    ("batch", "shape", "dtype", "axis", "params"),
    {
        "a thread for each row": ((), (530, 141, 3), F32, -1, {"lanes": 1}),
        "lanes": ((2,), (37, 300, 8), BF16, -1, {"lanes": 4, "block_m": 2}),
        "columns": ((), (21, 70, 6), np.float64, -2, {}),
        "in parts": ((), (3, 2100, 2), F32, -1, {}),
        "no K": ((), (5, 77, 0), F32, -1, {}),
    },
)
def test_every_reduction(target, batch, shape, dtype, axis, params):
    m, n, k = shape
    a, b = integers((*batch, m, k), dtype), integers((k, n), dtype, seed=1)
    bias, extra = integers((n,), F32) - 60, integers((m, n), F32, seed=2)  # the padding would win
    arrays = target.input(bias), target.input(extra)

    def epilogue(acc):
        x = gs.cast(acc + arrays[0] + arrays[1] + (gs.row() - gs.column()) % 3, "float32")
        return tuple(getattr(gs, kind)(x, axis) for kind in KINDS)

    found = gs.matmul(
        target.input(a), target.input(b), epilogue=epilogue, params=gs.Params(kernel="short_k", **params)
    )
    values = product(a, b) + bias + extra + (np.arange(m)[:, None] - np.arange(n)) % 3
    for kind, x in zip(KINDS, found, strict=True):
        check_reduction(target.result(x), kind, values, axis)


@pytest.mark.parametrize("lanes", [1, 16])
def test_nan_infinities_and_ties_follow_numpy(target, lanes):
    a, b = operands(10, 99, 2, F32)
    a[:8], extra = 0, np.zeros((10, 99), F32)
    extra[1], extra[2], extra[3, ::2] = np.inf, -np.inf, -0.0
    extra[4, [31, 32, 98]], extra[5, 98], extra[6, :70], extra[7, 25::7] = np.nan, np.nan, np.inf, -1
    on_device, kinds = target.input(extra), ("argmin", "argmax", "max", "logsumexp")
    found = gs.matmul(
        target.input(a),
        target.input(b),
        epilogue=lambda acc: tuple(getattr(gs, kind)(on_device - acc, -1) for kind in kinds),
        params=gs.Params(kernel="short_k", lanes=lanes),
    )
    for kind, x in zip(kinds, found, strict=True):
        check_reduction(target.result(x), kind, extra - product(a, b), -1)


@cases(
    "params",
    {
        "persistent": gs.Params(kernel="persistent", block_m=64, block_n=32),
        "ping_pong": gs.Params(kernel="ping_pong", block_m=128, block_n=32),
        "mma": gs.Params(kernel="mma", block_m=64, block_n=128, split=1, swap=False),
        "portable": gs.Params(kernel="portable", block_m=64, block_n=64, split=1),
        "short_k": SHORT_K,
    },
)
def test_a_warp_that_holds_whole_rows_finishes_them(target, params):
    a, b = operands(150, 8, 16)

    def epilogue(acc):
        return tuple(getattr(gs, kind)((acc - 60).float(), -1) for kind in ("argmax", "mean", "logsumexp"))

    assert len(steps(a, b, epilogue, params=params)) == 1
    found = gs.matmul(target.input(a), target.input(b), epilogue=epilogue, params=params)
    for kind, x in zip(("argmax", "mean", "logsumexp"), found, strict=True):
        check_reduction(target.result(x), kind, product(a, b) - 60, -1)


@on("default_simulator", "torch_gpu")
def test_an_out_may_be_one_of_the_arrays(target):
    a, b = operands(700, 16, 2, F32)
    before = integers((700,), F32)
    out = target.updated(before)
    gs.matmul(target.input(a), target.input(b), epilogue=lambda acc: (acc + out[:16]).max(-1), out=out)
    target.check(out, (product(a, b) + before[:16]).max(-1))


@pytest.mark.parametrize(("shape", "dtype"), [((10**6, 100, 3), F32), ((10_007, 333, 40), BF16)], ids=str)
def test_a_nearest_centre_of_few_dimensions_is_one_launch(shape, dtype):
    m, n, k = shape
    a, b = np.empty((m, k), dtype), np.empty((n, k), dtype).T
    found = gs.explain(a, b, epilogue=lambda acc: acc.argmin(-1), device="sm_90")
    assert (len(found.steps), found.scratch_bytes) == (1, 0)


@pytest.mark.parametrize("axis", [-1, -2])
def test_ragged_rows_are_multicast(target, axis):
    def nearest(acc):
        return acc.argmin(axis)

    large = [np.empty((size, 40), BF16) for size in (10_007, 333)[:: 1 if axis == -1 else -1]]
    params = gs.explain(large[0], large[1].T, epilogue=nearest, device="sm_90").params
    assert params.cluster_m > 1
    x, w = integers((150, 40)), integers((141, 40), seed=1)
    found = gs.linear(target.input(x), target.input(w), epilogue=nearest, params=params)
    check_reduction(target.result(found), "argmin", product(x, w.T), axis)


def test_refusals():
    a, b = operands(8, 8, 65, F32)
    for message, k, epilogue in [
        ("all reduced, along one axis", 4, None),
        ("all reduced, along one axis", 4, lambda acc: (acc.sum(0), acc.sum(1))),
        ("a K of up to 64, not 65", 65, lambda acc: acc.sum(1)),
    ]:
        with pytest.raises(ValueError, match=message):
            steps(a[:, :k], b[:k], epilogue, params=SHORT_K)
