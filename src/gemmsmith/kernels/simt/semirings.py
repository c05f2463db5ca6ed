"""Two semirings for which the portable kernel keeps more than their accumulators in its main loop."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from gemmsmith import lang
from gemmsmith.core.operators import Operator, snake
from gemmsmith.core.semirings import SemiringOperator, has_changed
from gemmsmith.kernels.operands.strided import Operand, Window
from gemmsmith.lang import F32, I32, Registers, Value, Var, loop, where

Rows: TypeAlias = list[list[Registers]]  # `rows[y][i][x]` is the accumulator i of a thread's element (y, x)

_SEARCHED_AT_ONCE = 4  # values of k. Neighbours along K share a sector.
_LEAST_EXPONENT = -2000.0  # gives 0 in either type


def is_log_sum(operator: Operator) -> bool:
    return type(operator) is SemiringOperator and operator.is_log_sum


def running_log_sum(operator: Operator) -> Operator:
    """Return the operator that keeps the largest term, and the sum of the others' exponentials over its own.

    That takes one exponential for each term, where `logaddexp` takes a logarithm too.
    """
    assert type(operator) is SemiringOperator

    def accumulate(acc: list[list[Any]], a: list[Value], b: list[Value], *numbers: Value) -> None:
        for y, x in snake(len(a), len(b)):
            (largest, others), term = acc[y][x], operator.term(a[y], b[x], *numbers)
            ratio = _smaller_over_larger(term - largest)
            others = where(term > largest, lang.fma(others, ratio, ratio), others + ratio)
            acc[y][x] = lang.maximum(largest, term), others

    return Operator(accumulate, (-math.inf, 0.0), dtype=operator.dtype, number_dtypes=operator.number_dtypes)


def _smaller_over_larger(difference: Value) -> Value:
    """Two equal infinities differ by NaN, which `fmax` drops. A term that is NaN reaches the largest."""
    exponent = lang.apply("fmax", -abs(difference), _LEAST_EXPONENT)
    is_quick = difference.dtype == F32
    return lang.exp2_approx(exponent * math.log2(math.e)) if is_quick else lang.apply("exp", exponent)


def finish_log_sums(rows: Rows) -> None:
    for row in rows:
        largest, others = row[0], row.pop()
        for x in range(len(largest)):
            largest[x] = largest[x] + lang.apply("log1p", others[x])


def terms_in_group(span: int) -> int:
    """Return the size of the groups of `Winners`. Small ones slow the main loop, large ones the search."""
    return 4 if span < 256 else 8 if span < 2048 else 16


class Winners:
    """This finds the k that won each element.

    A compare and a select for each term would take longer than the terms. So the main loop only notes the
    last group of terms that changed each value, and `search` then reads that group again.
    """

    def __init__(self, operator: Operator, rows: Rows, window: Window, group: int, padding: Value) -> None:
        """A group has `group` terms, but the first K tile lacks its first `padding` terms."""
        assert type(operator) is SemiringOperator
        self.operator, self.rows, self.window, self.group = operator, rows, window, group
        self.places = list(itertools.product(range(len(rows)), range(len(rows[0][0]))))
        self.before = {(y, x): Var(rows[y][0][x]) for y, x in self.places}
        self.starts = {place: Var(window.first) for place in self.places}
        self.next_start = Var(window.first - padding % group)

    def end_group(self) -> None:
        start = lang.maximum(self.next_start, self.window.first)
        for y, x in self.places:
            value, before, own = self.rows[y][0][x], self.before[y, x], self.starts[y, x]
            own.set(where(has_changed(before, value), start, own))
            before.set(value)
        self.next_start.set(self.next_start + self.group)

    def search(
        self,
        sources: tuple[Operand, Operand],
        lines: tuple[Sequence[Value], Sequence[Value]],
        swapped: bool,
        numbers: Sequence[Value],
    ) -> None:
        """Set the second accumulators. `lines` has the thread's rows of a, and those of b's transpose."""
        for y, (values, indices) in enumerate(self.rows):  # The loads of more than a row would spill.
            found = Registers.filled(len(values), 0, I32)
            for step in loop(0, self.group, _SEARCHED_AT_ONCE, unroll=1):
                for x, col in enumerate(lines[1]):
                    is_open, winner = found[x] == 0, lang.lift(0)
                    for i in reversed(range(_SEARCHED_AT_ONCE)):
                        k = lang.minimum(self.starts[y, x] + step + i, self.window.stop - 1)
                        places = zip(sources, (lines[0][y], col), strict=True)
                        pair = [source.data.load(source.index(line, k), is_open) for source, line in places]
                        term = self.operator.term(*pair[:: -1 if swapped else 1], *numbers)
                        winner = where((term == values[x]) | (term != term), k + 1, winner)
                    found[x] = where(is_open, winner, found[x])
            for x, winner in enumerate(found):
                indices[x] = winner.to(values[x].dtype)
