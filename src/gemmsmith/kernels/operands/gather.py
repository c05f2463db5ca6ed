"""An operand whose rows are picked by an index, as the tensor-core kernels read it: in runs of 16 bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith.backends.interface import Argument, Region
from gemmsmith.core.gathers import row_gather
from gemmsmith.core.problem import VECTOR_BYTES, Matrix, Problem
from gemmsmith.kernels.batches import fits_tma
from gemmsmith.lang import I32, I64, U8, Arguments, DType, Index, Value, minimum, where

_MOST = 2**31 - 1  # rows, and bytes between them


def can_gather(x: Matrix) -> bool:
    """Return whether `x`, whose last axis is K, is gathered by a contiguous index from aligned rows."""
    if not (found := row_gather(x)):
        return False
    source, size = found.source, x.dtype.itemsize
    is_small = max(source.rows, max(source.strides[-2], x.cols) * size) < _MOST
    is_index_dense = found.index.strides[0] == 1 or x.rows == 1
    return is_small and is_index_dense and fits_tma(source) and x.cols * size % VECTOR_BYTES == 0


class Gather(NamedTuple):
    """What a kernel is compiled for. It gathers one of its operands."""

    is_a: bool
    index_dtype: DType

    @classmethod
    def of(cls, problem: Problem) -> Gather | None:
        for is_a, x in ((True, problem.a), (False, problem.b.transposed())):
            if found := row_gather(x):
                return cls(is_a, found.index.dtype)
        return None


def arguments(x: Matrix) -> dict[str, Argument]:
    """Return the arguments of a GatherSource, or none if `x` isn't gathered."""
    if not (found := row_gather(x)):
        return {}
    size = x.dtype.itemsize
    source, index, pitch = found.source, found.index, found.source.strides[-2] * size
    return {
        "gathered": Region(source.slot, U8, (source.rows, x.cols * size), (pitch, 1)),
        "gathered_pitch": pitch,
        "gathered_row_bytes": x.cols * size,
        "gathered_rows": source.rows,
        "index": index,
        "index_size": index.shape[0],
    }


class GatherSource:
    """The matrix that the rows come from, as bytes, and the index."""

    def __init__(self, index_dtype: DType, args: Arguments) -> None:
        self.bytes, self.index = args.pointer("gathered", U8), args.pointer("index", index_dtype)
        self.pitch, self.row_bytes, self.rows = (
            args.scalar(f"gathered_{name}", I32) for name in ("pitch", "row_bytes", "rows")
        )
        self.size = args.scalar("index_size", I32)

    def rows_from(self, first: Value, downs: Sequence[int], needed: Value) -> list[Value]:
        """Return `index[first + down]` for each, or -1 if it is out of range or past the `needed` rows."""
        left, start, found = minimum(self.size - first, needed), first.to(I64), []
        for down in downs:
            row = self.index.load(start + down, left > down)
            found.append(where((left > down) & (row >= 0) & (row < self.rows), row.to(I32), -1))
        return found

    def offset(self, row: Value, byte: Index) -> Value:
        return row.to(I64) * self.pitch.to(I64) + byte
