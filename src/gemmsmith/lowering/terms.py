"""Change what an expression reads and returns."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, TypeAlias

from gemmsmith.expression import IDENTITY, Expression
from gemmsmith.expression.form import parse
from gemmsmith.expression.rewrites import Writer, walk
from gemmsmith.expression.traced import apply

# An operand's name, such as "acc0", "array2", "row" or "#0", or an operation's name and then its terms.
Term: TypeAlias = str | tuple[Any, ...]


def signed(term: Term, *, negative: bool) -> Term:
    return ("negative", term) if negative else term


@lru_cache(maxsize=1024)
def rewired(
    expression: Expression,
    accs: tuple[Term, ...] = (),
    arrays: tuple[Term, ...] = (),
    results: tuple[int | Term, ...] | None = None,
    times: Expression = IDENTITY,
) -> Expression:
    """Return the expression with these terms for its first accumulators and arrays, and the same numbers.

    `results` makes it return a tuple: of its own outputs by their places, and of terms. In a term, "times"
    is the function `times` of two values, whose numbers come before the expression's.
    """
    writer, parsed = Writer(), parse(expression.text)
    product = parse(times.text)
    constants = writer.fixed(product) | {name: writer.number(kind) for name, kind in product.numbers.items()}

    def value(term: Term) -> Any:
        if isinstance(term, str):
            return writer.operand(term)
        if term[0] == "times":
            return walk(product, constants | {"acc0": value(term[1]), "acc1": value(term[2])}, apply)[0]
        return apply(term[0], *map(value, term[1:]))

    def outputs() -> Any:
        values = writer.fixed(parsed) | {name: writer.number(kind) for name, kind in parsed.numbers.items()}
        for places, terms in ((parsed.accs, accs), (parsed.arrays, arrays)):
            values |= {name: value(terms[i] if i < len(terms) else name) for name, i in places.items()}
        found = walk(parsed, values, apply)
        if results is not None:
            return tuple(found[x] if isinstance(x, int) else value(x) for x in results)
        return tuple(found) if expression.returns_tuple else found[0]

    return writer.written(outputs)


@lru_cache(maxsize=256)
def returning(terms: tuple[Term, ...]) -> Expression:
    """Return an expression that has these terms as its outputs."""
    accs = " ".join(f"acc{i}" for i in range(len(terms)))
    return rewired(Expression(f"return {accs}"), terms, results=tuple(range(len(terms))))
