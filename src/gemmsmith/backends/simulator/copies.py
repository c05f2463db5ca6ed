"""The asynchronous copies that a block's threads have started, each thread with groups of its own.

While a copy is in flight, its bytes belong to a unit that no thread ever comes after. The wait hands them
to the thread that started it, as if it stored them then, so any barrier after that publishes them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gemmsmith.backends.simulator.lanes import Lanes
from gemmsmith.backends.simulator.shared_memory import SharedMemory
from gemmsmith.backends.simulator.vectors import every, some
from gemmsmith.lang.program import Line, SharedArray
from gemmsmith.lang.types import I32, Array


class _Copy(NamedTuple):
    """One `copy_async` instruction in flight.

    Its arrays have an element for each thread that hasn't waited.
    """

    threads: Array
    addresses: Array
    groups: Array
    line: Line
    width: int


class AsyncCopies:
    def __init__(self, shared: SharedMemory, first_agent: int) -> None:
        self.shared, self.first_agent = shared, first_agent
        self.unit = shared.clocks.new_unit(
            "The thread that started the copy must call `copy_async_commit` and a `copy_async_wait` that "
            "covers its group, and then sync with this one."
        )
        self.commits = np.zeros(shared.clocks.block_threads, I32)
        self.in_flight: list[_Copy] = []

    def start(
        self, lanes: Lanes, addresses: Array, data: Array, line: Line, array: SharedArray | None
    ) -> None:
        agents, width = lanes.threads + self.first_agent, data.shape[1]
        self.shared.store(agents, addresses, data, array)
        self.shared.hand_over(addresses, width, self.unit)
        self.in_flight.append(_Copy(lanes.threads, addresses, self.commits[lanes.threads], line, width))

    def commit(self, lanes: Lanes) -> None:
        self.commits[lanes.index] += 1

    def wait(self, lanes: Lanes, pending: int) -> None:
        finished_groups = np.where(lanes.mask, self.commits - pending, 0)
        copies, self.in_flight = self.in_flight, []
        for copy in copies:
            threads, addresses, groups, line, width = copy
            if not some(landed := groups < finished_groups[threads]):
                self.in_flight.append(copy)
                continue
            self.shared.clocks.tick(line)
            self.shared.hand_over(addresses[landed], width, threads[landed, None] + self.first_agent)
            if not every(landed):
                self.in_flight.append(
                    _Copy(threads[~landed], addresses[~landed], groups[~landed], line, width)
                )

    def unfinished(self, lanes: Lanes) -> tuple[int, Line] | None:
        """Return one of these threads that has a copy in flight, and the copy's line."""
        for copy in self.in_flight:
            if some(theirs := lanes.mask[copy.threads]):
                return int(copy.threads[theirs][0]), copy.line
        return None
