"""The scheduler and epilogue for a grouped product, whose tiles depend on offsets in GPU memory.

The experts are A and the tokens are B, since B's side of an MMA can have almost any width. Each tile takes
the narrowest MMA that covers its tokens, and fetches no more of them than that.

The producer's warp finds each tile, and passes it to the other warps through shared memory. The blocks of a
cluster work on one group. Along `cluster_m` they share tokens, and along `cluster_n` they share the expert's
weights and take half of the tokens each.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch
from gemmsmith.core.problem import Matrix, Problem, Result
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.epilogue.group_edges import zero_the_rest
from gemmsmith.kernels.epilogue.grouped_store import GroupedStore, InterleavedStore, Span, subtiles_for
from gemmsmith.kernels.epilogue.output import Arrays, Output
from gemmsmith.kernels.epilogue.store import SUBTILE_BYTES, StoreMode, Subtiles
from gemmsmith.kernels.operands import gather
from gemmsmith.kernels.operands.tma import Load
from gemmsmith.kernels.schedulers.groups import LANES, Groups, most_pieces
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.sm90.block import Block
from gemmsmith.kernels.sm90.gemm import KernelSpec
from gemmsmith.kernels.sm90.parts import (
    Epilogue,
    EpilogueSpec,
    Mainloop,
    Overlap,
    Scheduler,
    SchedulerSpec,
    Work,
)
from gemmsmith.kernels.sm90.pipeline import Pipeline
from gemmsmith.kernels.sm90.schedulers.ping_pong import Turns
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.kernels.sm90.warps import Warps
from gemmsmith.lang import I32, Arguments, DType, Registers, Shared, Value, Var, loop, otherwise, when, where

_GRAIN, _FINE_GRAIN = 16, 8  # of an MMA's width
_QUEUED_TILES, _TILE_BYTES = 4, 16
_SPARE_REGISTERS = 40  # for addresses, counters and the epilogue's arithmetic
_OPERAND_REGISTERS = 24  # more, if an epilogue reads arrays


@dataclass(frozen=True)
class Grouped(SchedulerSpec):
    shared_bytes: ClassVar[int] = _QUEUED_TILES * _TILE_BYTES
    stages: ClassVar[int] = _QUEUED_TILES

    offsets_dtype: DType

    def kernel_name(self, tiling: Tiling) -> str:
        return f"grouped_{'ping_pong_' * tiling.ping_pong}{tiling.name}"

    def bind(self, block: Block, args: Arguments, arrays: Arrays, memory: Shared) -> Scheduler:
        return _GroupScheduler(block, args, arrays, memory, self.offsets_dtype)


def launch(
    kernel: KernelSpec, problem: Problem, offsets: Matrix, chosen: range, band: int, most_clusters: int
) -> Launch:
    """The right operands' batch axis counts the experts of the `chosen` groups."""
    t, transposed = kernel.tiling, problem.with_matrices(problem.a, (problem.b,)).transposed()
    across = ceil_div(problem.n, t.block_m * t.cluster_m)
    arguments = t.arguments(transposed) | Groups.arguments(offsets, problem.m, across, band, chosen)
    for name, experts in zip(t.operand_names, problem.bs, strict=False):
        arguments |= t.left.arguments(name, experts.transposed())
    arguments |= gather.arguments(problem.a) | {"expert_rows": problem.n}
    arguments["experts_stream"] = int(_reads_experts_once(t, problem.m, offsets.shape[0]))
    for width in () if t.gather else mma_widths(t):
        arguments |= t.b.arguments(f"tokens_{width}", problem.a, width // t.cluster_m)
    pieces = most_pieces(problem.m, len(chosen), t.block_n * t.cluster_n)
    clusters = min(most_clusters, across * pieces)
    return kernel.launch(clusters, transposed.result, arguments)


def _reads_experts_once(tiling: Tiling, tokens: int, groups: int) -> bool:
    """Return whether a group usually fits one cluster's tile. Its weights should then leave the L2 first."""
    return tokens <= groups * tiling.block_n * tiling.cluster_n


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


def _narrowest(widths: Sequence[int], tokens: Value) -> Iterator[int]:
    """Yield each width, inside the branch where it is the narrowest that holds the tokens."""
    if len(widths) == 1:
        yield widths[0]
        return
    half = len(widths) // 2
    with when(tokens <= widths[half - 1]):
        yield from _narrowest(widths[:half], tokens)
    with otherwise():
        yield from _narrowest(widths[half:], tokens)


def _move(sources: Sequence[Registers], targets: Sequence[Registers]) -> None:
    for source, target in zip(sources, targets, strict=True):
        for i in range(min(len(source), len(target))):
            target[i] = source[i]


class _TileQueue(Pipeline):
    """A queue that carries four numbers for each tile from one thread to every warp that works on it."""

    def put(self, numbers: Sequence[Value]) -> None:
        entry, filled = self.next_drained()
        entry.view(I32).store_vector(0, numbers)
        lang.barrier_arrive(filled)

    def take(self, lane: Value) -> list[Value]:
        entry, drained = self.next_full()
        # The shuffle tells the compiler that the values are the same across the warp.
        numbers = [lang.shuffle(x, 0) for x in entry.view(I32).load_vector(0, 4)]
        lang.sync_warp()  # or the entry is replaced before another lane has read it
        with when(lane == 0):
            lang.barrier_arrive(drained)
        return numbers


class _GroupScheduler(Scheduler):
    reads_memory = True
    turns: Turns | None = None

    def __init__(self, block: Block, args: Arguments, arrays: Arrays, memory: Shared, dtype: DType) -> None:
        self.block, self.arrays, t = block, arrays, block.tiling
        self.k_tiles, self.last_row = args.scalar("k_tiles", I32), args.scalar("last_row", I32)
        self.expert_rows, self.experts_stream = (
            args.scalar(x, I32) for x in ("expert_rows", "experts_stream")
        )
        self.widths, names = mma_widths(t), t.operand_names[: t.a_count]
        self.experts = [(args.tensor_map(x, t.left_dtype), arrays.batch.strides(x)[0]) for x in names]
        self.token_maps = {x: args.tensor_map(f"tokens_{x}", t.types.b) for x in self.widths if not t.gather}
        self.queue = _TileQueue(memory, _QUEUED_TILES, _TILE_BYTES)
        self.groups = Groups(args, dtype, t.block_n * t.cluster_n, _GRAIN)
        self.first, self.stride = lang.block_index() // block.cluster, lang.block_count() // block.cluster

    def set_up(self, releasers: int) -> None:
        t = self.block.tiling
        self.queue.initialise(self.block.warp, releases=4 * t.partners + t.loader_warps + t.gather_warps)
        self.block.set_up([*(x for x, _ in self.experts), *self.token_maps.values()], releasers)

    def loads(self) -> Iterator[Sequence[Load]]:
        for row, start, tokens, group in self._found_tiles():
            stored = where(row < self.expert_rows, tokens, 0)  # a block past the edge stores nothing
            row = lang.minimum(row, self.last_row)
            with when(lang.elect_one()):
                self.queue.put([row, start, stored, group])
                yield from self._loads_of(row, start, tokens, group)
        if self.block.tiling.multicast_size > 1:
            with when(lang.elect_one()):
                self.block.outlive_neighbours()

    def _found_tiles(self) -> Iterator[list[Value]]:
        """Loop over this block's tiles, and yield each one's first row, first token, tokens and group.

        No stage is filled while the warp looks for a tile, so its lanes find the next 32 together.
        """
        t, groups, coming = self.block.tiling, self.groups, Var(self.first)
        for _ in groups.windows():
            found, lane = [Var(0) for _ in range(3)], Var(0)
            for tile in loop(coming + 0, groups.tiles, self.stride, unroll=1):
                with when(lane == 0):
                    own = lang.minimum(tile + groups.lane * self.stride, groups.tiles - 1)
                    group, start, stop, across = groups.find(own, is_uniform=False)
                    start, tokens = self._share_of(start, stop)
                    # This warp has too few registers to keep the tokens and the group apart.
                    for kept, x in zip(found, (across, start, tokens * LANES + group % LANES), strict=True):
                        kept.set(x)
                across, start, both = (lang.shuffle(x, lane) for x in found)
                row = (across * t.cluster_m + self.block.rank_m) * t.block_m
                yield [row, start, both // LANES, groups.first + both % LANES]
                lane.set((lane + 1) % LANES)
                coming.set(tile + self.stride)

    def _share_of(self, start: Value, stop: Value) -> tuple[Value, Value]:
        """Return the first of this block's tokens among its cluster's, and their number, which may be 0."""
        if (count := self.block.tiling.cluster_n) == 1:
            return start, stop - start
        grain = grain_of(self.block.tiling)
        each = ((stop - start - 1) // (count * grain) + 1) * grain
        start = lang.minimum(start + self.block.rank_n * each, stop)
        return start, lang.minimum(stop - start, each)

    def _loads_of(self, row: Value, start: Value, tokens: Value, group: Value) -> Iterator[Sequence[Load]]:
        """Loop over a tile's K tiles. Gathered tokens have a loader of their own."""
        t, (of_a, of_b) = self.block.tiling, self.block.shares()
        policy, expert = lang.cache_policy(self.experts_stream != 0), group - self.groups.first_chosen
        for width in [0] if t.gather else _narrowest(self.widths, tokens):
            for k_tile in loop(0, self.k_tiles, unroll=1):
                loads = [
                    Load(t.left, x, expert * step, row, k_tile, t.left.stage_bytes, *of_a, policy=policy)
                    for x, step in self.experts
                ]
                if width:
                    whole = Load(t.b, self.token_maps[width], 0, start, k_tile, t.b.stage_bytes, *of_b)
                    loads.append(whole.first_rows(width))
                yield loads

    def tiles(self) -> Iterator[Work]:
        self.groups.add_up()
        with when(self.block.warp < self.block.consumer_warps):
            zero_the_rest(self.arrays, self.groups.end, 32 * self.block.consumer_warps, is_transposed=True)
        if not self.block.tiling.ping_pong:
            yield from map(self._take, loop(self.first, self.groups.tiles, self.stride, unroll=1))
            return
        self.turns = Turns(self.block, self.first, self.groups.tiles, self.stride, self.k_tiles)
        self.queue.skip(self.turns.me)
        for tile in self.turns.tiles():
            yield self._take(tile)
            self.queue.skip(lang.lift(1))

    def _take(self, tile: Value) -> Work:
        row, start, tokens, group = self.queue.take(self.block.thread % 32)
        return Work(tile, lambda _: Place([group], row, start), self.k_tiles, 0, tokens)

    def gathered_tiles(self) -> Iterator[Work]:
        self.groups.add_up()
        return map(self._take, loop(self.first, self.groups.tiles, self.stride, unroll=1))

    def multiply(self, mainloop: Mainloop, acc: Sequence[Registers], work: Work, overlap: Overlap) -> None:
        """Another group's tokens reach only their own columns, which nobody stores."""
        assert work.columns is not None
        with self.turns.turn(work.tile, overlap) if self.turns else nullcontext(overlap) as overlap:
            for width in _narrowest(self.widths, work.columns):
                narrow = mainloop.accumulators(width)
                _move(acc, narrow)  # these are the same registers, so it is free
                mainloop.multiply(narrow, work, overlap)
                _move(narrow, acc)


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
