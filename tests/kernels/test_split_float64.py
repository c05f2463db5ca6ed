"""precision="split" for float64: exactness, the error bound, the check that guards it, and the planning."""

from fractions import Fraction

import numpy as np
import pytest
from support.layouts import COLUMNS, ROWS
from support.numbers import assert_equal
from support.targets import cases

import gemmsmith as gs
from gemmsmith.lowering import halving
from gemmsmith.planner import moduli

F64 = np.dtype(np.float64)
HOPPER = gs.Params(kernel="persistent", block_m=64, block_n=64, cluster_m=1)
MMA = gs.Params(kernel="mma", block_m=64, block_n=64)
K = 520


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def whole(*shape, most=2**20):
    return np.random.default_rng(shape).integers(-most, most, shape).astype(F64)


def multiply(target, a, b, params=HOPPER, layouts=(ROWS, COLUMNS), **keywords):
    operands = map(target.input, (a, b), layouts)
    return target.result(gs.matmul(*operands, precision="split", params=params, **keywords))


def errors(got, a, b):
    """Return each element's error as a share of the bound of docs/types.md, by exact arithmetic."""
    exact = np.frompyfunc(Fraction, 1, 1)
    allowed = (
        (a.shape[-1] + 8) * 2.0**-53 * (abs(a) @ abs(b)) + np.spacing(abs(got)) / 2 + 2.0**-1074 * a.shape[-1]
    )
    return abs(exact(got) - exact(a) @ exact(b)).astype(F64) / allowed


def with_witness(target, a, b):
    """Return the product, and whether residues made it. They round a small element, and float64 doesn't."""
    a, b = np.vstack([a, np.ones(len(b))]), np.hstack([b, np.resize([1.0, -1.0], (len(b), 1))])
    a[-1, -2:] = 0, 2.0**-60
    got = multiply(target, a, b)
    return got[:-1, :-1], got[-1, -1] == 0


@cases(("params", "layouts"), {"hopper": (HOPPER, (ROWS, ROWS)), "mma": (MMA, (COLUMNS, COLUMNS))})
def test_integers_are_multiplied_exactly(target, params, layouts):
    a, b = whole(2, 35, K + 3), whole(K + 3, 21)
    assert_equal(multiply(target, a, b, params, layouts), a @ b)


@pytest.mark.parametrize(("m", "n", "k"), [(3, 5, 1), (1, 1, K + 1)])
@pytest.mark.exhaustive
def test_a_side_may_be_one(target, m, n, k):
    a, b = whole(m, k), whole(k, n)
    assert_equal(multiply(target, a, b), a @ b)


def _cancelling(a, b):
    return np.hstack([a[:, : K // 2]] * 2), np.vstack([b[: K // 2], -b[: K // 2] * (1 + 2.0**-40)])


def _with(x, index, value):
    x = x.copy()
    x[index] = value
    return x


STEPS = np.ldexp(1.0, np.arange(K) % 7 * 20)
# Each changes two normal operands, and says whether the residues can then keep the bound.
INPUTS = {
    "normal": (lambda a, b: (a, b), True),
    "at the limit of the range": (lambda a, b: (np.full_like(a, -1.4), np.full_like(b, 1.4)), True),
    "rows of all sizes": (lambda a, b: (a * [[1e-100], [1], [1e100]], b * [1e90, 1e-90, 3, 1]), True),
    "zeros": (lambda a, b: (_with(a, 1, 0), _with(b, (..., 2), 0)), True),
    "cancelling": (_cancelling, True),
    "subnormals beside normals": (lambda a, b: (_with(a, (0, 5), 5e-324), b), True),
    "badly scaled along K": (lambda a, b: (a * STEPS, b / STEPS[:, None]), False),
    "one outlier": (lambda a, b: (_with(a, (2, 7), 1e9), _with(b, 7, 0)), False),
    "a subnormal row": (lambda a, b: (a * [[1e-310], [1], [1]], b), False),
    "a huge column": (lambda a, b: (a * 1e-100, b * [1, 1, 1, 1e300]), False),
}


@cases(("change", "is_safe"), INPUTS)
def test_every_element_keeps_its_bound(target, change, is_safe):
    a, b = change(normal(3, K), normal(K, 4))
    got, by_residues = with_witness(target, a, b)
    assert errors(got, a, b).max() <= 1
    assert by_residues == is_safe


@pytest.mark.parametrize("name", ["normal", "badly scaled along K", "one outlier"])
def test_a_sample_is_checked_first(target, monkeypatch, name):
    """The sample has the first and the last row, so it misses the outlier, which the whole check finds."""
    monkeypatch.setattr(moduli, "_SAMPLED_ROWS", 2)
    change, is_safe = INPUTS[name]
    a, b = change(normal(4, K), normal(K, 6))
    steps = gs.explain(a, b, precision="split", params=HOPPER, device="sm_90").steps
    assert any("for a sample" in x for x in steps)
    got, by_residues = with_witness(target, a, b)
    assert errors(got, a, b).max() <= 1
    assert by_residues == is_safe


@pytest.mark.exhaustive
@pytest.mark.parametrize("spread", [1, 1.5, 2, 3, 5])
def test_the_bound_holds_on_both_sides_of_the_check(target, spread):
    a, b = (normal(*shape) * np.exp(spread * normal(*shape, seed=1)) for shape in ((4, K), (K, 4)))
    assert errors(multiply(target, a, b), a, b).max() <= 1


def test_the_bound_rejects_a_dropped_term():
    a, b = normal(2, K), normal(K, 2)
    assert errors(a[:, 1:] @ b[1:], a, b).min() > 1


def test_nan_and_infinities_go_where_float64_puts_them(target):
    a, b = _with(whole(3, K), (0, 9), np.inf), _with(whole(K, 4), (500, 3), np.nan)
    with np.errstate(invalid="ignore"):
        assert_equal(multiply(target, a, b), a @ b)


@pytest.mark.exhaustive
def test_complex_numbers_and_an_epilogue_in_place(target):
    a, b, c = (whole(*shape) + 1j * whole(*shape)[::-1] for shape in ((9, K // 2), (K // 2, 12), (9, 12)))
    assert_equal(multiply(target, a, b), a @ b)
    a, b, c = a.real.copy(), b.real.copy(), c.real.copy()
    out, bs = target.updated(c, COLUMNS), (target.input(b), target.input(b[::-1].copy()))
    gs.matmul(
        target.input(a), bs, epilogue=lambda x, y: x - y + out, out=out, precision="split", params=HOPPER
    )
    target.check(out, a @ b - a @ b[::-1] + c)


@pytest.mark.exhaustive
def test_pieces_stay_right_when_out_overlaps_an_operand(target, monkeypatch):
    a, b = whole(300, 16, most=8), whole(16, 16, most=8)
    memory = target.updated(np.vstack([a, a[:16]]))
    keywords = {
        "out": memory[16:],
        "epilogue": lambda acc: acc + gs.row(),
        "precision": "split",
        "params": HOPPER,
    }
    monkeypatch.setattr(halving, "MOST_RESIDUE_BYTES", 140_000)
    assert (
        sum("from_residues" in x for x in gs.explain(a, b, device="sm_90", **keywords | {"out": None}).steps)
        == 2
    )
    gs.matmul(memory[:300], target.input(b), **keywords)
    target.check(memory[16:], a @ b + np.arange(300)[:, None])


def plan(m, n, k, dtype=F64, device="sm_90"):
    a, b = (
        np.lib.stride_tricks.as_strided(np.empty(1, dtype), (x, k), (k * dtype.itemsize, dtype.itemsize))
        for x in (m, n)
    )
    found = gs.explain(a, b.T, precision="split", device=device)
    return sum("from_residues" in x for x in found.steps), found.scratch_bytes


@pytest.mark.exhaustive
def test_residues_are_chosen_only_where_they_win_and_their_scratch_is_bounded():
    assert plan(8192, 8192, 8192)[0] == plan(512, 512, 512, device="sm_89")[0] == 1
    for shape in (16, 8192, 8192), (8192, 8192, 32), (256, 256, 256), (2048, 2048, 10**5):
        assert plan(*shape)[0] == 0
    assert plan(4096, 4096, 4096, device="gfx942")[0] == 0
    pieces, scratch_bytes = plan(40000, 30000, 20000)
    assert pieces > 1
    assert scratch_bytes < 2 * halving.MOST_RESIDUE_BYTES


@pytest.mark.exhaustive
def test_a_complex_product_is_copied_only_for_residues_and_its_pieces_share_the_copies():
    dtype = np.dtype(np.complex128)
    for shape in (1024, 1024, 1024), (256, 8192, 8192), (4096, 4096, 10**5):
        assert plan(*shape, dtype) == (0, 0)
    assert plan(4096, 4096, 4096, dtype, "gfx942") == (0, 0)
    assert plan(4096, 4096, 4096, dtype)[0] == 1
    assert plan(30000, 30000, 8192, dtype)[1] < 2 * halving.MOST_RESIDUE_BYTES
