"""`Layout`, a matrix whose elements' locations are given by a user's function of the row and column."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gemmsmith.core.call import Formatted, Operand, Part
from gemmsmith.core.formats import IndexedLayout
from gemmsmith.expression import column, record, row

MOST_ROWS = 2**31 - 2**12  # coordinates are 32-bit, and a tile may hang over the edge


@dataclass(frozen=True, eq=False)
class Layout(Formatted):
    """The matrix of `shape` whose element (i, j) is `data[index(i, j)]`.

    `index` gives an integer for each axis of `data`. Where one is negative or too large, the element reads
    as zero and isn't written.
    """

    data: Any
    shape: tuple[int, int]
    index: Callable[[Any, Any], Any]
    # True if this is the transpose of what `index` describes.
    is_transposed: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if isinstance(self.data, Layout) or not getattr(self.data, "shape", ()):
            raise TypeError(f"a Layout's data must be an array with an axis, not {type(self.data).__name__}")
        shape = tuple(map(operator.index, self.shape))
        if len(shape) != 2 or not all(0 <= size <= MOST_ROWS for size in shape):
            raise ValueError(f"a Layout's shape is two sizes from 0 to {MOST_ROWS:,}, not {self.shape}")
        if not callable(self.index):
            raise TypeError(f"a Layout's index is a function of a row and a column, not {self.index!r}")
        object.__setattr__(self, "shape", shape)

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def T(self) -> Layout:  # noqa: N802
        return Layout(
            self.data, (self.shape[1], self.shape[0]), self.index, is_transposed=not self.is_transposed
        )

    def as_operand(self) -> Operand:
        index, arrays, numbers = record(lambda: self.index(row(), column()), accumulators=0)
        stored = self.shape[::-1] if self.is_transposed else self.shape
        return Operand(
            self.data, self.is_transposed, layout=Part(IndexedLayout(stored, index), arrays, numbers)
        )
