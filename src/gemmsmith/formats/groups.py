"""The formats of grouped products, in which each group of A's rows is multiplied by its own expert."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from gemmsmith.core.call import Operand, Part, as_operand
from gemmsmith.core.formats import Format, Role, Storage
from gemmsmith.core.view import View
from gemmsmith.lang.types import Array, DType


def bounds(offsets: Array, rows: int) -> list[int]:
    """Return zero, and then each group's end, clamped between the one before and `rows`."""
    return [0, *np.maximum.accumulate(np.clip(offsets.astype(np.int64), 0, rows)).tolist()]


@dataclass(frozen=True)
class Groups(Format):
    """A stack of experts as one right operand. Its arrays are the experts, [g, k, n], and the g offsets.

    The experts may also be one encoded matrix, in which they lie one below the other.
    """

    family: ClassVar[str] = "grouped"
    leaves_zeros: ClassVar[bool] = True
    takes_transform: ClassVar[bool] = True
    can_slice: ClassVar[bool] = True
    name: ClassVar[str] = "stack of experts"

    def matrix_shape(self, data_shape: tuple[int, ...], arrays: Sequence[Any]) -> tuple[int, ...]:
        return (
            data_shape[1:] if len(data_shape) == 3 else (data_shape[0] // arrays[0].shape[0], data_shape[1])
        )

    def storage(self, data: View, arrays: Sequence[View], role: Role, transposed: bool) -> Storage:
        return Storage(self, (data.transposed() if transposed else data, *arrays), False)

    def product(
        self, arrays: Sequence[Array], dtype: DType, other: Array, *, is_transposed: bool, on_left: bool
    ) -> Array:
        experts, offsets = arrays
        acc = np.zeros((len(other), experts.shape[-1]), other.dtype)
        for expert, (start, stop) in zip(experts, pairwise(bounds(offsets, len(other))), strict=True):
            if start < stop:
                acc[start:stop] = other[start:stop] @ expert.astype(other.dtype, copy=False)
        return acc

    def with_zeros(self, arrays: Sequence[Array], result: Array) -> Array:
        result = result.copy()
        result[bounds(arrays[1], len(result))[-1] :] = 0
        return result


@dataclass(frozen=True)
class SpreadGroups(Format):
    """A block-diagonal left operand of [g * k, m], whose block i is the transpose of group i's tokens.

    Its arrays are the tokens, [m, k], and the g offsets.
    """

    family: ClassVar[str] = "grouped_outer"
    name: ClassVar[str] = "matrix of grouped tokens"

    def matrix_shape(self, data_shape: tuple[int, ...], arrays: Sequence[Any]) -> tuple[int, ...]:
        return arrays[0].shape[0] * data_shape[1], data_shape[0]

    def storage(self, data: View, arrays: Sequence[View], role: Role, transposed: bool) -> Storage:
        return Storage(self, (data, *arrays), False)

    def product(
        self, arrays: Sequence[Array], dtype: DType, other: Array, *, is_transposed: bool, on_left: bool
    ) -> Array:
        tokens, offsets = arrays
        acc = np.zeros((len(offsets), tokens.shape[1], other.shape[1]), other.dtype)
        for block_row, (start, stop) in zip(acc, pairwise(bounds(offsets, len(other))), strict=True):
            block_row[...] = tokens[start:stop].T.astype(other.dtype, copy=False) @ other[start:stop]
        return acc.reshape(len(offsets) * tokens.shape[1], other.shape[1])


@dataclass(frozen=True)
class GroupRows(Format):
    """An array of a grouped product's epilogue, which has a row for each group.

    Its data is [g, n], [g, 1] or [g]. Its shape is that of one row, since any number of tokens can share it.
    """

    name: ClassVar[str] = "array with a row for each group"
    can_slice: ClassVar[bool] = True

    def matrix_shape(self, data_shape: tuple[int, ...], arrays: Sequence[Any]) -> tuple[int, ...]:
        return 1, *(data_shape[1:] or (1,))

    def storage(self, data: View, arrays: Sequence[View], role: Role, transposed: bool) -> Storage:
        rows = data if len(data.shape) == 2 else data.strided((*data.shape, 1), (*data.strides, 0))
        return Storage(self, (rows,), False)

    @staticmethod
    def for_tokens(rows: Array, offsets: Array, tokens: int) -> Array:
        """Return each token's row. Tokens past the last group get zeros."""
        padded = np.concatenate([rows, np.zeros((1, rows.shape[1]), rows.dtype)])
        return np.repeat(padded, np.diff([*bounds(offsets, tokens), tokens]), axis=0)


_GROUPS, _SPREAD_GROUPS, _GROUP_ROWS = Groups(), SpreadGroups(), GroupRows()


def group_rows(x: Any) -> Operand:
    return Operand(x, structure=Part(_GROUP_ROWS))


def in_groups(experts: Any, offsets: Any) -> Operand:
    return Operand(*as_operand(experts)[:-1], Part(_GROUPS, (offsets,)))


def spread(tokens: Any, offsets: Any) -> Operand:
    return Operand(tokens, structure=Part(_SPREAD_GROUPS, (offsets,)))
