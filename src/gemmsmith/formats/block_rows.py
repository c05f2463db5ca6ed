"""Block-sparse rows (BSR) in NumPy arrays, with their checks, sorting and conversions."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.formats.layouts import MOST_ROWS
from gemmsmith.lang.types import BF16, F16, F32, F64, I32, I64, Array, DType

Pair = tuple[int, int]

SIDES = 16, 32, 64, 128
USUAL_BLOCK = 32, 32


def _pair(name: str, given: Any) -> Pair:
    try:
        rows, cols = map(operator.index, given)
    except (TypeError, ValueError):
        raise TypeError(f"a BlockSparse's {name} must be two integers, not {given!r}") from None
    return rows, cols


def checked_block(block: Any) -> Pair:
    sides = _pair("block", (block, block) if isinstance(block, int | np.integer) else block)
    if not set(sides) <= set(SIDES):
        raise ValueError(f"each side of a block must be 16, 32, 64 or 128, and this block is {sides}")
    return sides


def checked_shape(shape: Any) -> Pair:
    sizes = _pair("shape", shape)
    if not all(0 <= size <= MOST_ROWS for size in sizes):
        raise ValueError(f"a BlockSparse can have from 0 to {MOST_ROWS:,} rows and columns, not {sizes}")
    return sizes


def check_dtype(dtype: DType) -> None:
    if dtype not in (F64, F32, F16, BF16):
        raise TypeError(f"a BlockSparse holds real floats of 16 bits or more, not {dtype}. Convert it.")


def grid_of(shape: Pair, block: Pair) -> Pair:
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def _integers(name: str, x: Array) -> Array:
    if x.ndim != 1 or (x.size and x.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a vector of integers, not {x.dtype} of shape {x.shape}")
    return x.astype(I64)


def _check_range(what: str, x: Array, size: int) -> None:
    if (outside := x[(x < 0) | (x >= size)]).size:
        raise ValueError(f"index {outside[0]} is out of range for a matrix with {size} {what}")


def starts_of(lines: Array, count: int) -> Array:
    """Return the `indptr` of `count` block rows, given each block's row in any order."""
    return np.concatenate([[0], np.cumsum(np.bincount(lines, minlength=count))]).astype(I32)


class BlockRows(NamedTuple):
    """A list of blocks, in which `values[e]` is the block at (`rows[e]`, `cols[e]`)."""

    values: Array
    rows: Array
    cols: Array
    shape: Pair

    @property
    def block(self) -> Pair:
        return self.values.shape[1], self.values.shape[2]

    @property
    def grid(self) -> Pair:
        return grid_of(self.shape, self.block)

    @property
    def indptr(self) -> Array:
        return starts_of(self.rows, self.grid[0])

    @classmethod
    def of_compressed(cls, values: Array, indices: Array, indptr: Array, shape: Pair) -> BlockRows:
        """Check and convert BSR arrays, whose blocks may have any size."""
        if values.ndim != 3 or 0 in values.shape[1:]:
            raise ValueError(f"values must be [blocks, rows, columns], not of shape {values.shape}")
        indices, indptr = _integers("indices", indices), _integers("indptr", indptr)
        lines, across = grid_of(shape, (values.shape[1], values.shape[2]))
        if len(indices) != len(values):
            raise ValueError(f"there are {len(indices)} indices for {len(values)} blocks of values")
        if len(indptr) != lines + 1:
            raise ValueError(f"with {lines} block rows, indptr needs {lines + 1} entries, not {len(indptr)}")
        if indptr[0] != 0 or indptr[-1] != len(values) or (indptr[1:] < indptr[:-1]).any():
            raise ValueError(f"indptr must rise from 0 to the number of blocks, which is {len(values)}")
        _check_range("block columns", indices, across)
        return cls(values, np.repeat(np.arange(lines), np.diff(indptr)), indices, shape)

    @classmethod
    def of_dense(cls, dense: Array, block: Pair, mask: Array | None) -> BlockRows:
        shape = checked_shape(dense.shape)
        (lines, across), (height, width) = grid_of(shape, block), block
        padded = np.zeros((lines * height, across * width), dense.dtype)
        padded[: shape[0], : shape[1]] = dense
        blocks = padded.reshape(lines, height, across, width).swapaxes(1, 2)
        if mask is None:
            mask = (blocks.view(f"u{dense.itemsize}") << 1).any(axis=(2, 3))  # any bit but the sign
        elif mask.shape != (lines, across):
            raise ValueError(
                f"a matrix of shape {shape} in blocks of {block} needs a mask of shape {(lines, across)}, "
                f"not {mask.shape}"
            )
        rows, cols = np.nonzero(mask)
        return cls(blocks[rows, cols], rows, cols, shape)

    @classmethod
    def of_elements(cls, data: Array, rows: Array, cols: Array, shape: Pair, block: Pair) -> BlockRows:
        """Gather single elements into blocks. Duplicates are added together."""
        rows, cols, across = rows.astype(I64), cols.astype(I64), max(grid_of(shape, block)[1], 1)
        _check_range("rows", rows, shape[0])
        _check_range("columns", cols, shape[1])
        keys, entries = np.unique(rows // block[0] * across + cols // block[1], return_inverse=True)
        values = np.zeros((len(keys), *block), data.dtype)
        np.add.at(values, (entries, rows % block[0], cols % block[1]), data)
        return cls(values, keys // across, keys % across, shape)

    def sorted_copy(self) -> BlockRows:
        """Return a sorted copy, in which duplicates are added together and values past the edges are zero."""
        (height, width), (lines, across) = self.block, self.grid
        keys, firsts, entries = np.unique(self.rows * across + self.cols, True, True)
        values, rows, cols = self.values[firsts], self.rows[firsts], self.cols[firsts]
        if len(keys) < len(entries):
            wide = F64 if values.dtype == F64 else F32
            sums, repeats = values.astype(wide), np.setdiff1d(np.arange(len(entries)), firsts)
            np.add.at(sums, entries[repeats], self.values[repeats].astype(wide))
            values = sums.astype(values.dtype)
        values[rows == lines - 1, self.shape[0] - (lines - 1) * height :] = 0
        values[cols == across - 1, :, self.shape[1] - (across - 1) * width :] = 0
        return BlockRows(values, rows, cols, self.shape)

    def transposed(self) -> BlockRows:
        return BlockRows(self.values.swapaxes(1, 2), self.cols, self.rows, self.shape[::-1]).sorted_copy()

    def in_blocks_of(self, block: Pair) -> BlockRows:
        if block == self.block:
            return self
        entries, down, across = np.indices(self.values.shape).reshape(3, -1)
        rows, cols = self.rows[entries] * self.block[0] + down, self.cols[entries] * self.block[1] + across
        return self.of_elements(self.values.reshape(-1), rows, cols, self.shape, block)

    def dividing_shape(self) -> BlockRows:
        """Split the blocks into the largest ones that divide the shape, as other libraries require."""
        height, width = map(math.gcd, self.block, self.shape)
        down, across = self.block[0] // height, self.block[1] // width
        pieces = self.values.reshape(len(self.values), down, height, across, width).swapaxes(2, 3)
        entries, i, j = np.indices(pieces.shape[:3])
        rows, cols = self.rows[entries] * down + i, self.cols[entries] * across + j
        inside = (rows * height < self.shape[0]) & (cols * width < self.shape[1])
        return BlockRows(pieces[inside], rows[inside], cols[inside], self.shape).sorted_copy()

    def dense(self) -> Array:
        (lines, across), (height, width) = self.grid, self.block
        padded = np.zeros((lines, height, across, width), self.values.dtype)
        padded[self.rows, :, self.cols] = self.values
        return padded.reshape(lines * height, across * width)[: self.shape[0], : self.shape[1]]
