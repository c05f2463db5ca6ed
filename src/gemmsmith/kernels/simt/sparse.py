"""The block-sparse kernel for every GPU: the portable kernel, with the K tiles that a line lists.

A line is short, so tiles must be many if they are to share the GPU evenly. Small tiles keep their threads'
many accumulators by sharing each K tile among teams, which meet in shared memory on the way out.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import VECTOR_BYTES, Problem
from gemmsmith.kernels.epilogue.output import Arrays, Cursor, Output
from gemmsmith.kernels.operands.strided import Operand
from gemmsmith.kernels.schedulers.block_sparse import block_of, lists_of
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.kernels.simt.operands import THREADS, Side
from gemmsmith.kernels.simt.portable import Accumulators, DoubleBuffer, Portable, ThreadPlace
from gemmsmith.kernels.simt.sparse_operands import Copier, Line, LineOrder, SeekingLoader
from gemmsmith.lang import F32, I32, I64, Arguments, DType, Shared, Value, Var, loop, when
from gemmsmith.lang.deferred import program_of

_WARPS = THREADS // 32


@dataclass(frozen=True)
class SparsePortable:
    block_m: int  # these two divide the sides of the matrix's blocks
    block_k: int
    block_n: int
    warp_n: int  # columns of each 32 threads
    blocks_per_multiprocessor: int
    copies_b: bool = False  # straight into shared memory, which takes fp32 rows that are read by vector
    dtype: DType = F32  # of its shared memory

    @property
    def run(self) -> int:
        return VECTOR_BYTES // self.dtype.itemsize

    @property
    def warp_m(self) -> int:
        return min(self.block_m, 32)

    @property
    def teams(self) -> int:
        return _WARPS * self.warp_m * self.warp_n // (self.block_m * self.block_n)

    def launch(self, problem: Problem, span: int, order: LineOrder) -> Launch:
        """Each block takes `span` of a line's entries. If some have more, batch axis 0 counts the parts."""
        height, width = block_of(problem.a)
        values, batch = lists_of(problem.a).values, problem.a.shape[:-2]
        strides = (1, height) if problem.a.is_transposed else (width, 1)
        first = values.viewed((*batch, height, width), (*[0] * len(batch), *strides))
        a, b = (Side.of(name, replace(problem, a=first), self.run)[0] for name in "ab")
        is_transposed = problem.result.out.is_column_major
        result = problem.result.transposed() if is_transposed else problem.result
        output = Output.of(result, reads=self.run, writes=self.run)
        arguments = {
            **Output.arguments(result),
            **Operand.arguments("a", first),
            **Operand.arguments("b", problem.b.transposed()),
            **Line.arguments(problem.a, span, order),
            "a": values.region,
            "k": problem.k,
        }
        is_ragged = problem.k % width != 0 or (self.copies_b and problem.n % self.block_n != 0)
        form = _Form(a, b, output, is_transposed, height, width, is_ragged)
        name, blocks = (
            f"sparse_portable_{a.dtype.name}_{self.block_m}x{self.block_n}",
            self.blocks_per_multiprocessor,
        )
        program = program_of(gemm, self, form, name=name, threads=THREADS, blocks_per_sm=blocks)
        return Launch(program, order.blocks, arguments)


class _Form(NamedTuple):
    a: Side
    b: Side
    output: Output
    is_transposed: bool  # the output is the transpose of the tiles
    height: int  # of the matrix's blocks
    width: int
    is_ragged: bool  # K ends within a block, or a copied b within a tile


def gemm(kernel: SparsePortable, form: _Form, args: Arguments) -> None:
    arrays, k = Arrays(form.output, args), args.scalar("k", I32)
    run, dtype = kernel.run, kernel.dtype
    line = Line(args, arrays, form.height, kernel.block_m, kernel.block_n)
    window = line.window(form.height, arrays.rows if form.is_transposed else arrays.cols, kernel.block_k)
    a = SeekingLoader("a", form.a, kernel, kernel.block_m, args, window)
    b = SeekingLoader("b", form.b, kernel, kernel.block_n, args, window)
    row, col, downs, acrosses = ThreadPlace.of(
        run, kernel.block_m, kernel.block_n, kernel.warp_m, kernel.warp_n
    )
    team, share = lang.thread_index() // (THREADS // kernel.teams), kernel.block_k // kernel.teams

    side_elements, tile = a.elements + b.elements, _Tile(kernel, form.is_transposed)
    a_shared = lang.shared(max(2 * side_elements, tile.elements), dtype)
    b_shared = a_shared + a.elements
    copier = Copier(b) if kernel.copies_b else None
    places = [a_shared + a.at(a.k, a.row), b_shared + (copier.place if copier else b.at(b.k, b.row))]
    places += [a_shared + a.at(team * share, row), b_shared + b.at(team * share, col)]
    buffer = DoubleBuffer(places, side_elements)
    a_in, b_in, a_out, b_out = buffer.places

    per_entry = form.width // kernel.block_k
    k_tiles, ahead = line.entries * per_entry, (a.registers(), b.registers())
    k_block, place, last_place = (Var(x) for x in (*line.entry(0), 0))

    def fetch(k_tile: Value, b_side: Shared) -> None:
        """Start to load this K tile, and the indices of the one after it."""
        with when(k_tile < k_tiles):
            within = k_tile % per_entry * kernel.block_k
            a.seek_into(ahead[0], within, skip=(place - last_place).to(I64) * (form.height * form.width))
            last_place.set(place)
            start, stop = k_block * form.width + within, k if form.is_ragged else None
            if copier:
                copier.start(b_side, start, stop)
            else:
                b.seek_into(ahead[1], start, stop=stop)
        for register, value in zip((k_block, place), line.entry((k_tile + 1) // per_entry), strict=True):
            register.set(value)

    acc = Accumulators(
        Portable(dtype, kernel.block_m, kernel.block_n), len(downs) * run, len(acrosses) * run, False, args
    )
    fetch(lang.lift(0), b_in)
    for k_tile in loop(0, k_tiles, unroll=1):
        a.put_widened(a_in, ahead[0])
        if copier:
            lang.copy_async_wait(0)
        else:
            b.put_widened(b_in, ahead[1])
            fetch(k_tile + 1, b_in)
        lang.sync_block()  # it also shows that every thread has left the side that is filled next
        if copier:
            fetch(k_tile + 1, Shared(b_in.address + buffer.to_other, dtype))
        for i in range(share):
            acc.multiply(a.fragment(a_out, i, downs) + b.fragment(b_out, i, acrosses))
        buffer.swap()

    lang.sync_block()
    tile.put(a_shared + team * tile.area, acc, [row + x for x in downs], [col + x for x in acrosses])
    lang.sync_block()
    with when(line.exists):
        tile.finish(a_shared, arrays, line.corner)


class _Tile:
    """Each team's accumulators in shared memory, with rows that lie as the output's do."""

    def __init__(self, kernel: SparsePortable, is_transposed: bool) -> None:
        self.is_transposed, self.teams, self.run = is_transposed, kernel.teams, kernel.run
        self.rows, self.cols = (kernel.block_m, kernel.block_n)[:: -1 if is_transposed else 1]
        self.pitch = self.cols + self.run  # or rows would meet in the banks
        self.area = self.rows * self.pitch
        self.elements = self.teams * self.area

    def put(self, own: Shared, acc: Accumulators, rows: Sequence[Value], cols: Sequence[Value]) -> None:
        """The thread has a square of accumulators at each of `rows` and `cols`."""
        for y, row in enumerate(rows):
            for x, col in enumerate(cols):
                square = [acc.runs(y * self.run + i, x * self.run, self.run)[0] for i in range(self.run)]
                start = col * self.pitch + row if self.is_transposed else row * self.pitch + col
                for i, run in enumerate(zip(*square, strict=True) if self.is_transposed else square):
                    (own + start).store_vector(i * self.pitch, run)

    def finish(self, shared: Shared, arrays: Arrays, corner: Place) -> None:
        first, apart = lang.thread_index() * self.run, THREADS * self.run // self.cols
        row, col = first // self.cols, first % self.cols
        top, left = (corner.col, corner.row) if self.is_transposed else (corner.row, corner.col)
        together = min(4, self.rows // apart)  # so that the loads of their epilogues overlap
        for start in loop(0, self.rows, apart * together, unroll=1):
            cursor = Cursor(arrays, Place(corner.batch, top + row + start, left + col))
            own, finished = shared + ((row + start) * self.pitch + col), {}
            for down in range(0, apart * together, apart):
                shares = [
                    own.load_vector(i * self.area + down * self.pitch, self.run) for i in range(self.teams)
                ]
                finished[down] = cursor.finish([[sum(x[1:], x[0]) for x in zip(*shares, strict=True)]], down)
            for down, runs in finished.items():
                cursor.store_each(runs, down)
