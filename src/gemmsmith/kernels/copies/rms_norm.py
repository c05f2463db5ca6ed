"""The RMS norm of each row. A team of threads holds a row in its registers, so the row is read once.

Unlike PyTorch's kernel, it starts while the product before it ends, and lets the next product start early.
"""

from __future__ import annotations

import operator
from functools import cache, partial

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch, Region
from gemmsmith.core.problem import VECTOR_BYTES
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.copies.teams import THREADS, over_team, team_for
from gemmsmith.lang import F32, I32, I64, Arguments, DType, Program, when
from gemmsmith.lang.deferred import defer

MOST_ROW_BYTES = 8 * THREADS * VECTOR_BYTES  # that fit in a team's registers
_RUNS_EACH = 2  # where a team can be small, since longer runs need fewer shuffles


def launch(x: Region, weight: Region, out: Region, epsilon: float, offset: float) -> Launch:
    """The arrays are contiguous, and each row is whole, aligned vectors."""
    rows, width = x.shape
    team = team_for(width * x.dtype.itemsize // VECTOR_BYTES, _RUNS_EACH)
    arguments: dict[str, Argument] = {"x": x, "weight": weight, "out": out, "rows": rows}
    arguments |= {"epsilon": epsilon, "offset": offset}
    return Launch(_program(x.dtype, width, team), ceil_div(rows, THREADS // team), arguments)


@cache
def _program(dtype: DType, width: int, team: int) -> Program:
    return defer(partial(rms_norm, dtype, width, team), "rms_norm", threads=THREADS)


def rms_norm(dtype: DType, width: int, team: int, args: Arguments) -> None:
    x, weight, out = (args.pointer(name, dtype) for name in ("x", "weight", "out"))
    rows, epsilon, offset = args.scalar("rows", I32), args.scalar("epsilon", F32), args.scalar("offset", F32)
    run, thread = VECTOR_BYTES // dtype.itemsize, lang.thread_index()
    row = lang.block_index() * (THREADS // team) + thread // team
    start = row.to(I64) * width
    columns = [(thread % team + team * i) * run for i in range(ceil_div(width, team * run))]
    masks = [(row < rows) & (column < width) for column in columns]
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    values = [x.load_vector(start + column, run, mask) for column, mask in zip(columns, masks, strict=True)]
    gains = [weight.load_vector(column, run, mask) for column, mask in zip(columns, masks, strict=True)]

    squares = lang.lift(0.0)
    for value in (y.to(F32) for vector in values for y in vector):
        squares = lang.fma(value, value, squares)
    (total,) = over_team([squares], operator.add, team)
    factor = 1.0 / lang.apply("sqrt", total * (1 / width) + epsilon)
    for column, mask, own, gain in zip(columns, masks, values, gains, strict=True):
        results = [y.to(F32) * factor * (z.to(F32) + offset) for y, z in zip(own, gain, strict=True)]
        with when(mask):
            out.store_vector(start + column, [y.to(dtype) for y in results])
