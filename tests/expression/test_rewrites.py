"""`composed`, `as_real` and `with_tangents` keep an expression's meaning and its numbers."""

import numpy as np
import pytest
from expression.test_functions import in_kernel
from simulator.harness import twins

from gemmsmith import lang
from gemmsmith.expression import (
    as_real,
    composed,
    evaluate,
    number_dtypes,
    record,
    result_dtypes,
    with_tangents,
)
from gemmsmith.expression import functions as gs
from gemmsmith.expression.form import Expression
from gemmsmith.expression.operations import CASTS, OPERATIONS, REDUCTIONS
from gemmsmith.expression.tangents import FLAT
from gemmsmith.lang import BF16, F32, F64

RANDOM = np.random.default_rng(0).uniform(-3, 3, (5, 64))
RANDOM += np.copysign(0.1, RANDOM)  # a tiny divisor's quotients jump within any step


def real_numbers(numbers):
    return [part for x in numbers for part in ((x.real, x.imag) if type(x) is complex else (x,))]


def test_composed_lists_the_inner_operands_first():
    x, y, u, v, w = RANDOM
    inner = record(lambda a, b, given, unused: (a * 2, b + given * u), extra=2, accumulators=2)
    outer = record(lambda a, b: (a - b * 0.5 + v,), accumulators=2)
    both = composed(outer.expression, inner.expression, 3)
    (got,) = evaluate(both, [x, y], [w, x, u, v], inner.numbers + outer.numbers)
    np.testing.assert_array_equal(got, x * 2 - (y + w * u) * 0.5 + v)
    assert both.returns_tuple


def test_a_number_that_composition_drops_keeps_its_place():
    inner, outer = record(lambda x: (x * 2, x + 3)), record(lambda a, b: b * 0.5, accumulators=2)
    both = composed(outer.expression, inner.expression, 0)
    assert "multiply acc0" not in both.text
    assert len(number_dtypes(both, F32, [])) == 3
    assert evaluate(both, [np.ones(1)], [], (2, 3, 0.5))[0] == 2
    with pytest.raises(ValueError, match="needs 2 accumulators, and there are 1"):
        composed(outer.expression, both, 0)


def single(operation):
    operands = " ".join(f"acc{i}" for i in range(OPERATIONS[operation].arity))
    return Expression(f"t0 = {operation} {operands}; return t0")


def parts(x):
    return [x.real, x.imag] if x.dtype.kind == "c" else [x]


def through_reals(expression, accs, arrays=(), numbers=()):
    flags = accs[0].dtype.kind == "c", tuple(x.dtype.kind == "c" for x in arrays)
    real, is_complex = as_real(expression, *flags)
    split = [[part for x in group for part in parts(x)] for group in (accs, arrays)]
    got, expected = evaluate(real, *split, real_numbers(numbers)), evaluate(expression, accs, arrays, numbers)
    assert is_complex == tuple(x.dtype.kind == "c" for x in expected)
    return zip(got, [part for x in expected for part in parts(x)], strict=True)


COMPLEX = """add subtract multiply divide power equal not_equal positive negative conjugate real imag absolute
angle sign square reciprocal sqrt rsqrt exp log log2 log10 sin cos tan sinh cosh tanh rint round isnan isinf
isfinite where logical_and logical_not cast_complex64 cast_complex128"""


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_each_complex_operation(dtype):
    accs = [(RANDOM[i] + 1j * RANDOM[i + 2]).astype(dtype) for i in range(3)]
    for x in accs[:2]:
        x[:4] = 2, -4, 1j, -1j
    for operation in COMPLEX.split():
        for got, expected in through_reals(single(operation), accs):
            assert got.dtype == expected.dtype, operation
            slack = 16 * np.finfo(dtype).eps * abs(expected.astype(F64)).max()
            np.testing.assert_allclose(got, expected, 0, slack, err_msg=operation)


def test_complex_operations_near_zero_and_the_ends_of_the_range():
    z = np.array([3e30 + 4e30j, 3e-30 - 4e-30j, 0, -1e38 + 1j], "c8")
    functions = record(
        lambda z: (z / (z * (1 + 1j)), abs(z), np.sqrt(z), np.log(z), np.tanh(z.real + 1j).real)
    )
    for got, expected in through_reals(functions.expression, [z], (), functions.numbers):
        np.testing.assert_allclose(got, expected, 1e-6, 1e-35)


@pytest.mark.parametrize("acc_dtype", ["f4", "c8"])
def test_real_and_complex_operands_mix(acc_dtype):
    acc, real, other = (
        RANDOM[0].astype(acc_dtype),
        RANDOM[1].astype("f4"),
        (RANDOM[2] * (1 - 2j)).astype("c8"),
    )

    def function(x):
        return (2 - 1j) * x / (3 + 1j) + real * 3, abs(x - other), gs.where(real > 0, 1j, x), (x * 0.5).real

    expression, arrays, numbers = record(lambda x: function(x + 0))
    for got, expected in through_reals(expression, [acc], arrays, numbers):
        np.testing.assert_allclose(got, expected, 1e-6, 1e-6, strict=True)


@pytest.mark.parametrize("operation", ["relu", "less", "gelu", "arcsin"])
def test_other_complex_operations_are_refused_by_name(operation):
    with pytest.raises(TypeError, match=f"can't apply `{operation}` to a complex value"):
        as_real(single(operation), True, ())


@pytest.mark.parametrize("operation", sorted(OPERATIONS.keys() - CASTS.keys() - {*REDUCTIONS}))
def test_a_tangent_is_the_slope(operation):
    expression, step = single(operation), 1e-6
    values, directions = list(RANDOM[:3]), [RANDOM[3], RANDOM[4], RANDOM[0]]
    if "shift" in operation or "bitwise" in operation or operation == "invert":
        assert operation in FLAT
        return
    duals = [part for pair in zip(values, directions, strict=True) for part in pair]
    value, tangent = evaluate(with_tangents(expression, True, ()), duals, [], [])
    before, at, after = (
        evaluate(expression, [x + t * d for x, d in zip(values, directions, strict=True)], [], [])[0]
        for t in (-step, 0, step)
    )
    np.testing.assert_array_equal(value, at, strict=True)
    defined, slope = np.isfinite(at), (after.astype(F64) - before) / (2 * step)
    assert defined.sum() > 8
    np.testing.assert_allclose(tangent[defined], slope[defined], 1e-5, 1e-7)
    assert (
        result_dtypes(with_tangents(expression, True, ()), F32, []) == result_dtypes(expression, F32, []) * 2
    )


def test_tangents_of_arrays_numbers_and_casts():
    x, gain, slope, bias = RANDOM[:4].astype(F32)
    function = record(lambda x, bias, gain: ((x * gain * 3 + bias) ** 2, x.to(BF16), gain.to(BF16)), extra=2)
    dual = with_tangents(function.expression, False, (False, True))
    _, tangent, _, zero, _, cast = evaluate(dual, [x], [bias, gain, slope], function.numbers)
    np.testing.assert_allclose(tangent, 2 * (x * gain * 3 + bias) * x * slope * 3, 1e-6, strict=True)
    np.testing.assert_array_equal(zero, 0)
    np.testing.assert_array_equal(cast, slope.astype(BF16).astype(F32))
    assert dual.casts == (None, None, *[BF16] * 4)


def test_the_slopes_of_activations_are_finite_for_huge_values():
    x = np.array([-3e38, 3e38], F32)
    function = record(lambda x: (gs.gelu(x), gs.gelu(x, approximate="tanh"), gs.silu(x), gs.softplus(x)))
    outputs = evaluate(with_tangents(function.expression, True, ()), [x, np.ones(2, F32)], [], [])
    np.testing.assert_array_equal(outputs[1::2], [[0, 1]] * 4)


@twins
def test_a_kernel_replays_a_rewritten_expression(run):
    function = record(
        lambda z: (np.exp(z) / (2 - 1j) + 1 / z + 3, gs.gelu(abs(z) * 0.5 - 1), 0.25 * gs.row())
    )
    real, _ = as_real(function.expression, True, ())
    expression, numbers = with_tangents(real, True, ()), real_numbers(function.numbers)
    accs = RANDOM[:4].astype(F32)

    def kernel(accs, out):
        at = lang.thread_index()
        values = [accs[i * 64 + at] for i in range(4)]
        for i, value in enumerate(in_kernel(expression, values, numbers, position=(at, at))):
            out[i * 64 + at] = value

    out = np.zeros((8, 64), F32)
    run(kernel, threads=64, accs=accs, out=out)
    expected = evaluate(expression, list(accs), [], numbers, (np.arange(64),) * 2)
    np.testing.assert_allclose(out, expected, 1e-5, 2e-5, strict=True)
