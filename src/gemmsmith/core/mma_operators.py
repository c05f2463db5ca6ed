"""Operators that run on tensor cores: sums of products of elementwise functions of A and of B."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import Any, ClassVar, NoReturn

from gemmsmith.core.arithmetic import is_fp8, rank
from gemmsmith.core.operators import Element, Operator, Terms, snake
from gemmsmith.expression import Expression, number_dtypes, record
from gemmsmith.expression.outputs import accumulators_behind, only_output
from gemmsmith.expression.traced import apply
from gemmsmith.lang import F16, F32, DType, Value, fma
from gemmsmith.lang.types import Array

MOST_ACCUMULATORS, MOST_MMAS = 4, 8


@dataclass(frozen=True)
class MmaOperator:
    """`function(a, b, mma)` returns an accumulator, or a tuple of them, as sums of `mma(f(a), g(b))`.

    `a` and `b` stand for fragments of the operands, and `f` and `g` are elementwise, as transforms are.
    """

    function: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"an MmaOperator is made of a function of a, b and mma, not {self.function!r}")

    def recorded(self) -> RecordedMmaOperator:
        counts: list[int] = []

        def factors(a: Any, b: Any) -> tuple[Any, ...]:
            found = self.function(a, b, lambda x, y: SumOfMmas(((x, y),)))
            sums = found if isinstance(found, tuple) else (found,)
            if not sums or not all(isinstance(x, SumOfMmas) for x in sums):
                _refuse()
            counts[:] = [len(x.pairs) for x in sums]
            return tuple([factor for x in sums for pair in x.pairs for factor in pair])

        expression, arrays, numbers = record(factors, accumulators=2)
        if arrays or expression.uses_position:
            raise TypeError(
                "an MmaOperator can close over numbers, but can't use an array, `gs.row()` or "
                "`gs.column()`. Use them in a transform or in the epilogue."
            )
        if len(counts) > MOST_ACCUMULATORS or sum(counts) > MOST_MMAS:
            raise ValueError(
                f"this MmaOperator has {len(counts)} accumulators and {sum(counts)} MMAs, and the limits are "
                f"{MOST_ACCUMULATORS} and {MOST_MMAS}. Share them out between two products."
            )
        if any(1 - i % 2 in accumulators_behind(expression, i) for i in range(expression.outputs)):
            raise TypeError("in `mma(x, y)`, x can depend only on a, and y only on b")
        return RecordedMmaOperator(expression, tuple(counts), numbers)


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(
        "an MmaOperator returns `mma(x, y)`, sums and differences of those, or a tuple of such sums. Do any "
        "other arithmetic on x, on y or in the epilogue."
    )


@dataclass(frozen=True)
class SumOfMmas:
    """What `mma` returns while the user's function is recorded."""

    pairs: tuple[tuple[Any, Any], ...]

    def __add__(self, other: Any) -> SumOfMmas:
        return SumOfMmas(self.pairs + other.pairs) if isinstance(other, SumOfMmas) else _refuse()

    def __neg__(self) -> SumOfMmas:
        return SumOfMmas(tuple([(apply("multiply", x, -1.0), y) for x, y in self.pairs]))

    def __sub__(self, other: Any) -> SumOfMmas:
        return self + -other if isinstance(other, SumOfMmas) else _refuse()

    __radd__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = _refuse


@dataclass(frozen=True)
class RecordedMmaOperator:
    """An MmaOperator whose function is an expression. Its numbers take no part in its equality."""

    factors: Expression  # returns the left and the right factor of each MMA in turn
    counts: tuple[int, ...]  # the MMAs of each accumulator
    numbers: tuple[Any, ...] = field(compare=False)
    # `for_operands` fills these in.
    rounded_to: DType = F32
    is_tf32: bool = False

    takes_complex: ClassVar[bool] = False

    @property
    def zeros(self) -> tuple[int, ...]:
        return (0,) * len(self.counts)

    def for_operands(self, dtype: DType, precision: str | None) -> RecordedMmaOperator:
        if rank(dtype) != rank(F32):
            raise TypeError(f"an MmaOperator multiplies real floats, not {dtype}. Convert the operands.")
        return replace(self, rounded_to=F16 if is_fp8(dtype) else dtype, is_tf32=precision == "tf32")

    def typed(self, sum_dtype: DType) -> Operator:
        """Return the same sums as an Operator, which NumPy and the portable kernel can run too."""
        factors = (only_output(self.factors, i)[0] for i in range(self.factors.outputs))
        pairs = tuple([tuple([(next(factors), next(factors)) for _ in range(n)]) for n in self.counts])
        terms = Terms(pairs, self.rounded_to, self.is_tf32, number_dtypes(self.factors, sum_dtype, ()))

        def accumulate(totals: list[list[Any]], a: list[Value], b: list[Value], *numbers: Value) -> None:
            of_a, of_b = (
                {f: [terms.factor(f, x, numbers) for x in values] for f in terms.functions(side)}
                for side, values in enumerate((a, b))
            )
            for y, x in snake(len(a), len(b)):
                element = totals[y][x] = list(totals[y][x])
                for i, own in enumerate(pairs):
                    for f, g in own:
                        element[i] = fma(of_a[f][y], of_b[g][x], element[i])

        def combine(earlier: Element, later: Element, *numbers: Value) -> Element:
            return list(map(add, earlier, later))

        def on_arrays(a: Array, b: Array, *numbers: float) -> Sequence[Array]:
            def product(pair: tuple[Expression, Expression]) -> Array:
                return terms.factors(pair[0], a, numbers) @ terms.factors(pair[1], b, numbers)

            return tuple([reduce(add, map(product, own)) for own in pairs])

        return Operator(
            accumulate,
            self.zeros,
            combine,
            numbers=self.numbers,
            on_arrays=on_arrays,
            key=terms,
            number_dtypes=terms.number_dtypes,
            terms=terms,
        ).typed(sum_dtype)
