"""These classes model an SM's asynchronous units and its register file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gemmsmith.backends.simulator.clocks import Clocks
from gemmsmith.backends.simulator.lanes import Lanes
from gemmsmith.backends.simulator.reports import HazardError
from gemmsmith.lang.machine import WARP
from gemmsmith.lang.program import Program, Symbol
from gemmsmith.lang.types import Array


class Queue:
    """Asynchronous work that is committed in groups, and waited for in the same order."""

    def __init__(self, clocks: Clocks, remedy: str) -> None:
        self.clocks, self.unit = clocks, clocks.new_unit(remedy)
        self.commits: list[int] = []  # the time of each commit; the next two fields are times too
        self.last_issue = self.finished = 0

    def commit(self) -> None:
        self.commits.append(self.last_issue)

    def wait(self, threads: Array, pending: int) -> None:
        if (done := len(self.commits) - pending) > 0:
            self.finished = self.commits[done - 1]
            del self.commits[:done]
            self.clocks.learn(threads, self.unit, self.finished)


class RegisterArray(NamedTuple):
    """An array of registers as an instruction's operand."""

    slot: int
    symbol: Symbol


@dataclass
class Accumulator:
    matrix: Array
    issued_at: int


class TensorCores(Queue):
    """A warpgroup's tensor cores hold an accumulator from its first MMA until the wait that names it."""

    def __init__(self, clocks: Clocks) -> None:
        super().__init__(clocks, "Call `wgmma_wait` before anything lets those bytes be written.")
        self.accumulators: dict[Symbol, Accumulator] = {}
        self.unfenced: set[Symbol] = set()  # arrays that threads have used since the last fence
        self.fragments: dict[Symbol, int] = {}  # when a wgmma last took each array as its A
        # The arrays in `fragments` that were written, and not yet named in a fence.
        self.unpinned: set[Symbol] = set()

    def write_fragment(self, symbol: Symbol) -> None:
        self.unpinned.add(symbol)
        if (issued_at := self.fragments.get(symbol, 0)) > self.finished:
            raise HazardError(
                f"this writes registers that are in flight as the A of the wgmma at "
                f"{self.clocks.lines[issued_at]}. Call `wgmma_commit` and `wgmma_wait` first, or take turns "
                "among more arrays."
            )

    def touch(self, symbol: Symbol, *, replaces_all: bool) -> None:
        self.unfenced.add(symbol)
        if (held := self.accumulators.get(symbol)) is None:
            return
        line = self.clocks.lines[held.issued_at]
        if held.issued_at > self.finished:
            raise HazardError(
                f"this touches an accumulator that is in flight in the wgmma at {line}. "
                "Call `wgmma_commit` and `wgmma_wait` first."
            )
        if not replaces_all:
            raise HazardError(
                f"the compiler may move this above the wait for the wgmma at {line}. "
                "Name the accumulator in `wgmma_wait`."
            )
        del self.accumulators[symbol]


class RegisterPool:
    """This counts registers per thread.

    Warps go round-robin to an SM's four quarters, which share no registers.
    """

    def __init__(self, program: Program) -> None:
        self.start = -(-program.register_limit // 8) * 8
        self.held = np.full(-(-program.threads // WARP), self.start)

    def holding(self, lanes: Lanes) -> int:
        return int(self.held[lanes.warps[0]])

    def free(self, lanes: Lanes) -> int:
        return min(int((self.start - self.held[warp % 4 :: 4]).sum()) for warp, _, _ in lanes.groups(WARP))

    def try_resize(self, lanes: Lanes, count: int) -> bool:
        if count - self.holding(lanes) > self.free(lanes):
            return False
        self.held[lanes.warps] = count
        return True
