"""NumPy's rules for einsum's subscripts and shapes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from string import ascii_letters
from typing import Any

from gemmsmith.core.call import Call

_LABELS = r"[a-zA-Z0-9\x80-\U000fffff]*"
_TERM = re.compile(rf"{_LABELS}(\.\.\.)?{_LABELS}")
_FIRST_UNNAMED = 0x100000  # an ellipsis's axes get characters from here on, the last axis first
_LETTERS = "".join(sorted(ascii_letters))
_FIRST_FURTHER = 0x4E00  # the first code point for labels once the letters run out


@lru_cache(maxsize=1024)
def parse(subscripts: str, ranks: tuple[int, ...]) -> tuple[tuple[str, ...], str]:
    """Return a letter for each axis of each operand, and for each axis of the result."""
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    written = left.split(",")
    for term in (*written, output):
        if not _TERM.fullmatch(term):
            raise ValueError(
                f"each term of the subscripts has letters and at most one '...', unlike {term!r}"
            )
    if len(written) != len(ranks):
        raise ValueError(f"{subscripts!r} has {len(written)} terms, and there are {len(ranks)} operands")
    terms, most = [], 0
    for place, (term, rank) in enumerate(zip(written, ranks, strict=True)):
        unnamed = rank - len(term.replace("...", ""))
        if unnamed < 0 or (unnamed and "..." not in term):
            raise ValueError(
                f"operand {place} has {rank} axes, and its term is {term!r}. "
                "Give each axis a letter, or use '...'."
            )
        terms.append(term.replace("...", _unnamed(unnamed)))
        most = max(most, unnamed)
    if not arrow:
        output = "..." + "".join(sorted(i for i in left if i not in ".," and left.count(i) == 1))
    for i in output.replace("...", ""):
        if output.count(i) > 1 or i not in left:
            mistake = "twice" if i in left else "and no operand does"
            raise ValueError(
                f"the result's term has {i!r} {mistake}. It lists the indices to keep, once each."
            )
    return tuple(terms), output.replace("...", _unnamed(most))


def _unnamed(count: int) -> str:
    return "".join(chr(_FIRST_UNNAMED + axis) for axis in reversed(range(count)))


def extents(terms: Sequence[str], shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """Return each index's size. An axis of size 1 broadcasts against another operand's."""
    sizes: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for i, size in zip(term, shape, strict=True):
            if size != shape[term.index(i)]:
                raise ValueError(
                    f"{term!r} takes a diagonal along {i!r}, whose axes differ in {tuple(shape)}"
                )
            if size != 1 and sizes.get(i, 1) not in (1, size):
                name = f"the index {i!r}" if ord(i) < _FIRST_UNNAMED else "an axis of '...'"
                raise ValueError(f"{name} has size {sizes[i]} in one operand and {size} in another")
            if sizes.get(i, 1) == 1:
                sizes[i] = size
    return sizes


def of_call(call: Call) -> tuple[tuple[str, ...], str]:
    """Parse the subscripts of an einsum."""
    assert call.options.subscripts is not None
    return parse(call.options.subscripts, tuple([len(x.shape) for x in call.operands]))


def written(terms: Sequence[str], output: str) -> str:
    """Return subscripts that `parse` takes, for terms that may have any characters."""
    labels = {ord(x): _label(i) for i, x in enumerate(dict.fromkeys("".join(terms)))}
    return f"{','.join(terms)}->{output}".translate(labels)


def of_sublists(sublists: Sequence[Any], output: Any) -> str:
    """Return the subscripts for lists of labels. If `output` is None, the result has them in sorted order."""
    try:
        terms = [list(x) for x in (*sublists, *([] if output is None else [output]))]
        labels = sorted({x for term in terms for x in term if x is not Ellipsis})
    except TypeError:
        raise TypeError(
            "einsum takes a string of subscripts and then its operands, or else each operand followed by a "
            "list of its axes' labels, as in `einsum(a, [0, 1], b, [1, 2], [0, 2])`"
        ) from None
    names = {x: _label(i) for i, x in enumerate(labels)} | {Ellipsis: "..."}
    texts = ["".join(names[x] for x in term) for term in terms]
    return ",".join(texts) if output is None else f"{','.join(texts[:-1])}->{texts[-1]}"


def _label(place: int) -> str:
    """Return the label with this index. Labels sort in the order of their indices."""
    return _LETTERS[place] if place < len(_LETTERS) else chr(_FIRST_FURTHER + place)
