"""The scheduler for a sampled product (SDDMM), which gives the gradient of a sparse matrix's blocks.

A tile is one stored block, over all of K. A block with fewer rows than an MMA loads only its own, and the
rest of A's tile stays zero.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.kernels.epilogue.output import Arrays
from gemmsmith.kernels.operands.tma import Load, SmemTile
from gemmsmith.kernels.schedulers.sampled import Samples
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.sm90.block import Block
from gemmsmith.kernels.sm90.gemm import KernelSpec
from gemmsmith.kernels.sm90.parts import Scheduler, SchedulerSpec, Work
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.lang import I32, Arguments, Shared, Value, loop, when


@dataclass(frozen=True)
class Sampled(SchedulerSpec):
    height: int  # of a sparse block

    def kernel_name(self, tiling: Tiling) -> str:
        return f"sampled_wgmma_{tiling.name}_{self.height}_rows"

    def loaded(self, tiling: Tiling) -> tuple[SmemTile, SmemTile]:
        """Return the parts of A's and B's tiles that TMA fills."""
        return tiling.a._replace(size=self.height), tiling.b

    def bind(self, block: Block, args: Arguments, arrays: Arrays, memory: Shared) -> Scheduler:
        return _SampledScheduler(self, block, args)


def launch(kernel: KernelSpec, problem: Problem, pattern: Sequence[Matrix], most_blocks: int) -> Launch:
    """The operands are whole, and the result is a batch of blocks."""
    assert isinstance(kernel.scheduler, Sampled)
    (a, b), out = kernel.scheduler.loaded(kernel.tiling), problem.result.out
    arguments: dict[str, Argument] = {
        **Samples.arguments(pattern, out),
        **a.arguments("a", problem.a),
        **b.arguments("b", problem.b.transposed()),
        "tiles": out.batches,
        "k_tiles": kernel.tiling.k_tiles(problem),
    }
    return kernel.launch(min(out.batches, most_blocks), problem.result, arguments)


class _SampledScheduler(Scheduler):
    """Block i of c takes the entries i, i + c, i + 2c and so on."""

    reads_memory = True

    def __init__(self, spec: Sampled, block: Block, args: Arguments) -> None:
        self.block, self.samples, self.loaded = block, Samples(args), spec.loaded(block.tiling)
        self.maps = [args.tensor_map(name, block.tiling.types.a) for name in "ab"]
        self.count, self.k_tiles = args.scalar("tiles", I32), args.scalar("k_tiles", I32)

    def set_up(self, releasers: int) -> None:
        self.block.set_up(self.maps, releasers)
        filled, whole = self.loaded[0].stage_bytes, self.block.tiling.a.stage_bytes
        if filled < whole:
            self.block.clear_unfilled([0], lang.lift(filled), whole)

    def _entries(self) -> Iterator[Value]:
        return loop(lang.block_index(), self.count, lang.block_count(), unroll=1)

    def corner(self, entry: Value) -> Place:
        return Place([self.samples.place(entry)], lang.lift(0), lang.lift(0))

    def loads(self) -> Iterator[Sequence[Load]]:
        with when(lang.elect_one()):
            for entry in self._entries():
                operands = list(zip(self.loaded, self.maps, self.samples.start(entry), strict=True))
                for k_tile in loop(0, self.k_tiles, unroll=1):
                    yield [Load(x, source, 0, start, k_tile, x.stage_bytes) for x, source, start in operands]

    def tiles(self) -> Iterator[Work]:
        for entry in self._entries():
            yield Work(entry, self.corner, self.k_tiles)
