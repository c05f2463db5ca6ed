"""The RMS norm or layer norm of each row. A team of threads keeps a row in registers, and reads it once.

Unlike PyTorch's kernel, it starts while the product before it ends, and lets the next product start early.
"""

from __future__ import annotations

import operator
from functools import cache, partial, reduce
from itertools import chain

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch, Region
from gemmsmith.core.problem import VECTOR_BYTES
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.copies.teams import THREADS, over_team, team_for
from gemmsmith.lang import F32, I32, I64, Arguments, DType, Program, when
from gemmsmith.lang.deferred import defer

MOST_ROW_BYTES = 8 * THREADS * VECTOR_BYTES  # that fit in a team's registers
_RUNS_EACH = 2  # where a team can be small, since longer runs need fewer shuffles


def launch(
    x: Region, weight: Region, bias: Region | None, out: Region, epsilon: float, offset: float
) -> Launch:
    """A `bias` makes it a layer norm. The arrays are contiguous, and each row is whole, aligned vectors."""
    rows, width = x.shape
    team = team_for(width * x.dtype.itemsize // VECTOR_BYTES, _RUNS_EACH)
    arguments: dict[str, Argument] = {"x": x, "weight": weight, "out": out, "rows": rows}
    arguments |= {"epsilon": epsilon, "offset": offset, **({"bias": bias} if bias else {})}
    return Launch(_program(x.dtype, width, team, bool(bias)), ceil_div(rows, THREADS // team), arguments)


@cache
def _program(dtype: DType, width: int, team: int, is_layer_norm: bool) -> Program:
    name = "layer_norm" if is_layer_norm else "rms_norm"
    return defer(partial(norm, dtype, width, team, is_layer_norm), name, threads=THREADS)


def norm(dtype: DType, width: int, team: int, is_layer_norm: bool, args: Arguments) -> None:
    x, weight, out = (args.pointer(name, dtype) for name in ("x", "weight", "out"))
    rows, epsilon, offset = args.scalar("rows", I32), args.scalar("epsilon", F32), args.scalar("offset", F32)
    run, thread = VECTOR_BYTES // dtype.itemsize, lang.thread_index()
    row = lang.block_index() * (THREADS // team) + thread // team
    start = row.to(I64) * width
    columns = [(thread % team + team * i) * run for i in range(ceil_div(width, team * run))]
    masks = [(row < rows) & (column < width) for column in columns]
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    places = list(zip(columns, masks, strict=True))
    values = [[y.to(F32) for y in x.load_vector(start + column, run, mask)] for column, mask in places]
    gains = [weight.load_vector(column, run, mask) for column, mask in places]
    if is_layer_norm:
        bias = args.pointer("bias", dtype)
        shifts = [bias.load_vector(column, run, mask) for column, mask in places]
        (total,) = over_team([reduce(operator.add, chain(*values))], operator.add, team)
        means = [lang.where(mask, total / width, 0.0) for mask in masks]  # the padding stays zero
        values = [[y - mean for y in own] for own, mean in zip(values, means, strict=True)]

    squares = lang.lift(0.0)
    for value in chain(*values):
        squares = lang.fma(value, value, squares)
    (total,) = over_team([squares], operator.add, team)
    factor = 1.0 / lang.apply("sqrt", total * (1 / width) + epsilon)
    for i, (column, mask) in enumerate(places):
        results = [y * factor * (z.to(F32) + offset) for y, z in zip(values[i], gains[i], strict=True)]
        if is_layer_norm:
            results = [y + z.to(F32) for y, z in zip(results, shifts[i], strict=True)]
        with when(mask):
            out.store_vector(start + column, [y.to(dtype) for y in results])
