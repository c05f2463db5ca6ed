"""An epilogue with no product, some of whose arrays are the even and the odd elements of one.

The elementwise kernel would see two strided arrays, and move one element at a time. This kernel moves both in
one vector, so it can interleave and expand complex matrices at the speed of a copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import VECTOR_BYTES, Matrix, Result
from gemmsmith.kernels.epilogue.access import Access
from gemmsmith.kernels.epilogue.elementwise import ROWS, THREADS, spread, thread_cursor
from gemmsmith.kernels.epilogue.output import Output
from gemmsmith.lang import Arguments, Value, when
from gemmsmith.lang.deferred import program_of

_Pairs = tuple[tuple[int, int], ...]  # for each pair, its first array's index and the vector's length


def launch(result: Result, operands: Sequence[int], outs: Sequence[int], zeros: int) -> Launch:
    """`operands` and `outs` index the first array of each pair. The second starts one element after it."""
    if result.out.is_column_major:
        result = result.transposed()
    out = result.out
    run = max(1, VECTOR_BYTES // (2 * out.dtype.itemsize))
    output = Output.of(result, reads=run, writes=run)
    arguments = output.arguments(result)

    def pairs(places: Sequence[int], matrices: Sequence[Matrix], names: Sequence[str]) -> _Pairs:
        found = []
        for i in places:
            x = matrices[i]
            both = replace(x, shape=(*x.shape[:-1], 2 * x.cols), strides=(*x.strides[:-1], 1))
            if x.strides[-1] == 2 and (vector := Access.of(both, 2 * run).vector) > 1:
                arguments[names[i]] = both.region
                found.append((i, vector))
        return tuple(found)

    reads = pairs(operands, result.operands, [f"x{i}" for i in range(len(result.operands))])
    writes = pairs(outs, result.outs, [f"out{i or ''}" for i in range(len(result.outs))])
    blocks, grid = spread(out, out.cols, run)
    program = program_of(interleaved, output, run, zeros, reads, writes, name="interleaved", threads=THREADS)
    return Launch(program, blocks, arguments | grid)


def interleaved(output: Output, run: int, zeros: int, reads: _Pairs, writes: _Pairs, args: Arguments) -> None:
    cursor = thread_cursor(output, run, args)
    arrays = cursor.arrays

    def vectors(i: int, vector: int) -> list[tuple[int, Value]]:
        """Return each vector's offset in row `i`, and whether it is inside. None straddles the edge."""
        return [(j, (cursor.rows_left > i) & (cursor.cols_left > j // 2)) for j in range(0, 2 * run, vector)]

    lang.wait_for_previous_kernel()  # or this kernel reads what that one has yet to write
    lang.allow_next_kernel()
    for place, vector in reads:
        x = arrays.operands[place]
        for i in range(ROWS if x.access.varies_down else 1):
            start = x.index(cursor.starts[x], i, 0)
            both = [
                y for j, inside in vectors(i, vector) for y in x.data.load_vector(start + j, vector, inside)
            ]
            cursor.supply(x, i, 0, both[::2])
            cursor.supply(arrays.operands[place + 1], i, 0, both[1::2])
    accs = [[lang.lift(0, output.acc_dtype)] * run] * zeros
    rows = [cursor.finish(accs, i, count=run) for i in range(ROWS)]  # every load before any store
    paired = {place + part for place, _ in writes for part in (0, 1)}
    for i, runs in enumerate(rows):
        for place, vector in writes:
            x = arrays.outs[place]
            both = [x.access.rounded(y) for pair in zip(*runs[place : place + 2], strict=True) for y in pair]
            for j, inside in vectors(i, vector):
                with when(inside):
                    x.data.store_vector(x.index(cursor.starts[x], i, 0) + j, both[j : j + vector])
        for place, values in enumerate(runs):
            if place not in paired:
                cursor.store(values, i, 0, place)
