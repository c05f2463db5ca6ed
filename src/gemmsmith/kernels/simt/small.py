"""The kernel for many small matrices, and for a tall matrix times a small one.

A block takes a run of whole matrices, or of one matrix's rows. Such a run is one range of memory, which the
block copies as it lies, with wide loads, whatever the matrices' sizes and strides. Each thread then sums one
tile from the copy. The accumulators go back through shared memory, so that they are stored as one range too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch
from gemmsmith.core.problem import VECTOR_BYTES, Matrix, Problem, Result
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.division import Divisor
from gemmsmith.kernels.epilogue.output import Arrays, Cursor, Output
from gemmsmith.kernels.runs import load_run, load_shared_run, store_run
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.simt.thread_tile import Accumulators, Reading, Rows, ThreadTile
from gemmsmith.lang import I32, I64, Arguments, Shared, Value, loop, when
from gemmsmith.lang.deferred import program_of

PADDING_BYTES = 10 * VECTOR_BYTES  # Each range in shared memory is rounded out to whole vectors.
_MOST_STORED = 8  # neighbours that a thread stores together
_LOADS_IN_FLIGHT = 4  # for each operand, in each thread


class Run(NamedTuple):
    """What one block takes. If that is several matrices, it has all their rows."""

    matrices: int
    rows: int


class Compiled(NamedTuple):
    """What the kernel is compiled for."""

    tile: ThreadTile
    vectors: tuple[int, int]  # the real values in one load of a copy, for A and for B
    output: Output
    is_flat: bool  # the output is the result as one long row
    stored: int  # neighbours that a thread stores together
    staged: int  # neighbours that it writes to shared memory together


@dataclass(frozen=True)
class Small:
    height: int  # of a thread's tile
    width: int
    step_k: int  # how much of K one step takes. It divides K.
    threads: int
    shared_bytes: int
    blocks_per_multiprocessor: int

    def launch(self, problem: Problem, run: Run) -> Launch:
        """The problem has one batch axis, and no negative stride."""
        tile, (m, n) = ThreadTile.of(problem, self.height, self.width, self.step_k), (problem.m, problem.n)
        flat, runs_per_matrix = _as_one_row(problem.result), ceil_div(m, run.rows)
        result, out = flat or problem.result, (flat or problem.result).out
        # Every block's range starts at a multiple of this many rows of the result.
        rows = (
            run.matrices * m
            if runs_per_matrix == 1
            else math.gcd(run.rows, m if problem.a.batches > 1 else 0)
        )
        stored = math.gcd(rows * n if flat else n, VECTOR_BYTES // out.dtype.itemsize, _MOST_STORED)
        stored = stored if out.strides[-1] == 1 else 1
        arguments: dict[str, Argument] = {
            **Output.arguments(result),
            **_Copy.arguments("a", problem.a),
            **_Copy.arguments("b", problem.b.transposed()),
            **Divisor.arguments("runs_per_matrix", runs_per_matrix),
            **Divisor.arguments("tiles_down", ceil_div(run.rows, self.height)),
            **Divisor.arguments("tiles_across", ceil_div(n, self.width)),
            **Divisor.arguments("m", m),
            **Divisor.arguments("n", n),
            "k": problem.k,
            "matrices": problem.a.batches,
            "run_matrices": run.matrices,
            "run_rows": run.rows,
        }
        a, b = (x.alignment // y.real_dtype.itemsize for x, y in ((problem.a, tile.a), (problem.b, tile.b)))
        output = Output.of(result, reads=stored, writes=stored)
        staged = math.gcd(n, self.width, VECTOR_BYTES // tile.dtype.itemsize)
        compiled = Compiled(tile, (a, b), output, flat is not None, stored, staged)
        name, blocks = f"small_{tile.a.dtype.name}_{self.height}x{self.width}", self.blocks_per_multiprocessor
        program = program_of(gemm, self, compiled, name=name, threads=self.threads, blocks_per_sm=blocks)
        return Launch(program, ceil_div(problem.a.batches, run.matrices) * runs_per_matrix, arguments)


def copied_bytes(problem: Problem, run: Run) -> tuple[int, int]:
    """Return the length of the ranges of memory that hold a run's part of A and of B."""

    def reach(x: Matrix, rows: int) -> int:
        between, down, across = x.strides
        return (
            (run.matrices - 1) * between + (rows - 1) * down + (x.cols - 1) * across + 1
        ) * x.dtype.itemsize

    return reach(problem.a, run.rows), reach(problem.b, problem.k)


def _as_one_row(result: Result) -> Result | None:
    """Return the result as a single row, if every array of it has its elements evenly spaced."""
    shape = result.out.shape
    total = math.prod(shape)
    if result.knows_position or total >= 2**31:
        return None
    counts = shape[1] * shape[2], shape[2], 1  # of elements, from one index to the next along each axis

    def step_of(x: Matrix) -> int:
        return next((x.strides[axis] for axis in (2, 1, 0) if shape[axis] > 1), 0)

    for x in (*result.outs, *result.inputs):
        pairs = zip(shape, x.strides, counts, strict=True)
        if x.indexing or any(size > 1 and stride != count * step_of(x) for size, stride, count in pairs):
            return None
    return result.map(lambda x: x.viewed((1, 1, total), (0, 0, step_of(x))))


class _Block:
    """A block's run: `matrices` from `first_matrix` on, and `rows` of each from `top` on."""

    def __init__(self, args: Arguments) -> None:
        self.m, self.n, self.k = Divisor.declare(args, "m"), Divisor.declare(args, "n"), args.scalar("k", I32)
        most_matrices, most_rows = args.scalar("run_matrices", I32), args.scalar("run_rows", I32)
        group, down = Divisor.declare(args, "runs_per_matrix").divide(lang.block_index())
        self.first_matrix, self.top = group * most_matrices, down * most_rows
        self.matrices = lang.minimum(most_matrices, args.scalar("matrices", I32) - self.first_matrix)
        self.rows = lang.minimum(most_rows, self.m.value - self.top)


class _Copy:
    """The range of memory that holds a block's part of A, or of B's transpose, and its copy."""

    def __init__(
        self, name: str, reading: Reading, vector: int, memory: Shared, args: Arguments, block: _Block
    ) -> None:
        self.reading, self.vector, self.memory = reading, vector, memory.view(reading.real_dtype)
        self.source = args.pointer(name, reading.real_dtype)
        between, down, along = (
            lang.lift(1, I64) if axis == reading.unit else args.scalar(f"{name}_{axis}", I64)
            for axis in ("between", "down", "along")
        )
        top, self.rows = (block.top, block.rows) if name == "a" else (0, block.n.value)
        first = (between * block.first_matrix + down * top) * reading.planes
        self.between, self.down, self.along = between.to(I32), down.to(I32), along.to(I32)
        last = self.between * (block.matrices - 1) + self.down * (self.rows - 1) + self.along * (block.k - 1)
        self.start, self.skipped = first - first % vector, (first % vector).to(I32)
        self.length = self.skipped + (last + 1) * reading.planes

    @staticmethod
    def arguments(name: str, x: Matrix) -> dict[str, Argument]:
        between, down, along = x.strides
        return {name: x.region, f"{name}_between": between, f"{name}_down": down, f"{name}_along": along}

    @property
    def end(self) -> Shared:
        """The first aligned address after the copy."""
        size = self.length * self.memory.dtype.itemsize
        return self.memory.view(lang.U8) + (size + -size % VECTOR_BYTES)

    def rows_of(self, matrix: Value, top: Value, count: int) -> Rows:
        start = self.memory + self.skipped

        def read(index: Value, count: int, mask: Value | bool) -> Sequence[Value]:
            return load_shared_run(start, index, count)

        def row_start(row: Value) -> Value:
            return self.between * matrix + self.down * row

        return Rows(self.reading, read, row_start, self.along, [top], count, self.rows)


def _copy(copies: Sequence[_Copy], threads: int) -> None:
    """Copy both operands at once, so that the block waits for memory as few times as it can."""
    thread = lang.thread_index()
    # A vector at the ragged end could pass the end of the array, so those elements go one by one.
    ends = [(x, x.length - x.length % x.vector + thread) for x in copies if x.vector > 1]
    last = [x.source.load(x.start + place, place < x.length) for x, place in ends]
    count = lang.maximum(*(x.length // x.vector for x in copies))
    for first in loop(thread, count, threads * _LOADS_IN_FLIGHT, unroll=1):
        loaded = []
        for x in copies:
            for i in range(_LOADS_IN_FLIGHT):
                place = (first + i * threads) * x.vector
                index, inside = x.start + place, place + x.vector <= x.length
                loaded.append((x, place, inside, load_run(x.source, index, x.vector, inside)))
        for x, place, inside, run in loaded:
            with when(inside):
                store_run(x.memory, place, run)
    for (x, place), value in zip(ends, last, strict=True):
        with when(place < x.length):
            x.memory[place] = value


def gemm(kernel: Small, compiled: Compiled, args: Arguments) -> None:
    tile, block, memory = compiled.tile, _Block(args), lang.shared(kernel.shared_bytes)
    a = _Copy("a", tile.a, compiled.vectors[0], memory, args, block)
    b = _Copy("b", tile.b, compiled.vectors[1], a.end, args, block)
    band, across = Divisor.declare(args, "tiles_across").divide(lang.thread_index())
    matrix, down = Divisor.declare(args, "tiles_down").divide(band)
    row, col = down * tile.height, across * tile.width
    has_tile = (matrix < block.matrices) & (row < block.rows)
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()

    _copy((a, b), kernel.threads)
    lang.sync_block()
    acc = Accumulators(tile)
    with when(has_tile):
        a_rows, b_rows = a.rows_of(matrix, row, tile.height), b.rows_of(matrix, col, tile.width)
        for k in loop(0, block.k, tile.step_k, unroll=1):
            acc.add_steps(a_rows, b_rows, [(k, True)], tile.step_k)
    lang.sync_block()  # or the accumulators replace operands that another thread has yet to read

    n, plane = block.n.value, kernel.threads * tile.height * tile.width + _MOST_STORED
    planes = [memory.view(tile.dtype) + i * plane for i in range(len(tile.operator.zeros))]
    corner = (matrix * block.rows + row) * n + col
    for y in range(tile.height):
        for x in range(0, tile.width, compiled.staged):
            with when(has_tile & (row + y < block.rows) & (col + x < n)):
                for target, run in zip(planes, acc.runs(y), strict=True):
                    store_run(target, corner + y * n + x, run[x : x + compiled.staged])
    count = block.matrices * block.rows * n
    with when(lang.thread_index() < compiled.stored):  # the last vector may pass the last of the sums
        for target in planes:
            target[count + lang.thread_index()] = 0
    lang.sync_block()
    _finish(compiled, planes, block, count, kernel.threads, args)


def _finish(
    compiled: Compiled, planes: list[Shared], block: _Block, count: Value, threads: int, args: Arguments
) -> None:
    """Apply the epilogue to the block's sums, and store them in the order in which they lie."""
    arrays, stored, zero = Arrays(compiled.output, args), compiled.stored, lang.lift(0)
    for i in loop(lang.thread_index() * stored, count, threads * stored, unroll=1):
        if compiled.is_flat:
            place = Place([zero], zero, (block.first_matrix * block.m.value + block.top) * block.n.value + i)
        else:
            line, col = block.n.divide(i)
            matrix, row = block.m.divide(line)
            place = Place([block.first_matrix + matrix], block.top + row, col)
        cursor = Cursor(arrays, place)
        cursor.store_each(cursor.finish([load_shared_run(x, i, stored) for x in planes]))
