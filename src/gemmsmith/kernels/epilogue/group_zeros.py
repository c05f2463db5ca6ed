"""The zeros in a grouped product's result after the last group."""

from __future__ import annotations

from gemmsmith import lang
from gemmsmith.kernels.epilogue.output import Arrays, Cursor
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.lang import I32, I64, Value, loop


def zero_the_rest(arrays: Arrays, end: Value, threads: int, *, is_transposed: bool = False) -> None:
    """Write zeros for the tokens from `end` on. Each block's first `threads` threads share the work."""
    tokens, width = (arrays.cols, arrays.rows) if is_transposed else (arrays.rows, arrays.cols)
    run = max(x.access.vector for x in arrays.outs)
    for token in loop(lang.block_index().to(I64) + end, tokens.to(I64), lang.block_count().to(I64), unroll=1):
        for first in loop(0, width, threads * run, unroll=1):
            place = token.to(I32), first + lang.thread_index() * run
            cursor = Cursor(arrays, Place([lang.lift(0)], *(place[::-1] if is_transposed else place)))
            cursor.store_each([[lang.lift(0.0)] * run] * len(arrays.outs))
