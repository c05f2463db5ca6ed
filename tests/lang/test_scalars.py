"""Scalar operations mean what NumPy's do, whether or not the threads agree on their operands."""

from fractions import Fraction

import numpy as np
import pytest
from simulator.harness import run

from gemmsmith import lang
from gemmsmith.lang import BF16, BOOL, F16, F32, F64, I32, I64, U8, U32, U64, loop
from gemmsmith.lang.scalars import operation
from gemmsmith.lang.types import C_NAMES, NARROW_FLOATS

THREADS = 64
UFUNCS = [x for x in vars(np).values() if isinstance(x, np.ufunc)]


def samples(dtype, seed):
    """Edge cases and random values, in a random order."""
    rng = np.random.default_rng(seed)
    if dtype == BOOL:
        return rng.random(THREADS) < 0.5
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, THREADS, dtype, endpoint=True)
        values[:32] = rng.integers(-9, 10, 32).astype(dtype)
        values[:3] = 0, limits.min, limits.max
    else:
        values = (rng.standard_normal(THREADS) * 10.0 ** rng.integers(-3, 4, THREADS)).astype(dtype)
        values[:7] = 0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -3.0
    return rng.permutation(values)


def evaluate(function, dtype, *arrays):
    """`function` of the arrays' elements. It runs both with one for each thread and with one at a time."""

    def kernel(out, **inputs):
        thread = lang.thread_index()
        out[thread] = function(*(x[thread] for x in inputs.values()))

    def uniform_kernel(out, **inputs):
        out[0] = function(*inputs.values())

    out, one = np.zeros(len(arrays[0]), dtype), np.zeros(1, dtype)
    run(kernel, threads=len(out), out=out, **{f"x{i}": x for i, x in enumerate(arrays)})
    for at in range(min(3, len(out))):
        run(uniform_kernel, out=one, **{f"x{i}": x[at] for i, x in enumerate(arrays)})
        assert_same(one, out[at : at + 1])
    return out


def assert_same(got, expected):
    assert got.dtype == expected.dtype
    wide = F32 if got.dtype in NARROW_FLOATS else got.dtype
    np.testing.assert_array_equal(got.astype(wide), expected.astype(wide))


@pytest.mark.parametrize("dtype", [x for x in C_NAMES if x not in NARROW_FLOATS], ids=str)
def test_every_operation_is_numpys(dtype):
    for ufunc in {x for x in UFUNCS if operation(x.__name__, dtype)}:
        operands = [samples(dtype, seed) for seed in range(ufunc.nin)]
        if "shift" in ufunc.__name__:
            operands[1] %= 8 * dtype.itemsize
        with np.errstate(all="ignore"):
            expected = ufunc(*operands)
        got = evaluate(lambda *x, name=ufunc.__name__: lang.apply(name, *x), expected.dtype, *operands)
        assert_same(got, expected)


@pytest.mark.parametrize("source", C_NAMES, ids=str)
def test_conversions_are_numpys(source):
    for target in C_NAMES:
        x = samples(source, 0)
        with np.errstate(all="ignore"):
            if source.kind not in "biu" and target.kind in "iu":  # out of range, the result is unspecified
                x = np.clip(np.nan_to_num(x.astype(F64)), 0, 100).astype(source)
            expected = (x.astype(F32) if source in NARROW_FLOATS else x).astype(target)
        assert_same(evaluate(lambda value, target=target: value.to(target), target, x), expected)


@pytest.mark.parametrize("divisor", [1, 2, 3, 8, -4])
def test_division_by_a_constant_floors(divisor):
    x = samples(I32, 1)
    assert_same(evaluate(lambda value: value // divisor, I32, x), x // divisor)
    assert_same(evaluate(lambda value: value % divisor, I32, x), x % divisor)


def test_fma_rounds_once():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, THREADS), F32)
    z = -(x * y)
    exact = [
        Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c)) for a, b, c in zip(x, y, z, strict=True)
    ]
    assert_same(evaluate(lang.fma, F32, x, y, z), np.array([float(e) for e in exact], F32))
    # The exact sum is just under a tie between two float32. Rounded to float64, it is the tie.
    x, y, z = np.array([[1 + 2**-23], [2**-24 - 2**-47], [1 + 2**-23]], F32)
    assert evaluate(lang.fma, F32, x, y, z) == z
    # The same among subnormals, whose ties are at other bits.
    x, y, z = np.array([[2**-75 + 2**-98], [2**-75 - 2**-98], [2**-130 + 2**-149]], F32)
    assert evaluate(lang.fma, F32, x, y, z) == z


def test_float64_rounds_once_to_bfloat16():
    just_over_a_tie = np.array([1 + 2**-8 + 2**-40])
    assert evaluate(lambda x: x.to(BF16), BF16, just_over_a_tie) == 1 + 2**-7


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_round_pair_puts_the_low_value_first(dtype):
    low, high = samples(F32, 0), samples(F32, 1)
    pairs = evaluate(lambda x, y: lang.round_pair(x, y, dtype), U32, low, high)
    assert_same(pairs.view(dtype), np.stack([low, high], axis=1).ravel().astype(dtype))


def test_where_picks_by_thread():
    condition, x = samples(BOOL, 0), samples(F32, 1)
    assert_same(evaluate(lambda c, x: lang.where(c, x, 2), F32, condition, x), np.where(condition, x, 2))


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [(I32, I64, I64), (U8, I32, I32), (U32, I32, I64), (I64, F32, F32), (BF16, F32, F32), (F32, F64, F64),
     (U8, 1, U8), (U64, 1, U64), (I32, 0.5, F32), (F64, 0.5, F64), (BOOL, 1, I32)],
)  # fmt: skip
def test_promotion(left, right, expected):
    found = []

    def kernel(args):
        other = args.scalar("right", right) if isinstance(right, np.dtype) else right
        found.append((args.scalar("left", left) + other).dtype)

    lang.trace(kernel, "promotion", threads=32)
    assert found == [expected]


def test_a_value_taken_from_a_var_is_a_copy():
    def kernel(out):
        x, y = lang.Var(0), lang.Var(1)
        for i in loop(0, y + 9):
            out[i] = x
            old = x + 0
            x.set(y)
            y.set(old + y)

    out = np.zeros(10, I32)
    run(kernel, threads=1, out=out)
    assert out.tolist() == [0, 1, 1, 2, 3, 5, 8, 13, 21, 34]
