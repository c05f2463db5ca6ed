"""Sort the tokens' choices of experts by expert, in one launch and the same way every time.

There is a block for each expert, and one more for the ids that are out of range. Each block reads all the
ids. It counts those below its own to find where its rows start, so it needs nothing from any other block.
Within an expert, the rows are in the order of the threads that found them.
"""

from __future__ import annotations

from functools import partial

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch, Region
from gemmsmith.kernels.schedulers.groups import LANES, scan
from gemmsmith.lang import F32, I32, I64, U32, U64, Arguments, DType, Value, Var, loop, when, where
from gemmsmith.lang.deferred import program_of

THREADS = 1024  # Thread i reads the choices i, i + THREADS and so on, one in each pass.
RESULTS = "offsets", "tokens", "rows", "choices"
_PASSES = 32  # whose matches a thread marks in one word
_BATCHES = range(2), range(2, 16), range(16, _PASSES)  # passes that load together, or are skipped together


def launch(ids: Region, groups: int, results: list[Region]) -> Launch:
    """`ids` is [t, top]."""
    (tokens, top), (down, across) = ids.shape, ids.strides
    arguments: dict[str, Argument] = {"ids": ids, "down": down, "across": across, "top": top}
    arguments |= {"count": tokens * top, "groups": groups, **dict(zip(RESULTS, results, strict=True))}
    is_flat = (across == 1 or top == 1) and (down == top or tokens == 1)
    program = program_of(sort_by_expert, ids.dtype, is_flat, name="sort_by_expert", threads=THREADS)
    return Launch(program, groups + 1, arguments)


def sort_by_expert(dtype: DType, is_flat: bool, args: Arguments) -> None:
    ids, unsigned = args.pointer("ids", dtype), U32 if dtype == I32 else U64
    offsets, tokens, rows, choices = (args.pointer(x, I32) for x in RESULTS)
    top, count, groups = (args.scalar(x, I32) for x in ("top", "count", "groups"))
    down, across = args.scalar("down", I64), args.scalar("across", I64)
    totals = lang.shared(2 * LANES, I32)  # each warp's count of ids below the block's, and then of its own
    thread, group = lang.thread_index(), lang.block_index()
    warp, lane = thread // LANES, thread % LANES

    def group_of(choice: Value, inside: Value) -> Value:
        """Return `groups` for an id that is out of range, and more than that past the last id."""
        index = choice if is_flat else down * (choice // top) + across * (choice % top)
        found = lang.minimum(ids.load(index, inside).view(unsigned), groups.view(U32))
        return where(inside, found.to(I32), groups + 1)

    def mark(first: Value) -> None:
        """Set `marks` for the passes from the choice `first` on, and add to the counts."""
        marks.set(0)
        left = count - first - thread
        for batch in _BATCHES:
            with when(count - first > batch.start * THREADS):
                found = [group_of(first + thread + i * THREADS, left > i * THREADS) for i in batch]
                for i, x in zip(batch, found, strict=True):
                    below.set(where(x < group, below + 1, below))
                    own.set(where(x == group, own + 1, own))
                    marks.set(where(x == group, marks | 1 << i, marks))

    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    below, own, marks = Var(0), Var(0), Var(0, U32)
    for first in loop(0, count, _PASSES * THREADS, unroll=1):
        mark(first)
    running_sum = partial(scan, lane=thread, lanes=64)  # which holds for warps of 32 too
    in_warp = running_sum(below), running_sum(own)
    with when(lane == LANES - 1):
        totals[warp], totals[LANES + warp] = in_warp
    lang.sync_block()
    start = lang.shuffle(running_sum(totals[lane]), LANES - 1)
    through = running_sum(of_warp := totals[LANES + lane])
    row = Var(start + lang.shuffle(through - of_warp, warp) + in_warp[1] - own)
    with when((thread == LANES - 1) & (group < groups)):
        offsets[group] = start + through
    for first in loop(0, where(own > 0, count, 0), _PASSES * THREADS, unroll=1):
        with when(count > _PASSES * THREADS):  # or else the thread still has its marks
            own.set(0)
            mark(first)
        for _ in loop(0, own, unroll=1):
            lowest = marks & 0 - marks
            marks.set(marks ^ lowest)
            choice = first + thread + ((lowest.to(F32).view(I32) >> 23) - 127) * THREADS
            has_expert = group < groups
            tokens[row], choices[row] = (where(has_expert, x, -1) for x in (choice // top, choice))
            rows[choice] = where(has_expert, row, -1)
            row.set(row + 1)
