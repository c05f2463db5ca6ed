"""Sort the tokens' choices of experts by expert, in one launch and the same way every time.

There is a block for each expert, and one more for the ids that are out of range. Each block reads all the
ids. It counts those below its own to find where its rows start, so it needs nothing from any other block.
Within an expert, the rows are in the order of the threads that found them.
"""

from __future__ import annotations

from functools import cache, partial

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch, Region
from gemmsmith.kernels import ceil_div
from gemmsmith.lang import I32, I64, U32, U64, Arguments, DType, Program, Value, Var, loop, when, where
from gemmsmith.lang.deferred import defer

THREADS = 1024  # Thread i reads the choices i, i + THREADS and so on, one in each pass.
RESULTS = "offsets", "tokens", "rows", "choices"
_LANES = 32
_AT_ONCE = 16  # passes whose loads are in flight together


def launch(ids: Region, groups: int, results: list[Region]) -> Launch:
    """`ids` is [t, top]."""
    (tokens, top), (down, across) = ids.shape, ids.strides
    passes = ceil_div(tokens * top, THREADS)
    arguments: dict[str, Argument] = {"ids": ids, "down": down, "across": across, "top": top}
    arguments |= {"count": tokens * top, "groups": groups, **dict(zip(RESULTS, results, strict=True))}
    arguments |= {"passes": passes, "shift": max(0, ceil_div(passes, 32) - 1).bit_length()}
    is_flat = (across == 1 or top == 1) and (down == top or tokens == 1)
    return Launch(_program(ids.dtype, is_flat), groups + 1, arguments)


@cache
def _program(dtype: DType, is_flat: bool) -> Program:
    return defer(partial(sort_by_expert, dtype, is_flat), "sort_by_expert", threads=THREADS)


def _scan(x: Value) -> Value:
    """Return the sum of `x` over this lane and those before it, in each 32 lanes."""
    thread = lang.thread_index()
    for step in (1, 2, 4, 8, 16):
        x += where(thread % _LANES >= step, lang.shuffle(x, (thread - step) % 64), 0)
    return x


def sort_by_expert(dtype: DType, is_flat: bool, args: Arguments) -> None:
    ids, unsigned = args.pointer("ids", dtype), U32 if dtype == I32 else U64
    offsets, tokens, rows, choices = (args.pointer(x, I32) for x in RESULTS)
    top, count, groups = (args.scalar(x, I32) for x in ("top", "count", "groups"))
    passes, shift = args.scalar("passes", I32), args.scalar("shift", I32)
    down, across = args.scalar("down", I64), args.scalar("across", I64)
    totals = lang.shared(2 * _LANES, I32)  # each warp's count of ids below the block's, and then of its own
    thread, group = lang.thread_index(), lang.block_index()
    warp, lane = thread // _LANES, thread % _LANES

    def group_of(choice: Value, inside: Value) -> Value:
        """Return `groups` for an id that is out of range, and more than that past the last id."""
        index = choice if is_flat else down * (choice // top) + across * (choice % top)
        found = lang.minimum(ids.load(index, inside).view(unsigned), groups.view(U32))
        return where(choice < count, found.to(I32), groups + 1)

    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    below, own, marks = Var(0), Var(0), Var(0, U32)  # a mark stands for 2 ** shift passes, if one has a match
    for first in loop(0, passes, _AT_ONCE, unroll=1):
        places = [(first + i) * THREADS + thread for i in range(_AT_ONCE)]
        for i, found in enumerate([group_of(x, x < count) for x in places]):
            below.set(below + (found < group).to(I32))
            own.set(own + (found == group).to(I32))
            marks.set(marks | (found == group).to(U32) << (first + i >> shift & 31).view(U32))
    in_warp = _scan(below), _scan(own)
    with when(lane == _LANES - 1):
        totals[warp], totals[_LANES + warp] = in_warp
    lang.sync_block()
    start = lang.shuffle(_scan(totals[lane]), _LANES - 1)
    through = _scan(of_warp := totals[_LANES + lane])
    row = Var(start + lang.shuffle(through - of_warp, warp) + in_warp[1] - own)
    with when((thread == _LANES - 1) & (group < groups)):
        offsets[group] = start + through
    for mark in loop(0, where(own > 0, (passes - 1 >> shift) + 1, 0), unroll=1):
        with when(marks >> mark.view(U32) & 1 != 0):
            for i in loop(mark << shift, mark + 1 << shift, unroll=1):
                choice = i * THREADS + thread
                with when((shift == 0) | (group_of(choice, (shift > 0) & (choice < count)) == group)):
                    has_expert = group < groups
                    tokens[row], choices[row] = (where(has_expert, x, -1) for x in (choice // top, choice))
                    rows[choice] = where(has_expert, row, -1)
                    row.set(row + 1)
