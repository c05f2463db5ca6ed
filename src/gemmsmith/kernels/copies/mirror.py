"""Copy the lower triangle of each square matrix onto its upper one, through shared memory.

It moves bits, so one kernel serves every type of a size. For a Hermitian matrix it flips the sign of the
imaginary parts, and clears those on the diagonal.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gemmsmith import lang
from gemmsmith.backends.interface import Launch, Region
from gemmsmith.core.problem import VECTOR_BYTES, Matrix
from gemmsmith.kernels import batches
from gemmsmith.kernels.batches import Batches
from gemmsmith.kernels.runs import load_run, store_run
from gemmsmith.kernels.schedulers.tile_order import RasterOrder, Tiles
from gemmsmith.lang import I32, I64, Arguments, DType, Value, otherwise, when
from gemmsmith.lang.deferred import program_of

_THREADS, _GROUP = 256, 8


class _Form(NamedTuple):
    word: DType  # unsigned, and as wide as a real number
    planes: int  # words in an element
    run: int  # neighbours in a row that one instruction moves
    batch_axes: int
    conjugates: bool

    @property
    def side(self) -> int:
        """The side of a block's square."""
        return 64 if self.word.itemsize * self.planes <= 4 else 32


def launch(x: Matrix, planes: int, *, conjugates: bool) -> Launch:
    size, (*_, down, across) = x.dtype.itemsize, x.strides
    run = (
        math.gcd(VECTOR_BYTES // size, max(1, x.alignment // size), x.cols, *x.strides[:-1])
        if across == 1
        else 1
    )
    form = _Form(np.dtype(f"u{size // planes}"), planes, min(run, 8), len(x.shape) - 2, conjugates)
    tiles = Tiles(x.rows, x.cols, form.side, form.side, "lower")
    words = Region(x.slot, form.word, (*x.shape, planes), (*(step * planes for step in x.strides), 1))
    arguments = {"x": words, "size": x.rows, "down": down, "across": across, **tiles.arguments(_GROUP)}
    arguments |= batches.stride_arguments("x", x) | batches.size_arguments(x)
    program = program_of(mirror, form, name="mirror", threads=_THREADS)
    return Launch(program, x.batches * tiles.count, arguments)


def mirror(form: _Form, args: Arguments) -> None:
    side, run, planes, thread = form.side, form.run, form.planes, lang.thread_index()
    x, size, batch_axes = (
        args.pointer("x", form.word),
        args.scalar("size", I32),
        Batches(args, form.batch_axes),
    )
    down, across = args.scalar("down", I64), args.scalar("across", I64)
    order = RasterOrder(args, batch_axes, side, side, "lower")
    batch, top, left = order.corner(lang.block_index())
    start = batches.offset(batch, batch_axes.strides("x", I64))
    pitch = side + max(1, 4 // form.word.itemsize)  # which spreads a column over the banks
    square = lang.shared(planes * side * pitch, form.word)
    line, first = thread // (side // run), thread % (side // run) * run
    lines = [line + i for i in range(0, side, _THREADS * run // side)]

    sign = lang.lift(1, form.word) << 8 * form.word.itemsize - 1

    def index(row: Value, col: Value) -> Value:
        return (start + down * row + across * col) * planes

    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    # With an odd number of rows of squares, the middle row comes twice. Only one block may touch a square.
    with when(~order.is_repeat(lang.block_index())):
        loaded = []
        for i in lines:
            at, inside = index(top + i, left + first), (top + i < size) & (left + first < size)
            loaded.append(load_run(x, at, run * planes, inside))
        for i, words in zip(lines, loaded, strict=True):
            for j, word in enumerate(words):
                square[(j % planes * side + i) * pitch + first + j // planes] = word
        lang.sync_block()
        for i in lines:
            row, col = left + i, top + first
            elements = [
                [square[(p * side + first + j) * pitch + i] for p in range(planes)] for j in range(run)
            ]
            for j, element in enumerate(elements if form.conjugates else ()):
                element[1] = lang.where(row == col + j, 0, element[1] ^ sign)
            with when(col < size):
                with when(row <= col):
                    store_run(x, index(row, col), [word for element in elements for word in element])
                if run > 1:
                    with otherwise():
                        for j in range(1, run):
                            with when(row <= col + j):
                                store_run(x, index(row, col + j), elements[j])
