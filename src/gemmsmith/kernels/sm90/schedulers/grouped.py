"""The scheduler and epilogue for a grouped product whose operands are swapped.

The experts are A and the tokens are B, since B's side of an MMA can have almost any width. Each tile takes
the narrowest MMA that covers its tokens, and fetches no more of them than that.
Along `cluster_m` the blocks of a cluster share tokens, and along `cluster_n` they share the expert's weights.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar

from gemmsmith import lang
from gemmsmith.backends.interface import Argument
from gemmsmith.core.problem import Problem, Result
from gemmsmith.kernels.epilogue.grouped_store import GroupedStore, InterleavedStore, Span, subtiles_for
from gemmsmith.kernels.epilogue.output import Arrays, Output
from gemmsmith.kernels.epilogue.store import SUBTILE_BYTES, StoreMode, Subtiles
from gemmsmith.kernels.operands.tma import Load
from gemmsmith.kernels.sm90.block import Block
from gemmsmith.kernels.sm90.mma_widths import multiply_narrowest, narrowest
from gemmsmith.kernels.sm90.parts import (
    Epilogue,
    EpilogueSpec,
    Mainloop,
    Overlap,
    Scheduler,
    Work,
)
from gemmsmith.kernels.sm90.schedulers.group_tiles import ExpertLoads, GroupScheduler, GroupSchedulerSpec
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.kernels.sm90.warps import Warps
from gemmsmith.lang import Arguments, Registers, Shared, Value, Var, loop, when, where

_GRAIN, _FINE_GRAIN = 16, 8  # of an MMA's width
_SPARE_REGISTERS = 40  # for addresses, counters and the epilogue's arithmetic
_OPERAND_REGISTERS = 24  # more, if an epilogue reads arrays


@dataclass(frozen=True)
class Grouped(GroupSchedulerSpec):
    is_swapped: ClassVar[bool] = True

    def kernel_name(self, tiling: Tiling) -> str:
        return f"grouped_{'ping_pong_' * tiling.ping_pong}{tiling.name}"

    def bind(self, block: Block, args: Arguments, arrays: Arrays, memory: Shared) -> Scheduler:
        return _SwappedScheduler(self, block, args, arrays, memory)

    def operand_arguments(self, tiling: Tiling, problem: Problem) -> dict[str, Argument]:
        t, found = tiling, tiling.arguments(problem.with_matrices(problem.a, (problem.b,)).transposed())
        for width in () if t.gather else mma_widths(t):
            found |= t.b.arguments(f"tokens_{width}", problem.a, width // t.cluster_m)
        return found


def grain_of(tiling: Tiling) -> int:
    """Return the step between the MMAs' widths. A pair of halves would waste twice as much."""
    return _FINE_GRAIN if tiling.is_plain and (tiling.cluster_m, tiling.cluster_n) == (1, 2) else _GRAIN


def mma_widths(tiling: Tiling) -> list[int]:
    """Return the widths that a tile's MMAs can have. Each is a main loop to compile."""
    block_n = tiling.block_n
    if tiling.codes and tiling.codes.quantized and block_n <= 32:
        return [x for x in (8, 16, 32) if x <= block_n]
    if tiling.codes and tiling.codes.quantized and block_n > 64:
        if tiling.gather and tiling.a_count * block_n > 256:  # which leaves the fewest registers
            return [block_n - _GRAIN, block_n]
        step = 2 * _GRAIN if tiling.codes.has_zero_points else _GRAIN  # zero points take registers too
        return sorted({block_n // 32 * 16, *range(block_n - 32, block_n + 1, step)})
    if tiling.codes or tiling.transform:  # ptxas gives each loop's fragments their own registers
        return [block_n // 2, block_n] if block_n > _GRAIN else [block_n]
    if (grain := grain_of(tiling)) == _FINE_GRAIN:  # the pieces of a large group are mostly in the upper half
        return [x for x in range(grain, block_n + 1, grain) if 2 * x > block_n or x % 32 == 0]
    return [x for x in range(grain, block_n + 1, grain) if block_n <= 128 or x > 128 or x % 32 == 0]


class _SwappedScheduler(GroupScheduler):
    def __init__(self, spec: Grouped, block: Block, args: Arguments, arrays: Arrays, memory: Shared) -> None:
        t = block.tiling
        super().__init__(spec, block, args, arrays, memory, _GRAIN, grain_of(t))
        self.widths = mma_widths(t)
        self.token_maps = {x: args.tensor_map(f"tokens_{x}", t.types.b) for x in self.widths if not t.gather}
        self.tensor_maps += self.token_maps.values()

    def loads_of(self, of_experts: ExpertLoads, start: Value, tokens: Value) -> Iterator[Sequence[Load]]:
        t, (_, share) = self.block.tiling, self.block.shares()
        for width in [0] if t.gather else narrowest(self.widths, tokens):
            for k_tile in loop(0, self.k_tiles, unroll=1):
                loads = of_experts(k_tile)
                if width:
                    whole = Load(t.b, self.token_maps[width], 0, start, k_tile, t.b.stage_bytes, *share)
                    loads.append(whole.first_rows(width))
                yield loads

    def multiply(self, mainloop: Mainloop, acc: Sequence[Registers], work: Work, overlap: Overlap) -> None:
        """Another group's tokens reach only their own columns, which nobody stores."""
        with self.ping_pong.turn(work.tile, overlap) if self.ping_pong else nullcontext(overlap) as overlap:
            multiply_narrowest(mainloop, self.widths, acc, work, overlap)


@dataclass(frozen=True)
class GroupEpilogue(EpilogueSpec):
    output: Output  # transposed, as the tiles are
    store_mode: StoreMode  # "transposed" or "threads"
    slots: int = 1  # subtiles that each warp can have on their way out
    is_interleaved: bool = False  # true if a tile's alternate rows are two accumulators. Threads then store.

    def subtiles(self, tiling: Tiling) -> Subtiles:
        dtypes = tuple([x.dtype for x in self.output.outs])
        return subtiles_for(dtypes, tiling.block_n, tiling.mma_tiles, self.store_mode)

    def _warps(self, tiling: Tiling, *, defers: bool) -> Warps:
        held = tiling.block_n * self.output.out.dtype.itemsize // 8 if defers else 0
        own = held + _SPARE_REGISTERS + _OPERAND_REGISTERS * bool(self.output.inputs)
        warps = tiling.warps(own)  # this producer has no registers to spare
        return warps._replace(producer_registers=max(32, warps.producer_registers))

    def defers(self, tiling: Tiling) -> bool:
        """Return whether a finished tile waits in registers, rounded, for the next one's first MMAs."""
        can_defer = self.store_mode == "transposed" and len(self.output.outs) == 1
        return can_defer and not tiling.ping_pong and self._warps(tiling, defers=True).fit

    def warps(self, tiling: Tiling) -> Warps:
        return self._warps(tiling, defers=self.defers(tiling))

    def shared_bytes(self, tiling: Tiling) -> int:
        return 4 * tiling.consumers * self.slots * SUBTILE_BYTES if self.store_mode == "transposed" else 0

    def arguments(self, tiling: Tiling, result: Result) -> dict[str, Argument]:
        return self.output.arguments(result) | self.subtiles(tiling).arguments(result.outs)

    def bind(
        self, scheduler: Scheduler, mainloop: Mainloop, args: Arguments, arrays: Arrays, memory: Shared
    ) -> Epilogue:
        t = mainloop.tiling
        kind = InterleavedStore if self.is_interleaved else GroupedStore
        store = kind(self.subtiles(t), args, arrays, mainloop.block.warp_tile, memory, self.slots)
        return _BoundGroupEpilogue(store, mainloop, defers=self.defers(t))


class _BoundGroupEpilogue(Epilogue):
    def __init__(self, store: GroupedStore, mainloop: Mainloop, *, defers: bool) -> None:
        self.store, self.mainloop = store, mainloop
        self.held = [Var(0) for _ in range(3)] if defers else []  # the waiting tile's span, less its group
        self.acc = mainloop.accumulators() if defers else None

    def begin(self, work: Work) -> Sequence[Registers]:
        return self.acc or self.mainloop.accumulators()

    def store_deferred(self, work: Work, k_tile: Value) -> None:
        if self.held:
            count = self.store.count(held := Span(*self.held))
            with when(k_tile < count):
                self.store.send_held(k_tile, where(k_tile == work.k_tiles - 1, count, k_tile + 1), held)

    def finish(self, acc: Sequence[Registers], work: Work) -> None:
        assert work.columns is not None
        (group,), row, start = work.corner()
        span = Span(row, start, work.columns, group if self.store.arrays.output.reads_group else 0)
        self.store.finish(acc, span, holds=bool(self.held))
        for register, value in zip(self.held, span, strict=False):
            register.set(value)

    def drain(self) -> None:
        if self.held:
            self.store.send_held(lang.lift(0), self.store.count(held := Span(*self.held)), held)
        self.store.drain()
