"""The kernel for every number type and every GPU: the ladder's double buffering, with plain arithmetic.

It is generic over the operator, and `operands.py` brings it operands of any strides.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch
from gemmsmith.core.fragments import Fragment
from gemmsmith.core.operators import PLUS_TIMES, Element, Operator
from gemmsmith.core.problem import SCALE_BLOCK, VECTOR_BYTES, Problem
from gemmsmith.core.semirings import has_indices
from gemmsmith.kernels.epilogue.elementwise import operator_arguments
from gemmsmith.kernels.epilogue.output import Cursor, Output
from gemmsmith.kernels.epilogue.tile_reduction import COLUMNS, ROWS, TileReduction, WarpLayout
from gemmsmith.kernels.grids import dense
from gemmsmith.kernels.grids.parts import Body, Edges, program
from gemmsmith.kernels.operands.block_scales import Factors, ScaleMatrix
from gemmsmith.kernels.operands.strided import Window
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.simt import semirings
from gemmsmith.kernels.simt.operands import THREADS, Loader, Run, Side
from gemmsmith.lang import BOOL, I64, U8, Arguments, DType, Index, Registers, Shared, Value, Var, loop, when

TILES = (128, 128), (64, 128), (64, 64), (32, 64), (16, 128)
_OTHER_REGISTERS = 80  # of a thread, beside its sums
_MOST_UNROLLED = 4096  # instructions in a K tile


@dataclass(frozen=True)
class Portable:
    dtype: DType  # of its shared memory
    block_m: int
    block_n: int
    operator: Operator = PLUS_TIMES
    stages: int = 2
    may_fetch_early: bool = True  # AMD's compiler spills if it does
    index_group: int = 16  # see `semirings.Winners`
    operations_per_us: float = field(default=0, compare=False)

    @property
    def run(self) -> int:
        """The number of elements that a thread moves at once."""
        return VECTOR_BYTES // self.dtype.itemsize

    @property
    def block_k(self) -> int:
        least = THREADS * self.run // min(self.block_m, self.block_n)  # a run for each thread
        return max(
            least, 8 if self.sum_registers > 64 or self.run == 2 or self.operator.takes_complex else 16
        )

    @property
    def sum_registers(self) -> int:
        each = 2 if semirings.is_log_sum(self.operator) else len(self.operator.zeros)
        return self.block_m * self.block_n * each * self.dtype.itemsize // (4 * THREADS)

    @property
    def most_shared_bytes(self) -> int:
        """The shared memory of a block, if both operands need their gaps."""
        elements = self.block_k * (self.block_m + self.block_n) + 2 * max(self.block_k, 8 * self.run)
        return self.stages * self.operator.parts * elements * self.dtype.itemsize

    @property
    def is_unrolled(self) -> bool:
        """A long K tile would be slow to compile, and miss the instruction cache."""
        return self.operator.cost * self.block_m * self.block_n * self.block_k <= _MOST_UNROLLED * THREADS

    @property
    def fetches_early(self) -> bool:
        """In a long K tile, the compiler would put off the loads from global memory until it is too late."""
        return self.may_fetch_early and self.operator.cost >= 2

    @property
    def blocks_per_multiprocessor(self) -> int:
        return 2

    @property
    def resident_blocks(self) -> int:
        return max(2, 2**16 // (THREADS * (self.sum_registers + _OTHER_REGISTERS)))

    @property
    def threads(self) -> int:
        return THREADS

    @property
    def warp_layout(self) -> WarpLayout:
        """Here a warp is 32 threads, even on AMD's GPUs."""
        warps_m = 2 if self.block_m > 16 else 1
        return WarpLayout(self.block_m // warps_m, self.block_n * warps_m // 4, (2, 4, 8))

    def body(self, problem: Problem, edges: Edges = "result") -> tuple[Body, dict[str, Argument]]:
        (a, of_a), (b, of_b) = (Side.of(name, problem, self.run) for name in "ab")
        if edges == "groups" and not a.runs_along_k:  # a group starts at any row, so no vector can run down
            a = a._replace(by_vector=False)
        output = Output.of(problem.result, reads=self.run, writes=self.run)
        more = of_a | of_b | operator_arguments(problem.operator_slots)
        # The planner's tables hold an equal operator from an earlier call, whose closure may have changed.
        kernel = self if self.operator is problem.operator else replace(self, operator=problem.operator)
        return Body(f"portable_{a.dtype.name}", THREADS, output, gemm, kernel, (a, b, problem.swapped)), more

    def launch(self, problem: Problem, span: int, group: int) -> Launch:
        if problem.a.dtype == BOOL and not problem.reads_through:  # C++ assumes that a bool is 0 or 1
            problem = problem.map_operands(lambda x: replace(x, dtype=U8))
        kernel = (
            replace(self, index_group=semirings.terms_in_group(span)) if has_indices(self.operator) else self
        )
        body, more = kernel.body(problem)
        return dense.launch(program(body, "", dense.grid), self, problem, span, group, **more)


class Accumulators:
    """A thread's accumulators. `rows[y][i][x]` is accumulator i of its element (y, x)."""

    def __init__(self, kernel: Portable, height: int, width: int, swapped: bool, args: Arguments) -> None:
        is_log_sum = semirings.is_log_sum(kernel.operator)
        operator = self.operator = (
            semirings.running_log_sum(kernel.operator) if is_log_sum else kernel.operator
        )
        self.dtype = kernel.dtype if operator.dtype is None else operator.dtype
        self.height, self.width, self.swapped, self.numbers = height, width, swapped, operator.declare(args)
        self.rows = [[Registers.filled(width, x, self.dtype) for x in operator.zeros] for _ in range(height)]

    def multiply(self, fragments: Sequence[Value]) -> None:
        """Add one product to the accumulators. The lists hold a's planes and then b's."""
        values, count = [x.to(self.dtype) for x in fragments], self.height * self.operator.parts
        a: list[Element] = [values[y : count : self.height] for y in range(self.height)]
        b: list[Element] = [values[count + x :: self.width] for x in range(self.width)]
        acc: list[list[Element]] = [list(zip(*row, strict=True)) for row in self.rows]
        if self.swapped:
            acc = _transposed(self.operator.step(_transposed(acc), b, a, self.numbers))
        else:
            acc = self.operator.step(acc, a, b, self.numbers)
        for row, elements in zip(self.rows, acc, strict=True):
            for x, element in enumerate(elements):
                for registers, value in zip(row, element, strict=True):
                    registers[x] = value

    def runs(self, y: int, x: int, count: int) -> list[list[Value]]:
        runs = [[registers[x + i] for i in range(count)] for registers in self.rows[y]]
        # A vector store takes neighbouring registers. Adding zero frees the accumulators from that,
        # so the compiler can place them in the banks that suit the main loop.
        return [[value + 0 for value in run] for run in runs] if self.operator is PLUS_TIMES else runs


def _transposed(rows: list[list[Element]]) -> list[list[Element]]:
    return [list(column) for column in zip(*rows, strict=True)]


def gemm(
    kernel: Portable, a_side: Side, b_side: Side, swapped: bool, args: Arguments, window: Window
) -> None:
    warp_m, warp_n, _ = kernel.warp_layout
    place, sides = (
        ThreadPlace.of(kernel.run, kernel.block_m, kernel.block_n, warp_m, warp_n),
        (a_side, b_side),
    )
    if any(x.rows_per_scale for x in sides):
        acc = _scaled_mainloop(kernel, sides, place, swapped, args, window)
    else:
        acc = _mainloop(kernel, sides, place, swapped, args, window)
    corner = window.corner
    cursor = Cursor(window.arrays, Place(corner.batch, corner.row + place.row, corner.col + place.col))
    _store(acc, cursor, kernel, place.downs, place.acrosses)


class ThreadPlace(NamedTuple):
    """A thread's accumulators are squares of a run by a run, at these distances from its first."""

    row: Value
    col: Value
    downs: range
    acrosses: range

    @classmethod
    def of(cls, run: int, block_m: int, block_n: int, warp_m: int, warp_n: int) -> ThreadPlace:
        """A warp makes a zigzag of 4 by 8 over its tile. Spare warps take the same places again."""
        lane, warp = lang.thread_index() % 32, lang.thread_index() // 32
        warps_m, warps_n = block_m // warp_m, block_n // warp_n
        down = warp // warps_n if 32 * warps_m * warps_n == THREADS else warp // warps_n % warps_m
        row = down * warp_m + (lane // 16 * 2 + lane % 2) * run
        col = warp % warps_n * warp_n + lane // 2 % 8 * run
        return cls(row, col, range(0, warp_m, 4 * run), range(0, warp_n, 8 * run))


class DoubleBuffer:
    """Places in the first of two equal stages of shared memory, which move to the other stage together."""

    def __init__(self, places: Sequence[Shared], elements: int) -> None:
        dtype = places[0].dtype
        self.addresses, self.to_other = [Var(x.address) for x in places], Var(elements * dtype.itemsize)
        self.places = [Shared(address, dtype) for address in self.addresses]

    def swap(self) -> None:
        for address in self.addresses:
            address.set(address + self.to_other)
        self.to_other.set(-self.to_other)


def _scaled_mainloop(
    kernel: Portable,
    sides: tuple[Side, Side],
    place: ThreadPlace,
    swapped: bool,
    args: Arguments,
    window: Window,
) -> Accumulators:
    """Sum each 128 of K by itself, and then scale it. Scaled operands could overflow where no term does."""
    run, corner = kernel.run, window.corner
    totals = Accumulators(kernel, len(place.downs) * run, len(place.acrosses) * run, swapped, args)

    def scales(name: str, side: Side, k_block: Value, first: Value, starts: range) -> list[Value]:
        if not side.rows_per_scale:
            return [lang.lift(1.0)] * (len(starts) * run)
        source = ScaleMatrix(name, side.rows_per_scale, args, window.arrays.batch, I64)
        column = source.column(corner.batch, k_block)
        return [source.data[source.index(column, first + (x + i))] for x in starts for i in range(run)]

    for k_block in loop(window.first // SCALE_BLOCK, (window.stop - 1) // SCALE_BLOCK + 1, unroll=1):
        part = copy.copy(window)
        part.first = k_block * SCALE_BLOCK  # the planner splits K only at these
        part.stop = part.first + lang.minimum(window.stop - part.first, SCALE_BLOCK)
        acc = _mainloop(kernel, sides, place, swapped, args, part)
        lang.sync_block()  # or the next block of K overwrites what another thread still reads
        of_rows = scales("a", sides[0], k_block, corner.row + place.row, place.downs)
        of_cols = scales("b", sides[1], k_block, corner.col + place.col, place.acrosses)
        for (total,), (row,), of_row in zip(totals.rows, acc.rows, of_rows, strict=True):
            for x, of_col in enumerate(of_cols):
                total[x] = Factors.of(of_row, of_col).add(total[x], row[x])
    return totals


def _mainloop(
    kernel: Portable,
    sides: tuple[Side, Side],
    place: ThreadPlace,
    swapped: bool,
    args: Arguments,
    window: Window,
) -> Accumulators:
    """Return this thread's accumulators over the block's part of K."""
    (row, col, downs, acrosses), run, dtype = place, kernel.run, kernel.dtype
    a = Loader("a", sides[0], kernel, kernel.block_m, args, window)
    b = Loader("b", sides[1], kernel, kernel.block_n, args, window)
    side_elements = a.elements + b.elements
    a_shared = lang.shared(2 * side_elements, dtype)
    b_shared = a_shared + a.elements
    places = a_shared + a.at(a.k, a.row), b_shared + b.at(b.k, b.row), a_shared + row, b_shared + col
    buffer = DoubleBuffer(places, side_elements)
    a_in, b_in, a_out, b_out = buffer.places

    def put_on_other_side(a_runs: Sequence[Run], b_runs: Sequence[Run]) -> None:
        buffer.swap()
        a.put(a_in, a_runs)
        b.put(b_in, b_runs)
        lang.sync_block()  # it also shows that every thread has left the side that is filled next

    def fragments(k: Index) -> list[Value]:
        return a.fragment(a_out, k, downs) + b.fragment(b_out, k, acrosses)

    def rolled_step(first: Index) -> None:
        for k in loop(first, kernel.block_k, unroll=1):
            acc.multiply(fragments(k))
            if winners:
                with when((k + 1) % winners.group == 0):
                    winners.end_group()

    def unrolled_steps(later: Value) -> None:
        """Multiply the K tile that is in shared memory, and `later` more."""
        ready = [Var(x) for x in fragments(0)]
        is_early = kernel.fetches_early and a.only_moves and b.only_moves  # any use of a load waits for it
        ahead = [x.empty_runs() for x in (a, b) if is_early]

        def fetch_ahead(exists: Value) -> None:
            with when(exists):
                a.fetch_into(ahead[0])
                b.fetch_into(ahead[1])

        if is_early:
            fetch_ahead(later > 0)
        for step in loop(0, later, unroll=1):
            fetched: Sequence[Sequence[Run]] = ahead if is_early else [a.fetch(), b.fetch()]
            for k in range(kernel.block_k):
                if k == kernel.block_k - 1:
                    put_on_other_side(*fetched)
                    if is_early:
                        fetch_ahead(step + 1 < later)
                coming = fragments((k + 1) % kernel.block_k)
                acc.multiply(ready)
                for register, value in zip(ready, coming, strict=True):
                    register.set(value)
                if winners and (k + 1) % winners.group == 0:
                    winners.end_group()
        rolled_step(0)  # the last K tile runs once, so it isn't worth unrolling

    acc = Accumulators(kernel, len(downs) * run, len(acrosses) * run, swapped, args)
    put_on_other_side(a.fetch(is_first=True), b.fetch(is_first=True))
    later = (window.stop - window.first - 1) // kernel.block_k
    padding = (window.first - window.stop) % kernel.block_k
    winners = None
    if has_indices(kernel.operator):
        winners = semirings.Winners(
            kernel.operator, acc.rows, window, min(kernel.block_k, kernel.index_group), padding
        )
    if not kernel.is_unrolled:
        first = Var(padding)
        for _ in loop(0, later, unroll=1):
            fetched = a.fetch(), b.fetch()
            rolled_step(first)
            first.set(0)
            put_on_other_side(*fetched)
        rolled_step(first)
    elif kernel.operator.ignores_zeros:
        unrolled_steps(later)
    else:
        rolled_step(padding)
        with when(later > 0):
            put_on_other_side(a.fetch(), b.fetch())
            unrolled_steps(later - 1)
    if winners:
        rows, cols = (
            [lang.minimum(first + (start + i), size - 1) for start in starts for i in range(run)]
            for first, starts, size in (
                (window.corner.row + row, downs, window.m),
                (window.corner.col + col, acrosses, window.n),
            )
        )
        winners.search((a.source, b.source), (rows, cols), swapped, acc.numbers)
    if semirings.is_log_sum(kernel.operator):
        semirings.finish_log_sums(acc.rows)
    return acc


def _store(acc: Accumulators, cursor: Cursor, kernel: Portable, downs: range, acrosses: range) -> None:
    run, reduction = kernel.run, TileReduction(cursor, kernel.warp_layout)
    together = Fragment.WIDTH // acrosses.step if cursor.arrays.output.tile else 1
    for y in range(acc.height):
        down = downs[y // run] + y % run
        for first in range(0, len(acrosses), together):
            finished = {
                (down, acrosses[x]): cursor.finish(acc.runs(y, x * run, run), down, acrosses[x])
                for x in range(first, first + together)
            }
            cursor.finish_fragment(finished, kernel.warp_layout.row_lanes)
            reduction.take(finished)
            for place, runs in finished.items():
                cursor.store_each(runs, *place)
        if y % 8 == 7:
            reduction.store(ROWS)
    reduction.store(ROWS)
    reduction.store(COLUMNS)
