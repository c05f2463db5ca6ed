"""What `record` writes down, and what it refuses."""

import math
import operator
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from gemmsmith.expression import IDENTITY, Expression, line_of_array, record, relu, row

BIAS = np.arange(3, dtype="f4")


def test_the_text_names_operands_and_holds_none():
    expression, arrays, numbers = record(lambda acc: relu(acc * 1.5 + BIAS))
    assert expression.text == "t0 = multiply acc0 float0; t1 = add t0 array0; t2 = relu t1; return t2"
    assert {expression} == {Expression(expression.text)}
    assert arrays[0] is BIAS
    assert numbers == (1.5,)
    assert record(lambda acc: acc) == (IDENTITY, (), ())


def test_parameters_come_first_and_an_array_is_listed_once():
    twin = BIAS.copy()
    expression, arrays, _ = record(lambda acc, unused, gain: (twin - gain) * BIAS + twin, extra=2)
    assert (
        expression.text
        == "t0 = subtract array2 array1; t1 = multiply t0 array3; t2 = add t1 array2; return t2"
    )
    assert list(map(id, arrays)) == [id(twin), id(BIAS)]


def test_shared_subterms_stay_shared():
    def doubling(acc):
        for _ in range(100):
            acc = acc + acc
        return acc

    assert record(doubling).expression.text.count("add") == 100


def test_unused_steps_are_dropped_with_their_operands():
    def wasteful(acc, gain):
        _ = acc * np.ones(3) + 5
        kept = acc * 2.0 * gain
        result = kept - BIAS
        _ = kept + 9
        return result

    expression, arrays, numbers = record(wasteful, extra=1)
    assert expression == record(lambda acc, gain: acc * 2.0 * gain - BIAS, extra=1).expression
    assert list(map(id, arrays)) == [id(BIAS)]
    assert numbers == (2.0,)


@pytest.mark.parametrize("op", [operator.mul, operator.sub, operator.lt])
@pytest.mark.parametrize(
    ("scalar", "kind"),
    [(np.float32(2), float), (np.float64(2), float), (np.int8(2), int), (np.True_, bool)],
)
def test_numpy_scalars_are_numbers(scalar, kind, op):
    for recording in (record(lambda acc: op(acc, scalar)), record(lambda acc: op(scalar, acc))):
        assert recording.arrays == ()
        assert [(type(x), x) for x in recording.numbers] == [(kind, scalar)]


def test_other_scalars_and_arrays_with_no_dimensions():
    assert record(lambda acc: acc * ml_dtypes.bfloat16(1.5)).numbers == (1.5,)
    scale = np.array(2.0)
    assert record(lambda acc: scale * acc).arrays[0] is scale


def test_a_function_of_an_array_alone_is_recorded():
    assert record(lambda acc: acc + relu(BIAS)).expression.text.startswith("t0 = relu array0")


def test_changed_closures_give_the_same_expression_with_new_operands(monkeypatch):
    scale, shift = 2.0, np.zeros(3)

    def epilogue(acc):
        return acc * scale + shift + BIAS

    before = record(epilogue)
    scale, shift = 3.0, np.ones(3)
    monkeypatch.setitem(globals(), "BIAS", np.full(3, 7))
    after = record(epilogue)
    assert after.expression == before.expression
    assert (before.numbers, after.numbers) == ((2.0,), (3.0,))
    assert [x.tolist() for x in after.arrays] == [[1] * 3, [7] * 3]


def test_operands_are_freed_without_the_cycle_collector():
    arrays = [np.ones(3)]
    alive = weakref.ref(arrays[0])
    record(lambda acc: acc + arrays[0])
    arrays.clear()
    assert alive() is None


def test_threads_record_at_the_same_time():
    barrier = threading.Barrier(4, timeout=30)

    def work(number):
        def epilogue(acc):
            scaled = acc * number
            barrier.wait()
            return scaled + relu(BIAS)

        return record(epilogue)

    with ThreadPoolExecutor(4) as pool:
        recordings = list(pool.map(work, range(4)))
    assert {x.expression for x in recordings} == {record(lambda acc: acc * 0 + relu(BIAS)).expression}
    assert [x.numbers for x in recordings] == [(0,), (1,), (2,), (3,)]


def test_a_recording_goes_on_after_inner_ones():
    def outer(acc):
        scaled = acc * 2
        assert record(lambda inner: inner + 5).numbers == (5,)
        with pytest.raises(TypeError, match="another call"):
            record(lambda inner: inner + acc)
        return relu(scaled)

    assert record(outer) == record(lambda acc: relu(acc * 2))


def test_a_leaked_value_is_refused():
    kept = []
    record(lambda acc: kept.append(acc) or acc)
    for use in (lambda acc: acc + kept[0], lambda acc: kept[0], lambda acc: relu(kept[0])):
        with pytest.raises(TypeError, match="another call of an epilogue"):
            record(use)
        with pytest.raises(TypeError, match="another call of an epilogue"):
            use(1) + 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda acc: None, "returned None. Add a `return`"),
        (lambda acc: (acc, (acc, acc)), "a flat tuple"),
        (lambda acc: "relu", "not str"),
        (lambda acc: acc if acc > 0 else 0, "can't branch.*gs.where"),
        (lambda acc: max(acc, 0), "gs.maximum"),
        (lambda acc: float(acc), "`float`"),
        (lambda acc: math.exp(acc), "`math` module"),
        (lambda acc: acc[0], "no indexing"),
        (lambda acc: acc @ BIAS, "one element at a time"),
        (lambda acc: BIAS[acc], "can't become a NumPy array"),
        (lambda acc: np.spacing(acc), "ufunc `spacing`. Write it with"),
        (lambda acc: np.multiply.reduce(acc), "ufunc `multiply.reduce`"),
        (lambda acc: np.add(acc, 1, out=BIAS), "no `out=`"),
        (lambda acc: np.prod(acc), "`np.prod`"),
        (lambda acc: acc + [1, 2], "not list. Make it an array"),  # noqa: RUF005
        (lambda acc: acc.astype("U3"), "can't be cast to U3"),
        (lambda acc: np.clip(acc, 0, 1, out=BIAS), "no `out=`"),
        (lambda acc: acc.exp(1), "this call of `.exp`"),
        (lambda acc: [acc, acc], "a flat tuple"),
        (lambda acc: (), "a flat tuple"),
        (
            lambda g, u: g * u,
            r"test_record.py:\d+ takes \(g, u\), and is called with 1 value. Write `lambda x:",
        ),
    ],
)
def test_what_cannot_be_recorded(function, message):
    with pytest.raises(TypeError, match=message):
        record(function)
    assert relu(-BIAS).tolist() == [0, 0, 0]  # no recording is left open


def test_several_accumulators_and_outputs():
    expression = record(lambda g, u, bias: (g * u, g + bias), extra=1, accumulators=2).expression
    assert expression.text == "t0 = multiply acc0 acc1; t1 = add acc0 array0; return t0 t1"
    assert (expression.outputs, expression.returns_tuple, expression.uses_position) == (2, True, False)
    single = record(lambda acc: (acc + row(),)).expression
    assert (single.outputs, single.returns_tuple, single.uses_position) == (1, True, True)
    assert (IDENTITY.outputs, IDENTITY.returns_tuple, IDENTITY.casts) == (1, False, (None,))


def test_too_few_parameters():
    with pytest.raises(TypeError, match=r"2 values, one for each product.*`lambda x0, x1: \.\.\.`"):
        record(relu, accumulators=2)


def test_jax_is_refused_with_the_line():
    jnp = pytest.importorskip("jax.numpy")
    with pytest.raises(TypeError, match=r"test_record.py:\d+: .*jnp.exp\(acc\).*gs.exp"):
        record(lambda acc: jnp.exp(acc))


def test_the_line_where_an_array_enters():
    dropped, other = np.ones(3), np.ones(2)

    def epilogue(acc, gain):
        _ = acc + dropped
        acc = np.maximum(BIAS, acc)
        acc = acc * gain
        return other - acc + BIAS

    lines = [line_of_array(epilogue, place, extra=1) for place in range(4)]
    sources = ["acc = acc * gain", "acc = np.maximum(BIAS, acc)", "return other - acc + BIAS"]
    assert [line.split(": ", 1)[1] for line in lines[:3]] == sources
    assert lines[1].startswith(f"{__file__}:{epilogue.__code__.co_firstlineno + 2}: ")
    assert lines[3] is None
    assert line_of_array(np.add, 0, extra=1) is None
