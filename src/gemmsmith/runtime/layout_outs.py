"""Refuse a Layout as `out` if it maps two elements to one address, since their threads would race."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from gemmsmith.arrays import CPU
from gemmsmith.core.call import Operand, Spec, as_operand
from gemmsmith.core.formats import IndexedLayout
from gemmsmith.core.view import View
from gemmsmith.expression import Expression, evaluate
from gemmsmith.expression.form import POSITION, parse
from gemmsmith.lang.types import Array
from gemmsmith.runtime.binding import BoundPlan
from gemmsmith.runtime.on_numpy import array_at

# An index function takes row indices as a column vector and column indices as a row vector. It returns the
# index along each axis of the data.
_Index: TypeAlias = Callable[[Array, Array], list[Array]]

_CHUNK = 2**16  # elements, whose indices are computed at once
_LINEAR = "add", "subtract", "negative", "positive", "multiply"


def with_layout_checks(plan: BoundPlan, spec: Spec, views: Sequence[View]) -> BoundPlan:
    """Check each Layout that the call writes, unless its index reads an array in GPU memory."""
    layouts = [
        (x.layout.kind, tuple(x.data.shape), x.layout.numbers, list(map(_as_view, x.layout.arrays)))
        for out in spec.bind(views).outs
        for x in _layouts_in(out)
        if x.layout and (not x.layout.arrays or views[0].device == CPU)
    ]
    if not layouts:
        return plan

    def check_and_run(arrays: Any, addresses: list[Any], numbers: Sequence[Any]) -> Any:
        for layout, sizes, slots, tables in layouts:
            own = tuple([numbers[i] for i in slots])
            if tables:
                _check(layout, sizes, own, [array_at(x.region, addresses[x.slot]) for x in tables])
            else:
                _check_once(layout, sizes, own)
        return plan(arrays, addresses, numbers)

    return check_and_run


def _layouts_in(x: Any) -> list[Operand]:
    """Return the operands in `x` that have a Layout. Each part of a SplitComplex or a Dual may have one."""
    if type(x) is not Operand:
        return []
    if x.layout:
        return [x]
    return [y for inner in (x.data, *(x.encoding.arrays if x.encoding else ())) for y in _layouts_in(inner)]


def _as_view(x: Any) -> View:
    view: View = as_operand(x).data
    return view.transposed() if as_operand(x).transposed else view


def _check(
    layout: IndexedLayout, sizes: tuple[int, ...], numbers: Sequence[Any], tables: Sequence[Array] = ()
) -> None:
    if 0 in layout.shape or 0 in sizes:
        return

    def index(rows: Array, cols: Array) -> list[Array]:
        elements = [np.broadcast_to(x, layout.shape)[rows, cols] for x in tables]
        return evaluate(layout.index, (), elements, numbers, (rows, cols))

    reads, is_linear = _positions_read(layout.index, tuple([x.shape for x in tables]))
    if is_linear and _is_one_to_one(index, layout.shape):
        return
    rows, cols = (np.arange(size) for size in layout.shape)
    if any(len(x) == 2 for x in reads):
        _check_elements(index, sizes, rows, cols)
        return
    # No axis depends on both the row and the column, so it is enough to check one written row and one written
    # column.
    written = []
    for position, line in zip(POSITION, ((rows[:, None], cols[:1]), (rows[:1, None], cols)), strict=True):
        is_inside = np.ones(np.broadcast(*line).shape, bool)
        for x, size, read in zip(index(*line), sizes, reads, strict=True):
            if read <= {position}:
                is_inside &= (x >= 0) & (x < size)
        written.append(np.flatnonzero(is_inside)[:1])
    _check_elements(index, sizes, rows, written[1])
    _check_elements(index, sizes, written[0], cols)


_check_once = lru_cache(maxsize=4096)(_check)


@lru_cache(maxsize=256)
def _positions_read(index: Expression, shapes: tuple[tuple[int, ...], ...]) -> tuple[list[set[str]], bool]:
    """Return the positions that each axis's index depends on, and whether all are linear in those."""
    parsed, is_linear = parse(index.text), not shapes
    reads = {name: {name} for name in POSITION}
    for name, place in parsed.arrays.items():
        reads[name] = {x for x, size in zip(POSITION, (1, 1, *shapes[place])[-2:], strict=True) if size > 1}
    is_linear &= all(kind is int for kind in parsed.numbers.values())
    for target, operation, operands in parsed.steps:
        varying = [reads[name] for name in operands if reads.get(name)]
        reads[target] = set().union(*varying)
        is_linear &= operation in _LINEAR and not (operation == "multiply" and len(varying) == 2)
    return [reads.get(name, set()) for name in parsed.results], is_linear


def _is_one_to_one(index: _Index, shape: tuple[int, int]) -> bool:
    """Return True if a linear index surely gives each element its own place."""
    corners = [x.tolist() for x in index(np.arange(2)[:, None], np.arange(2))]
    steps = [(x[1][0] - x[0][0], x[0][1] - x[0][0]) for x in corners]  # for a row down, and a column across
    if any(abs(step) >= 2**31 for pair in steps for step in pair):  # its integers might wrap
        return False
    down, across = next((pair for pair in steps if any(pair)), (0, 0))
    if any(x * across != y * down for x, y in steps):
        return True
    # The nearest two elements that collide are `across / divisor` rows and `down / divisor` columns apart.
    divisor = int(np.gcd(down, across))
    return divisor > 0 and (abs(across) // divisor >= shape[0] or abs(down) // divisor >= shape[1])


def _check_elements(index: _Index, sizes: tuple[int, ...], rows: Array, cols: Array) -> None:
    """Raise ValueError if two elements in those rows and columns map to the same place in the data."""
    height = max(1, _CHUNK // max(len(cols), 1))
    is_taken = np.zeros(sizes, bool).reshape(-1) if len(rows) > height else None
    for start in range(0, len(rows), height):
        indices = index(rows[start : start + height, None], cols)
        is_inside = np.all([(x >= 0) & (x < size) for x, size in zip(indices, sizes, strict=True)], axis=0)
        places = np.sort(np.ravel_multi_index([x[is_inside].astype(np.int64) for x in indices], sizes))
        repeats = places[1:][places[1:] == places[:-1]]
        if is_taken is not None:
            repeats = repeats if repeats.size else places[is_taken[places]]
            is_taken[places] = True
        if repeats.size:
            place = ", ".join(map(str, np.unravel_index(repeats[0], sizes)))
            raise ValueError(
                f"out's Layout sends more than one element to data[{place}], so it can't hold a result. "
                "Give each element a place of its own, or the index -1 to leave it unwritten."
            )
