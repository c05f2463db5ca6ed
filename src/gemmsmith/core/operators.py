"""An Operator replaces the multiply-add on a thread's fragments, in kernels that are generic over it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gemmsmith import lang
from gemmsmith.expression import Expression, costs, evaluate, replay
from gemmsmith.lang import F32, U32, U64, Arguments, DType, Program, Value, fma, lift
from gemmsmith.lang.program import Step
from gemmsmith.lang.types import Array, convert, rounded_to_tf32

Element: TypeAlias = Sequence[Value]  # an output element's accumulators, or an operand element's parts


class Terms(NamedTuple):
    """An MmaOperator as tensor cores run it. Each accumulator is a sum of products `f(a) @ g(b)`."""

    pairs: tuple[tuple[tuple[Expression, Expression], ...], ...]  # every (f, g) of each accumulator
    rounded_to: DType  # the type in which the functions' values are multiplied
    is_tf32: bool
    number_dtypes: tuple[DType, ...]

    def functions(self, side: int) -> list[Expression]:
        """Return the distinct functions of a (side 0) or of b (side 1)."""
        return list(dict.fromkeys(pair[side] for own in self.pairs for pair in own))

    def swapped(self) -> Terms:
        return self._replace(pairs=tuple([tuple([(g, f) for f, g in own]) for own in self.pairs]))

    def unrounded(self, function: Expression, x: Value, numbers: Sequence[Value]) -> Value:
        """Apply a function to a value that has the accumulators' type, as its result does."""
        return replay(function, [lang.round_tf32(x) if self.is_tf32 else x], (), numbers)[0].to(x.dtype)

    def factor(self, function: Expression, x: Value, numbers: Sequence[Value]) -> Value:
        found = self.unrounded(function, x, numbers).to(self.rounded_to).to(x.dtype)
        return lang.round_tf32(found) if self.is_tf32 else found

    def factors(self, function: Expression, x: Array, numbers: Sequence[float]) -> Array:
        """Do what `factor` does, for a NumPy array."""
        found = evaluate(function, [x], (), numbers)[0].astype(x.dtype, copy=False)
        found = convert(found, self.rounded_to).astype(x.dtype, copy=False)
        return rounded_to_tf32(found) if self.is_tf32 else found


@dataclass(frozen=True, eq=False)
class Operator:
    """`accumulate(acc, a, b, *numbers)` takes one k: it updates each `acc[y][x]` from `a[y]` and `b[x]`.

    It is written in the kernel language. If `zero` is a tuple, so is each element of `acc`, and the epilogue
    has an accumulator for each item.
    """

    accumulate: Callable[..., None]
    zero: Any = 0  # the accumulators' initial value
    combine: Callable[..., Any] | None = None  # (earlier, later, *numbers). Without it K is never split.
    _: KW_ONLY
    numbers: tuple[Any, ...] = ()  # kernel arguments
    on_arrays: Callable[..., Any] | None = None  # (a, b, *numbers) gives the same sums on NumPy's stacks
    takes_complex: bool = False  # each of `a` and `b` is (real, imaginary)
    ignores_zeros: bool = False  # a term of two zeros changes no sum, so K may be padded
    key: Hashable = None  # operators with the same key must have the same functions
    # `typed` fills these in.
    dtype: DType | None = None  # the type of its values
    number_dtypes: tuple[DType, ...] | None = None
    cost: float = 1  # instructions for each term
    terms: Terms | None = None  # the same sums for tensor cores, if it was made from an MmaOperator

    def __post_init__(self) -> None:
        optional = [x for x in (self.combine, self.on_arrays) if x is not None]
        for function in (self.accumulate, *optional):
            if not callable(function):
                raise TypeError(f"an Operator is made of functions, not {function!r}")
        if not self.zeros or not all(is_real_number(x) for x in (*self.zeros, *self.numbers)):
            raise TypeError("an Operator's zero is a real number or a tuple of them, and so are its numbers")

    def _identity(self) -> Hashable:
        if self.key is None:
            return id(self)
        flags = self.combine is None, self.on_arrays is None, self.takes_complex, self.ignores_zeros
        return self.key, repr(self.zero), len(self.numbers), str(self.dtype or ""), flags

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operator) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return id(self) if self.key is None else hash(self.key)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """The ordinary product is pickled by name, since it is recognised by its identity."""
        return "PLUS_TIMES" if self is PLUS_TIMES else (object.__new__, (type(self),), vars(self))

    @property
    def zeros(self) -> tuple[Any, ...]:
        """The first value of each of an output element's accumulators."""
        return self.zero if isinstance(self.zero, tuple) else (self.zero,)

    @property
    def parts(self) -> int:
        """The number of real values in an operand's element."""
        return 2 if self.takes_complex else 1

    def typed(self, sum_dtype: DType) -> Operator:
        """Return this operator for accumulators of that type. Its key defaults to its generated code."""
        zeros = tuple(zero_of(x, sum_dtype) for x in self.zeros)
        found = replace(
            self,
            zero=self._whole(zeros),
            dtype=sum_dtype if self.dtype is None else self.dtype,
            number_dtypes=self.number_dtypes or (sum_dtype,) * len(self.numbers),
        )
        steps = (x for x in found._probe(combines=False).body.walk() if isinstance(x, Step))
        cost = max(1, costs.instructions(x.instruction.name for x in steps) / 4)
        return replace(found, cost=cost, key=found.printed() if self.key is None else self.key)

    def printed(self) -> str:
        return lang.to_cuda(self._probe())

    def _probe(self, *, combines: bool = True) -> Program:
        """Trace a kernel that uses its functions on fragments of 2 by 2."""

        def kernel(args: Arguments) -> None:
            assert self.dtype is not None
            data, numbers, places = args.pointer("values", self.dtype), self.declare(args), iter(range(2**20))

            def pair(count: int) -> list[Element]:
                return [[data[next(places)] for _ in range(count)] for _ in range(2)]

            acc = [pair(len(self.zeros)), pair(len(self.zeros))]
            acc = self.step(acc, pair(self.parts), pair(self.parts), numbers)
            if combines and self.combine:
                acc.append([self.combined(acc[0][0], acc[1][1], numbers)])
            for value in (x for row in acc for element in row for x in element):
                data[next(places)] = value

        return lang.trace(kernel, "probe", threads=32)

    def declare(self, args: Arguments) -> list[Value]:
        return [args.scalar(f"operator_number_{i}", x) for i, x in enumerate(self.number_dtypes or ())]

    def step(
        self, acc: list[list[Element]], a: list[Element], b: list[Element], numbers: Sequence[Value]
    ) -> list[list[Element]]:
        """Return the accumulators after one k."""
        dtype, given = acc[0][0][0].dtype, [[self._whole(x) for x in row] for row in acc]
        operands = ([tuple(x) if self.takes_complex else x[0] for x in side] for side in (a, b))
        accumulate: Callable[..., object] = self.accumulate
        if accumulate(given, *operands, *numbers) is not None:
            raise TypeError("an Operator's function returns nothing. Assign to `acc[y][x]` instead.")
        return [[self._each(x, dtype) for x in row] for row in given]

    def combined(self, earlier: Element, later: Element, numbers: Sequence[Value]) -> Element:
        assert self.combine
        return self._each(self.combine(self._whole(earlier), self._whole(later), *numbers), later[0].dtype)

    def _whole(self, acc: Sequence[Any]) -> Any:
        return tuple(acc) if isinstance(self.zero, tuple) else acc[0]

    def _each(self, whole: Any, dtype: DType) -> Element:
        values = whole if isinstance(whole, tuple | list) else (whole,)
        if len(values) != len(self.zeros):
            raise TypeError(f"this Operator's zero has {len(self.zeros)} sums, and it gave {len(values)}")
        return [lift(x, dtype) for x in values]


def is_real_number(x: object) -> bool:
    return isinstance(x, int | float | np.integer | np.floating | np.bool_)


def zero_of(zero: float, sum_dtype: DType) -> float:
    """Where the type has no infinity, its extreme stands for one."""
    if sum_dtype.kind == "f":
        return float(zero)
    least, most = (0, 1) if sum_dtype.kind == "b" else (np.iinfo(sum_dtype).min, np.iinfo(sum_dtype).max)
    if math.isinf(zero):
        return most if zero > 0 else least
    if not (least <= zero <= most and zero == int(zero)):
        raise ValueError(
            f"the operator's zero, {zero}, is not a value of {sum_dtype}. Use operands that hold it."
        )
    return int(zero)


def working_dtype(sum_dtype: DType) -> DType:
    """Return the type to compute in. Integers are unsigned, since only those wrap in C++."""
    if sum_dtype.kind in "biu":
        return U64 if sum_dtype.itemsize == 8 else U32
    return sum_dtype if sum_dtype.itemsize == 8 else F32


def snake(height: int, width: int) -> Iterator[tuple[int, int]]:
    """Yield every (y, x), in an order in which each term reuses an operand of the one before."""
    return ((y, x) for y in range(height) for x in range(width)[:: -1 if y % 2 else 1])


def _plus_times(acc: list[list[Value]], a: list[Value], b: list[Value]) -> None:
    for y, x in snake(len(a), len(b)):
        acc[y][x] = fma(a[y], b[x], acc[y][x]) if a[y].dtype.kind == "f" else acc[y][x] + a[y] * b[x]


PLUS_TIMES = Operator(
    _plus_times, 0, lambda x, y: x + y, on_arrays=np.matmul, ignores_zeros=True, key="plus_times"
)


def complex_terms(height: int, width: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield (y, x, a's part, b's part) for each real term of a complex product.

    Each value of b is reused for all of a, and the two terms of one accumulator are far apart.
    """
    for j in range(2):
        for x, y in snake(width, 2 * height):
            yield y % height, x, y // height, j


@cache
def complex_operator(conjugate_a: bool, conjugate_b: bool) -> Operator:
    """Return the operator that takes four real multiply-adds for each complex term."""

    def accumulate(acc: list[list[Any]], a: list[Element], b: list[Element]) -> None:
        for y, x, i, j in complex_terms(len(a), len(b)):
            is_negative = (i * j + i * conjugate_a + j * conjugate_b) % 2
            total = acc[y][x] = list(acc[y][x])
            total[i ^ j] = fma(-a[y][i] if is_negative else a[y][i], b[x][j], total[i ^ j])

    def on_arrays(a: Array, b: Array) -> tuple[Array, Array]:
        product = (a.conj() if conjugate_a else a) @ (b.conj() if conjugate_b else b)
        return product.real, product.imag

    return Operator(
        accumulate,
        (0, 0),
        lambda x, y: (x[0] + y[0], x[1] + y[1]),
        on_arrays=on_arrays,
        takes_complex=True,
        ignores_zeros=True,
        key=("complex", conjugate_a, conjugate_b),
    )


def conjugates_of(operator: Operator) -> tuple[bool, bool] | None:
    """Return the arguments of `complex_operator` that gave this operator, or None if it is another."""
    choices = itertools.product((False, True), repeat=2) if operator.takes_complex else ()
    return next(
        ((a, b) for a, b in choices if operator.accumulate is complex_operator(a, b).accumulate), None
    )


def is_sum_of_products(operator: Operator) -> bool:
    """Return whether it is the ordinary product, real or complex, whose terms may be added in any order."""
    return operator is PLUS_TIMES or conjugates_of(operator) is not None
