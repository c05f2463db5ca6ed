"""Add each token's scaled row to the row of its class, in the tokens' order and with no atomics.

The tokens of a class form a list. The block that has a class's first token walks it.
"""

from __future__ import annotations

from gemmsmith import lang
from gemmsmith.lang import I32, I64, Arguments, DType, Var, loop, when

THREADS = 256
_TOGETHER = 8  # columns that a thread loads before it uses any


def add_target_rows(x_dtype: DType, dtype: DType, args: Arguments) -> None:
    """For each token, `firsts` has the first of its list, `links` the next, and `lengths` their number."""
    x, out, scales = args.pointer("x", x_dtype), args.pointer("out", dtype), args.pointer("scales", dtype)
    classes, firsts, links, lengths = (
        args.pointer(x, I32) for x in ("classes", "firsts", "links", "lengths")
    )
    down, across, width = args.scalar("down", I64), args.scalar("across", I64), args.scalar("width", I32)
    tokens = args.scalar("tokens", I32)
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    for first in loop(lang.block_index(), tokens, lang.block_count(), unroll=1):
        length, row = lengths[first], classes[first].to(I64) * width
        for start in loop(
            lang.thread_index(), lang.where(firsts[first] == first, width, 0), _TOGETHER * THREADS, unroll=1
        ):
            columns = [start + i * THREADS for i in range(_TOGETHER)]
            sums, token = [Var(out.load(row + col, col < width)) for col in columns], Var(first)
            for _ in loop(0, length, unroll=1):
                scale = scales[token]
                for total, col in zip(sums, columns, strict=True):
                    total.set(total + scale * x.load(down * token + across * col, col < width).to(dtype))
                token.set(links[token])
            for total, col in zip(sums, columns, strict=True):
                with when(col < width):
                    out[row + col] = total
