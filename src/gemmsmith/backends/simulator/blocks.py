"""Clusters, blocks and strands, and the order in which they run.

A strand is the threads of a block that are at the same place in the program. It has a value for each slot:
a NumPy scalar if its threads agree, or else a vector as long as the block, whose other elements are garbage.
Values are never changed in place, so strands can share them. A strand splits where its threads part ways.
The one that is furthest behind runs first, which lets the parts meet again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gemmsmith.backends.simulator.barriers import Barrier, ClusterBarrier, Meeting
from gemmsmith.backends.simulator.clocks import Clocks
from gemmsmith.backends.simulator.copies import AsyncCopies
from gemmsmith.backends.simulator.global_races import AccessLog, Flags
from gemmsmith.backends.simulator.lanes import Lanes, thread_name
from gemmsmith.backends.simulator.reports import HazardError, SimulationError
from gemmsmith.backends.simulator.shared_memory import SharedMemory
from gemmsmith.backends.simulator.units import Queue, RegisterPool, TensorCores
from gemmsmith.lang.machine import WARPGROUP
from gemmsmith.lang.program import Line, Program
from gemmsmith.lang.types import I32, Array

Values: TypeAlias = list[Any]
# An operation returns None to continue, a position to jump to, or PAUSE after it has queued the strand to be
# resumed later.
Operation: TypeAlias = Callable[[Values, "Strand"], int | None]
PAUSE = -1


class Code(NamedTuple):
    operations: list[Operation]
    lines: list[Line]
    values: Values  # at the start: the constants, after a slot for each parameter
    waits_for_previous_kernel: bool
    written: set[str]  # the arguments that the kernel stores through


@dataclass(frozen=True)
class Grid:
    """The blocks of a launch share this state."""

    program: Program
    code: Code
    values: Values
    blocks: int
    warp_size: int
    counters: Counter[str]
    log: AccessLog


class Wait(NamedTuple):
    lanes: Lanes
    attempt: Callable[[], bool]  # ends the wait, if it can be ended
    describe: Callable[[], str]


class Strand:
    __slots__ = ("block", "lanes", "position", "values")

    def __init__(self, block: Block, lanes: Lanes, values: Values, position: int) -> None:
        self.block, self.lanes, self.values, self.position = block, lanes, values, position

    def split(self, lanes: Lanes, position: int) -> Strand:
        """Move `lanes` out of this strand, and return them as a new strand at `position`."""
        self.lanes -= lanes
        return Strand(self.block, lanes, self.values.copy(), position)

    def absorb(self, other: Strand, live: Sequence[int]) -> None:
        mine, theirs = self.values, other.values
        for slot in live:
            if mine[slot] is not theirs[slot]:
                mine[slot] = blend(other.lanes.mask, theirs[slot], mine[slot])
        self.lanes |= other.lanes


def blend(mask: Array, yes: Any, no: Any) -> Any:
    """Select `yes` or `no` for each thread, keeping a scalar if possible.

    A register array is a list of values.
    """
    if yes is no:
        return no
    if isinstance(yes, list):
        return [blend(mask, x, y) for x, y in zip(yes, no, strict=True)]
    if not yes.ndim and not no.ndim and yes.tobytes() == no.tobytes():
        return no
    return np.where(mask, yes, no)


class Block:
    def __init__(self, cluster: Cluster, rank: int) -> None:
        self.cluster, self.grid, self.rank = cluster, cluster.grid, rank
        self.index = cluster.first_block + rank
        self.running = self.size = self.grid.program.threads
        self.first_agent = rank * self.size
        self.ready = [Strand(self, Lanes.block(self.size, self.grid.warp_size), self.grid.values.copy(), 0)]
        self.waiting: list[tuple[Strand, Wait]] = []
        self.gathering: dict[int, Strand] = {}  # by position: threads that wait for the rest of their warps
        self.barriers: dict[int, Barrier] = {}  # by address
        self.meetings: dict[int, Meeting] = {}  # by number
        self.last_meetings: dict[int, Meeting] = {}  # the previous phase of each named barrier
        self.stores: dict[int, Queue] = {}  # by thread
        self.tensor_cores: dict[int, TensorCores] = {}  # by warpgroup
        # This is true once all the block's threads may access global memory.
        self.may_touch_global = not self.grid.code.waits_for_previous_kernel
        self.visits: Array | None = None  # when each outside agent last reached into the block
        self.met: Array | int = 0  # when each thread came to the last cluster barrier that this block passed

    @cached_property
    def shared(self) -> SharedMemory:
        return SharedMemory(self.grid.program, self.cluster.clocks)

    @cached_property
    def copies(self) -> AsyncCopies:
        return AsyncCopies(self.shared, self.first_agent)

    @cached_property
    def registers(self) -> RegisterPool:
        return RegisterPool(self.grid.program)

    def cores(self, warpgroup: int) -> TensorCores:
        if warpgroup not in self.tensor_cores:
            self.tensor_cores[warpgroup] = TensorCores(self.cluster.clocks)
        return self.tensor_cores[warpgroup]

    def visit(self, agents: Array | int) -> None:
        """Record an access from outside the block. The block must not exit before that access ends."""
        if not self.running:
            raise HazardError(f"this reaches into block {self.index}, which has exited. {_OUTLIVE}")
        if self.visits is None:
            self.visits = np.zeros(self.cluster.clocks.width, I32)
        self.visits[agents] = self.cluster.clocks.now

    def advance(self) -> bool:
        """Run until every thread waits or has exited. Return False if none could move."""
        moved = False
        while True:
            self._wake()
            if not self.ready:
                return moved
            strand = min(self.ready, key=attrgetter("position"))
            self.ready.remove(strand)
            self._run(strand)
            moved = True

    def _run(self, strand: Strand) -> None:
        operations, values, position = self.grid.code.operations, strand.values, strand.position
        try:
            while position != PAUSE:
                jump = operations[position](values, strand)
                position = position + 1 if jump is None else jump
        except HazardError as hazard:
            raise self._located(hazard, strand.lanes, position) from None

    def _wake(self) -> None:
        still = []
        for strand, wait in self.waiting:
            try:
                is_over = wait.attempt()
            except HazardError as hazard:
                raise self._located(hazard, strand.lanes, strand.position - 1) from None
            if is_over:
                self.ready.append(strand)
            else:
                still.append((strand, wait))
        self.waiting = still

    def suspend(self, strand: Strand, waits: Sequence[Wait], position: int) -> int:
        """Set aside the threads that must wait, to go on from `position`."""
        strand.position = position
        for wait in waits:
            if wait.lanes.count == strand.lanes.count:
                self.waiting.append((strand, wait))
                return PAUSE
            self.waiting.append((strand.split(wait.lanes, position), wait))
        return position

    def exit(self, lanes: Lanes, line: Line) -> None:
        self.running -= lanes.count
        if "copies" in vars(self) and (unfinished := self.copies.unfinished(lanes)):
            raise self.error(
                thread_name(unfinished[0], lanes.warp_size),
                "the thread exits with a copy in flight, still writing shared memory. "
                "Call `copy_async_commit()` and `copy_async_wait(0)` first.",
                unfinished[1],
            )
        queues = [(thread, "a TMA store", "tma", "tma_wait_read", x) for thread, x in self.stores.items()]
        queues += [(n * WARPGROUP, "a wgmma", "wgmma", "wgmma_wait", x) for n, x in self.tensor_cores.items()]
        for thread, work, prefix, wait, queue in queues:
            if lanes.mask[thread] and queue.last_issue > queue.finished:
                raise self.error(
                    thread_name(thread, lanes.warp_size),
                    f"the thread exits with {work} in flight, still reading shared memory. "
                    f"Call `{prefix}_commit()` and `{wait}(0)` first.",
                    queue.clocks.lines[queue.last_issue],
                )
        if len(self.cluster.blocks) > 1 or self.running:
            self.cluster.barrier.exited_at[lanes.in_cluster(self.rank)] = self.cluster.clocks.tick(line)
        if not self.running and self.visits is not None:
            self._check_visits_are_over(self.visits)

    def _check_visits_are_over(self, visits: Array) -> None:
        clocks = self.cluster.clocks
        known = clocks.release(np.arange(self.size) + self.first_agent)
        known[: clocks.threads] = np.maximum(known[: clocks.threads], self.met)
        for agent in np.flatnonzero(visits > known).tolist():
            if agent < clocks.threads:
                problem = f"it may have exited when {clocks.name(agent)} reaches into it here. {_OUTLIVE}"
            else:
                problem = f"it may have exited while this copy is in flight. {clocks.remedy(agent)}"
            raise self.error("all warps", problem, clocks.lines[visits[agent]])

    def error(self, who: str, problem: str, line: Line) -> SimulationError:
        return SimulationError(f"in {self.grid.program.name}, block {self.index}, {who}: {problem}", line)

    def _located(self, hazard: HazardError, lanes: Lanes, position: int) -> SimulationError:
        who = str(lanes) if hazard.thread is None else thread_name(hazard.thread, lanes.warp_size)
        return self.error(who, str(hazard), self.grid.code.lines[position])

    def stuck(self) -> list[tuple[Line, str]]:
        """Return where each strand waits, and for what."""
        places = [(x.position, x.lanes, "the rest of the warp or warpgroup") for x in self.gathering.values()]
        places += [(x.position - 1, x.lanes, wait.describe()) for x, wait in self.waiting]
        lines = self.grid.code.lines
        return [(lines[at], f"block {self.index}, {lanes}: waiting for {what}") for at, lanes, what in places]


_OUTLIVE = "Keep it alive with `cluster_arrive` and `cluster_wait`, or a wait on its barrier."


class Cluster:
    def __init__(self, grid: Grid, first_block: int, size: int) -> None:
        self.grid, self.first_block = grid, first_block
        self.blocks = [Block(self, rank) for rank in range(size)]
        self.flags, self.is_paused = Flags(grid.log.published), False

    @cached_property
    def clocks(self) -> Clocks:
        program = self.grid.program
        return Clocks(
            self.first_block, len(self.blocks), program.threads, self.grid.warp_size, program.body.line
        )

    @cached_property
    def barrier(self) -> ClusterBarrier:
        return ClusterBarrier(self.clocks)

    @cached_property
    def previous_kernel(self) -> int:
        """The unit that stands for the previous kernel in the vector clocks."""
        return self.clocks.new_unit("Call `wait_for_previous_kernel` first.")

    def block(self, rank: int) -> Block:
        if not 0 <= rank < len(self.blocks):
            raise HazardError(f"there is no rank {rank} in a cluster of {len(self.blocks)}")
        return self.blocks[rank]

    def run(self) -> bool:
        """Run to the end, or until the cluster has only a flag to load. Return whether it has ended."""
        self.is_paused = False
        while any(block.running for block in self.blocks):
            if not sum(block.advance() for block in self.blocks):
                if self.is_paused:
                    return False
                stuck = [place for block in self.blocks for place in block.stuck()]
                places = "".join(f"\n  At {line}, {what}." for line, what in stuck)
                raise SimulationError(f"deadlock in {self.grid.program.name}.{places}", stuck[0][0])
        self.blocks.clear()  # they refer back to the cluster, and are too large to leave to the collector
        return True
