"""A team is the threads of a block that share out one row, and then combine what they found."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from gemmsmith import lang
from gemmsmith.kernels import ceil_div
from gemmsmith.lang import Value, when

THREADS = 256  # of a block
_LEAST_TEAM = 8  # its threads' runs fill a line of the cache


def team_for(runs: int, each: int) -> int:
    """Return the size of a team whose threads take about `each` of that many runs."""
    return min(max(1 << (ceil_div(runs, each) - 1).bit_length(), _LEAST_TEAM), THREADS)


def over_team(
    values: Sequence[Value], combine: Callable[[Value, Value], Value], team: int, apart: int = 1
) -> list[Value]:
    """Combine each value over a team whose threads lie `apart`. The whole block must call this."""
    thread, found, warps = lang.thread_index(), list(values), team * apart // 32
    for distance in (x for x in (1, 2, 4, 8, 16) if apart <= x < team * apart):
        found = [combine(x, lang.shuffle(x, thread ^ distance)) for x in found]
    if warps <= 1:
        return found
    pitch = apart * len(found)
    table = lang.shared(THREADS // 32 * pitch, found[0].dtype) + thread % apart * len(found)
    with when(thread % 32 < apart):
        for i, x in enumerate(found):
            table[thread // 32 * pitch + i] = x
    lang.sync_block()
    first = table + thread // (32 * warps) * (warps * pitch)
    return [reduce(combine, (first[warp * pitch + i] for warp in range(warps))) for i in range(len(found))]
