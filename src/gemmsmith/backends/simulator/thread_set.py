"""Some threads of a strand, during one instruction. `threads.py` says what they can do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Self

import numpy as np

from gemmsmith.backends.simulator.blocks import Block, Strand, Wait
from gemmsmith.backends.simulator.lanes import Lanes
from gemmsmith.backends.simulator.vectors import is_uniform
from gemmsmith.lang.program import Step
from gemmsmith.lang.types import Array


class ThreadSet:
    __slots__ = ("block", "lanes", "line", "step", "strand", "waits")

    def __init__(self, strand: Strand, lanes: Lanes, step: Step, waits: list[Wait]) -> None:
        self.strand, self.block, self.lanes, self.waits = strand, strand.block, lanes, waits
        self.step, self.line = step, step.line

    @property
    def threads(self) -> Array:
        return self.lanes.threads

    @property
    def warp_size(self) -> int:
        return self.lanes.warp_size

    @property
    def block_index(self) -> int:
        return self.block.index

    @property
    def block_count(self) -> int:
        return self.block.grid.blocks

    @property
    def rank(self) -> int:
        return self.block.rank

    def error(self, problem: str) -> Exception:
        return self.block.error(str(self.lanes), problem, self.line)

    def by_value(self, *operands: Array) -> Iterator[tuple[Self, list[int]]]:
        varying = [x for x in operands if x.ndim and not is_uniform(x)]
        if not varying:
            yield self, [int(x[0] if x.ndim else x) for x in operands]
            return
        for value in sorted(set(varying[0].tolist())):
            chosen = varying[0] == value
            part = self._part(self.lanes.where(chosen))
            yield from part.by_value(*(x[chosen] if x.ndim else x for x in operands))

    def by_group(self, size: int, *operands: Array) -> Iterator[tuple[Self, list[int]]]:
        for _, places, lanes in self.lanes.groups(size):
            part = self if lanes is self.lanes else self._part(lanes)
            if size > 1 and not all(is_uniform(x[places]) for x in operands if x.ndim):
                raise part.error("these threads must all give this instruction the same operands")
            yield part, [int(x[places.start] if x.ndim else x) for x in operands]

    def _part(self, lanes: Lanes) -> Self:
        return type(self)(self.strand, lanes, self.step, self.waits)

    @property
    def _agents(self) -> Array:
        return self.lanes.in_cluster(self.block.rank)

    def _tick(self) -> int:
        return self.block.cluster.clocks.tick(self.line)

    def _spread(self, operand: Array) -> Array:
        return operand if operand.ndim else np.full(self.lanes.count, operand)

    def _wait(self, attempt: Callable[[], bool], describe: Callable[[], str]) -> None:
        if not attempt():
            self.waits.append(Wait(self.lanes, attempt, describe))

    def _reach(self, rank: int) -> Block:
        owner = self.block.cluster.block(rank)
        if owner is not self.block:
            owner.visit(self._agents)
        return owner
