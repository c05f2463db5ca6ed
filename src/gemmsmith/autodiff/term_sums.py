"""The derivatives of a TermSum, which are TermSums too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from gemmsmith.autodiff.passes import Passes
from gemmsmith.core.call import Call, Options, Part, transposed
from gemmsmith.core.shapes import Shape, result_shape
from gemmsmith.core.term_sums import TermSum, arrays_of
from gemmsmith.expression import IDENTITY, Expression, Recording, with_tangents
from gemmsmith.expression.form import parse
from gemmsmith.lang import DType
from gemmsmith.lowering.terms import rewired

LEFT, RIGHT, OWN = range(3)  # an array's side: it broadcasts against [m, k], [k, n] or [m, n]


class Terms(NamedTuple):
    """A TermSum whose arrays may be in any order, and needn't all be read."""

    expression: Expression
    arrays: tuple[Any, ...]
    sides: tuple[int, ...]
    numbers: tuple[Any, ...]
    shape: Shape  # of the sum
    k: int

    @staticmethod
    def of(call: Call) -> Terms:
        assert call.operator
        sides = [side for side, x in enumerate((*call.transforms, call.epilogue)) if x for _ in x.arrays]
        kind, _, numbers = call.operator
        return Terms(
            kind.expression, arrays_of(call), tuple(sides), numbers, result_shape(call), call.a.shape[-1]
        )

    def changed_by(self, tangents: Sequence[Any]) -> Terms:
        """Return the terms of the sum's tangent, from one for each array. None stands for zeros."""
        places = [i for i, x in enumerate(tangents) if x is not None]
        return self._replace(
            expression=_tangent(self.expression, tuple([x is not None for x in tangents])),
            arrays=(*self.arrays, *(tangents[i] for i in places)),
            sides=(*self.sides, *(self.sides[i] for i in places)),
        )

    def pulled_back(self, cotangent: Any, place: int) -> Terms:
        """Return the terms of one array's gradient, which has the whole shape of that array's side."""
        terms = self.changed_by([cotangent if i == place else None for i in range(len(self.arrays))])
        terms, side, (*batch, m, n) = terms._replace(sides=(*self.sides, OWN)), self.sides[place], self.shape
        if side == OWN:
            return terms
        # The array's side swaps roles with the sum's, and the arrays of the third side are transposed.
        arrays = [
            x if y in (side, OWN) else transposed(x) for x, y in zip(terms.arrays, terms.sides, strict=True)
        ]
        sides = [{side: OWN, OWN: side}.get(x, x) for x in terms.sides]
        shape, k = ((*batch, m, self.k), n) if side == LEFT else ((*batch, self.k, n), m)
        return terms._replace(arrays=tuple(arrays), sides=tuple(sides), shape=shape, k=k)

    def summed(self, passes: Passes, out_dtype: DType | None = None) -> Any:
        expression, order = _in_order(self.expression, self.sides)
        of_a, of_b, epilogue = (
            Recording(IDENTITY, tuple([self.arrays[i] for i in order if self.sides[i] == side]), ())
            for side in (LEFT, RIGHT, OWN)
        )
        dtype, (*batch, m, n) = passes.derivative.types.sum_dtype, self.shape
        empty = passes.ops.framework.empty  # The operands give only the shape and the type.
        unread = passes.ops.apply(lambda x: empty((), dtype, x), passes.like)
        a, b = (passes.ops.broadcast_to(unread, (*batch, *x)) for x in ((m, self.k), (self.k, n)))
        own = passes.call.options
        options = Options(out_dtype, batch_invariant=own.batch_invariant, max_sms=own.max_sms)
        return passes.ops.run(
            Call(a, (b,), epilogue, options, of_a, of_b, Part(TermSum(expression), (), self.numbers))
        )


def gradients(passes: Passes, cotangent: Any, summed: Callable[[Any, Any], Any]) -> list[tuple[Any, Any]]:
    """Return each wanted matrix of a TermSum's spec, with its gradient."""
    terms, wants = Terms.of(passes.call), passes.derivative.wants
    return [
        (own, summed(terms.pulled_back(cotangent, place).summed(passes), terms.arrays[place]))
        for place, own in enumerate(arrays_of(passes.derivative.spec))
        if wants(own)
    ]


def tangent(passes: Passes, changes: Call) -> Any:
    """Return a TermSum's tangent. `changes` is its call with tangents in place of the wanted arrays."""
    pairs = zip(arrays_of(changes), arrays_of(passes.derivative.spec), strict=True)
    tangents = [x if passes.derivative.wants(own) else None for x, own in pairs]
    return Terms.of(passes.call).changed_by(tangents).summed(passes, passes.derivative.types.results[0])


@lru_cache(maxsize=1024)
def _tangent(expression: Expression, is_changed: tuple[bool, ...]) -> Expression:
    """Return the expression's tangent, which takes the same arrays and then their tangents."""
    later = iter(range(len(is_changed), 2 * len(is_changed)))
    places = [place for i, x in enumerate(is_changed) for place in ((i, next(later)) if x else (i,))]
    both = with_tangents(expression, False, is_changed)
    return rewired(both, (), tuple([f"array{i}" for i in places]), (1,))


@lru_cache(maxsize=1024)
def _in_order(expression: Expression, sides: tuple[int, ...]) -> tuple[Expression, list[int]]:
    """Drop the arrays that the expression doesn't read, and sort the others by side.

    Return the new expression and the old index of each of its arrays.
    """
    order = sorted(parse(expression.text).arrays.values(), key=lambda i: (sides[i], i))
    names = [f"array{order.index(i)}" if i in order else "#0" for i in range(len(sides))]
    return rewired(expression, (), tuple(names)), order
