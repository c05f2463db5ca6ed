"""Products with another add and multiply, which are ordinary Python functions of two values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, ClassVar

import numpy as np

from gemmsmith import lang
from gemmsmith.core import operators
from gemmsmith.core.operators import Operator, is_real_number, zero_of
from gemmsmith.expression import Expression, costs, evaluate, number_dtypes, record, replay, result_dtypes
from gemmsmith.expression.form import parse
from gemmsmith.expression.functions import logaddexp, maximum, minimum
from gemmsmith.expression.integer_semirings import on_bits, saturating
from gemmsmith.lang import BOOL, I32, U32, DType, Value
from gemmsmith.lang.types import Array

# NumPy works on this many terms at once: enough to hide Python's overhead, and few enough to fit in cache.
TERMS = 2**17
SELECTIONS = "maximum", "minimum"  # the adds whose result is one of the terms
_LOG_SUM_COST = 9  # instructions that the portable kernel takes to add one term to a log-sum-exp


@dataclass(frozen=True)
class Semiring:
    """Each element of the product is `zero` and every `multiply(a[i, k], b[k, j])`, combined by `add`.

    `add` must be associative, and `zero` its identity. For integers, an infinite zero is the type's extreme.
    """

    add: Callable[[Any, Any], Any]
    multiply: Callable[[Any, Any], Any]
    zero: float

    def __post_init__(self) -> None:
        if not (callable(self.add) and callable(self.multiply)):
            raise TypeError("a Semiring's add and multiply are functions of two values, such as np.maximum")
        if not is_real_number(self.zero):
            raise TypeError(f"a Semiring's zero is a real number, not {self.zero!r}")

    def recorded(self) -> RecordedSemiring:
        """A user's functions are recorded at each call, since the numbers that they close over may change."""
        return _built_in(self) if any(self is x for x in _BUILT_IN) else self._recorded()

    def _recorded(self) -> RecordedSemiring:
        add, multiply = record(self.add, accumulators=2), record(self.multiply, accumulators=2)
        for name, (expression, arrays, _) in (("add", add), ("multiply", multiply)):
            if arrays or expression.uses_position:
                raise TypeError(
                    f"a Semiring's {name} can close over numbers, but can't use an array, `gs.row()` or "
                    "`gs.column()`. Use them in a transform or in the epilogue."
                )
            if expression.returns_tuple:
                raise TypeError(f"a Semiring's {name} returns one value. For more, write a gs.Operator.")
        return RecordedSemiring(
            add.expression, multiply.expression, self.zero, add.numbers + multiply.numbers
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class SemiringOperator(Operator):
    """A semiring for one type. Kernels have quicker ways to sum some semirings, which these fields name.

    With indices, an element's second accumulator is 1 more than the k that won, and 0 if there is none.
    `accumulate` leaves that one to the kernel.
    """

    term: Callable[..., Value]  # (a, b, *numbers)
    has_indices: bool
    is_log_sum: bool  # its add is logaddexp
    is_boolean: bool  # its add is logical or, and its multiply is logical and


@dataclass(frozen=True)
class RecordedSemiring:
    """A Semiring whose functions are expressions. Its numbers take no part in its equality."""

    add: Expression
    multiply: Expression
    zero: float
    numbers: tuple[Any, ...] = field(compare=False)  # add's, then multiply's
    has_indices: bool = False

    takes_complex: ClassVar[bool] = False

    @property
    def zeros(self) -> tuple[float]:
        return (self.zero,)

    @property
    def add_name(self) -> str | None:
        """The operation that `add` applies to its two values, if it does nothing else."""
        return _only_operation(self.add)

    def typed(self, sum_dtype: DType) -> Operator:
        add, multiply, zero, dtype = self.add, self.multiply, zero_of(self.zero, sum_dtype), sum_dtype
        _check_type("add", add, sum_dtype)
        _check_type("multiply", multiply, sum_dtype)
        if sum_dtype.kind in "iu" and math.isinf(self.zero):
            multiply = saturating(multiply, sum_dtype, int(zero))
        of_add, of_multiply = number_dtypes(add, sum_dtype, ()), number_dtypes(multiply, sum_dtype, ())
        in_kernel, is_on_bits = (add, multiply), False
        if self.has_indices:
            dtype = with_room_for_indices(sum_dtype)
        elif sum_dtype == BOOL and (bit_add := on_bits(add)) and (bit_multiply := on_bits(multiply)):
            in_kernel, dtype, is_on_bits = (bit_add, bit_multiply), U32, True

        def plus(x: Value, y: Value, *numbers: Value) -> Value:
            return replay(in_kernel[0], (x, y), (), numbers[: len(of_add)])[0].to(dtype)

        def term(x: Value, y: Value, *numbers: Value) -> Value:
            own = dtype if is_on_bits else sum_dtype
            pair = [lang.minimum(z, 1) if is_on_bits else z.to(own) for z in (x, y)]  # any byte but 0 is true
            return replay(in_kernel[1], pair, (), numbers[len(of_add) :])[0].to(own).to(dtype)

        def accumulate(totals: list[list[Any]], a: list[Value], b: list[Value], *numbers: Value) -> None:
            for y, x in operators.snake(len(a), len(b)):
                total, new = totals[y][x], term(a[y], b[x], *numbers)
                totals[y][x] = (
                    (plus(total[0], new), total[1]) if self.has_indices else plus(total, new, *numbers)
                )

        def with_winner(earlier: Any, later: Any, *numbers: Value) -> tuple[Value, Value]:
            total = plus(earlier[0], later[0])
            return total, lang.where(has_changed(earlier[0], total) | (earlier[1] == 0), later[1], earlier[1])

        def on_arrays(a: Array, b: Array, *numbers: float) -> Any:
            times = _of_arrays(multiply, numbers[len(of_add) :], sum_dtype)
            if self.has_indices:
                return _product_and_indices(
                    a.astype(sum_dtype, copy=False),
                    b.astype(sum_dtype, copy=False),
                    self.add_name == "maximum",
                    times,
                    zero,
                )
            return _product(a, b, _of_arrays(add, numbers[: len(of_add)], sum_dtype), times, zero)

        is_log_sum = self.add_name == "logaddexp" and zero == -math.inf
        names = tuple(map(_only_operation, in_kernel))
        typed = SemiringOperator(
            accumulate,
            (zero, 0) if self.has_indices else zero,
            with_winner if self.has_indices else plus,
            numbers=(0,) * len(self.numbers),
            on_arrays=on_arrays,
            key=(*in_kernel, str(sum_dtype)),
            dtype=dtype,
            number_dtypes=of_add + of_multiply,
            term=term,
            has_indices=self.has_indices,
            is_log_sum=is_log_sum,
            is_boolean=zero == 0
            and names == (("bitwise_or", "bitwise_and") if is_on_bits else ("logical_or", "logical_and")),
        ).typed(sum_dtype)
        if is_log_sum and sum_dtype.itemsize == 4:
            return replace(typed, cost=_LOG_SUM_COST + costs.of_expression(multiply))
        # the two clamps to 0 or 1 are shared by a whole row or column of terms
        return replace(typed, cost=typed.cost - 2) if is_on_bits else typed


def has_indices(operator: Any) -> bool:
    """Return whether an operator also finds the winning k. It is a call's Part, a typed Operator or None."""
    return bool(getattr(getattr(operator, "kind", operator), "has_indices", False))


def with_room_for_indices(sum_dtype: DType) -> DType:
    """Return the type of the accumulators, if some of them hold a k."""
    return I32 if sum_dtype.itemsize < 4 else sum_dtype


def has_changed(before: Any, after: Any) -> Any:
    """Return whether a later term has won. Nothing beats a NaN, and zeros of either sign tie."""
    return (after != before) & (before == before)


def _only_operation(function: Expression) -> str | None:
    parsed = parse(function.text)
    is_simple = len(parsed.steps) == 1 and sorted(parsed.steps[0].operands) == ["acc0", "acc1"]
    return parsed.steps[0].operation if is_simple else None


def _check_type(name: str, function: Expression, sum_dtype: DType) -> None:
    (dtype,) = result_dtypes(function, sum_dtype, ())
    if not np.can_cast(dtype, sum_dtype, "same_kind") and not (dtype.kind == "i" and sum_dtype.kind == "u"):
        raise TypeError(
            f"this Semiring's {name} gives {dtype}, which sums of {sum_dtype} can't hold. "
            "Convert the operands, or pass a wider acc_dtype."
        )


_OfArrays = Callable[[Array, Array], Array]


def _of_arrays(function: Expression, numbers: Sequence[float], sum_dtype: DType) -> _OfArrays:
    return lambda x, y: evaluate(function, (x, y), (), numbers)[0].astype(sum_dtype, copy=False)


def _blocks(a: Array, b: Array, multiply: _OfArrays, size: int) -> Iterator[tuple[Any, int, Array]]:
    """Yield the terms of a result of `size` elements, a few rows at a time and by increasing k.

    Each item has the index of its rows in the result, its first k, and its terms with k as their first axis.
    """
    if not size:
        return
    (m, k), rank = a.shape[-2:], max(a.ndim, b.ndim)
    a, b = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (a, np.ascontiguousarray(b)))
    a, b = np.moveaxis(a, -1, 0)[..., None], np.moveaxis(b, -2, 0)[..., None, :]
    height = min(m, max(1, TERMS // (size // m)))
    block_k = max(1, TERMS // (size // m * height))
    for top in range(0, m, height):
        rows = np.s_[..., top : top + height, :]
        for first in range(0, k, block_k):
            yield rows, first, multiply(a[first : first + block_k][rows], b[first : first + block_k])


def _filled(a: Array, b: Array, zero: float) -> Array:
    return np.full(
        (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), zero, a.dtype
    )


def _product(a: Array, b: Array, add: _OfArrays, multiply: _OfArrays, zero: float) -> Array:
    """Compute the product with NumPy. For a small result, many k are added at once, in a tree."""
    out = _filled(a, b, zero)
    for rows, _, terms in _blocks(a, b, multiply, out.size):
        while len(terms) > 1:
            pairs = add(terms[:-1:2], terms[1::2])
            terms = np.concatenate([pairs, terms[-1:]]) if len(terms) % 2 else pairs
        out[rows] = add(out[rows], terms[0])
    return out


def _product_and_indices(
    a: Array, b: Array, is_maximum: bool, multiply: _OfArrays, zero: float
) -> tuple[Array, Array]:
    add, argument = (np.maximum, np.argmax) if is_maximum else (np.minimum, np.argmin)
    out = _filled(a, b, zero)
    indices = np.ones(out.shape, np.int64)
    for rows, first, terms in _blocks(a, b, multiply, out.size):
        best, place = (terms[0], 0) if len(terms) == 1 else (add.reduce(terms), argument(terms, 0))
        total = add(out[rows], best)
        np.copyto(indices[rows], place + first + 1, where=has_changed(out[rows], total))
        out[rows] = total
    return out, indices


MAX_PLUS = Semiring(maximum, operator.add, -math.inf)
MIN_PLUS = Semiring(minimum, operator.add, math.inf)
MAX_MIN = Semiring(maximum, minimum, -math.inf)
BOOLEAN = Semiring(np.logical_or, np.logical_and, False)
LOG_SUM_EXP = Semiring(logaddexp, operator.add, -math.inf)
_BUILT_IN = MAX_PLUS, MIN_PLUS, MAX_MIN, BOOLEAN, LOG_SUM_EXP
_built_in = cache(Semiring._recorded)
