"""Copy a column-major matrix into a row-major one, through shared memory, so both sides move whole lines.

A thread reads 16 bytes from each of as many columns as a 32-bit word has elements, and turns them into
words of rows in its registers. Only words pass through shared memory.
"""

from __future__ import annotations

from dataclasses import replace

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import VECTOR_BYTES, Matrix, Result
from gemmsmith.kernels import batches, ceil_div
from gemmsmith.kernels.epilogue.elementwise import COPY
from gemmsmith.kernels.epilogue.output import Arrays, Cursor, Output
from gemmsmith.kernels.runs import load_run
from gemmsmith.kernels.schedulers.tile_order import Place, place_row_by_row, row_by_row
from gemmsmith.lang import I32, U32, Arguments, Value
from gemmsmith.lang.deferred import program_of

_WORD = U32.itemsize
_RUN = VECTOR_BYTES // _WORD  # words in an access
_SIDE = 32  # words in a line of a block's square, which has as many elements each way
_LANES = _SIDE // _RUN  # threads that share a line
_THREADS = _SIDE * _LANES
_PITCH = _SIDE + 1


def can_read(x: Matrix) -> bool:
    """Return whether the columns are made of whole, aligned words, and a word holds whole elements."""
    if x.dtype.itemsize > _WORD:
        return False
    steps = (x.rows, x.strides[-1], *x.strides[:-2])
    whole = all(step * x.dtype.itemsize % _WORD == 0 for step in steps)
    return x.strides[-2] == 1 and x.strides[-1] != 0 and x.alignment >= _WORD and whole


def _words(x: Matrix) -> Matrix:
    """Return a matrix as 32-bit words. Its rows must be contiguous."""
    per_word = _WORD // x.dtype.itemsize
    strides = (*(step // per_word for step in x.strides[:-1]), 1)
    return replace(x, dtype=U32, shape=(*x.shape[:-1], ceil_div(x.cols, per_word)), strides=strides)


def launch(source: Matrix, target: Matrix) -> Launch:
    """`target` is row-major, with rows that are padded to whole words."""
    lines, per_word = _words(source.transposed()), _WORD // source.dtype.itemsize
    result = Result(_words(target), COPY, (lines,))
    across, down = ceil_div(result.out.cols, _SIDE), ceil_div(lines.cols, _SIDE)
    arguments = {
        **Output.arguments(result),
        **row_by_row(down, across),
        "lines": lines.rows,
        "line_words": lines.cols,
    }
    output = Output.of(result, reads=_RUN, writes=_RUN)
    program = program_of(transpose, output, per_word, name="pack_transposed", threads=_THREADS)
    return Launch(program, source.batches * down * across, arguments)


def transpose(output: Output, per_word: int, args: Arguments) -> None:
    arrays, thread = Arrays(output, args), lang.thread_index()
    square = lang.shared(per_word * _SIDE * _PITCH, U32)  # [place in a source word, source word, target word]
    number, down, across = place_row_by_row(args)
    batch, source = arrays.batch.indices(number), arrays.operands[0]
    line, word = thread // _LANES, thread % _LANES * _RUN
    top, left, vector = (across * _SIDE + line) * per_word, down * _SIDE + word, source.access.vector
    start = source.index(batches.offset(batch, source.batch_strides), top, left)
    lines_left, words_left = args.scalar("lines", I32) - top, args.scalar("line_words", I32) - left
    lang.wait_for_previous_kernel()  # or this reads what that has yet to write
    lang.allow_next_kernel()

    def load(i: int, j: int) -> list[Value]:
        index, inside = source.index(start, i, j), (lines_left > i) & (words_left > j)
        return load_run(source.data, index, vector, inside)

    runs = [[x for j in range(0, _RUN, vector) for x in load(i, j)] for i in range(per_word)]
    bits = 32 // per_word
    for j, words in enumerate(zip(*runs, strict=True)):
        for place in range(per_word):
            head, *rest = ((x >> bits * place & 2**bits - 1) << bits * i for i, x in enumerate(words))
            square[(place * _SIDE + word + j) * _PITCH + line] = sum(rest, head)
    lang.sync_block()  # or a thread reads words that another has yet to write
    cursor = Cursor(arrays, Place(batch, (down * _SIDE + line) * per_word, across * _SIDE + word))
    for place in range(per_word):
        cursor.store([square[(place * _SIDE + line) * _PITCH + word + j] for j in range(_RUN)], place)
