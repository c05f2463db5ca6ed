"""A copy of an operand whose columns are in the order in which a QuantizedWeight stores its own.

A block reads one row, and puts the elements in their places in shared memory, so that it writes whole lines.
"""

from __future__ import annotations

from functools import cache, partial

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import Matrix
from gemmsmith.kernels import batches, ceil_div
from gemmsmith.kernels.batches import Batches
from gemmsmith.kernels.division import Divisor
from gemmsmith.kernels.epilogue import access
from gemmsmith.kernels.epilogue.access import Access
from gemmsmith.kernels.schedulers.groups import Groups, group_of
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.lang import I32, I64, Arguments, DType, Program, loop, when
from gemmsmith.lang.deferred import defer

_THREADS, _AT_ONCE = 512, 8  # each thread has this many loads in flight
_WIDTH = 2**14  # the columns that a block writes


def launch(source: Matrix, places: Matrix, target: Matrix, offsets: Matrix | None = None) -> Launch:
    """`target` is row-major, and all its rows are the same distance apart.

    With the `offsets` of a grouped product, each group of rows has its own row of `places`.
    """
    parts = ceil_div(source.cols, _WIDTH)
    arguments = access.arguments("x", source) | batches.size_arguments(source)
    arguments |= Divisor.arguments("rows", source.rows) | Divisor.arguments("parts", parts)
    pitch = min((x for x in target.strides[:-1] if x), default=0)
    arguments |= {"places": places.region, "out": target.region, "pitch": pitch, "cols": source.cols}
    arguments |= Groups.arguments(offsets, source.rows) if offsets else {}
    program = _program(Access.of(source, 1), len(source.shape) - 2, offsets.dtype if offsets else None)
    return Launch(program, source.batches * source.rows * parts, arguments)


@cache
def _program(source: Access, batch_axes: int, offsets_dtype: DType | None) -> Program:
    return defer(partial(reorder, source, batch_axes, offsets_dtype), "reorder_columns", threads=_THREADS)


def reorder(source: Access, batch_axes: int, offsets_dtype: DType | None, args: Arguments) -> None:
    batch, staged = Batches(args, batch_axes), lang.shared(_WIDTH, source.dtype)
    x, places, out = (
        source.declare("x", args, batch),
        args.pointer("places", I32),
        args.pointer("out", source.dtype),
    )
    line, part = Divisor.declare(args, "parts").divide(lang.block_index())
    matrix, row = Divisor.declare(args, "rows").divide(line)
    cols, left, thread = args.scalar("cols", I32), part * _WIDTH, lang.thread_index()
    start = x.start(Place(batch.indices(matrix), row, lang.lift(0)))
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    own = 0 if offsets_dtype is None else group_of(row, args, offsets_dtype).to(I64) * cols
    for first in loop(thread, cols, _THREADS * _AT_ONCE, unroll=1):
        columns = [first + i * _THREADS for i in range(_AT_ONCE)]
        loaded = [
            (col, places.load(own + col, col < cols) - left, *x.load(start, 0, col, col < cols))
            for col in columns
        ]
        for col, place, value in loaded:
            with when((col < cols) & (place >= 0) & (place < _WIDTH)):
                staged[place] = value
    lang.sync_block()
    for col in loop(thread, lang.minimum(cols - left, _WIDTH), _THREADS, unroll=4):
        out[args.scalar("pitch", I64) * line + (left + col)] = staged[col]
