"""The layout of a matrix whose rows are picked from another by an index."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gemmsmith.backends.interface import Region
from gemmsmith.core.formats import Format, Role
from gemmsmith.core.problem import ROW_STRIDE, Indexing, Matrix
from gemmsmith.expression import Expression
from gemmsmith.lang import I32, I64
from gemmsmith.lang.types import Array

_ROWS, _TRANSPOSED_ROWS = Expression("return array0 column"), Expression("return array0 row")


@dataclass(frozen=True)
class GatheredRows(Format):
    """Row i is `data[index[i]]`. Its one array is the index, as a column.

    It means what a `gs.Layout` with the same function does. It holds no shape, so its rows are counted at
    run time, and its data can have a gradient.
    """

    name: ClassVar[str] = "gathered matrix"
    can_slice: ClassVar[bool] = True
    index: ClassVar[Expression] = _ROWS

    def matrix_shape(self, data_shape: tuple[int, ...], arrays: Sequence[Any]) -> tuple[int, ...]:
        return arrays[0].shape[0], data_shape[1]

    def check_role(self, role: Role) -> None:
        if role == "out":
            raise TypeError("`gs.gather` only reads rows. To write them by an index, make out a `gs.Layout`.")


def is_gathered(x: Any) -> bool:
    """Return whether a call's matrix is the result of `gs.gather`, or its transpose."""
    layout = getattr(x, "layout", None) if isinstance(x, tuple) else None
    return layout is not None and type(layout.kind) is GatheredRows


def take_rows(x: Array, index: Array) -> Array:
    """Return `x[index]`, with zeros where the index is out of range."""
    found, inside = np.zeros((len(index), x.shape[1]), x.dtype), (index >= 0) & (index < len(x))
    found[inside] = x[index[inside]]
    return found


@dataclass(frozen=True)
class RowGather:
    source: Matrix  # with as many columns as the gathered matrix
    index: Region  # a vector


def row_gather(x: Matrix) -> RowGather | None:
    """If each row of `x` is a row of one strided matrix, return that and the index. Else return None."""
    layout = x.indexing
    if type(layout) is not Indexing or layout.expression not in (_ROWS, _TRANSPOSED_ROWS):
        return None
    axis, (table, *others) = int(layout.expression == _TRANSPOSED_ROWS), layout.tables
    steps = (ROW_STRIDE, 1)[axis] * (x.rows > 1), (1, ROW_STRIDE)[axis] * (x.cols > 1)
    if x.strides[-2:] != steps or any(x.strides[:-2]) or table.strides[1 - axis] or others:
        return None
    if table.dtype not in (I32, I64) or x.cols > layout.data.shape[1] or x.dtype != layout.data.dtype:
        return None
    rows, (down, across) = layout.data.shape[0], layout.data.strides
    source = Matrix(layout.data.slot, x.dtype, (1, rows, x.cols), (0, down, across), x.alignment)
    return RowGather(source, Region(table.slot, table.dtype, (x.rows,), (table.strides[axis],)))
