"""The epilogue of a grouped product that has nothing to multiply, since K is 0 or there are no experts.

The elementwise kernel can't do that, since it doesn't know which group a token is in.
"""

from __future__ import annotations

from gemmsmith import lang
from gemmsmith.backends.interface import Launch
from gemmsmith.core.problem import Matrix, Result
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.epilogue.group_zeros import zero_the_rest
from gemmsmith.kernels.epilogue.output import Arrays, Cursor, Output
from gemmsmith.kernels.schedulers.groups import Groups
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.lang import Arguments, DType, Var, loop
from gemmsmith.lang.deferred import program_of

_THREADS, _ROW_THREADS, _BLOCKS_PER_SM = 256, 32, 8
_ROWS, _RUN = 4, 4  # Each thread takes this many rows, and this many neighbours in each.
_TILE_ROWS, _TILE_COLS = _THREADS // _ROW_THREADS * _ROWS, _ROW_THREADS * _RUN


def launch(result: Result, offsets: Matrix, zeros: int, sms: int) -> Launch:
    """The epilogue gets `zeros` accumulators of zero after the stored ones."""
    tokens, across = result.out.rows, ceil_div(result.out.cols, _TILE_COLS)
    blocks = min(_BLOCKS_PER_SM * sms, across * tokens)
    output = Output.of(result, reads=_RUN, writes=_RUN)
    program = program_of(_kernel, output, zeros, offsets.dtype, name="grouped_elementwise", threads=_THREADS)
    return Launch(program, blocks, Output.arguments(result) | Groups.arguments(offsets, tokens, across))


def _kernel(output: Output, zeros: int, offsets_dtype: DType, args: Arguments) -> None:
    arrays, groups = Arrays(output, args), Groups(args, offsets_dtype, _TILE_ROWS, _TILE_ROWS)
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    thread, next_tile = lang.thread_index(), Var(lang.block_index())
    accs = [[lang.lift(0, output.acc_dtype)] * _RUN] * zeros
    for _ in groups.windows():
        for tile in loop(next_tile + 0, groups.tiles, lang.block_count(), unroll=1):
            group, start, stop, across = groups.find(tile)
            row = start + thread // _ROW_THREADS * _ROWS
            col = across * _TILE_COLS + thread % _ROW_THREADS * _RUN
            cursor = Cursor(arrays.before(row=stop), Place([group], row, col))
            rows = [cursor.finish(accs, i, count=_RUN) for i in range(_ROWS)]  # every load before any store
            for i, runs in enumerate(rows):
                cursor.store_each(runs, i)
            next_tile.set(tile + lang.block_count())
    zero_the_rest(arrays, groups.end, _THREADS)
