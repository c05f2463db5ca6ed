"""The Hopper kernel: one thread fills a pipeline of stages by TMA, and warpgroups drain it by wgmma.

Every product that uses wgmma runs `gemm`. Products differ only in their parts:

- The tile scheduler says which tiles a block computes, and what each K tile loads. See `schedulers/`.
- TMA loads the operands, apart from one whose rows are gathered. See `gathered_operand.py`.
- The main loop multiplies. The plain one is below. `promotion.py` has those that add up K tiles in float32,
  and `register_mainloop.py` has the one whose A is transformed or decoded on its way through registers.
  `narrow_mainloop.py` is that one with `mma.sync`, for a few columns.
- The epilogue turns accumulators into the result. Most schedulers use `staged_epilogue.py`.

The producer runs ahead into the next tile while the consumers finish this one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch
from gemmsmith.core.problem import Result
from gemmsmith.kernels.batches import Batches
from gemmsmith.kernels.epilogue.output import Arrays
from gemmsmith.kernels.sm90.block import Block
from gemmsmith.kernels.sm90.decoded_operand import DecodedOperand
from gemmsmith.kernels.sm90.gathered_operand import gather
from gemmsmith.kernels.sm90.narrow_mainloop import NarrowMainloop
from gemmsmith.kernels.sm90.parts import (
    Epilogue,
    EpilogueSpec,
    Mainloop,
    Overlap,
    Scheduler,
    SchedulerSpec,
    Work,
)
from gemmsmith.kernels.sm90.pipeline import BARRIER_BYTES
from gemmsmith.kernels.sm90.promotion import Fp8Mainloop, HalvesMainloop
from gemmsmith.kernels.sm90.register_mainloop import RegisterMainloop
from gemmsmith.kernels.sm90.scale_pipeline import ScalePipeline
from gemmsmith.kernels.sm90.tiles import Tiling
from gemmsmith.kernels.sm90.transformed_operand import TransformedOperand
from gemmsmith.kernels.sm90.warps import Warps
from gemmsmith.lang import U64, Arguments, Program, Registers, Shared, Var, otherwise, when
from gemmsmith.lang.deferred import defer


def gemm(kernel: KernelSpec, args: Arguments) -> None:
    memory = lang.shared(kernel.data_bytes, align=1024)  # the stages come first
    epilogue_start, scheduler_start, _ = kernel.shared_offsets
    arrays = Arrays(kernel.epilogue.output, args)
    block = Block(kernel.tiling, memory, args, kernel.scheduler.traced_split(args))
    scheduler = kernel.scheduler.bind(block, args, arrays, memory + scheduler_start)
    mainloop = mainloop_for(block, args, arrays.batch)

    scheduler.set_up(mainloop.releasers)  # the previous kernel may still be running
    if scheduler.reads_memory:
        follow_previous_kernel()
    with scheduler.started():
        with when(block.warp < block.consumer_warps):
            kernel.warps.become_consumer()
            if not scheduler.reads_memory:
                if scheduler.first_work:
                    mainloop.prefetch(scheduler.first_work)
                follow_previous_kernel()
            mainloop.begin(scheduler.first_work)
            scheduler.begin(mainloop)
            epilogue = kernel.epilogue.bind(scheduler, mainloop, args, arrays, memory + epilogue_start)
            consume(scheduler, mainloop, epilogue)
        with otherwise():
            kernel.warps.become_producer()
            with when(block.warp == block.consumer_warps):
                produce(scheduler, block)
            load_in_spare_warps(scheduler, mainloop, block, args)


def follow_previous_kernel() -> None:
    """Wait for the previous kernel, as a thread must before it touches global memory. The next may start."""
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()


def produce(scheduler: Scheduler, block: Block) -> None:
    for loads in scheduler.loads():  # one thread runs this body for each K tile of each tile
        stage, filled = block.pipeline.next_empty(sum(load.filled_bytes for load in loads))
        if not scheduler.reads_memory:
            lang.wait_for_previous_kernel()  # only here, so that the first addresses are ready by then
        has_a = not (block.tiling.gather and block.tiling.gather.is_a)
        to = stage if has_a else block.b_tiles(stage)
        for i, load in enumerate(loads, start=1 if has_a else 2):
            load.issue(to, filled, block.tiling.block_k)
            to = block.b_tiles(stage) if i == block.tiling.a_count else to + load.tile.stage_bytes


def load_in_spare_warps(scheduler: Scheduler, mainloop: Mainloop, block: Block, args: Arguments) -> None:
    """The warps after the producer's load what TMA can't: the main loop's scales, and gathered rows."""
    t, producer = block.tiling, block.consumer_warps
    if t.loader_warps:
        with when((block.warp > producer) & (block.warp <= producer + t.loader_warps)):
            if not t.scales:  # whose loader prefetches first
                lang.wait_for_previous_kernel()
            for work in scheduler.tiles():
                mainloop.load_for(work)
    if t.gather:
        first = producer + 1 + t.loader_warps
        with when((block.warp >= first) & (block.warp < first + t.gather_warps)):
            lang.wait_for_previous_kernel()
            gather(block, args, scheduler.gathered_tiles())


def consume(scheduler: Scheduler, mainloop: Mainloop, epilogue: Epilogue) -> None:
    for work in scheduler.tiles():
        acc = epilogue.begin(work)
        scheduler.multiply(mainloop, acc, work, partial(epilogue.store_deferred, work))
        epilogue.finish(acc, work)
    epilogue.drain()


class PlainMainloop(Mainloop):
    """Both operands come straight from shared memory, and the tensor cores add up all of K."""

    def multiply(self, acc: Sequence[Registers], work: Work, overlap: Overlap) -> None:
        previous = Var(0)  # the barrier that releases the stage before this one
        for k_tile in work.each_k_tile():
            stage, drained = self.block.pipeline.next_full()
            b, a = self.b_descriptors(stage), [self.a_descriptors(stage, i) for i in range(len(acc))]
            lang.wgmma_fence()
            for i, right in enumerate(b):
                for tile_acc, left in zip(acc, a, strict=True):
                    self.wgmma(tile_acc, left[i], right, accumulate=True if i else work.adds_at(k_tile))
            lang.wgmma_commit()
            lang.wgmma_wait(1)  # this K tile stays in flight, and the one before has left its stage
            with when(k_tile > 0):
                self.release(Shared(previous, U64))
            previous.set(drained.address)
            overlap(k_tile)
        lang.wgmma_wait(0, *acc)
        self.release(Shared(previous, U64))


def mainloop_for(block: Block, args: Arguments, batch: Batches) -> Mainloop:
    tiling = block.tiling
    if tiling.types.in_halves:
        return HalvesMainloop(block, args)
    if tiling.types.promotes:
        return Fp8Mainloop(block, tiling.scales and ScalePipeline(block, tiling.scales, args, batch))
    if tiling.codes:
        kind = NarrowMainloop if tiling.codes.quantized else RegisterMainloop
        return kind(block, DecodedOperand(block, tiling.codes, args, batch))
    if tiling.transform:
        return RegisterMainloop(block, TransformedOperand(block, tiling.transform, args, batch))
    return PlainMainloop(block)


@dataclass(frozen=True)
class KernelSpec:
    """All that `gemm` is compiled for. The planner asks this same object what the kernel needs."""

    tiling: Tiling
    scheduler: SchedulerSpec
    epilogue: EpilogueSpec
    blocks_per_multiprocessor: int = 1

    @cached_property
    def warps(self) -> Warps:
        return self.epilogue.warps(self.tiling)._replace(
            loaders=self.tiling.loader_warps + self.tiling.gather_warps
        )

    @cached_property
    def cluster(self) -> int:
        return self.tiling.multicast_size * self.scheduler.split

    @property
    def shared_offsets(self) -> tuple[int, int, int]:
        """Where the epilogue's shared memory starts, where the scheduler's starts, and where that ends."""
        epilogue = self.tiling.pipeline_bytes
        scheduler = epilogue + self.epilogue.shared_bytes(self.tiling)
        return epilogue, scheduler, scheduler + self.scheduler.shared_bytes

    @property
    def data_bytes(self) -> int:
        return self.shared_offsets[-1]

    @property
    def shared_bytes(self) -> int:
        """All of a block's shared memory, with its barriers and the main loop's tables."""
        barriers = (self.tiling.stages + self.scheduler.stages) * BARRIER_BYTES
        return self.data_bytes + barriers + self.tiling.table_bytes

    def with_stages(self, count: int) -> KernelSpec:
        return replace(self, tiling=replace(self.tiling, stages=count))

    @cached_property
    def program(self) -> Program:
        """Specs that differ only in what the kernel takes as an argument share a program."""
        return _program(
            replace(self, tiling=self.tiling.as_compiled(), scheduler=self.scheduler.as_compiled())
        )

    def launch(self, clusters: int, result: Result, arguments: dict[str, Argument]) -> Launch:
        """`result` lies as the tiles do. The `arguments` are the scheduler's and the operands'."""
        arguments |= self.epilogue.arguments(self.tiling, result)
        blocks, has_widths = clusters * self.cluster, bool(self.tiling.widths)  # each has its own main loop
        return Launch(self.program, blocks, arguments, self.cluster, compiles_slowly=has_widths)


@cache
def _program(kernel: KernelSpec) -> Program:
    return defer(
        partial(gemm, kernel),
        kernel.scheduler.kernel_name(kernel.tiling),
        threads=kernel.warps.threads,
        blocks_per_multiprocessor=kernel.blocks_per_multiprocessor,
    )
