"""One operand of the mma kernel, on its way from global memory through the stages to fragments.

A stage holds the operand's tile as global memory does, in lines that run along K or across it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.core.gathers import row_gather
from gemmsmith.core.problem import VECTOR_BYTES, Matrix
from gemmsmith.kernels.elements import Coded, declare, kind_of
from gemmsmith.kernels.operands.gather import GatherSource
from gemmsmith.kernels.operands.strided import Operand, Window, planes_of, real_dtype
from gemmsmith.lang import F64, U32, Arguments, DType, Index, Shared, Value, Var, where

_BANK_BYTES = 128  # of all the banks, side by side
_SWIZZLED_LINES = 8  # after which every swizzle repeats
NARROWEST_ASYNC_COPY = 4  # bytes
SHORT_K_BYTES = 256
_DECODED_AT_ONCE = 4  # runs. More would spill.


class Side(NamedTuple):
    """How A, or B's transpose, is read."""

    dtype: DType
    rows: int  # of a tile
    runs_along_k: bool
    is_ragged: bool  # the last tile passes the last row
    coded: Coded | None = None
    index_dtype: DType | None = None  # if its rows are gathered
    copied_bytes: int = VECTOR_BYTES  # by one instruction
    in_l1: bool = False  # whether copies of 16 bytes stay in the L1 cache

    @classmethod
    def of(cls, x: Matrix, rows: int) -> Side:
        if x.storage:
            return cls(x.dtype, rows, not x.is_column_major, x.rows % rows != 0, kind_of(x.storage))
        if found := row_gather(x):
            return cls(x.dtype, rows, True, True, index_dtype=found.index.dtype)
        along_k, across_k = row_alignment(x), row_alignment(x.transposed())
        size = max(along_k, across_k)
        # With a short K, every block may fetch the same few lines, and they would queue for those in the L2.
        in_l1 = x.cols * x.dtype.itemsize <= SHORT_K_BYTES
        return cls(x.dtype, rows, along_k >= across_k, x.rows % rows != 0, copied_bytes=size, in_l1=in_l1)

    @property
    def is_loaded_by_element(self) -> bool:
        """ldmatrix takes no values of 8 bytes or more, and transposes only 2-byte ones."""
        return self.dtype.itemsize >= 8 or (self.dtype.itemsize == 4 and not self.runs_along_k)


def row_alignment(x: Matrix) -> int:
    """Return the bytes, up to 16, at whose multiples the rows start, or 0 if a row isn't contiguous."""
    if x.strides[-1] != 1 and x.cols != 1:
        return 0
    return math.gcd(x.alignment, *(stride * x.dtype.itemsize for stride in x.strides[:-1]))


class Layout:
    """A tile's layout in a stage. Lines are swizzled, so that those read together lie in different banks."""

    def __init__(self, side: Side, block_k: int) -> None:
        self.side, self.itemsize = side, side.dtype.itemsize
        self.lines, self.width = (side.rows, block_k) if side.runs_along_k else (block_k, side.rows)
        self.pitch = self.width * self.itemsize

    def byte(self, line: Value, col: Value) -> Value:
        if self.itemsize == 16 and self.side.runs_along_k:  # one pass reads 64 bytes from each of 2 lines
            swizzle = line % 2 * 64
        elif self.side.is_loaded_by_element:  # one pass over the banks reads 32 bytes from each of 4 lines
            swizzle = line % 4 // max(1, _BANK_BYTES // self.pitch) * 32
        else:  # ldmatrix reads 16 bytes from each of 8
            period = min(self.pitch, _BANK_BYTES)
            swizzle = line // (_BANK_BYTES // period) * VECTOR_BYTES % period
        return line * self.pitch + (col * self.itemsize ^ swizzle)

    def moved(self, stage: Shared, byte: Value, lines: int, cols: int) -> Shared:
        """`lines` is a multiple of the swizzle's period, and `cols` shares no bit with `byte`'s column."""
        periods, rest = divmod(cols * self.itemsize, _BANK_BYTES)
        # With the stage inside the xor, the compiler can't keep a register for each value of `rest`.
        address = (byte + stage.address) ^ rest if rest else byte + stage.address
        return Shared(address + (lines * self.pitch + periods * _BANK_BYTES), real_dtype(self.side.dtype))


class Copier:
    """A thread's share of the copies into a stage. One index runs along K, and the rest are offsets."""

    along: Index = 1  # the index's step for each element of K

    def __init__(self, name: str, layout: Layout, threads: int, args: Arguments, window: Window) -> None:
        side, thread = layout.side, lang.thread_index()
        self.layout, self.run = layout, side.copied_bytes // layout.itemsize
        abreast = min(min(layout.pitch, _BANK_BYTES) // side.copied_bytes, threads // _SWIZZLED_LINES)
        abreast = max(abreast, threads // layout.lines)
        line, col = thread // abreast, thread % abreast * self.run
        self.byte = layout.byte(line, col)
        self.lines_at_once = threads // abreast
        self.passes = [
            (lines, cols)
            for lines in range(0, layout.lines, self.lines_at_once)
            for cols in range(0, layout.width, abreast * self.run)
        ]
        top, rows = (window.corner.row, window.m) if name == "a" else (window.corner.col, window.n)
        row, self.k = (line, col) if side.runs_along_k else (col, line)
        self.rows_left = rows - top - row
        self.row = top + row
        self._declare_source(name, args, window)

    def _declare_source(self, name: str, args: Arguments, window: Window) -> None:
        side = self.layout.side
        unit = "along" if side.runs_along_k else "down"
        self.source = Operand(name, real_dtype(side.dtype), args, window, unit=unit)
        self.index, self.along = Var(self.source.index(self.row, window.first + self.k)), self.source.along

    def advance(self, distance: int) -> None:
        self.index.set(self.index + self.along * distance)

    def copy(self, stage: Shared, ahead: Index = 0, valid_k: Value | None = None) -> None:
        """Start to copy the tile that is `ahead` further along K. Past `valid_k` in it, it is zeros."""
        side, source, loaded = self.layout.side, self.source, []
        for lines, cols in self.passes:
            down, deeper = (lines, cols) if side.runs_along_k else (cols, lines)
            rows_left = self.rows_left - down if side.is_ragged else None
            k_left = None if valid_k is None else valid_k - self.k - deeper
            size = self._bytes(rows_left, k_left) if side.runs_along_k else self._bytes(k_left, rows_left)
            index = self.index + (source.down * down + source.along * (ahead + deeper))
            target = self.layout.moved(stage, self.byte, lines, cols)
            if side.copied_bytes < NARROWEST_ASYNC_COPY:  # so the element passes through a register
                loaded.append((target, source.data.load(index, lang.lift(size) > 0)))
            else:
                index = index * planes_of(side.dtype)
                lang.copy_async(target, source.data, index, size, size=side.copied_bytes, in_l1=side.in_l1)
        for target, value in loaded:
            target[0] = value

    def _bytes(self, lines_left: Value | None, cols_left: Value | None) -> Index:
        size: Index = self.layout.side.copied_bytes
        if cols_left is not None:
            size = lang.maximum(lang.minimum(cols_left, self.run), 0) * self.layout.itemsize
        return size if lines_left is None else where(lines_left > 0, size, 0)


class Gatherer(Copier):
    """A thread looks up its rows once, and keeps them for all of K."""

    def _declare_source(self, name: str, args: Arguments, window: Window) -> None:
        assert self.layout.side.index_dtype
        self.gathered = GatherSource(self.layout.side.index_dtype, args)
        self.index, downs = Var(window.first + self.k), range(0, self.layout.lines, self.lines_at_once)
        self.rows = dict(zip(downs, self.gathered.rows_from(self.row, downs, self.rows_left), strict=True))

    def copy(self, stage: Shared, ahead: Index = 0, valid_k: Value | None = None) -> None:
        for lines, cols in self.passes:
            row, byte = self.rows[lines], (self.index + (ahead + cols)) * self.layout.itemsize
            inside = row >= 0 if valid_k is None else (row >= 0) & (valid_k > self.k + cols)
            to, offset = self.layout.moved(stage, self.byte, lines, cols), self.gathered.offset(row, byte)
            lang.copy_async(to, self.gathered.bytes, offset, where(inside, VECTOR_BYTES, 0))


class Decoder(Copier):
    """Runs of codes pass through registers, so they are in the stage when `copy` returns."""

    def _declare_source(self, name: str, args: Arguments, window: Window) -> None:
        assert self.layout.side.coded
        self.elements, self.index = declare(name, self.layout.side.coded, args), Var(window.first + self.k)

    def copy(self, stage: Shared, ahead: Index = 0, valid_k: Value | None = None) -> None:
        side, passes = self.layout.side, self.passes[:_DECODED_AT_ONCE]
        for first in lang.loop(0, self.layout.lines, passes[-1][0] + self.lines_at_once, unroll=1):
            for lines, cols in passes:
                down, deeper = (first + lines, cols) if side.runs_along_k else (cols, first + lines)
                inside = self.rows_left > down if side.is_ragged else lang.lift(True)
                inside = inside if valid_k is None else inside & (valid_k > self.k + deeper)
                row, k = self.row + down, self.index + (ahead + deeper)
                i, j = (row, k) if side.runs_along_k else (k, row)
                run = self.elements.load(i, j, inside, self.run, side.dtype)
                self.layout.moved(stage + first * self.layout.pitch, self.byte, lines, cols).store_vector(
                    0, run
                )


def loader_for(side: Side) -> type[Copier]:
    return Decoder if side.coded else Gatherer if side.index_dtype else Copier


class Fragments:
    """A warp's `rows` rows of a tile, from `first` on, in the order that the tensor cores take them."""

    def __init__(self, name: str, layout: Layout, first: Value, rows: int) -> None:
        self.layout, self.rows, self.is_a = layout, rows, name == "a"
        lane, along_k = lang.thread_index() % 32, layout.side.runs_along_k
        if layout.side.is_loaded_by_element:
            line, col = (lane // 4, lane % 4) if along_k else (lane % 4, lane // 4)
        elif self.is_a == along_k:
            line, col = lane % 16, lane // 16 * (VECTOR_BYTES // layout.itemsize)
        else:
            line, col = lane // 16 * 8 + lane % 8, lane // 8 % 2 * (VECTOR_BYTES // layout.itemsize)
        self.byte = layout.byte(first + line, col) if along_k else layout.byte(line, first + col)

    def load(self, stage: Shared, k: int, mma_k: int) -> list[Value]:
        """Load what an MMA with that K takes from each 16 rows: one fragment of A, or two of B."""
        tops = range(0, self.rows, 16)
        if self.layout.side.is_loaded_by_element:
            places = [(y, x) for x in range(0, mma_k, 4) for y in (0, 8)]
            places = places if self.is_a else sorted(places)
            elements = [self._at(stage, top + y, k + x) for top in tops for y, x in places]
            if planes_of(self.layout.side.dtype) == 2:
                return [part for x in elements for part in x.load_vector(0, 2)]
            values = [x[0] for x in elements]
            return [x if x.dtype == F64 else x.view(U32) for x in values]
        is_transposed = not self.layout.side.runs_along_k
        return [
            x for top in tops for x in lang.load_matrices(self._at(stage, top, k), transposed=is_transposed)
        ]

    def _at(self, stage: Shared, row: int, k: int) -> Shared:
        lines, cols = (row, k) if self.layout.side.runs_along_k else (k, row)
        return self.layout.moved(stage, self.byte, lines, cols)
