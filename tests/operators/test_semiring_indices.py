"""`return_indices=True` gives the first k that wins, as NumPy's argmin and argmax do."""

import operator

import numpy as np
import pytest
from support.layouts import COLUMNS, TRANSPOSES
from support.numbers import BF16, F32, integers, operands
from support.targets import cases, on

import gemmsmith as gs
from gemmsmith.kernels.simt import semirings

anywhere = on("simulator", "numpy", "torch_gpu")
SMALL = gs.Params(block_m=32, split=1)


def check(target, results, a, b, add=np.minimum, multiply=np.add, dtype=None):
    with np.errstate(invalid="ignore"):
        terms = multiply(a[..., None], b[..., None, :, :])
        target.check(results[0], add.reduce(terms, -2), dtype)
    target.check(results[1], terms.argmax(-2) if add is np.maximum else terms.argmin(-2), np.int64)


@anywhere
@cases(
    ("semiring", "add", "multiply", "dtype", "params"),
    {
        "max_plus": (gs.MAX_PLUS, np.maximum, np.add, F32, gs.Params(block_m=64, split=1, swap=False)),
        "min_plus": (gs.MIN_PLUS, np.minimum, np.add, BF16, gs.Params(block_m=32, split=3)),
        "max_min": (gs.MAX_MIN, np.maximum, np.minimum, np.float64, SMALL),
    },
)
def test_ties_infinities_and_nan(target, semiring, add, multiply, dtype, params):
    a, b = operands(35, 20, 53, dtype)
    a[1], a[2, [36, 50]], a[3], b[3, 4], b[:, 5], b[40:, 6] = -np.inf, np.nan, np.inf, np.inf, -np.inf, np.nan
    a[4], a[4, 30], a[5], a[5, 30], b[:, 7] = 0.0, -0.0, -0.0, 0.0, -0.0
    a[6, 52], a[7, 52] = 50, -50
    results = gs.matmul(
        target.input(a), target.input(b), operator=semiring, return_indices=True, params=params
    )
    wide = np.promote_types(dtype, F32)
    check(target, results, a.astype(wide), b.astype(wide), add, multiply, dtype)


@on("simulator", "torch_gpu")
@pytest.mark.parametrize("group", [8, 16])
def test_the_larger_groups_of_a_long_k(target, monkeypatch, group):
    monkeypatch.setattr(semirings, "terms_in_group", lambda span: group)
    a, b = operands(9, 20, 37 + group, F32)
    a[1, 30], a[2], a[3, -1] = np.nan, np.inf, -50
    inputs = target.input(a), target.input(b)
    check(target, gs.matmul(*inputs, operator=gs.MIN_PLUS, return_indices=True, params=SMALL), a, b)


@anywhere
def test_narrow_integers_saturate_and_count_past_their_range(target):
    a, b = np.full((3, 300), 100, np.int8), np.full((300, 2), 100, np.int8)
    a[0, 299], a[1, 200], b[200, 1] = 5, -100, 127
    inputs = target.input(a), target.input(b)
    cost, via = gs.matmul(*inputs, operator=gs.MIN_PLUS, return_indices=True, params=SMALL)
    target.check(cost, np.array([[105, 105], [0, 127], [127, 127]]), np.int8)
    target.check(via, np.array([[299, 299], [200, 0], [0, 0]]))


@anywhere
def test_a_users_semiring_swapped_in_batches(target):
    a, b, weight = integers((2, 5, 19), F32), integers((2, 19, 6), F32, seed=1), 3.0
    semiring = gs.Semiring(np.maximum, lambda x, y: x - weight * y, -np.inf)
    params = gs.Params(block_m=32, swap=True)
    inputs = target.input(a), target.input(b, COLUMNS)
    results = gs.matmul(*inputs, operator=semiring, return_indices=True, params=params)
    check(target, results, a, 3 * b, np.maximum, np.subtract)


@anywhere
def test_with_a_bias_a_transform_a_tuple_and_outs(target):
    a, b, c, bias = *operands(6, 5, 19, F32), integers((19, 5), F32, seed=5), integers((5,), F32)
    outs = target.output((6, 5), BF16), *(target.updated(np.zeros((6, 5), np.int32)) for _ in range(2))
    found = gs.linear(
        target.input(a),
        (target.input(b.T), target.input(c.T)),
        (target.input(bias),) * 2,
        out=outs,
        operator=gs.MIN_PLUS,
        return_indices=True,
        transform_a=abs,
        epilogue=operator.add,
        params=SMALL,
    )
    first, second = (abs(a)[..., None] + x for x in (b, c))
    expected = first.min(1) + second.min(1) + 2 * bias, first.argmin(1), second.argmin(1)
    for x, y in zip(found, expected, strict=True):
        target.check(x, y)


@anywhere
def test_no_k_has_the_index_minus_one(target):
    for dtype, zero in (F32, np.inf), (np.uint8, 255):
        a, b = map(target.input, operands(3, 4, 0, dtype))
        cost, via = gs.matmul(a, b, operator=gs.MIN_PLUS, return_indices=True)
        target.check(cost, np.full((3, 4), zero), dtype)
        target.check(via, np.full((3, 4), -1))


def test_vectors_plans_and_out_dtype():
    a, b = operands(300, 500, 7, F32)
    keywords, terms = {"operator": gs.MIN_PLUS, "return_indices": True}, a[..., None] + b
    cost, via = gs.plan(a, b, out_dtype="float64", **keywords)(a, b)
    assert (cost.dtype, via.dtype) == (np.float64, np.int64)
    assert (via == terms.argmin(1)).all()
    assert gs.matmul(a[0], b[:, 1], **keywords) == (terms[0, :, 1].min(), terms[0, :, 1].argmin())


@pytest.mark.exhaustive
@anywhere
@pytest.mark.parametrize("seed", range(8))
def test_random_products(target, seed):
    random = np.random.default_rng(seed)
    (m, n), k = random.integers(1, 20, 2) * random.choice([1, 4]), random.integers(1, 120)
    dtype = [F32, np.int32, np.float64, np.int64][seed // 2]
    a, b = (random.integers(0, 60, x).astype(dtype) for x in [(2, m, k), (seed % 2 + 1, k, n)])
    inputs = map(target.input, (a, b), list(TRANSPOSES.values())[seed % 4])
    params = gs.Params(split=int(random.integers(1, 4)), swap=bool(random.integers(2)))
    check(target, gs.matmul(*inputs, operator=gs.MIN_PLUS, return_indices=True, params=params), a, b)


def test_mistakes():
    x, long = integers((4, 4), F32), np.broadcast_to(np.float32(0), (2**24 + 1,))
    for error, message, a, semiring in [
        (TypeError, "a maximum or a minimum", x, None),
        (TypeError, "a maximum or a minimum", x, gs.LOG_SUM_EXP),
        (TypeError, "takes no gs.Diagonal", gs.Diagonal(x[0]), gs.MIN_PLUS),
        (ValueError, "K up to 16,777,216", long, gs.MIN_PLUS),
    ]:
        with pytest.raises(error, match=message):
            gs.matmul(a, a, operator=semiring, return_indices=True)
