"""The base of the schedulers for grouped products, whose tiles depend on offsets in GPU memory.

The producer's warp finds each tile, and passes it to the other warps through shared memory. The blocks of a
cluster work on one group. They either share its tokens, or share the expert's weights and take half of the
tokens each. Here a column is one of the result's, whichever way the tile lies.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, TypeAlias

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.epilogue.group_zeros import zero_the_rest
from gemmsmith.kernels.epilogue.output import Arrays
from gemmsmith.kernels.operands import gather
from gemmsmith.kernels.operands.tma import CodeTile, Load, SmemTile
from gemmsmith.kernels.schedulers.groups import LANES, Groups, most_pieces
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.sm90.block import Block
from gemmsmith.kernels.sm90.gemm import KernelSpec
from gemmsmith.kernels.sm90.parts import Scheduler, SchedulerSpec, Work
from gemmsmith.kernels.sm90.pipeline import Pipeline
from gemmsmith.kernels.sm90.schedulers.ping_pong import PingPong
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.lang import I32, Arguments, DType, Shared, Value, Var, loop, when, where

_QUEUED_TILES, _TILE_BYTES = 4, 16
_LARGE_GROUP = 4  # times the mean

ExpertLoads: TypeAlias = Callable[[Value], list[Load]]  # gives each stack's load for a K tile


class Side(NamedTuple):
    """A cluster's tile, along the tokens or along the columns."""

    size: int  # in one block
    blocks: int

    @property
    def total(self) -> int:
        return self.size * self.blocks


@dataclass(frozen=True)
class GroupSchedulerSpec(SchedulerSpec):
    shared_bytes: ClassVar[int] = _QUEUED_TILES * _TILE_BYTES
    stages: ClassVar[int] = _QUEUED_TILES
    is_swapped: ClassVar[bool]  # true if the experts are A and the tokens are B

    offsets_dtype: DType

    def sides(self, t: Tiling) -> tuple[Side, Side]:
        """Return the side along the tokens, and the side along the columns."""
        of_a, of_b = Side(t.block_m, t.cluster_m), Side(t.columns, t.cluster_n)
        return (of_b, of_a) if self.is_swapped else (of_a, of_b)

    def experts(self, t: Tiling) -> tuple[list[str], SmemTile | CodeTile, DType]:
        """Return the stacks' names among the arguments, their tile in a stage, and the type that it holds."""
        if self.is_swapped:
            return t.operand_names[:-1], t.left, t.left_dtype
        return t.operand_names[1:], t.b, t.types.b

    @abstractmethod
    def operand_arguments(self, tiling: Tiling, problem: Problem) -> dict[str, Argument]:
        """Return the tiling's arguments and the tokens' tensor maps."""


def launch(
    kernel: KernelSpec, problem: Problem, offsets: Matrix, chosen: range, band: int, most_clusters: int
) -> Launch:
    """The right operands' batch axis counts the experts of the `chosen` groups."""
    spec = kernel.scheduler
    assert isinstance(spec, GroupSchedulerSpec)
    tokens, columns = spec.sides(kernel.tiling)
    across = ceil_div(problem.n, columns.total)
    arguments = spec.operand_arguments(kernel.tiling, problem) | gather.arguments(problem.a)
    names, tile, _ = spec.experts(kernel.tiling)
    for name, experts in zip(names, problem.bs, strict=True):
        arguments |= tile.arguments(name, experts.transposed())
    arguments |= Groups.arguments(offsets, problem.m, across, band, chosen) | {"expert_rows": problem.n}
    # If even a large group fits one cluster's tile, its weights are read once, and should leave the L2 first.
    arguments["experts_stream"] = int(_LARGE_GROUP * problem.m <= offsets.shape[0] * tokens.total)
    clusters = min(most_clusters, across * most_pieces(problem.m, len(chosen), tokens.total))
    result = problem.result.transposed() if spec.is_swapped else problem.result
    return replace(kernel.launch(clusters, result, arguments), compiles_slowly=True)  # for its many widths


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


class GroupScheduler(Scheduler):
    reads_memory = True
    ping_pong: PingPong | None = None

    def __init__(
        self,
        spec: GroupSchedulerSpec,
        block: Block,
        args: Arguments,
        arrays: Arrays,
        memory: Shared,
        grain: int,
        share_grain: int,
    ) -> None:
        """A group is cut at multiples of `grain` tokens, and a cluster's tile at those of `share_grain`."""
        self.block, self.arrays = block, arrays
        self.is_swapped, self.share_grain = spec.is_swapped, share_grain
        names, self.expert_tile, dtype = spec.experts(block.tiling)
        self.experts = [(args.tensor_map(x, dtype), arrays.batch.strides(x)[0]) for x in names]
        self.tensor_maps = [x for x, _ in self.experts]
        self.down, self.across = spec.sides(block.tiling)
        ranks = block.rank_m, block.rank_n
        self.token_rank, self.column_rank = ranks[::-1] if spec.is_swapped else ranks
        self.last_col = args.scalar("last_row" if spec.is_swapped else "last_col", I32)
        self.k_tiles, self.columns = args.scalar("k_tiles", I32), args.scalar("expert_rows", I32)
        self.experts_stream = args.scalar("experts_stream", I32)
        self.queue = _TileQueue(memory, _QUEUED_TILES, _TILE_BYTES)
        self.groups = Groups(args, spec.offsets_dtype, self.down.total, grain)
        self.first, self.stride = lang.block_index() // block.cluster, lang.block_count() // block.cluster

    def set_up(self, releasers: int) -> None:
        t = self.block.tiling
        self.queue.initialise(self.block.warp, releases=4 * t.partners + t.loader_warps + t.gather_warps)
        self.block.set_up(self.tensor_maps, releasers)

    @abstractmethod
    def loads_of(self, of_experts: ExpertLoads, start: Value, tokens: Value) -> Iterator[Sequence[Load]]:
        """Loop over a tile's K tiles. Gathered tokens have a loader of their own."""

    def loads(self) -> Iterator[Sequence[Load]]:
        for col, start, tokens, group in self._found_tiles():
            stored = where(col < self.columns, tokens, 0)  # a block past the edge stores nothing
            col = lang.minimum(col, self.last_col)
            with when(lang.elect_one()):
                self.queue.put([col, start, stored, group])
                yield from self.loads_of(self._expert_loads(col, group), start, tokens)
        if self.block.tiling.multicast_size > 1:
            with when(lang.elect_one()):
                self.block.outlive_neighbours()

    def _expert_loads(self, col: Value, group: Value) -> ExpertLoads:
        tile, share = self.expert_tile, self.block.shares()[not self.is_swapped]
        expert, policy = group - self.groups.first_chosen, lang.cache_policy(self.experts_stream != 0)
        return lambda k_tile: [
            Load(tile, x, expert * step, col, k_tile, tile.stage_bytes, *share, policy=policy)
            for x, step in self.experts
        ]

    def _found_tiles(self) -> Iterator[list[Value]]:
        """Loop over this block's tiles, and yield each one's first column, first token, tokens and group.

        No stage is filled while the warp looks for a tile, so its lanes find the next 32 together.
        """
        groups, coming = self.groups, Var(self.first)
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
                col = (across * self.across.blocks + self.column_rank) * self.across.size
                yield [col, start, both // LANES, groups.first + both % LANES]
                lane.set((lane + 1) % LANES)
                coming.set(tile + self.stride)

    def _share_of(self, start: Value, stop: Value) -> tuple[Value, Value]:
        """Return the first of this block's tokens among its cluster's, and their number, which may be 0."""
        if (count := self.down.blocks) == 1:
            return start, stop - start
        grain = self.share_grain
        each = ((stop - start - 1) // (count * grain) + 1) * grain
        start = lang.minimum(start + self.token_rank * each, stop)
        return start, lang.minimum(stop - start, each)

    def tiles(self) -> Iterator[Work]:
        self.groups.add_up()
        with when(self.block.warp < self.block.consumer_warps):
            zero_the_rest(
                self.arrays, self.groups.end, 32 * self.block.consumer_warps, is_transposed=self.is_swapped
            )
        if not self.block.tiling.ping_pong:
            yield from map(self._take, loop(self.first, self.groups.tiles, self.stride, unroll=1))
            return
        self.ping_pong = PingPong(self.block, self.first, self.groups.tiles, self.stride, self.k_tiles)
        self.queue.skip(self.ping_pong.me)
        for tile in self.ping_pong.tiles():
            yield self._take(tile)
            self.queue.skip(lang.lift(1))

    def _take(self, tile: Value) -> Work:
        col, start, tokens, group = self.queue.take(self.block.thread % 32)
        corner = Place([group], col, start) if self.is_swapped else Place([group], start, col)
        return Work(tile, lambda _: corner, self.k_tiles, 0, tokens)

    def gathered_tiles(self) -> Iterator[Work]:
        self.groups.add_up()
        return map(self._take, loop(self.first, self.groups.tiles, self.stride, unroll=1))
