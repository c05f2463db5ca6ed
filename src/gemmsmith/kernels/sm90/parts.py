"""What `gemm` asks of a tile scheduler, a main loop and an epilogue.

A spec is a frozen dataclass that holds what a part is compiled for, and declares its shared memory and
registers. While the kernel is traced, `bind` makes the part itself.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, NamedTuple, Self

from gemmsmith import lang
from gemmsmith.backends.interface import Argument
from gemmsmith.core.problem import Result
from gemmsmith.kernels.epilogue.output import Arrays, Output
from gemmsmith.kernels.operands.tma import Load
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.sm90.block import Block
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.kernels.sm90.warps import Warps
from gemmsmith.kernels.wgmma import MMA_M
from gemmsmith.lang import Arguments, Index, Registers, Shared, Value, loop, when

Overlap = Callable[[Value], None]  # runs while a K tile's MMAs are in flight, and is given its number


class Work(NamedTuple):
    """One tile of the result, and the K tiles that this block multiplies for it."""

    tile: Value
    locate: Callable[[Value], Place]  # finds a tile's corner
    k_tiles: Value  # one or more
    first_k_tile: Index = 0
    columns: Value | None = None  # how many of the tile's columns count, if that differs between tiles
    resumes: Value | None = None  # true if the accumulators already hold the sums of the earlier K tiles
    pauses: bool = False  # true if another block will go on from these accumulators
    is_last: Value | None = None  # true if no other tile will use the stages, or still does

    def corner(self) -> Place:
        """Return the first element of this block's part. Working it out again spares registers."""
        return self.locate(self.tile)

    def adds_at(self, k_tile: Value) -> Value:
        """Return whether a K tile is added to the accumulators. Otherwise it replaces them."""
        return k_tile > 0 if self.resumes is None else (k_tile > 0) | self.resumes

    def each_k_tile(self, unroll: int = 1) -> Iterator[Value]:
        # The bound is `k_tiles`, written so that the compiler sees that it is positive. If there seemed to be
        # a way round the loop, it would serialise the wgmmas to merge the two paths.
        return loop(0, (self.k_tiles - 1 & 2**30 - 1) + 1, unroll=unroll)


class Mainloop(ABC):
    """A main loop drains the pipeline into accumulators, in the consumers."""

    releasers = 128  # threads that release a stage together

    def __init__(self, block: Block) -> None:
        self.block, self.tiling = block, block.tiling

    def prefetch(self, work: Work) -> None:  # noqa: B027
        """Bring to the L2 what the first tile needs beside the stages, while the previous kernel runs."""

    def begin(self, first_work: Work | None) -> None:  # noqa: B027
        """Run in every consumer before its first tile, once the previous kernel has ended."""

    def load_for(self, work: Work) -> None:  # noqa: B027
        """Load, in a warp of its own, what a tile needs beside the stages. See `Tiling.loader_warps`."""

    def accumulators(self, columns: int | None = None) -> list[Registers]:
        """Return the registers for each MMA tile of each left operand, by default `block_n` columns wide."""
        t = self.tiling
        return [t.types.accumulator(columns or t.block_n) for _ in range(t.a_count * t.mma_tiles)]

    @abstractmethod
    def multiply(self, acc: Sequence[Registers], work: Work, overlap: Overlap) -> None:
        """Set `acc` to the product of the pipeline's next `work.k_tiles` K tiles."""

    def a_descriptors(self, stage: Shared, accumulator: int) -> list[Value]:
        t = self.tiling
        (operand, mma_tile), tile_bytes = divmod(accumulator, t.mma_tiles), MMA_M * t.k_bytes
        mine = stage + self.block.warpgroup * (t.mma_tiles * tile_bytes)
        return t.a.descriptors(mine + (operand * t.a.stage_bytes + mma_tile * tile_bytes))

    def b_descriptors(self, stage: Shared) -> list[Value]:
        return self.tiling.b.descriptors(self.block.b_tiles(stage))

    def wgmma(self, acc: Registers, a: Value, b: Value, *, accumulate: Value | bool) -> None:
        t = self.tiling
        lang.wgmma(
            acc, a, b, t.types.a,
            b_dtype=t.types.b, accumulate=accumulate, a_k_major=t.a_k_major, b_k_major=t.b_k_major,
        )  # fmt: skip

    def release(self, drained: Shared) -> None:
        """Tell every block whose copies land in this stage that it may refill it."""
        neighbour = self.block.thread % self.releasers
        with when(neighbour < self.block.multicast.size):
            if self.tiling.multicast_size == 1 and not self.tiling.widths:
                lang.barrier_arrive(drained)
            else:
                lang.barrier_arrive_in(self.block.first_rank + neighbour, drained)


class Scheduler(ABC):
    """A tile scheduler gives the producer its loads, and the consumers the same tiles in the same order."""

    # True if the tiles depend on global memory. The whole block then waits for the previous kernel first.
    reads_memory: ClassVar[bool] = False
    first_work: Work | None = None  # `set_up` sets this, if it is known without global memory

    @abstractmethod
    def set_up(self, releasers: int) -> None:
        """Call `Block.set_up`, and do whatever else the whole block can do without global memory."""

    def started(self) -> AbstractContextManager[None]:
        """Return the context in which the producer and the consumers run. It may skip an idle block."""
        return nullcontext()

    def begin(self, mainloop: Mainloop) -> None:  # noqa: B027
        """Run in every consumer before its first tile, for any work that doesn't end in the epilogue."""

    @abstractmethod
    def loads(self) -> Iterator[Sequence[Load]]:
        """Loop, in the producer's warp, over every K tile of every tile. One thread gets each one's loads."""

    @abstractmethod
    def tiles(self) -> Iterator[Work]:
        """Loop over the same tiles, in the consumers and in the main loop's loader warp."""

    def gathered_tiles(self) -> Iterator[Work]:
        """Loop over all of the block's tiles, in the warps that gather an operand."""
        return self.tiles()

    def multiply(self, mainloop: Mainloop, acc: Sequence[Registers], work: Work, overlap: Overlap) -> None:
        """Run the main loop for one tile. A scheduler can make it wait its turn, or narrow it."""
        mainloop.multiply(acc, work, overlap)


class SchedulerSpec(ABC):
    shared_bytes: ClassVar[int] = 0
    stages: ClassVar[int] = 0  # of a pipeline of its own, each with barriers
    split: int = 1  # how many blocks of a cluster share out a tile's K

    @abstractmethod
    def kernel_name(self, tiling: Tiling) -> str: ...

    @abstractmethod
    def bind(self, block: Block, args: Arguments, arrays: Arrays, memory: Shared) -> Scheduler: ...

    def traced_split(self, args: Arguments) -> Index:
        """Return `split`, inside the kernel."""
        return self.split

    def as_compiled(self) -> Self:
        """Return the spec with a fixed value for whatever the kernel takes as an argument."""
        return self


class Epilogue(ABC):
    """An epilogue owns the accumulators. It hands them out for each tile, and then stores their results."""

    @abstractmethod
    def begin(self, work: Work) -> Sequence[Registers]:
        """Start to load what a tile's epilogue reads, and return the accumulators for that tile."""

    def store_deferred(self, work: Work, k_tile: Value) -> None:  # noqa: B027
        """Store some of the tile before `work`, while one of its K tiles is in flight."""

    @abstractmethod
    def finish(self, acc: Sequence[Registers], work: Work) -> None: ...

    @abstractmethod
    def drain(self) -> None:
        """Store whatever is left, and wait until the block may end."""


class EpilogueSpec(ABC):
    output: Output

    @abstractmethod
    def warps(self, tiling: Tiling) -> Warps:
        """Return the block's warps, with the epilogue's registers added to the main loop's."""

    @abstractmethod
    def shared_bytes(self, tiling: Tiling) -> int:
        """Return the shared memory that the epilogue needs after the stages."""

    @abstractmethod
    def arguments(self, tiling: Tiling, result: Result) -> dict[str, Argument]: ...

    @abstractmethod
    def bind(
        self, scheduler: Scheduler, mainloop: Mainloop, args: Arguments, arrays: Arrays, memory: Shared
    ) -> Epilogue: ...
