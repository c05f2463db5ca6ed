"""`gather`, which makes a matrix of another's rows without copying them."""

from __future__ import annotations

from typing import Any

from gemmsmith.arrays import is_complex, numpy_dtype
from gemmsmith.core.call import Formatted, Operand, Part, transposed
from gemmsmith.core.gathers import GatheredRows
from gemmsmith.lang import I32, I64

_GATHERED_ROWS = GatheredRows()


def gathered(data: Any, index: Any) -> Operand:
    return Operand(data, layout=Part(_GATHERED_ROWS, (transposed(index),)))


class Gather(Formatted):
    """What `gs.gather` returns."""

    attributes = "data", "rows", "is_transposed"

    def __init__(self, data: Any, index: Any, *, is_transposed: bool = False) -> None:
        self.data, self.rows, self.is_transposed = data, index, is_transposed

    @property
    def shape(self) -> tuple[int, int]:
        m, k = self.rows.shape[0], self.data.shape[1]
        return (k, m) if self.is_transposed else (m, k)

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def T(self) -> Gather:  # noqa: N802
        return Gather(self.data, self.rows, is_transposed=not self.is_transposed)

    def as_operand(self) -> Operand:
        if (dtype := numpy_dtype(self.rows.dtype)) not in (I32, I64):
            raise TypeError(f"the index of `gs.gather` must be int32 or int64, not {dtype}")
        if is_complex(self.dtype):
            raise TypeError("`gs.gather` takes real numbers. To gather complex ones, use a `gs.Layout`.")
        operand = gathered(self.data, self.rows)
        return operand._replace(transposed=True) if self.is_transposed else operand


def gather(x: Any, index: Any) -> Gather:
    """Return the matrix whose row i is `x[index[i]]`, for a product to read. Nothing is copied.

    `index` is a vector of int32 or int64 on the same device, and is read each time a product runs. Where it
    is out of range, which includes negative, the row is zeros.
    """
    for name, given, axes in (("x", x, 2), ("index", index, 1)):
        if isinstance(given, Formatted) or not hasattr(given, "shape"):
            raise TypeError(f"in `gs.gather`, {name} must be a plain array, not a {type(given).__name__}")
        if len(given.shape) != axes:
            raise ValueError(
                f"`gs.gather` takes x of shape [t, k] and an index of shape [m], and {name} has shape "
                f"{tuple(given.shape)}"
            )
    return Gather(x, index)
