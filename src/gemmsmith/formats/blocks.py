"""The storage of a BlockSparse as one product reads it, and the operands that give its gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gemmsmith.core.call import Operand, Part
from gemmsmith.core.formats import Format, Role, Storage
from gemmsmith.core.view import View
from gemmsmith.lang.types import Array, DType


@dataclass(frozen=True)
class Blocks(Format):
    """The arrays are `values`, then the int32 vectors `starts`, `k_blocks`, `places` and `order`.

    A *line* is a block row of a left operand, or a block column of a right one. Line i has the entries from
    `starts[i]` to `starts[i + 1]`. Entry e is the block `values[places[e]]`, and `k_blocks[e]` is its block
    index along K, which increases within a line. `order` lists the lines, longest first.

    `values` is contiguous, with the shape [blocks, rows, columns] before any transpose, and has zeros past
    the matrix's edge. An array that would be empty has one unused item.
    """

    family: ClassVar[str] = "sparse"

    shape: tuple[int, int]  # before any transpose
    block: tuple[int, int]  # each 16, 32, 64 or 128
    count: int  # the number of blocks
    longest: int  # the number of blocks in the longest line

    def product(
        self, arrays: Sequence[Array], dtype: DType, other: Array, *, is_transposed: bool, on_left: bool
    ) -> Array:
        values, starts, k_blocks, places, _ = arrays
        # A right operand is transposed, so that it can be treated as a left one.
        is_transposed = is_transposed == on_left
        values = values.astype(other.dtype, copy=False)
        values = values.swapaxes(1, 2) if is_transposed else values
        (rows, k), (height, block_k) = self.shape[:: -1 if is_transposed else 1], values.shape[1:]
        lines = np.moveaxis(other, -2 if on_left else -1, 0)  # K first, so that a stack is one wide matrix
        padded = np.zeros((k + -k % block_k, *lines.shape[1:]), other.dtype)
        padded[:k] = lines
        width = math.prod(lines.shape[1:])
        k_tiles = padded.reshape(len(padded) // block_k, block_k, width)
        acc = np.zeros((len(starts) - 1, height, width), other.dtype)
        for line in np.flatnonzero(np.diff(starts)):
            entries = slice(starts[line], starts[line + 1])
            blocks = values[places[entries]].swapaxes(0, 1).reshape(height, -1)
            np.matmul(blocks, k_tiles[k_blocks[entries]].reshape(blocks.shape[1], width), out=acc[line])
        whole = acc.reshape(len(acc) * height, *lines.shape[1:])[:rows]
        return np.ascontiguousarray(np.moveaxis(whole, 0, -2 if on_left else -1))


@dataclass(frozen=True)
class BlockPattern(Format):
    """The structure of a BlockSparse.

    Its arrays are the four vectors of `by_rows`, then those of `by_columns`.
    """

    name: ClassVar[str] = "BlockSparse"
    can_change_dtype: ClassVar[bool] = True
    family: ClassVar[str] = "sparse"

    by_rows: Blocks
    by_columns: Blocks

    def matrix_shape(self, data_shape: tuple[int, ...], arrays: Sequence[Any]) -> tuple[int, ...]:
        return self.by_rows.shape

    def check_role(self, role: Role) -> None:
        if role not in ("a", "b"):
            raise TypeError("a BlockSparse can only be an operand of the product. Use `to_dense()`.")

    def storage(self, data: View, arrays: Sequence[View], role: Role, transposed: bool) -> Storage:
        if transposed == (role == "a"):
            return Storage(self.by_columns, (data, *arrays[4:]), transposed)
        return Storage(self.by_rows, (data, *arrays[:4]), transposed)


@dataclass(frozen=True)
class SampledRows(Format):
    """The left operand of a sampled product (SDDMM), which computes only some blocks of `left @ right`.

    Its data is `left`, and the right operand is `right` as SampledColumns. The result has the blocks one
    below another. What they hold past the edge of `left @ right` is unspecified.

    Its int32 vectors are `rows`, `places` and `columns`. They list the blocks by columns: entry e is the
    result's block `places[e]`, in the block row `rows[e]` and the block column `columns[places[e]]`.
    """

    family: ClassVar[str] = "sampled"
    name: ClassVar[str] = "matrix of sampled rows"

    block: tuple[int, int]

    def matrix_shape(self, data_shape: tuple[int, ...], arrays: Sequence[Any]) -> tuple[int, ...]:
        return arrays[0].shape[0] * self.block[0], data_shape[1]

    def storage(self, data: View, arrays: Sequence[View], role: Role, transposed: bool) -> Storage:
        return Storage(self, (data, *arrays), False)

    def product(
        self, arrays: Sequence[Array], dtype: DType, other: Array, *, is_transposed: bool, on_left: bool
    ) -> Array:
        (left, rows, places, columns), (height, width), k = arrays, self.block, len(other)
        block_rows = np.zeros((-(-len(left) // height), height, k), other.dtype)
        block_rows.reshape(-1, k)[: len(left)] = left
        acc = np.zeros((len(rows), height, width), other.dtype)
        lines, starts = np.unique(columns[places], return_index=True)
        for line, entries in zip(lines.tolist(), np.split(np.arange(len(rows)), starts[1:]), strict=True):
            right = other[:, line * width : (line + 1) * width]
            products = block_rows[rows[entries]].reshape(-1, k) @ right
            acc[places[entries], :, : right.shape[1]] = products.reshape(len(entries), height, -1)
        return acc.reshape(-1, width)


@dataclass(frozen=True)
class SampledColumns(Format):
    """The right operand of a sampled product. Each block of the result takes `width` of its columns."""

    name: ClassVar[str] = "matrix of sampled columns"

    width: int

    def matrix_shape(self, data_shape: tuple[int, ...], arrays: Sequence[Any]) -> tuple[int, ...]:
        return data_shape[0], self.width

    def storage(self, data: View, arrays: Sequence[View], role: Role, transposed: bool) -> Storage:
        return Storage(self, (data,), False)

    def read(self, arrays: Sequence[Array], dtype: DType) -> Array:
        """Return all the columns, from which `SampledRows.product` picks."""
        return arrays[0]


def sampled(left: Any, right: Any, pattern: Part) -> tuple[Operand, Operand]:
    """Return the operands whose product is the blocks of `left @ right` that a BlockPattern has."""
    block, (_, columns, _, _, _, rows, places, _) = pattern.kind.by_rows.block, pattern.arrays
    return (
        Operand(left, structure=Part(SampledRows(block), (rows, places, columns))),
        Operand(right, structure=Part(SampledColumns(block[1]))),
    )
