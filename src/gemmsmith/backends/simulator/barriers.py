"""Each kind of barrier gathers the clocks of the threads that arrive, and gives them to those that wait."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from gemmsmith.backends.simulator.clocks import Clock, Clocks
from gemmsmith.backends.simulator.reports import HazardError
from gemmsmith.backends.simulator.vectors import every
from gemmsmith.lang.program import Line
from gemmsmith.lang.types import BOOL, I32, Array

_MOST = 2**20 - 1  # arrivals or bytes in a phase


class Barrier:
    """An mbarrier.

    In the vector clocks, `unit` is the agent for its initialisation, its copies and the ends of its phases.
    """

    def __init__(self, clocks: Clocks, name: str, arrivals: int, owner: int) -> None:
        if not 1 <= arrivals <= _MOST:
            raise HazardError(f"a barrier counts 1 to {_MOST:,} arrivals, not {arrivals:,}")
        self.clocks, self.name, self.arrivals = clocks, name, arrivals
        self.unit = clocks.new_unit(f"Wait for the copy's barrier, {name}, first.")
        self.owner, self.set_up_at, self.is_fenced = owner, clocks.now, False
        self.phase, self.missing_arrivals, self.missing_bytes = 0, arrivals, 0
        self.gathered = self.published = clocks.blank()
        self.last_end = self.end_before_last = 0  # when the last two phases ended

    def is_known_to(self, threads: Array) -> bool:
        """Return whether these threads are ordered after the barrier's initialisation."""
        clocks, time = self.clocks, self.set_up_at
        return clocks.all_know(threads, self.unit, time) or every(clocks.know(threads, self.owner, time))

    def arrive(self, clock: Clock, count: int, byte_count: int, line: Line) -> None:
        if count > self.missing_arrivals:
            raise HazardError(f"too many arrivals: {count} come to {self}")
        if not 0 <= byte_count <= _MOST:
            raise HazardError(f"a barrier can expect 0 to {_MOST:,} bytes, not {byte_count:,}")
        self.missing_arrivals -= count
        self.land(clock, -byte_count, line)

    def land(self, clock: Clock, byte_count: int, line: Line) -> None:
        """Count a copy's bytes. They may come before they are expected."""
        self.gathered = np.maximum(self.gathered, clock)
        self.missing_bytes -= byte_count
        if not self.missing_arrivals and not self.missing_bytes:
            self.end_before_last, self.last_end = self.last_end, self.clocks.tick(line)
            self.gathered[self.unit] = self.last_end
            self.phase, self.missing_arrivals, self.published = self.phase + 1, self.arrivals, self.gathered

    def try_wait(self, threads: Array, parity: int) -> bool:
        if self.phase % 2 == parity:
            return False
        if self.phase > 1 and not self.clocks.all_know(threads, self.unit, self.end_before_last):
            raise HazardError(
                f"this wait for parity {parity} passes after phase {self.phase - 1} of the barrier "
                f"{self.name}, but with other timing it would pass two phases sooner. "
                f"Wait for phase {self.phase - 2} first."
            )
        self.clocks.acquire(threads, self.published)
        return True

    def __str__(self) -> str:
        faults = []
        if self.missing_arrivals:
            faults.append(f"lacks {self.missing_arrivals} of {self.arrivals} arrivals")
        if self.missing_bytes > 0:
            faults.append(f"lacks {self.missing_bytes:,} bytes")
        if self.missing_bytes < 0:
            faults.append(f"has {-self.missing_bytes:,} bytes too many")
        return f"the barrier {self.name}, whose phase {self.phase} {' and '.join(faults)}"


@dataclass(eq=False)
class Meeting:
    """One phase of a named barrier (PTX's `bar.sync` and `bar.arrive`)."""

    expected: int | None  # how many threads must arrive, or None for all that are still running
    clock: Clock
    arrived: int = 0
    is_over: bool = False
    arrivals: list[tuple[Array, int]] = field(default_factory=list)  # threads, and when they came
    all_wait: bool = True

    def admit(self, threads: Array, clock: Clock, now: int, previous: Meeting | None, *, waits: bool) -> bool:
        """Add the threads.

        Return False if threads that didn't wait may be a whole phase ahead of the others.
        """
        if not self.all_wait and any(np.isin(threads, earlier).any() for earlier, _ in self.arrivals):
            return False
        before = previous.arrivals if previous and not previous.all_wait else []
        if any(clock[earlier].min() < time for earlier, time in before):
            return False
        self.arrivals.append((threads, now))
        self.all_wait &= waits
        np.maximum(self.clock, clock, out=self.clock)
        return True


@dataclass(eq=False)
class ClusterPhase:
    clock: Clock
    arrived_at: Array  # when each thread arrived, or 0 if it hasn't
    is_over: bool = False


class ClusterBarrier:
    def __init__(self, clocks: Clocks) -> None:
        self.clocks = clocks
        self.phases: list[ClusterPhase] = []
        self.phase_of = np.zeros(clocks.threads, I32)  # how many waits each thread has begun
        self.has_arrived = np.zeros(clocks.threads, BOOL)
        self.exited_at = np.zeros(clocks.threads, I32)

    def arrive(self, threads: Array, clock: Clock) -> None:
        if self.has_arrived[threads].any():
            raise HazardError(
                "this thread has already arrived at the cluster's barrier. Call `cluster_wait` first."
            )
        self.has_arrived[threads] = True
        number = int(self.phase_of[threads[0]])
        if number == len(self.phases):
            self.phases.append(ClusterPhase(self.clocks.blank(), np.zeros(self.clocks.threads, I32)))
        phase = self.phases[number]
        np.maximum(phase.clock, clock, out=phase.clock)
        phase.arrived_at[threads] = self.clocks.now

    def begin_wait(self, threads: Array) -> ClusterPhase:
        if not self.has_arrived[threads].all():
            raise HazardError(
                "this thread hasn't arrived at the cluster's barrier. Call `cluster_arrive` first."
            )
        self.has_arrived[threads] = False
        self.phase_of[threads] += 1
        return self.phases[int(self.phase_of[threads[0]]) - 1]

    def absent(self, phase: ClusterPhase) -> int:
        """Return how many threads have neither arrived nor exited."""
        if phase.is_over:
            return 0
        came_at = np.where(phase.arrived_at, phase.arrived_at, self.exited_at)
        count = len(came_at) - int(np.count_nonzero(came_at))
        if not count:
            phase.arrived_at, phase.is_over = came_at, True
        return count
