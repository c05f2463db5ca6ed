"""Reduce a warp's part of a tile in registers and by shuffles, and store a partial state for each line.

A *line* is a row or a column that is reduced to one value. `reducing_pass.py` combines the partial states in
a fixed order, so there are no atomics, and the bits are the same each time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.core.problem import Reducing
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.epilogue.monoids import Running, State, monoid_of
from gemmsmith.kernels.epilogue.output import Cursor, Output, Partials, Runs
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

    def __init__(
        self,
        cursor: Cursor,
        layout: WarpLayout,
        running: RunningRows | None = None,
        *,
        has_all_columns: bool | None = None,
    ) -> None:
        """With `running` states, the rows are added to those, and not stored.

        `has_all_columns` says whether the tile lies before the last column, if the caller knows.
        """
        pairs = zip(cursor.arrays.output.reductions, cursor.arrays.partials, strict=True)
        self.each = [_Lines(x, partials, cursor, layout) for x, partials in pairs]
        for i, lines in enumerate(self.each):
            lines.is_whole = has_all_columns if lines.axis == ROWS else None
            lines.running = running.states[i] if running else {}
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
            if lines.axis == axis:
                lines.store()


class RunningRows:
    """The states of a thread's rows, which stay in registers from one tile to the next along those rows."""

    def __init__(self, reductions: Sequence[Reducing], downs: Sequence[int]) -> None:
        self.states = [{down: monoid_of(x).running() for down in downs} for x in reductions]

    @staticmethod
    def can_hold(output: Output) -> bool:
        return not output.outs and all(x.axis == ROWS for x in output.reductions)

    @staticmethod
    def kept_registers(output: Output) -> int:
        """Return how many registers each row takes beside its states."""
        return sum(monoid_of(x).kept_values * ceil_div(x.dtype.itemsize, 4) for x in output.reductions)

    def store(self, cursor: Cursor, layout: WarpLayout, part: Value) -> None:
        """Store the states as that part of their rows, and start again. The whole warp must call this."""
        for states, lines in zip(self.states, TileReduction(cursor, layout).each, strict=True):
            lines.store_states([(down, x.state()) for down, x in states.items()], part, lift(True, BOOL))
            for state in states.values():
                state.restart()


class _Lines:
    """One reduction's lines in one thread."""

    def __init__(self, reducing: Reducing, partials: Partials, cursor: Cursor, layout: WarpLayout) -> None:
        self.axis, self.monoid, self.partials = reducing.axis, partials.monoid, partials
        self.cursor, self.layout = cursor, layout
        place, sides = cursor.place, (cursor.rows_left, cursor.cols_left)
        self.first, (self.lines_left, self.items_left) = (
            (place.col, sides) if self.axis == ROWS else (place.row, sides[::-1])
        )
        self.is_whole: bool | None = None  # whether no element is past the edge, if that is known
        self.waiting: dict[int, dict[int, Value]] = {}  # by the line, and then by the offset along it
        self.states: dict[int, State] = {}
        self.running: dict[int, Running] = {}  # takes the place of `states`

    def add(self, down: int, across: int, run: Sequence[Value]) -> None:
        for i, value in enumerate(run):
            line, offset = (down, across + i) if self.axis == ROWS else (across + i, down)
            self.waiting.setdefault(line, {})[offset] = value.to(self.monoid.dtype)
        if sum(map(len, self.waiting.values())) >= _MOST_WAITING:
            self._fold()

    def _fold(self) -> None:
        lines = {line: dict(sorted(values.items())) for line, values in self.waiting.items()}
        self.waiting = {}
        if self.is_whole is None:
            registers = {line: {i: Var(x) for i, x in values.items()} for line, values in lines.items()}
            with when(self.items_left <= max(map(max, lines.values()))):  # so only a tile at the edge pays
                for offset, value in (pair for values in registers.values() for pair in values.items()):
                    value.set(self._masked(offset, value))
            lines = {line: dict(values) for line, values in registers.items()}
        elif not self.is_whole:
            lines = {
                line: {i: self._masked(i, x) for i, x in values.items()} for line, values in lines.items()
            }
        for line, values in lines.items():
            if self.running:
                self.running[line].add(list(values.values()), self.first, list(values))
                continue
            state = self.monoid.of(list(values.values()), self.first, list(values))
            self.states[line] = (
                self.monoid.combined(self.states[line], state) if line in self.states else state
            )

    def _masked(self, offset: int, value: Value) -> Value:
        return where(self.items_left > offset, value, self.monoid.padding)

    def store(self) -> None:
        """Store the lines that have been added to since the last time."""
        if self.waiting:
            self._fold()
        lines, self.states, side = list(self.states.items()), {}, self.layout.side(self.axis)
        if lines:
            self.store_states(lines, self.first // side, self.items_left + self.first % side > 0)

    def store_states(self, lines: Sequence[tuple[Index, State]], part: Value, has_part: Value) -> None:
        """Combine the lanes' states of each line, and store the results as that part of the lines."""
        thread, leads = lang.thread_index(), has_part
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
        place = self.cursor.place
        corner = Place(place.batch, *((place.row, part) if self.axis == ROWS else (part, place.col)))
        for line, state in lines:
            down, across = (line, 0) if self.axis == ROWS else (0, line)
            self.partials.store(corner, down, across, leads & (self.lines_left > line), state)

    def _met(self, kept: State, sent: State, bit: int) -> State:
        return self.monoid.combined(kept, [lang.shuffle(x, lang.thread_index() ^ bit) for x in sent])


def _chosen(condition: Value, yes: State, no: State) -> State:
    return [where(condition, x, y) for x, y in zip(yes, no, strict=True)]
