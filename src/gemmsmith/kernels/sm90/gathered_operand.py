"""The loader for an operand whose rows are picked by an index. Hopper's TMA can't gather, so warps do.

Two of the producer's warps follow the consumers' tiles, and fill the operand's part of each stage with
`copy_async`, swizzled as TMA would leave it. They wait for the same drained stages as TMA's thread, and their
copies complete the same barrier. So every main loop takes such a stage as it takes any other.
"""

from __future__ import annotations

from collections.abc import Iterable

from gemmsmith import lang
from gemmsmith.core.problem import VECTOR_BYTES
from gemmsmith.kernels.epilogue.store import swizzled
from gemmsmith.kernels.operands.gather import GatherSource
from gemmsmith.kernels.sm90.block import Block
from gemmsmith.kernels.sm90.parts import Work
from gemmsmith.kernels.sm90.tiles import GATHER_WARPS, GATHERED_AT_ONCE
from gemmsmith.kernels.wgmma import ROW_BYTES
from gemmsmith.lang import U32, Arguments, where

_ROW_LANES = ROW_BYTES // VECTOR_BYTES  # that copy one row of a stage


def gather(block: Block, args: Arguments, tiles: Iterable[Work]) -> None:
    """Fill the operand's part of every stage of these tiles, with zeros where it has no row or no K.

    A thread keeps an address for each of its rows, so that no copy of a K tile waits for another.
    """
    t, thread = block.tiling, block.thread % (32 * GATHER_WARPS)
    assert t.gather
    source, tile = GatherSource(t.gather.index_dtype, args), t.gathered
    down, across = thread // _ROW_LANES, thread % _ROW_LANES * VECTOR_BYTES
    passes = range(0, tile.size, GATHERED_AT_ONCE)
    for work in tiles:
        corner, needed = work.corner(), tile.size if work.columns is None else work.columns
        first = (corner.row if t.gather.is_a else corner.col) + down
        rows = source.rows_from(first, passes, needed - down)
        start = work.first_k_tile * tile.layers * ROW_BYTES + across
        cursors = [lang.CopyCursor(source.bytes, source.offset(row, start)) for row in rows]
        present = sum(((row >= 0).to(U32) << i for i, row in enumerate(rows)), lang.lift(0, U32))
        for k_tile in work.each_k_tile():
            stage, filled = block.pipeline.next_drained()
            to = swizzled(stage if t.gather.is_a else block.b_tiles(stage), ROW_BYTES, down, across)
            for layer in range(tile.layers):
                byte = start + (k_tile * tile.layers + layer) * ROW_BYTES
                inside = where(byte < source.row_bytes, present, 0)
                for i, cursor in enumerate(cursors):
                    place = to + (layer * tile.layer_bytes + passes[i] * ROW_BYTES)
                    cursor.copy_async(place, inside & 1 << i, layer * ROW_BYTES)
            lang.barrier_arrive_after_copies(filled)
            for cursor in cursors:
                cursor.advance(tile.layers * ROW_BYTES)
    lang.copy_async_commit()
    lang.copy_async_wait(0)
