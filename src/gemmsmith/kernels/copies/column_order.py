"""A copy of an operand whose columns are in the order in which a QuantizedWeight stores its own.

A block reads one row, and puts the elements in their places in shared memory, so that it writes whole lines.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import VECTOR_BYTES, Matrix
from gemmsmith.kernels import batches, ceil_div
from gemmsmith.kernels.batches import Batches
from gemmsmith.kernels.copies.teams import over_team
from gemmsmith.kernels.division import Divisor
from gemmsmith.kernels.epilogue import access
from gemmsmith.kernels.epilogue.access import Access
from gemmsmith.kernels.runs import load_run, store_run
from gemmsmith.kernels.schedulers.groups import LANES, Groups
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.lang import I32, I64, U32, Arguments, DType, Value, Var, loop, when, where
from gemmsmith.lang.deferred import program_of

_MOST_THREADS, _AT_ONCE = 512, 2  # each thread has this many runs in flight
_MOST_COLUMNS = 2**14  # that a block writes


class _Form(NamedTuple):
    source: Access  # its vector is a thread's run of columns
    batch_axes: int
    width: int  # the columns that a block writes
    offsets_dtype: DType | None

    @property
    def threads(self) -> int:
        return min(_MOST_THREADS, max(64, self.width // (_AT_ONCE * self.source.vector)))


def launch(source: Matrix, places: Matrix, target: Matrix, offsets: Matrix | None = None) -> Launch:
    """`target` is row-major, and all its rows are the same distance apart, which is a multiple of 16 bytes.

    With the `offsets` of a grouped product, each group of rows has its own row of `places`.
    """
    width = min(_MOST_COLUMNS, 1 << (max(source.cols, 1024) - 1).bit_length())
    parts = ceil_div(source.cols, width)
    arguments = access.arguments("x", source) | batches.size_arguments(source)
    arguments |= Divisor.arguments("rows", source.rows) | Divisor.arguments("parts", parts)
    pitch = min((x for x in target.strides[:-1] if x), default=0)
    arguments |= {"places": places.region, "out": target.region, "pitch": pitch, "cols": source.cols}
    arguments |= Groups.arguments(offsets, source.rows) if offsets else {}
    run = (
        math.gcd(source.cols, VECTOR_BYTES // source.dtype.itemsize)
        if places.alignment >= VECTOR_BYTES
        else 1
    )
    form = _Form(Access.of(source, run), len(source.shape) - 2, width, offsets.dtype if offsets else None)
    program = program_of(reorder, form, name="reorder_columns", threads=form.threads)
    return Launch(program, source.batches * source.rows * parts, arguments)


def _group_of(row: Value, args: Arguments, dtype: DType) -> Value:
    """Return the first group that ends after `row`, or else the last. A whole warp asks for the same row."""
    offsets, stride = args.pointer("offsets", dtype), args.scalar("offsets_stride", I64)
    found = Var(last := args.scalar("groups", I32) - 1)
    for group in loop(lang.thread_index() % LANES, last, LANES, unroll=4):
        found.set(where(offsets[stride * group] > row, lang.minimum(found, group), found))
    return over_team([found], lang.minimum, LANES)[0]


def reorder(form: _Form, args: Arguments) -> None:
    (source, batch_axes, width, offsets_dtype), run = form, form.source.vector
    batch, staged = Batches(args, batch_axes), lang.shared(width, source.dtype, align=VECTOR_BYTES)
    x, places = source.declare("x", args, batch), args.pointer("places", I32)
    out, cols = args.pointer("out", source.dtype), args.scalar("cols", I32)
    line, part = Divisor.declare(args, "parts").divide(lang.block_index())
    matrix, row = Divisor.declare(args, "rows").divide(line)
    left, own, step = part * width, lang.thread_index() * run, form.threads * run
    start = x.start(Place(batch.indices(matrix), row, lang.lift(0)))
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    order = 0 if offsets_dtype is None else _group_of(row, args, offsets_dtype).to(I64) * cols

    def places_from(col: Value) -> list[Value]:
        return [
            y for i in range(0, run, 4) for y in load_run(places, order + col + i, min(run, 4), col < cols)
        ]

    for first in loop(own, cols, step * _AT_ONCE, unroll=1):
        columns = [first + i * step for i in range(_AT_ONCE)]
        loaded = [(col, places_from(col), x.load(start, 0, col, col < cols, run)) for col in columns]
        for col, targets, values in loaded:
            for place, value in zip(targets, values, strict=True):
                with when((col < cols) & ((place - left).view(U32) < width)):
                    staged[place - left] = value
    lang.sync_block()
    for col in loop(own, lang.minimum(cols - left, width), step, unroll=2):
        values = [*staged.load_vector(col, run)] if run > 1 else [staged[col]]
        store_run(out, args.scalar("pitch", I64) * line + (left + col), values)
