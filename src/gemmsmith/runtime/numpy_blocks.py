"""Run an epilogue with reductions on the CPU. NumPy computes the product in blocks that fit the cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from gemmsmith.core.problem import Result
from gemmsmith.expression.numpy_reductions import merged, state_of
from gemmsmith.lang.types import Array, saturated

Block: TypeAlias = tuple[slice, ...]  # has a start and a stop for each axis of the product

BLOCK_ELEMENTS = 2**20
_LEAST_ROWS = 512  # With fewer, BLAS would spend much of its time on packing the right operand.


def blocks_of(shape: Sequence[int], most: int) -> Iterator[Block]:
    """Yield blocks of about `most` elements, in row-major order."""
    sides = [min(shape[-1], max(1, most // min(shape[-2], _LEAST_ROWS)))]
    for size in shape[-2::-1]:
        sides.insert(0, max(1, min(size, most // math.prod(sides))))
    return itertools.product(
        *(
            [slice(i, min(i + side, size)) for i in range(0, size, side)]
            for size, side in zip(shape, sides, strict=True)
        )
    )


def part_of(x: Array, block: Block) -> Array:
    """Return what a block reads of an array that broadcasts against the product."""
    own = block[len(block) - x.ndim :]
    return x[tuple([slice(None) if size == 1 else i for size, i in zip(x.shape, own, strict=True)])]


def results(
    result: Result,
    whole: list[Array],
    shape: tuple[int, ...],
    blocks: Iterator[Block],
    values_of: Callable[[Block], list[Array]],
) -> list[Array]:
    """Return every output, given the expression's values for each block. A reduced one keeps its axis.

    `whole` has the arrays into which the other outputs are written.
    """
    states: list[list[Array]] = [[] for _ in result.reductions]
    for block in blocks:
        values = values_of(block)
        for out, x in zip(whole, values, strict=False):
            out[block] = saturated(x, out.dtype)
        for reducing, fields, x in zip(result.reductions, states, values[len(whole) :], strict=True):
            kind, axis, first = reducing.kind, reducing.axis, block[reducing.axis].start
            state = state_of(kind, x.astype(reducing.dtype, copy=False), axis, first)
            if not fields:
                sizes = [*shape[:axis], 1, *shape[axis:][1:]]
                fields += [np.empty(sizes, y.dtype) for y in state]
            parts = [part_of(y, block) for y in fields]
            for part, y in zip(parts, merged(kind, parts, state) if first else state, strict=True):
                part[...] = y
    reduced = [
        fields[-1] / shape[x.axis] if x.kind == "mean" else fields[-1]
        for x, fields in zip(result.reductions, states, strict=True)
    ]
    return whole + [
        saturated(x, out.dtype) for x, out in zip(reduced, result.outs[len(whole) :], strict=True)
    ]
