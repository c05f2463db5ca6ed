"""The kernel of a TermSum. It is the ladder's register tiling, with any number of arrays on each side."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.core.term_sums import TermSumOperator
from gemmsmith.expression import replay
from gemmsmith.kernels.epilogue.elementwise import operator_arguments
from gemmsmith.kernels.epilogue.output import Cursor, Output
from gemmsmith.kernels.grids import dense
from gemmsmith.kernels.operands.strided import Operand
from gemmsmith.kernels.runs import load_shared_run
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.lang import Arguments, DType, Registers, Value, loop
from gemmsmith.lang.deferred import program_of

_THREADS = 128
_SIDE = 4  # of the square of sums that a thread has


@dataclass(frozen=True)
class Tiling:
    block_m: int = 32
    block_n: int = 64
    block_k: int = 16


TILING = Tiling()


class _Input(NamedTuple):
    dtype: DType
    is_column_major: bool


def launch(problem: Problem, of_result: Sequence[Matrix], span: int) -> Launch:
    """`of_result` are the epilogue's arrays, which `problem` lacks if it is a part of K."""
    of_a, of_b = (x.operands if x else () for x in problem.transforms)
    groups = of_a, [x.transposed() for x in of_b], of_result
    result = problem.result.with_matrices(problem.result.outs, (), ())
    arguments: dict[str, Argument] = operator_arguments(problem.operator_slots)
    for name, group in zip(("left", "right", "own"), groups, strict=True):
        for i, x in enumerate(group):
            arguments |= Operand.arguments(f"{name}{i}", x)
    inputs = tuple([tuple([_Input(x.dtype, x.is_column_major) for x in group]) for group in groups])
    output = Output.of(result, reads=_SIDE, writes=_SIDE)
    program = program_of(term_sums, problem.operator, inputs, output, name="term_sums", threads=_THREADS)
    return dense.launch(
        program, TILING, problem.with_matrices(problem.a, problem.bs, result), span, 1, **arguments
    )


class _Tile:
    """`size` rows of one array by a step of K, in shared memory. Rows past the edge repeat the last."""

    def __init__(self, source: Operand, x: _Input, dtype: DType, size: int, top: Value, rows: Value) -> None:
        self.source, self.x, self.size, self.top, self.rows = source, x, size, top, rows
        self.pitch = size + _SIDE  # spreads a transposing store over the banks
        self.shared = lang.shared(TILING.block_k * self.pitch, dtype)

    def load(self, start: Value, stop: Value) -> None:
        width = self.size if self.x.is_column_major else TILING.block_k
        for first in range(0, self.size * TILING.block_k, _THREADS):
            outer, inner = (lang.thread_index() + first) // width, (lang.thread_index() + first) % width
            row, k = (inner, outer) if self.x.is_column_major else (outer, inner)
            index = self.source.index(lang.minimum(self.top + row, self.rows - 1), start + k)
            self.shared[k * self.pitch + row] = self.source.data.load(index, start + k < stop).to(
                self.shared.dtype
            )

    def fragment(self, k: Value, row: Value) -> list[Value]:
        return load_shared_run(self.shared, k * self.pitch + row, _SIDE)


def term_sums(
    operator: TermSumOperator, inputs: tuple[tuple[_Input, ...], ...], output: Output, args: Arguments
) -> None:
    window, dtype = dense.grid(args, output, TILING), output.acc_dtype
    corner, across, numbers = window.corner, TILING.block_n // _SIDE, operator.declare(args)
    row, col = lang.thread_index() // across * _SIDE, lang.thread_index() % across * _SIDE

    def tiles(name: str, group: Sequence[_Input], size: int, top: Value, rows: Value) -> list[_Tile]:
        return [
            _Tile(Operand(f"{name}{i}", x.dtype, args, window), x, dtype, size, top, rows)
            for i, x in enumerate(group)
        ]

    of_a = tiles("left", inputs[0], TILING.block_m, corner.row, window.m)
    of_b = tiles("right", inputs[1], TILING.block_n, corner.col, window.n)
    sources = [Operand(f"own{i}", x.dtype, args, window) for i, x in enumerate(inputs[2])]
    of_result = {}
    for y, x in itertools.product(range(_SIDE), repeat=2):
        place = (
            lang.minimum(corner.row + row + y, window.m - 1),
            lang.minimum(corner.col + col + x, window.n - 1),
        )
        of_result[y, x] = [source.data[source.index(*place)].to(dtype) for source in sources]

    sums = [Registers.filled(_SIDE, 0, dtype) for _ in range(_SIDE)]
    for start in loop(window.first, window.stop, TILING.block_k, unroll=1):
        for tile in of_a + of_b:
            tile.load(start, window.stop)
        lang.sync_block()
        for k in loop(0, lang.minimum(window.stop - start, TILING.block_k), unroll=2):
            a, b = [x.fragment(k, row) for x in of_a], [x.fragment(k, col) for x in of_b]
            for (y, x), own in of_result.items():
                values = [*(z[y] for z in a), *(z[x] for z in b), *own]
                term = replay(operator.expression, [lang.lift(0, dtype)], values, numbers)[0]
                sums[y][x] = sums[y][x] + term.to(dtype)
        lang.sync_block()  # or the next step overwrites what another thread still reads

    cursor = Cursor(window.arrays, Place(corner.batch, corner.row + row, corner.col + col))
    for y, run in enumerate(sums):
        cursor.store_each(cursor.finish([list(run)], y), y)
