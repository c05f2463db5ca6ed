"""Stream-K: the scheduler for products whose last wave of tiles would leave many SMs idle.

The first tiles are laid end to end along K, and that line is cut into equal shares. Here three teams share
four tiles, so each is busy for 4/3 of a tile's time instead of 2:

    tile     |     0     |     1     |     2     |     3     |
    team     |       0       |       1       |       2       |

A team works from right to left. So it starts with the *head* of a tile, whose accumulators it saves in
scratch memory, and it ends with the *tail* of another, for which it loads the accumulators that its neighbour
saved long before. The tensor cores thus see each tile's K in order, and the bits are the persistent kernel's.

Nobody waits for a head. If its flag isn't raised in time, the team multiplies the whole tile itself.

A team is many clusters, which each have a tile of their own and go through K in step, so that they still
share their loads in the L2. The tiles that are left make whole waves, as in the persistent kernel.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any, ClassVar, NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.kernels.epilogue.output import Arrays
from gemmsmith.kernels.operands.tma import Load
from gemmsmith.kernels.sm90.block import SCHEDULER_BARRIERS, Block
from gemmsmith.kernels.sm90.gemm import KernelSpec
from gemmsmith.kernels.sm90.parts import Mainloop, Overlap, Scheduler, SchedulerSpec, Work
from gemmsmith.kernels.sm90.schedulers import dense
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.lang import (
    I32,
    U64,
    Arguments,
    Index,
    Registers,
    Shared,
    Value,
    Var,
    loop,
    otherwise,
    when,
    where,
)

TEAMS = 2, 3, 4  # More teams would fit the waves better, but each would share fewer loads.
_VECTOR = 4  # accumulators that a thread saves at once


class Shares(NamedTuple):
    """How a product's tiles are shared out. The cost model passes arrays."""

    teams: Any
    members: Any  # clusters in a team
    shared: Any  # tiles on the line, for each member
    waves: Any  # of whole tiles that follow

    @classmethod
    def of(cls, tiles: Any, clusters: Any, teams: Any) -> Shares:
        """There must be more tiles than clusters, and a cluster for each team."""
        members = clusters // teams
        waves = tiles // (teams * members) - 1
        return cls(teams, members, -((waves * teams * members - tiles) // members), waves)

    @property
    def duration(self) -> Any:
        """The time of the whole product, if one tile takes 1."""
        return self.waves + self.shared / self.teams


@dataclass(frozen=True)
class StreamK(SchedulerSpec):
    shared_bytes: ClassVar[int] = 32  # for the verdict on the head, and its barriers

    def kernel_name(self, tiling: Tiling) -> str:
        return f"stream_k_{tiling.name}"

    def bind(self, block: Block, args: Arguments, arrays: Arrays, memory: Shared) -> Scheduler:
        return _StreamKScheduler(block, args, arrays, memory)


def scratch_words(kernel: KernelSpec, most_clusters: int) -> int:
    """Return the size of the scratch memory. Each block has its accumulators there, and then a flag."""
    return most_clusters * kernel.cluster * (_saved_words(kernel.tiling) + 1)


def _saved_words(t: Tiling) -> int:
    return 128 * t.consumers * t.mma_tiles * t.types.registers(t.block_n)


def launch(kernel: KernelSpec, problem: Problem, group: int, most_clusters: int, scratch: Matrix) -> Launch:
    t = kernel.tiling
    tiles, k_tiles = t.tile_count(problem), t.k_tiles(problem)
    ways = [Shares(1, min(tiles, most_clusters), 1, (tiles - 1) // most_clusters)]
    ways += [Shares.of(tiles, most_clusters, x) for x in TEAMS if x <= most_clusters < tiles]
    # The last team must have more than its last tile, which some of its members lack.
    fitting = (x for x in ways if x.teams == 1 or (x.shared - x.teams) * k_tiles >= x.teams)
    teams, members, shared, _ = min(fitting, key=lambda x: x.duration)
    arguments = dense.arguments(t, problem, group) | {
        "tile_count": tiles,
        "teams": teams,
        "members": members,
        "shared_tiles": shared,
        "saved": scratch.region._replace(dtype=t.types.sum_dtype),
        "flags": scratch.region,
    }
    return kernel.launch(teams * members, problem.result, arguments)


class _StreamKScheduler(dense.DenseScheduler):
    def __init__(self, block: Block, args: Arguments, arrays: Arrays, memory: Shared) -> None:
        super().__init__(block, args, arrays)
        self.decided, self.relayed = memory.view(U64), memory.view(U64) + 1
        self.clusters_verdict, self.verdict = memory.view(I32) + 4, memory.view(I32) + 6
        self.saved, self.flags = (
            args.pointer("saved", block.tiling.types.sum_dtype),
            args.pointer("flags", I32),
        )
        self.count, teams, self.members, shared = (
            args.scalar(x, I32) for x in ("tile_count", "teams", "members", "shared_tiles")
        )
        cluster, self.clusters = lang.block_index() // block.cluster, teams * self.members
        # The team on the left has the higher blocks, so it tends to start after its flags are lowered.
        team, self.member = teams - 1 - cluster // self.members, cluster % self.members
        start, end = (shared * self.k_tiles * x // teams for x in (team, team + 1))
        self.tail_place, self.tail_start = start // self.k_tiles, start % self.k_tiles
        self.head_place, self.head_k_tiles = end // self.k_tiles, end % self.k_tiles
        self.first_whole = shared * self.members + cluster

    def set_up(self, releasers: int) -> None:
        with when(self.block.thread == 0):
            lang.barrier_init(self.decided, 1)
            lang.barrier_init(self.relayed, 1)
            lang.fence_barrier_init()
        self.operands.set_up(releasers)

    def _head(self) -> Iterator[Work]:
        tile = self.head_place * self.members + self.member
        with when((self.head_k_tiles > 0) & (tile < self.count)):
            yield Work(tile, self.corner, self.head_k_tiles, pauses=True)

    def _others(self, *, decides: bool) -> Iterator[Work]:
        """Loop over the tiles that this cluster finishes: those of its share, and then the whole waves."""
        in_share = self.head_place - self.tail_place
        in_waves = (self.count - self.first_whole + self.clusters - 1) // self.clusters
        is_missing = (self.head_place - 1) * self.members + self.member >= self.count
        for turn in loop(is_missing.to(I32), in_share + lang.maximum(in_waves, 0), unroll=1):
            own = (self.head_place - 1 - turn) * self.members + self.member
            tile = where(turn < in_share, own, self.first_whole + (turn - in_share) * self.clusters)
            first = Var(0)
            with when((turn == in_share - 1) & (self.tail_start > 0)):
                if decides:
                    self._decide()
                lang.barrier_wait(self.relayed, 0)
                first.set(self.verdict[0] * self.tail_start)
            yield Work(tile, self.corner, self.k_tiles - first, first, resumes=first > 0)

    def _flag(self, block: Index) -> Value:
        return lang.block_count() * _saved_words(self.block.tiling) + block

    def _decide(self) -> None:
        """Run in the producers, and tell the consumers whether the head is saved.

        One thread decides for the whole cluster, whose blocks must run the same K tiles or they hang.
        """
        ranks = range(self.block.tiling.multicast_size)
        with when(self.block.rank == 0):
            flags = [lang.load_flag(self.flags, self._flag(lang.block_index() + x)) for x in ranks]
            self.clusters_verdict.store_vector(0, [reduce(and_, flags)] * 2)
            lang.fence_global()
            for rank in ranks[1:]:
                lang.barrier_arrive_in(rank, self.decided)
            self.verdict[0] = self.clusters_verdict[0]
        if len(ranks) > 1:
            with otherwise():
                lang.barrier_wait(self.decided, 0)
                self.verdict[0] = self.clusters_verdict.load_vector_from(0, 0, 2)[0]
        lang.barrier_arrive(self.relayed)

    def loads(self) -> Iterator[Sequence[Load]]:
        with when(lang.elect_one()):
            # Scratch memory starts with any content. A flag that is raised before this is only lost.
            lang.wait_for_previous_kernel()
            with when(self.block.rank == 0):
                for rank in range(self.block.tiling.multicast_size):
                    lang.store_flag(self.flags, self._flag(lang.block_index() + rank), 0)
            for works in (self._head(), self._others(decides=True)):
                for work in works:
                    yield from self.operands.loads(work.corner(), work.first_k_tile, work.k_tiles)
            self.block.outlive_neighbours()

    def _vectors(self, acc: Sequence[Registers], block: Value) -> Iterator[tuple[Value, Registers, range]]:
        """Yield where each vector of a thread's accumulators is saved. A warp's vectors are neighbours."""
        t = self.block.tiling
        at, step = block * _saved_words(t) + self.block.thread * _VECTOR, 128 * t.consumers * _VECTOR
        for tile, tile_acc in enumerate(acc):
            for i in range(0, len(tile_acc), _VECTOR):
                yield at + (tile * len(tile_acc) + i) // _VECTOR * step, tile_acc, range(i, i + _VECTOR)

    def begin(self, mainloop: Mainloop) -> None:
        reader = lang.block_index() - self.members * self.block.cluster
        for work in self._head():
            acc = mainloop.accumulators()
            mainloop.multiply(acc, work, lambda k_tile: None)
            for at, tile_acc, some in self._vectors(acc, reader):
                self.saved.store_vector(at, [tile_acc[i] for i in some])
            lang.sync_threads(SCHEDULER_BARRIERS[0], 32 * self.block.consumer_warps)
            with when(self.block.thread == 0):
                lang.fence_global()
                lang.store_flag(self.flags, self._flag(reader), 1)

    def tiles(self) -> Iterator[Work]:
        return self._others(decides=False)

    def multiply(self, mainloop: Mainloop, acc: Sequence[Registers], work: Work, overlap: Overlap) -> None:
        assert work.resumes is not None
        with when(work.resumes):
            lang.fence_global()
            for at, tile_acc, some in self._vectors(acc, lang.block_index()):
                for i, value in zip(some, self.saved.load_vector(at, _VECTOR), strict=True):
                    tile_acc[i] = value
        mainloop.multiply(acc, work, overlap)
