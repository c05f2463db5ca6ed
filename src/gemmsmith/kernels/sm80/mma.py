"""The kernel for the tensor cores of sm_80 and later: a pipeline of asynchronous copies feeds `mma.sync`.

The last K tile, which may be ragged, is taken before the main loop. So that loop masks only the rows of an
operand that has a ragged tile. The accumulators leave through shared memory, which turns them into runs
along the rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TypeAlias

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch
from gemmsmith.core.operators import Terms
from gemmsmith.core.problem import Problem
from gemmsmith.kernels import elements
from gemmsmith.kernels.epilogue.elementwise import operator_arguments
from gemmsmith.kernels.epilogue.output import Output
from gemmsmith.kernels.epilogue.tile_reduction import WarpLayout
from gemmsmith.kernels.grids import dense
from gemmsmith.kernels.grids.parts import Body, Edges, program
from gemmsmith.kernels.operands import gather
from gemmsmith.kernels.operands.strided import Window
from gemmsmith.kernels.sm80.accumulators import Accumulators, Tile, stored_dtype, stored_run
from gemmsmith.kernels.sm80.complex_products import ComplexProducts
from gemmsmith.kernels.sm80.halves import HalfProducts
from gemmsmith.kernels.sm80.operands import Fragments, Layout, Side, loader_for
from gemmsmith.kernels.sm80.terms import TermProducts
from gemmsmith.kernels.sm80.transforms import Transformer, in_lines, output_of, prefix_of
from gemmsmith.lang import Arguments, DType, Index, Value, Var, loop, when, where

Transforms: TypeAlias = tuple[Output | None, Output | None]


@dataclass(frozen=True)
class Mma:
    tile: Tile
    sum_dtype: DType  # F16, F32, F64 or I32
    block_k: int  # 64 or 128 bytes, and 128 for F64
    mma_k: int  # the K of one MMA: 32 bytes, or for F64, 32 or 64
    stages: int
    blocks_per_multiprocessor: int
    operations_per_us: float = field(compare=False)
    terms: Terms | None = None  # a user's MmaOperator, with the kernel's A on the left
    masks_k: bool = False  # true if its functions may meet the zeros past the end of K
    in_halves: bool = False  # true if each pair of fp16 is a float32
    conjugates: tuple[bool, bool] | None = None  # for complex operands: whether A is conjugated, and B

    @property
    def block_m(self) -> int:
        return self.tile.block_m

    @property
    def block_n(self) -> int:
        return self.tile.block_n

    @property
    def stored_dtype(self) -> DType:
        return stored_dtype(self.sum_dtype)

    @property
    def resident_blocks(self) -> int:
        return self.blocks_per_multiprocessor

    @property
    def threads(self) -> int:
        return self.tile.threads

    @property
    def warp_layout(self) -> WarpLayout:
        return self.tile.warp_layout(self.stored_dtype)

    def body(self, problem: Problem, edges: Edges = "result") -> tuple[Body, dict[str, Argument]]:
        a, b = Side.of(problem.a, self.block_m), Side.of(problem.b.transposed(), self.block_n)
        a = a if edges == "result" else a._replace(is_ragged=True)
        b = b._replace(is_ragged=True) if edges == "blocks" else b
        run = stored_run(problem.result, self.stored_dtype)
        output = Output.of(problem.result, reads=run, writes=run)
        of_a, of_b = problem.transforms
        of_a, of_b = of_a and in_lines(of_a, a), of_b and in_lines(of_b.transposed(), b)
        more = operator_arguments(problem.operator_slots)
        for name, transform in (("a", of_a), ("b", of_b)):
            more |= Output.arguments(transform, prefix_of(name)) if transform else {}
        for name, x in (("a", problem.a), ("b", problem.b)):
            more |= elements.arguments(name, x.storage) if x.storage else {}
        more |= gather.arguments(problem.a) | gather.arguments(problem.b.transposed())
        parts = a, b, (of_a and output_of(of_a), of_b and output_of(of_b)), run
        return Body(f"mma_{a.dtype.name}", self.tile.threads, output, gemm, self, parts), more

    def launch(self, problem: Problem, span: int, group: int) -> Launch:
        body, more = self.body(problem)
        return dense.launch(program(body, "", dense.grid), self, problem, span, group, **more)


class Stages:
    """A block's shared memory. Each stage holds a K tile of A, and then one of B."""

    def __init__(self, kernel: Mma, a: Side, b: Side) -> None:
        self.kernel, self.a, self.b = kernel, Layout(a, kernel.block_k), Layout(b, kernel.block_k)
        self.row, self.col = kernel.tile.warp_corner()
        self.b_start = self.a.lines * self.a.pitch
        self.bytes = self.b_start + self.b.lines * self.b.pitch
        size = max(kernel.stages * self.bytes, kernel.tile.subtile_bytes(kernel.stored_dtype))
        self.memory = lang.shared(size, align=128)

    def fragments(self) -> tuple[Fragments, Fragments]:
        tile = self.kernel.tile
        return Fragments("a", self.a, self.row, tile.warp_m), Fragments("b", self.b, self.col, tile.warp_n)

    def after(self, stage: Value) -> Value:
        """Return the offset of the stage that follows the one at this offset."""
        return where(stage == (self.kernel.stages - 1) * self.bytes, 0, stage + self.bytes)

    def store(self, acc: Accumulators, window: Window, run: int | None = None) -> None:
        lang.sync_block()  # or accumulators replace fragments that another warp has yet to read
        acc.store(window, self.memory, self.row, self.col, run)


def gemm(
    kernel: Mma, a: Side, b: Side, transforms: Transforms, run: int, args: Arguments, window: Window
) -> None:
    tile, block_k, stages = kernel.tile, kernel.block_k, kernel.stages
    shared = Stages(kernel, a, b)
    memory, a_bytes, stage_bytes = shared.memory, shared.b_start, shared.bytes
    a_in = loader_for(a)("a", shared.a, tile.threads, args, window)
    b_in = loader_for(b)("b", shared.b, tile.threads, args, window)
    a_out, b_out = shared.fragments()
    slices = range(0, block_k, kernel.mma_k)
    transformers = [
        (Transformer(name, x, copier, args, window), memory + start)
        for name, x, copier, start in zip("ab", transforms, (a_in, b_in), (0, a_bytes), strict=True)
        if x
    ]

    def copy(stage: Index, ahead: Index = 0, valid_k: Value | None = None) -> None:
        a_in.copy(memory + stage, ahead, valid_k)
        b_in.copy(memory + stage + a_bytes, ahead, valid_k)

    def copy_next(stage: Index) -> None:
        copy(stage)
        a_in.advance(block_k)
        b_in.advance(block_k)

    def fragments(stage: Index, k: int) -> list[Value]:
        return a_out.load(memory + stage, k, kernel.mma_k) + b_out.load(
            memory + stage + a_bytes, k, kernel.mma_k
        )

    def multiply(words: Sequence[Value], k: int) -> None:
        count = len(words) * tile.warp_m // (tile.warp_m + tile.warp_n)
        if products:
            products.add_product(words[:count], words[count:], k)
        else:
            acc.add_product(words[:count], words[count:])

    def transform(stage: Index, k: Index, valid_k: Value | None = None) -> None:
        for transformer, tiles in transformers:
            transformer.apply(tiles + stage, k, valid_k)

    def wait_for(k_tile: Index, stage: Index, exists: Value) -> None:
        """Wait for a whole K tile. Each has its own group of copies, which is empty past the last."""
        lang.copy_async_wait(stages - 2)  # or the stage is read before it lands
        if transformers:
            with when(exists):
                transform(stage, k_tile * block_k)
        lang.sync_block()  # a thread's wait covers only its own copies. It also frees the stage just read.

    def take(k_tile: Value, *, is_draining: bool) -> None:
        """Multiply a whole K tile. Unless the pipeline is draining, refill the stage of the one before."""
        for k in slices:
            if k == slices[-1]:
                has_next = k_tile + 1 < whole_k_tiles if is_draining else lang.lift(True)
                following = shared.after(reading)
                wait_for(k_tile + 1, following, has_next)
                filling.set(reading)
                reading.set(where(has_next, following, reading))
            coming = fragments(reading, (k + slices.step) % block_k)
            if k == 0:
                if not is_draining:
                    copy_next(filling)
                lang.copy_async_commit()
            multiply(ready, k)
            for register, value in zip(ready, coming, strict=True):
                register.set(value)

    whole_k_tiles = (window.stop - window.first - 1) // block_k  # all but the last, which may be ragged
    last_first, last_k = whole_k_tiles * block_k, window.stop - window.first - whole_k_tiles * block_k
    copy(0, last_first, last_k)
    lang.copy_async_commit()
    for k_tile in loop(0, stages - 1, unroll=1):
        with when(k_tile < whole_k_tiles):
            copy_next((k_tile + 1) * stage_bytes)
        lang.copy_async_commit()
    acc, products = _accumulators(kernel, a, b, last_k, args)
    lang.copy_async_wait(stages - 1)
    transform(0, last_first, last_k)
    lang.sync_block()
    may_skip = not isinstance(products, TermProducts | HalfProducts)  # those keep state between MMAs
    for k in slices:
        with when(last_k > k) if k and may_skip else nullcontext():
            multiply(fragments(0, k), k)

    reading, filling = Var(where(whole_k_tiles > 0, stage_bytes, 0)), Var(0)
    wait_for(0, stage_bytes, whole_k_tiles > 0)
    ready, refills = [Var(x) for x in fragments(reading, 0)], lang.maximum(whole_k_tiles - (stages - 1), 0)
    for k_tile in loop(0, refills, unroll=1):
        take(k_tile, is_draining=False)
    for k_tile in loop(refills, whole_k_tiles, unroll=1):
        take(k_tile, is_draining=True)
    shared.store(acc, window, run)


def _accumulators(
    kernel: Mma, a: Side, b: Side, ragged_k: Value, args: Arguments
) -> tuple[Accumulators, TermProducts | HalfProducts | ComplexProducts | None]:
    """Return a warp's accumulators, and the part that multiplies fragments if one MMA each isn't enough."""
    tile, dtype, terms = kernel.tile, kernel.sum_dtype, kernel.terms
    if kernel.conjugates:
        acc = Accumulators(tile, dtype, dtype, dtype, 2)
        return acc, ComplexProducts(acc, kernel.conjugates)
    acc = Accumulators(tile, dtype, a.dtype, b.dtype, len(terms.pairs) if terms else 1)
    if terms:
        return acc, TermProducts(terms, acc, kernel.block_k, ragged_k if kernel.masks_k else None, args)
    return acc, HalfProducts(acc) if kernel.in_halves else None
