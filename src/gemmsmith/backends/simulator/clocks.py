"""Vector clocks track the happens-before order within one cluster.

An agent is a thread, or a unit that works beside the threads, such as the copies that complete one barrier.
Every access gets a time. A clock holds, for each agent, the time up to which its accesses are known to be
over. Synchronisation passes clocks on, so what a thread knows doesn't depend on the order of simulation.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from gemmsmith.backends.simulator.lanes import thread_name
from gemmsmith.backends.simulator.reports import HazardError
from gemmsmith.backends.simulator.vectors import every, is_uniform
from gemmsmith.lang.program import Line
from gemmsmith.lang.types import I32, Array

Clock: TypeAlias = Array

_UNITS_PER_BLOCK = 256


class Clocks:
    """Agents are numbered: the threads, then each thread again as the async proxy sees it, then the units."""

    def __init__(
        self, first_block: int, blocks: int, block_threads: int, warp_size: int, start: Line
    ) -> None:
        self.first_block, self.block_threads, self.warp_size = first_block, block_threads, warp_size
        self.threads = blocks * block_threads
        self.width = 2 * self.threads + blocks * _UNITS_PER_BLOCK
        self.lines = [start]  # the source line of the event at each time
        self.now = 0
        self.remedies: list[str] = []  # for each unit, how a thread learns that it has finished
        # Threads that synchronise together share a row. Rows are immutable, so an update makes a new one.
        self.table = np.zeros((16, self.width), I32)
        self.row_of = np.zeros(self.threads, np.intp)
        self.rows_used = 1

    def tick(self, line: Line) -> int:
        self.lines.append(line)
        self.now += 1
        return self.now

    def new_unit(self, remedy: str) -> int:
        self.remedies.append(remedy)
        agent = 2 * self.threads + len(self.remedies) - 1
        if agent == self.width:
            raise HazardError(
                f"the simulator follows at most {_UNITS_PER_BLOCK} barriers and storing threads in a block"
            )
        return agent

    def remedy(self, unit: int) -> str:
        return self.remedies[unit - 2 * self.threads]

    def name(self, thread: int) -> str:
        rank, index = divmod(thread, self.block_threads)
        return f"block {self.first_block + rank}, {thread_name(index, self.warp_size)}"

    def blank(self) -> Clock:
        return np.zeros(self.width, I32)

    def _rows(self, threads: Array) -> list[int]:
        rows = self.row_of[threads]
        return [rows.item(0)] if is_uniform(rows) else list(set(rows.tolist()))

    def known_to_all(self, threads: Array) -> Clock:
        rows = self._rows(threads)
        clock: Clock = self.table[rows[0]].copy() if len(rows) == 1 else self.table[rows].min(axis=0)
        if len(threads) == 1:
            clock[threads] = self.now
        return clock

    def release(self, threads: Array) -> Clock:
        """Return a clock that covers all that these threads know and have done."""
        rows = self._rows(threads)
        clock: Clock = self.table[rows[0]].copy() if len(rows) == 1 else self.table[rows].max(axis=0)
        clock[threads] = self.now
        return clock

    def know(self, threads: Array, agents: Array | int, times: Array | int) -> Array:
        """Return whether each thread is ordered after an agent's access at a time.

        The arguments broadcast.
        """
        known: Array = self.table.take(self.row_of[threads] * self.width + agents) >= times
        return known if every(known) else known | (agents == threads)

    def all_know(self, threads: Array, unit: int, time: int) -> bool:
        return all(self.table.item(row, unit) >= time for row in self._rows(threads))

    def replace(self, threads: Array, clock: Clock) -> None:
        """Give the threads a clock that includes what each of them knew."""
        if self.rows_used == len(self.table):
            kept, self.row_of = np.unique(self.row_of, return_inverse=True)
            table = np.empty((2 * len(kept) + 64, self.width), I32)
            table[: len(kept)] = self.table[kept]
            self.table, self.rows_used = table, len(kept)
        self.table[self.rows_used] = clock
        self.row_of[threads] = self.rows_used
        self.rows_used += 1

    def _classes(self, threads: Array) -> list[tuple[Array, Clock]]:
        """Group the threads by their clock, and return each group with a copy of that clock."""
        rows = self._rows(threads)
        if len(rows) == 1:
            return [(threads, self.table[rows[0]].copy())]
        theirs = self.row_of[threads]
        return [(threads[theirs == row], self.table[row].copy()) for row in rows]

    def acquire(self, threads: Array, news: Clock) -> None:
        for group, clock in self._classes(threads):
            self.replace(group, np.maximum(clock, news, out=clock))

    def learn(self, threads: Array, unit: int, time: int) -> None:
        for group, clock in self._classes(threads):
            if clock[unit] < time:
                clock[unit] = time
                self.replace(group, clock)

    def fence_async_proxy(self, threads: Array) -> None:
        """Make visible to the async proxy these threads' writes, and all writes ordered before them."""
        for group, clock in self._classes(threads):
            fenced = clock[self.threads : 2 * self.threads]
            np.maximum(fenced, clock[: self.threads], out=fenced)
            fenced[group] = self.now
            self.replace(group, clock)
