"""Semirings give the same answers on kernels and on NumPy."""

import operator
import tracemalloc

import numpy as np
import pytest
from support.layouts import COLUMNS, TRANSPOSES
from support.numbers import BF16, F32, integers, normal, operands
from support.targets import cases, on

import gemmsmith as gs
from gemmsmith.backends.device import H200
from gemmsmith.core.semirings import BOOLEAN, LOG_SUM_EXP, MAX_MIN, MAX_PLUS, MIN_PLUS, Semiring

anywhere = on("simulator", "numpy", "torch_gpu")
SMALL = gs.Params(block_m=32, split=1)


def reference(a, b, add, multiply):
    with np.errstate(invalid="ignore"):
        return add.reduce(multiply(a[..., None], b[..., None, :, :]), axis=-2)


@anywhere
@cases(
    ("semiring", "add", "multiply", "dtype"),
    {
        "max_plus": (MAX_PLUS, np.maximum, np.add, F32),
        "min_plus": (MIN_PLUS, np.minimum, np.add, BF16),
        "max_min": (MAX_MIN, np.maximum, np.minimum, np.float64),
    },
)
def test_built_ins_with_infinities_and_nan(target, semiring, add, multiply, dtype):
    a, b = operands(35, 20, 37, dtype, normal)
    a[1], a[2, 36], b[3, 4], b[:, 5] = -np.inf, np.nan, np.inf, -np.inf
    wide = np.promote_types(dtype, F32)
    result = gs.matmul(target.input(a), target.input(b), operator=semiring, params=SMALL)
    target.check(result, reference(a.astype(wide), b.astype(wide), add, multiply), dtype)


@pytest.mark.parametrize("k", [16, 20, 32, 68])
def test_the_tile_of_large_products(target, k):
    a, b = operands(68, 132, k, F32, normal)
    params = gs.Params(block_m=64, block_n=128, swap=False, split=1)
    result = gs.matmul(target.input(a - 9), target.input(b, COLUMNS), operator=MAX_PLUS, params=params)
    target.check(result, reference(a - 9, b, np.maximum, np.add))


@anywhere
@pytest.mark.parametrize("split", [1, 3])
def test_log_sum_exp(target, split):
    a, b = (30 * x for x in operands(9, 7, 41, F32, normal))
    a[0], a[1, :40], b[:, 2] = -np.inf, -np.inf, -np.inf
    params = gs.Params(block_m=32, split=split)
    result = gs.matmul(target.input(a), target.input(b), operator=LOG_SUM_EXP, params=params)
    expected = reference(a.astype(float), b.astype(float), np.logaddexp, np.add)
    np.testing.assert_allclose(target.result(result), expected, rtol=41 * 2.0**-24, atol=1e-5)


@anywhere
@pytest.mark.parametrize("split", [1, 2])
def test_booleans_multiply_as_in_numpy(target, split):
    a, b = (x > 1.1 for x in operands(20, 24, 40, F32, normal))
    params = gs.Params(block_m=32, split=split)
    target.check(gs.matmul(target.input(a), target.input(b), params=params), a @ b, bool)
    numbers = target.input(2 * a.astype(F32)), target.input(b.astype(F32))
    target.check(gs.matmul(*numbers, operator=BOOLEAN, params=params), a @ b, F32)


@anywhere
@pytest.mark.parametrize("dtype", [F32, np.float64])
def test_log_sum_exp_of_extremes(target, dtype):
    most, inf = np.finfo(dtype).max / 2, np.inf
    rows = [(0, -30), (-30, 0), (inf, inf), (1, inf), (-inf, -inf), (np.nan, 1), (1, np.nan), (inf, np.nan)]
    a = np.array([*rows, (most, -most), (-most, -most), (-1e4, -1e4), (-inf, 3), (inf, -inf)], dtype)
    result = gs.matmul(
        target.input(a), target.input(np.zeros((2, 1), dtype)), operator=LOG_SUM_EXP, params=SMALL
    )
    expected = reference(a, np.zeros((2, 1)), np.logaddexp, np.add)
    np.testing.assert_allclose(target.result(result), expected, rtol=32 * np.finfo(dtype).eps)


@on("simulator", "torch_gpu")
@pytest.mark.parametrize("params", [None, SMALL])
def test_any_byte_but_zero_is_true(target, params):
    a, b = ((x > 1.1) * np.uint8(y) for x, y in zip(operands(20, 24, 40, F32, normal), (128, 2), strict=True))
    x, y = (target.input(z).view(target.input(z > 0).dtype) for z in (a, b))
    target.check(gs.matmul(x, y, params=params), (a > 0) @ (b > 0), bool)


@on("simulator", "torch_gpu")
def test_booleans_on_tensor_cores_take_numbers_and_epilogues(target):
    a, b = (np.where(x > 1.1, x, -0.0).astype(F32) for x in operands(20, 24, 40, F32, normal))
    a[0], b[3, ::2] = 1e-40, np.nan
    inputs = target.input(a), target.input(b)
    result = gs.matmul(*inputs, operator=BOOLEAN, epilogue=lambda acc: acc / 2 + 1)
    target.check(result, ((a != 0) @ (b != 0)) / 2 + 1, F32)
    counts = gs.matmul(*inputs, operator=BOOLEAN, epilogue=lambda acc: gs.sum(acc, axis=-1))
    target.check(counts, ((a != 0) @ (b != 0)).sum(-1), F32)
    assert gs.explain(a > 0, b > 0, device="sm_80").kernel == "mma"
    assert gs.explain(a > 0, b > 0, device=H200).kernel != "portable"


@on("torch_gpu")
def test_a_long_sum_of_bytes_is_never_zero(target):
    x = target.input(np.full((2, 2**18), 128, np.uint8)).view(target.torch.bool)
    target.check(gs.matmul(x, x.T), np.ones((2, 2), bool))


@on("simulator", "numpy", "cupy_gpu")
@pytest.mark.parametrize(
    ("dtype", "sign"),
    [("int8", 1), ("int32", -1), ("int64", 1), ("uint8", 1)]
    + [pytest.param(*x, marks=pytest.mark.exhaustive) for x in [("int32", 1), ("int16", -1), ("uint64", 1)]],
)
@pytest.mark.exhaustive
def test_integers_saturate_and_keep_their_infinity(target, dtype, sign):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.array([least, least + 1, least // 2, 0, 1, most // 2 + 1, most - 1, most], object)
    infinity = most if sign > 0 else least
    plus = np.frompyfunc(lambda x, y: infinity if infinity in (x, y) else min(max(x + y, least), most), 2, 1)
    a = np.stack([values, np.full(8, infinity, object)], axis=1)
    inputs = target.input(a.astype(dtype)), target.input(a.T.astype(dtype))
    result = gs.matmul(*inputs, operator=MIN_PLUS if sign > 0 else MAX_PLUS, params=SMALL)
    target.check(result, plus.outer(values, values).astype(dtype), dtype)


@anywhere
@pytest.mark.parametrize(("k", "split"), [(1, 1), (37, 1), (37, 2)])
def test_padding_adds_nothing(target, k, split):
    a, b = operands(6, 5, k, np.int8)
    matches, params = Semiring(operator.add, operator.eq, 0), gs.Params(block_m=32, split=split)
    result = gs.matmul(target.input(a), target.input(b), operator=matches, params=params)
    target.check(result, reference(a, b, np.add, np.equal), np.int32)


@anywhere
@pytest.mark.parametrize("swap", [False, True])
def test_neither_function_need_commute(target, swap):
    a, b = operands(6, 9, 50, F32, normal)
    last_positive = Semiring(lambda x, y: gs.where(y > 0, y, x), lambda x, y: gs.relu(x - 2 * y - 2), 0)
    params = gs.Params(block_m=32, split=2, swap=swap)
    result = gs.matmul(target.input(a), target.input(b), operator=last_positive, params=params)
    expected = np.zeros((6, 9), F32)
    for term in (a[:, k, None] - 2 * b[k] - 2 for k in range(50)):
        expected = np.where(term > 0, term, expected)
    target.check(result, expected)


@anywhere
def test_closed_over_numbers_are_arguments(target):
    (a, b), params = operands(6, 5, 40, F32), gs.Params(block_m=32, split=2)
    semiring = Semiring(lambda x, y: gs.minimum(gs.maximum(x, y), cap), lambda x, y: x + weight * y, -np.inf)
    sources = set()
    for cap, weight in (5.0, 3.0), (2.0, 0.5):
        keywords = {"operator": semiring, "epilogue": lambda acc: acc + 100, "params": params}
        result = gs.matmul(target.input(a), target.input(b), **keywords)
        target.check(result, np.minimum(reference(a, weight * b, np.maximum, np.add), cap) + 100)
        sources.add(gs.explain(a, b, device=H200, **keywords).source)
    assert len(sources) == 1


@anywhere
def test_no_k_gives_zero(target):
    for dtype, zero in (F32, np.inf), (np.int32, 2**31 - 1):
        a, b = map(target.input, operands(3, 4, 0, dtype))
        target.check(gs.matmul(a, b, operator=MIN_PLUS), np.full((3, 4), zero, dtype))


@anywhere
def test_with_tuples_transforms_and_batches(target):
    a, b, c = (normal(shape, F32, seed=i) for i, shape in enumerate([(2, 5, 19), (19, 6), (19, 6)]))
    result = gs.matmul(
        target.input(a),
        (target.input(b), target.input(c)),
        operator=MIN_PLUS,
        transform_b=lambda x: abs(x) + 5,
        epilogue=lambda x, y: x - 2 * y,
        params=gs.Params(block_m=32, pack=False),
    )
    x, y = (reference(a, abs(right) + 5, np.minimum, np.add) for right in (b, c))
    target.check(result, x - 2 * y)


@anywhere
def test_vectors_plans_linear_and_einsum(target):
    a, b = operands(6, 5, 19, F32, normal)
    x, y, expected = target.input(a), target.input(b), reference(a, b, np.maximum, np.add)
    target.check(gs.plan(x, y, operator=MAX_PLUS)(x, y), expected)
    target.check(gs.linear(x, y.T, operator=MAX_PLUS), expected)
    target.check(gs.einsum("ik,kj->ji", x, y, operator=MAX_PLUS), expected.T)
    target.check(gs.matmul(x[0], y, operator=MAX_PLUS), expected[0])
    target.check(gs.matmul(x[0], y[:, 1], operator=MAX_PLUS), expected[0, 1])


@pytest.mark.exhaustive
@anywhere
@pytest.mark.parametrize("seed", range(12))
def test_random_products(target, seed):
    random = np.random.default_rng(seed)
    (m, n), k = random.integers(1, 20, 2) * random.choice([1, 4]), random.integers(1, 90)
    a, b = normal((2, m, k), F32, seed) - 5, normal((seed % 2 + 1, k, n), F32, seed)
    layouts = list(TRANSPOSES.values())[seed % 4]
    params = gs.Params(split=int(random.integers(1, 4)), swap=bool(random.integers(2)))
    result = gs.matmul(*map(target.input, (a, b), layouts), operator=MAX_PLUS, params=params)
    target.check(result, reference(a, b, np.maximum, np.add))


def test_numpy_works_in_bounded_memory():
    a, b = operands(400, 400, 100, F32, normal)
    tracemalloc.start()
    result = gs.matmul(a, b, operator=MAX_PLUS)
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most < 8 * result.nbytes
    np.testing.assert_array_equal(result[::21], reference(a[::21], b, np.maximum, np.add))


def test_mistakes():
    x, whole = integers((4, 4), F32), integers((4, 4), np.int32)
    for error, message, operand, keywords in [
        (TypeError, "can't use an array", x, {"operator": Semiring(np.add, lambda a, b: a * b * x, 0)}),
        (TypeError, "gs.maximum", x, {"operator": Semiring(max, np.add, 0)}),
        (TypeError, "operator must be a gs.Semiring", x, {"operator": "max-plus"}),
        (TypeError, "for the plain product", x, {"operator": MAX_PLUS, "precision": "tf32"}),
        (TypeError, "sums of int32 can't hold", whole, {"operator": LOG_SUM_EXP}),
        (ValueError, "not a value of int32", whole, {"operator": Semiring(np.add, np.add, 0.5)}),
    ]:
        with pytest.raises(error, match=message):
            gs.matmul(operand, operand, **keywords)
    with pytest.raises(TypeError, match="zero is a real number"):
        Semiring(np.add, np.add, None)
