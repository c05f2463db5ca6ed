"""Reduce a warp's part of a tile in registers and by shuffles, and store a partial state for each line.

A *line* is a row or a column that is reduced to one value. `reducing_pass.py` combines the partial states in
a fixed order, so there are no atomics, and the bits are the same each time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.core.problem import Reducing
from gemmsmith.kernels.epilogue.access import Strided
from gemmsmith.kernels.epilogue.monoids import State, monoid_of
from gemmsmith.kernels.epilogue.output import Cursor, Runs
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.lang import BOOL, Index, Value, Var, lift, when, where

ROWS, COLUMNS = -1, -2  # the axis that is reduced to give a value for each row, and for each column
_MOST_WAITING = 64  # values, which are then reduced together


class WarpLayout(NamedTuple):
    """A warp holds a rectangle of the result, whose corner lies at a multiple of its sides."""

    height: int
    width: int
    row_lanes: tuple[int, ...]  # the lanes whose numbers differ only in these bits hold the same rows

    def side(self, axis: int) -> int:
        return self.width if axis == ROWS else self.height

    def lanes(self, axis: int) -> list[int]:
        """Return the bits in which the lanes that share a line differ."""
        return [bit for bit in (1, 2, 4, 8, 16) if (bit in self.row_lanes) == (axis == ROWS)]


class TileReduction:
    """All the reductions of one thread's elements, which are counted from a cursor."""

    def __init__(self, cursor: Cursor, layout: WarpLayout) -> None:
        pairs = zip(cursor.arrays.output.reductions, cursor.arrays.partials, strict=True)
        self.each = [_Lines(x, partials, cursor, layout) for x, partials in pairs]
        self.first = len(cursor.arrays.outs)

    def take(self, runs: Mapping[tuple[int, int], Runs]) -> None:
        """Take the reduced outputs out of finished runs, which are keyed by (down, across)."""
        for (down, across), outputs in runs.items():
            for lines, run in zip(self.each, outputs[self.first :], strict=True):
                lines.add(down, across, run)
            del outputs[self.first :]

    def store(self, axis: int) -> None:
        """Store the lines along that axis, which must be complete. The whole warp must call this."""
        for lines in self.each:
            if lines.axis == axis and (lines.waiting or lines.states):
                lines.store()


class _Lines:
    """One reduction's lines in one thread."""

    def __init__(
        self, reducing: Reducing, partials: Sequence[Strided], cursor: Cursor, layout: WarpLayout
    ) -> None:
        self.axis, self.monoid, self.partials = reducing.axis, monoid_of(reducing), partials
        self.cursor, self.layout = cursor, layout
        place, sides = cursor.place, (cursor.rows_left, cursor.cols_left)
        self.first, (self.lines_left, self.items_left) = (
            (place.col, sides) if self.axis == ROWS else (place.row, sides[::-1])
        )
        self.waiting: dict[int, dict[int, Value]] = {}  # by the line, and then by the offset along it
        self.states: dict[int, State] = {}

    def add(self, down: int, across: int, run: Sequence[Value]) -> None:
        for i, value in enumerate(run):
            line, offset = (down, across + i) if self.axis == ROWS else (across + i, down)
            self.waiting.setdefault(line, {})[offset] = value.to(self.monoid.dtype)
        if sum(map(len, self.waiting.values())) >= _MOST_WAITING:
            self._fold()

    def _fold(self) -> None:
        lines = {line: {i: Var(values[i]) for i in sorted(values)} for line, values in self.waiting.items()}
        self.waiting = {}
        with when(self.items_left <= max(map(max, lines.values()))):  # so only a tile at the edge pays
            for offset, value in (pair for values in lines.values() for pair in values.items()):
                value.set(where(self.items_left > offset, value, self.monoid.padding))
        for line, values in lines.items():
            state = self.monoid.of(list(values.values()), self.first, list(values))
            self.states[line] = (
                self.monoid.combined(self.states[line], state) if line in self.states else state
            )

    def store(self) -> None:
        if self.waiting:
            self._fold()
        lines: list[tuple[Index, State]] = list(self.states.items())
        self.states, thread, leads = {}, lang.thread_index(), lift(True, BOOL)
        for bit in self.layout.lanes(self.axis):
            is_upper = thread & bit != 0
            if len(lines) % 2:
                lines, leads = [(line, self._met(x, x, bit)) for line, x in lines], leads & ~is_upper
                continue
            # Each of the two lanes takes over half of the lines, which halves the shuffles.
            lines = [
                (where(is_upper, j, i), self._met(_chosen(is_upper, y, x), _chosen(is_upper, x, y), bit))
                for (i, x), (j, y) in zip(lines[::2], lines[1::2], strict=True)
            ]
        place, side = self.cursor.place, self.layout.side(self.axis)
        part = self.first // side
        leads &= self.items_left + self.first % side > 0
        corner = Place(place.batch, *((place.row, part) if self.axis == ROWS else (part, place.col)))
        for field, partials in enumerate(self.partials):
            start = partials.start(corner)
            for line, state in lines:
                down, across = (line, 0) if self.axis == ROWS else (0, line)
                partials.store(start, down, across, leads & (self.lines_left > line), state[field])

    def _met(self, kept: State, sent: State, bit: int) -> State:
        return self.monoid.combined(kept, [lang.shuffle(x, lang.thread_index() ^ bit) for x in sent])


def _chosen(condition: Value, yes: State, no: State) -> State:
    return [where(condition, x, y) for x, y in zip(yes, no, strict=True)]
