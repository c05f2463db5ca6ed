"""A grouped product is reduced in pieces of its columns or its rows, as a dense one is."""

import tracemalloc

import numpy as np
import pytest
from support.numbers import BF16, F32, integers
from support.targets import on

import gemmsmith as gs
from gemmsmith.autodiff import reductions as autodiff
from gemmsmith.lowering import reductions as lowering

SHAPES = pytest.mark.parametrize(("m", "n"), [(600, 8), (40, 520)])  # cut by rows, and by columns


def groups_of(m):
    """Return offsets with a negative one and a decreasing one, and each row's group. Rows past them get 5."""
    offsets = np.array([-(2**31), m // 2, m // 4, m - 20, m - 5], np.int32)
    return offsets, np.repeat([1, 3, 4, 5], [m // 2, m - 20 - m // 2, 15, 5])


@on("numpy", "simulator", "torch_gpu")
@SHAPES
@pytest.mark.parametrize("is_gathered", [False, True])
@pytest.mark.exhaustive
def test_pieces_keep_their_groups(target, monkeypatch, m, n, is_gathered):
    monkeypatch.setattr(lowering, "MOST_SCRATCH_BYTES", m * n * 5)
    x, experts, bias = integers((m, 16)), integers((5, 16, n), seed=1), integers((5, n), F32)
    (offsets, group), index = groups_of(m), np.arange(m)[::-1].copy() if is_gathered else np.arange(m)
    values = np.einsum("mk,mkn->mn", x[index].astype(F32), experts.astype(F32)[group % 5]) + bias[group % 5]
    values = (values + np.arange(m)[:, None] % 3) * (group < 5)[:, None]
    tokens = gs.gather(target.input(x), target.input(index)) if is_gathered else target.input(x)
    bias = target.input(bias)

    def epilogue(acc):
        value = acc + gs.per_group(bias) + gs.row() % 3
        return value.argmax(-1), value.float().sum(-2)

    found = gs.grouped_matmul(tokens, target.input(experts), target.input(offsets), epilogue=epilogue)
    target.check(found[0], values.argmax(-1))
    target.check(found[1], values.sum(-2))


@pytest.mark.parametrize(("m", "n"), [(2**15, 4096), (2**19, 256)])
@pytest.mark.exhaustive
def test_scratch_is_bounded(m, n):
    tokens, experts, offsets = np.empty((m, 16), BF16), np.empty((8, 16, n), BF16), np.zeros(8, np.int32)
    found = gs.explain(tokens, experts, offsets=offsets, epilogue=lambda x: x.argmax(-1), device="sm_90")
    assert found.scratch_bytes < 3 * lowering.MOST_SCRATCH_BYTES


def test_numpy_never_holds_the_product(monkeypatch):
    monkeypatch.setattr(lowering, "MOST_SCRATCH_BYTES", 2**18)
    tokens, experts = np.ones((4000, 2), F32), np.ones((2, 2, 256), F32)

    def run():
        return gs.grouped_matmul(tokens, experts, np.array([300, 3000]), epilogue=lambda x: x.sum(-1))

    assert run().tolist() == [512] * 3000 + [0] * 1000
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 256 * 4 // 2


@SHAPES
@pytest.mark.parametrize("is_gathered", [False, True])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.exhaustive
def test_both_modes_of_derivatives_work_in_pieces(monkeypatch, m, n, is_gathered):
    torch = pytest.importorskip("torch")
    from support.gradients import assert_follows, randoms

    monkeypatch.setattr(autodiff, "MOST_PIECE_BYTES", m * n * 5)
    offsets, group = map(torch.from_numpy, groups_of(m))
    index = torch.arange(m) // (1 + is_gathered)

    def ours(x, experts, bias):
        def epilogue(acc):
            return (acc + gs.per_group(bias)).logsumexp(-1), (acc * acc).sum(-2)

        return gs.grouped_matmul(
            gs.gather(x, index) if is_gathered else x, experts, offsets, epilogue=epilogue
        )

    def theirs(x, experts, bias):
        acc, is_inside = torch.einsum("mk,mkn->mn", x[index], experts[group % 5]), (group < 5)[:, None]
        return ((acc + bias[group % 5]) * is_inside).logsumexp(-1), (acc * acc * is_inside).sum(-2)

    given = randoms([(m, 4), (5, 4, n), (5, n)])
    for _ in range(2):  # the second replays the first's tape
        assert_follows(ours, theirs, given, 1e-12)
    tangents = tuple(x.detach().cos() for x in given)
    torch.testing.assert_close(*(torch.func.jvp(f, tuple(given), tangents) for f in (ours, theirs)))
