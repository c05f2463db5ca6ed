"""Left operands with few elements in each row, so that a product only adds up some rows of B."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gemmsmith.core.call import Operand, Part
from gemmsmith.core.formats import Format, Role, Storage
from gemmsmith.core.gathers import take_rows
from gemmsmith.core.view import View
from gemmsmith.lang.types import Array, DType


class RowSums(Format):
    family: ClassVar[str] = "row_sums"
    takes_others_dtype: ClassVar[bool] = True

    def storage(self, data: View, arrays: Sequence[View], role: Role, transposed: bool) -> Storage:
        return Storage(self, (data, *arrays), transposed)

    def product(
        self, arrays: Sequence[Array], dtype: DType, other: Array, *, is_transposed: bool, on_left: bool
    ) -> Array:
        rows = np.moveaxis(other, -2, 0)  # so that a stack is one wide matrix
        total = self._sums(arrays, rows.reshape(len(rows), math.prod(rows.shape[1:])), is_transposed)
        return np.moveaxis(total.reshape(len(total), *rows.shape[1:]), 0, -2)

    def _sums(self, arrays: Sequence[Array], other: Array, is_transposed: bool) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class Routing(RowSums):
    """The matrix of [t, t * top] that combines the experts' rows into tokens.

    Its data is the routing weights, [t, top]. A *choice* is one element of those, counted row by row.
    Its other arrays are each choice's row among the experts' rows, [t, top], and each such row's choice,
    [t * top]. Both have -1 for a choice of no expert, whose weight is never read.
    """

    name: ClassVar[str] = "matrix of routing weights"

    def matrix_shape(self, data_shape: tuple[int, ...], arrays: Sequence[Any]) -> tuple[int, ...]:
        return data_shape[0], arrays[1].shape[0]

    def _sums(self, arrays: Sequence[Array], other: Array, is_transposed: bool) -> Array:
        weights, rows, choices = arrays
        weights = np.where(rows >= 0, weights.astype(other.dtype), 0)
        if is_transposed:
            return take_rows(weights.reshape(-1, 1), choices) * take_rows(other, choices // rows.shape[1])
        total = np.zeros((len(rows), other.shape[1]), other.dtype)
        for index, factors in zip(rows.T, weights.T, strict=True):
            total += factors[:, None] * take_rows(other, index)
        return total


@dataclass(frozen=True)
class Selection(RowSums):
    """The matrix of [m, t] that gathers rows: row i has a one in the column `index[i]`.

    Its transpose adds up the gradients of a row that was gathered several times. Its data has the shape [t,
    0], and gives only its size and its type. Its other arrays are the index, the sorted index, and the
    permutation that sorts it.
    """

    name: ClassVar[str] = "matrix that gathers rows"

    def matrix_shape(self, data_shape: tuple[int, ...], arrays: Sequence[Any]) -> tuple[int, ...]:
        return arrays[0].shape[0], data_shape[0]

    def _sums(self, arrays: Sequence[Array], other: Array, is_transposed: bool) -> Array:
        like, index = arrays[:2]
        if not is_transposed:
            return take_rows(other, index)
        total, inside = np.zeros((len(like), other.shape[1]), other.dtype), (index >= 0) & (index < len(like))
        np.add.at(total, index[inside], other[inside])
        return total


_ROUTING, _SELECTION = Routing(), Selection()


def routing(weights: Any, rows: Any, choices: Any) -> Operand:
    return Operand(weights, structure=Part(_ROUTING, (rows, choices)))


def selection(like: Any, index: Any, rising: Any, places: Any) -> Operand:
    return Operand(like, structure=Part(_SELECTION, (index, rising, places)))
