"""A kernel that reduces each row of a matrix in a fixed order. The matrix holds values, or partial states.

Several threads share a row, and take its elements in turns. A long row is cut into spans, whose states a
later launch combines.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import Matrix, Reducing
from gemmsmith.kernels import batches, ceil_div
from gemmsmith.kernels.batches import Batches
from gemmsmith.kernels.epilogue import access
from gemmsmith.kernels.epilogue.access import Access, Strided
from gemmsmith.kernels.epilogue.monoids import Monoid, State, monoid_of
from gemmsmith.kernels.schedulers.tile_order import Place, place_row_by_row, row_by_row
from gemmsmith.lang import I32, Arguments, DType, Value, Var, loop, when, where
from gemmsmith.lang.deferred import program_of

_THREAD_BITS = 8
_THREADS = 1 << _THREAD_BITS
_TOGETHER = 8  # elements that a thread loads before it uses any
_MOST_STEPS = 8  # of such loads, before a row is cut into spans
_FEW_STEPS, _FEW_ELEMENTS = 3, 2**21  # With few rows, a second launch is quicker than more steps.
_MANY_ROWS = 2**15  # enough to fill a GPU with a thread for each
_SECTOR_BITS = 3  # a sector has 2 ** this many elements


class _Kernel(NamedTuple):
    reducing: Reducing
    sources: tuple[DType, ...]
    targets: tuple[DType, ...]
    reads_states: bool
    writes_states: bool
    batch_axes: int


def _sharing_bits(x: Matrix) -> int:
    """Return the logarithm of how many threads share a row. For contiguous rows, only the length counts."""
    enough = (ceil_div(x.cols, _TOGETHER) - 1).bit_length()
    if not x.is_column_major:
        return min(enough, _THREAD_BITS)
    return min(enough, 0 if x.batches * x.rows >= _MANY_ROWS else _THREAD_BITS - _SECTOR_BITS)


def span_of(x: Matrix, *, for_any_rows: bool) -> int:
    """Return how many elements of a row one block reduces. `for_any_rows` keeps that from depending on M."""
    step = _TOGETHER << _sharing_bits(x)
    is_small = x.batches * x.rows * x.cols <= _FEW_ELEMENTS and not for_any_rows
    return step if is_small and x.cols > _FEW_STEPS * step else _MOST_STEPS * step


def launch(
    reducing: Reducing,
    sources: Sequence[Matrix],
    targets: Sequence[Matrix],
    count: int,
    span: int,
    *,
    reads_states: bool,
) -> Launch:
    """`targets` have a column for each span, or are the result. `count` is the length of the reduced axis."""
    x, bits, spans = sources[0], _sharing_bits(sources[0]), ceil_div(sources[0].cols, span)
    down = ceil_div(x.rows, _THREADS >> bits)
    arguments = {"rows": x.rows, "cols": x.cols, "count": count, "span": span, "sharing_bits": bits}
    arguments |= {"is_column_major": int(x.is_column_major)}
    named = [(f"source{i}", y) for i, y in enumerate(sources)] + [
        (f"target{i}", y) for i, y in enumerate(targets)
    ]
    matrices = {key: value for name, y in named for key, value in access.arguments(name, y).items()}
    read, written = (tuple([y.dtype for y in group]) for group in (sources, targets))
    kernel = _Kernel(
        reducing._replace(axis=-1, partials=()), read, written, reads_states, spans > 1, len(x.shape) - 2
    )
    grid = row_by_row(down, spans) | batches.size_arguments(x)
    program = program_of(reduce_rows, kernel, name=f"reduce_{kernel.reducing.kind}", threads=_THREADS)
    return Launch(program, x.batches * down * spans, {**arguments, **matrices, **grid})


def reduce_rows(kernel: _Kernel, args: Arguments) -> None:
    monoid, batch = monoid_of(kernel.reducing), Batches(args, kernel.batch_axes)
    sources, targets = (
        [Access.strided(dtype).declare(f"{name}{i}", args, batch) for i, dtype in enumerate(dtypes)]
        for name, dtypes in (("source", kernel.sources), ("target", kernel.targets))
    )
    span, bits, thread = args.scalar("span", I32), args.scalar("sharing_bits", I32), lang.thread_index()
    matrix, down, part = place_row_by_row(args)
    # Neighbouring threads read neighbouring elements.
    is_column_major, threads_per_row, rows = (
        args.scalar("is_column_major", I32) != 0,
        1 << bits,
        _THREADS >> bits,
    )
    turn = where(is_column_major, thread >> _THREAD_BITS - bits, thread & threads_per_row - 1)
    row = down * rows + where(is_column_major, thread & rows - 1, thread >> bits)
    corner, is_inside = Place(batch.indices(matrix), row, part * span), row < args.scalar("rows", I32)
    length = where(is_inside, lang.minimum(span, args.scalar("cols", I32) - corner.col), 0)
    lang.allow_next_kernel()  # before the wait, since this kernel is too short to hide the next one's set-up
    lang.wait_for_previous_kernel()

    state = [Var(x) for x in monoid.identity()]
    for first in loop(turn, length, _TOGETHER * threads_per_row, unroll=1):
        places = [first + i * threads_per_row for i in range(_TOGETHER)]
        loaded = [_load(monoid, sources, corner, i, i < length) for i in places]
        if not kernel.reads_states:
            loaded = [
                monoid.of([x for (x,) in loaded], corner.col + first, range(_TOGETHER), threads_per_row)
            ]
        for other in loaded:
            monoid.combine_into(state, other)
    _combine_threads(monoid, state, bits, turn, where(is_column_major, rows, 1))

    found = state if kernel.writes_states else [monoid.final(list(state), args.scalar("count", I32))]
    for target, value in zip(targets, found, strict=True):
        start = target.start(corner._replace(col=part))
        target.store(start, 0, 0, is_inside & (turn == 0), target.access.rounded(value))


def _load(monoid: Monoid, sources: Sequence[Strided], corner: Place, offset: Value, inside: Value) -> State:
    """Return a value or a state, or the identity past the row's end."""
    return [
        where(inside, x.load(x.start(corner), 0, offset, inside)[0].to(otherwise.dtype), otherwise)
        for x, otherwise in zip(sources, monoid.identity(), strict=False)
    ]


def _combine_threads(monoid: Monoid, state: Sequence[Var], bits: Value, turn: Value, apart: Value) -> None:
    """Leave a row's state in the thread whose turn is first. The threads that share it are `apart` apart."""
    memory, thread = [lang.shared(_THREADS, dtype) for dtype in monoid.fields], lang.thread_index()
    for level in loop(0, bits, unroll=1):
        half = 1 << bits - 1 - level
        with when((turn >= half) & (turn < 2 * half)):  # each thread writes once, so one barrier is enough
            for field, value in zip(memory, state, strict=True):
                field[thread] = value
        lang.sync_block()
        with when(turn < half):
            monoid.combine_into(state, [field[thread + half * apart] for field in memory])
