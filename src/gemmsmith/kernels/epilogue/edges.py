"""Several stores that share one check against the result's edges, which would cost more than a store."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from gemmsmith.kernels.epilogue.output import Cursor, Runs
from gemmsmith.lang import lift, otherwise, when


def store_together(stores: Sequence[tuple[Cursor, Runs, int, int]]) -> None:
    """Store runs that each start some way down and across from a cursor. The last is furthest both ways."""
    last, values, down, across = stores[-1]
    if len(stores) == 1:
        last.store_each(values, down, across)
        return
    with when((last.rows_left > down) & (last.cols_left >= across + len(values[0]))):
        for cursor, runs, i, j in stores:
            unchecked = copy.copy(cursor)
            unchecked.rows_left = unchecked.cols_left = lift(2**31 - 1)
            unchecked.store_each(runs, i, j)
    with otherwise():
        for cursor, runs, i, j in stores:
            cursor.store_each(runs, i, j)
