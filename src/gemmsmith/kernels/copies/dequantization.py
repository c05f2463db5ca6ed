"""A coded matrix's dense copy, at the speed of memory. The elementwise kernel makes it for other shapes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import VECTOR_BYTES, Matrix
from gemmsmith.kernels import ceil_div, codebook, elements
from gemmsmith.kernels.division import Divisor
from gemmsmith.kernels.elements import Coded
from gemmsmith.kernels.epilogue.access import Access
from gemmsmith.lang import F32, I32, I64, Arguments, DType, Program, Value, when
from gemmsmith.lang.deferred import defer

_LANES, _WARPS = 32, 8  # threads side by side, and one above the other. There is one for each entry.
_ROWS = 4  # that one thread takes. More would spill.


def _as_one_matrix(x: Matrix) -> Matrix:
    """Return a stack as one tall matrix, if its matrices lie one below the other."""
    if len(x.shape) == 3 and x.strides[0] == x.rows * x.strides[1] != 0:
        return x.viewed((1, x.shape[0] * x.rows, x.cols))
    return x


def can_read(source: Matrix) -> bool:
    """Return whether it can copy one coded matrix into scratch memory of the same type."""
    run = VECTOR_BYTES // source.dtype.itemsize
    return Access.of(source, run).vector == run


def can_copy(source: Matrix, target: Matrix) -> bool:
    if not source.storage or target.indexing:
        return False
    source, target, run = (
        _as_one_matrix(source),
        _as_one_matrix(target),
        VECTOR_BYTES // target.dtype.itemsize,
    )
    return (
        source.batches == target.batches == 1
        and Access.of(source, run).vector == Access.of(target, run).vector == run
    )


def launch(source: Matrix, target: Matrix, first_row: int = 0) -> Launch:
    """`target` gets as many rows as it has, from `first_row` on. Rows count through a whole stack."""
    source, target = _as_one_matrix(source), _as_one_matrix(target)
    assert source.storage
    across = ceil_div(source.cols * target.dtype.itemsize, _LANES * VECTOR_BYTES)
    arguments = elements.arguments("x", source.storage) | Divisor.arguments("blocks_across", across)
    arguments |= {"out": target.region, "pitch": target.strides[-2], "rows": target.rows, "cols": source.cols}
    arguments["first_row"] = first_row
    blocks = across * ceil_div(target.rows, _WARPS * _ROWS)
    return Launch(_program(elements.kind_of(source.storage), source.dtype, target.dtype), blocks, arguments)


@cache
def _program(kind: Coded, computed: DType, dtype: DType) -> Program:
    kernel = partial(decode, kind, computed, dtype)
    return defer(kernel, "pack", threads=_LANES * _WARPS, blocks_per_multiprocessor=4)


def decode(kind: Coded, computed: DType, dtype: DType, args: Arguments) -> None:
    x, out, pitch = elements.declare("x", kind, args), args.pointer("out", dtype), args.scalar("pitch", I64)
    rows, cols, first_row = (args.scalar(name, I32) for name in ("rows", "cols", "first_row"))
    thread, run = lang.thread_index(), VECTOR_BYTES // dtype.itemsize
    down, across = Divisor.declare(args, "blocks_across").divide(lang.block_index())
    top, col = (down * _WARPS + thread // _LANES) * _ROWS, (across * _LANES + thread % _LANES) * run
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    places = [(first_row + top + i, col, (top + i < rows) & (col < cols)) for i in range(_ROWS)]
    if isinstance(x, codebook.Elements):
        runs = _looked_up(x, places, run, computed)
    else:
        runs = [x.load(*place, run, computed) for place in places]
    for i, ((_, _, inside), values) in enumerate(zip(places, runs, strict=True)):
        with when(inside):
            out.store_vector(pitch * (top + i) + col, [value.to(dtype) for value in values])


def _looked_up(
    x: codebook.Elements, places: Sequence[tuple[Value, Value, Value]], run: int, dtype: DType
) -> list[list[Value]]:
    """A table of up to 256 entries is read faster from shared memory."""
    loaded = [(x.codes_of(*place, run), x.scale(*place)) for place in places]
    table, thread = lang.shared(2**x.bits, F32), lang.thread_index()
    with when(thread < 2**x.bits):
        table[thread] = x.table[thread].to(dtype).to(F32)
    lang.sync_block()
    return [[(table[code] * scale.to(dtype).to(F32)).to(dtype) for code in codes] for codes, scale in loaded]
