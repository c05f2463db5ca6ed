"""Choose which pairs of an einsum's operands to multiply, and in what order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gemmsmith.core.subscripts import extents

_MOST_REPEATED = 2**20  # elements. Up to here, repeating an operand costs less than another launch or two.


class Step(NamedTuple):
    """One contraction. `a` and `b` are indices into the operands, followed by each earlier step's result."""

    a: int
    b: int | None  # None stands for the number one, to sum `a` alone
    terms: tuple[str, str]
    output: str
    sums: bool  # true if it sums over an index whose size isn't 1


@lru_cache(maxsize=1024)
def steps_for(
    terms: tuple[str, ...], output: str, shapes: tuple[tuple[int, ...], ...], is_plain: bool
) -> list[Step]:
    """Return the contractions in order. There is only one unless `is_plain` (no operator or transform)."""
    sizes, known = extents(terms, shapes), list(terms)
    live, steps = list(range(len(terms))), []

    def step(a: int, b: int | None) -> None:
        live[:] = [x for x in live if x not in (a, b)]
        pair, wanted = (known[a], "" if b is None else known[b]), output + "".join(known[x] for x in live)
        kept = "".join(i for i in dict.fromkeys("".join(pair)) if i in wanted) if live else output
        steps.append(Step(a, b, pair, kept, any(sizes[i] != 1 and i not in kept for i in "".join(pair))))
        live.append(len(known))
        known.append(kept)

    if len(terms) == 1:
        step(0, None)
        return steps
    # An index that one operand has alone can join K, with the other operand repeated along it.
    for place, term in enumerate(terms if is_plain else ()):
        others = [known[x] for x in live if x != place]
        alone = _size(set(term) - set(output).union(*others), sizes)
        if alone > 1 and alone * max(_size(set(x), sizes) for x in others) > _MOST_REPEATED:
            step(place, None)
    for places in _path([known[x] for x in live], output, sizes):
        first, *rest = (live[x] for x in sorted(places))
        for other in rest:
            step(first, other)
            first = live[-1]
        live.append(live.pop(live.index(first)))
    return steps


def _size(indices: set[str], sizes: dict[str, int]) -> int:
    return math.prod(sizes[i] for i in indices)


def _path(terms: Sequence[str], output: str, sizes: dict[str, int]) -> Sequence[Sequence[int]]:
    if len(terms) == 2:
        return [(0, 1)]
    import opt_einsum

    shapes = [tuple(sizes[i] or 1 for i in term) for term in terms]
    path: Sequence[Sequence[int]] = opt_einsum.contract_path(
        f"{','.join(terms)}->{output}", *shapes, shapes=True
    )[0]
    return path
