"""The scheduler for a batch of products whose K runs over one group of tokens each: the experts' gradient.

Layer i of a tensor map starts at token i. A group's ragged K tile comes first, from negative rows. So TMA
makes zeros in place of the group before, whose NaNs must not count.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gemmsmith import lang
from gemmsmith.backends.interface import Launch, Region, TensorMapSpec
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.kernels.epilogue.output import Arrays
from gemmsmith.kernels.operands.tma import Load
from gemmsmith.kernels.schedulers.groups import GroupBounds, Groups
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.sm90.block import Block
from gemmsmith.kernels.sm90.gemm import KernelSpec
from gemmsmith.kernels.sm90.parts import Scheduler, SchedulerSpec, Work
from gemmsmith.kernels.sm90.schedulers import dense
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.lang import Arguments, DType, Shared, Value


@dataclass(frozen=True)
class GroupedK(SchedulerSpec):
    offsets_dtype: DType

    def kernel_name(self, tiling: Tiling) -> str:
        return f"grouped_outer_{tiling.name}"

    def bind(self, block: Block, args: Arguments, arrays: Arrays, memory: Shared) -> Scheduler:
        return _GroupedKScheduler(block, args, arrays, self.offsets_dtype)


def launch(kernel: KernelSpec, problem: Problem, offsets: Matrix, band: int, most_clusters: int) -> Launch:
    """Run a dense kernel with this scheduler. The batch axis counts the groups, and K all the tokens."""
    found = dense.launch(replace(kernel, scheduler=GroupedK(offsets.dtype)), problem, band, most_clusters)
    arguments = {**found.arguments, **Groups.arguments(offsets, problem.k)}
    for name, x in (("a", problem.a.transposed()), ("b", problem.b), ("b_edge", problem.b)):
        if isinstance(spec := arguments.get(name), TensorMapSpec):
            shape, pitch = (x.rows, x.rows, x.cols), x.strides[-2]
            arguments[name] = spec._replace(region=Region(x.slot, x.dtype, shape, (pitch, pitch, 1)))
    return replace(found, arguments=arguments)


class _GroupedKScheduler(dense.PersistentScheduler):
    reads_memory = True

    def __init__(self, block: Block, args: Arguments, arrays: Arrays, dtype: DType) -> None:
        super().__init__(block, args, arrays)
        self.bounds = GroupBounds(args, dtype)

    def _enter(self, corner: Place) -> tuple[Value, Value]:
        """Return the tokens and the K tiles of a tile's group. An empty group takes one K tile of zeros."""
        self.bounds.move_to(corner.batch[0])
        size = self.bounds.stop - self.bounds.start
        return size, lang.maximum(size - 1, 0) // self.block.tiling.block_k + 1

    def work(self, tile: Value) -> Work:
        return Work(tile, self.corner, self._enter(self.corner(tile))[1])

    def loads_of(self, corner: Place) -> Iterator[Sequence[Load]]:
        size, k_tiles = self._enter(corner)
        layer = lang.minimum(self.bounds.start, self.bounds.tokens - 1)
        return self.operands.loads(corner, 0, k_tiles, layer, size - k_tiles * self.block.tiling.block_k)
