"""Stages of shared memory that a producer fills and consumers drain, in order."""

from __future__ import annotations

from gemmsmith import lang
from gemmsmith.lang import I32, U32, U64, Index, Shared, Value, Var, when, where

BARRIER_BYTES = 16  # of one stage


class Pipeline:
    """Each stage has two barriers, `filled` and `drained`. Each thread keeps its own stage and phase."""

    def __init__(self, data: Shared, stages: int, stage_bytes: int, copiers: int = 0) -> None:
        """`copiers` threads fill a part of each stage with `copy_async`, beside the producer."""
        self.data, self.stages, self.stage_bytes, self.copiers = data, stages, stage_bytes, copiers
        self.filled, self.drained = lang.shared(stages, U64, align=8), lang.shared(stages, U64, align=8)
        self.stage, self.phase = Var(0), Var(0)

    def initialise(self, warp: Value, releases: Index) -> None:
        """Set up the barriers. A stage will count as drained after `releases` arrivals."""
        counts = (self.filled, 1 + self.copiers), (self.drained, releases)
        for turn, (barriers, arrivals) in enumerate(counts):
            with when(warp == turn), when(lang.elect_one()):  # a lane for each would cost a fence for each
                for stage in range(self.stages):
                    lang.barrier_init(barriers + stage, arrivals)
                lang.fence_barrier_init()

    def next_empty(self, expected: Index | None = None) -> tuple[Shared, Shared]:
        """Wait for a drained stage; return it and the barrier that its copies' `expected` bytes complete."""
        done = self.filled + self.stage
        lang.barrier_wait(self.drained + self.stage, self.phase ^ 1)
        lang.barrier_arrive_expect(done, self.stage_bytes if expected is None else expected)
        return self._advance(), done

    def next_drained(self) -> tuple[Shared, Shared]:
        """Wait for a drained stage; return it and the barrier to arrive at once it is filled."""
        filled = self.filled + self.stage
        lang.barrier_wait(self.drained + self.stage, self.phase ^ 1)
        return self._advance(), filled

    def next_full(self) -> tuple[Shared, Shared]:
        """Wait for a filled stage; return it and the barrier that releases it."""
        drained = self.drained + self.stage
        lang.barrier_wait(self.filled + self.stage, self.phase)
        if self.copiers:
            lang.fence_async_proxy()  # or wgmma may not see what threads copied
        return self._advance(), drained

    def skip(self, count: Value) -> None:
        """Pass over stages that another consumer drains."""
        ahead = (self.stage + count).view(U32)
        self.phase.set(self.phase ^ (ahead // self.stages & 1).view(I32))
        self.stage.set((ahead % self.stages).view(I32))

    def wait_until_drained(self) -> None:
        for _ in lang.loop(0, self.stages, unroll=1):
            lang.barrier_wait(self.drained + self.stage, self.phase ^ 1)
            self._advance()

    def _advance(self) -> Shared:
        data = self.data + self.stage * self.stage_bytes
        wraps = self.stage == self.stages - 1
        self.stage.set(where(wraps, 0, self.stage + 1))
        self.phase.set(where(wraps, self.phase ^ 1, self.phase))
        return data
