"""The storage of a Codebook, and its encoding and decoding in NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from gemmsmith.core.formats import Format, Range, Role, Storage
from gemmsmith.core.view import View
from gemmsmith.lang.types import F32, U8, Array, DType


@dataclass(frozen=True)
class Coding(Format):
    """The encoding of a Codebook, whose arrays are the codes, the table and the scales.

    Element (i, j) is `table[code] * scales[i, j // group]`. Both factors are rounded to the operands' type,
    and so is their product. Row i's codes are packed into the bytes `codes[i]`, from the lowest bits up. The
    table has `2 ** bits` entries.
    """

    name: ClassVar[str] = "Codebook"
    takes_others_dtype: ClassVar[bool] = True

    shape: tuple[int, int]
    bits: int  # 2, 4 or 8
    group: int  # the elements that share a scale: a multiple of 16, or a whole row

    @property
    def row_bytes(self) -> int:
        return -(-self.shape[1] * self.bits // 8)

    @property
    def groups(self) -> int:
        """The number of groups in a row."""
        return -(-self.shape[1] // self.group)

    def matrix_shape(self, data_shape: tuple[int, ...], arrays: Sequence[Any]) -> tuple[int, ...]:
        return self.shape

    def matrix_dtype(self, data: Any, arrays: Sequence[Any]) -> Any:
        return arrays[0].dtype

    def rows(self, start: int, stop: int) -> tuple[Format, list[Range | None]]:
        return replace(self, shape=(stop - start, self.shape[1])), [
            (-2, start, stop),
            None,
            (-2, start, stop),
        ]

    def check_role(self, role: Role) -> None:
        if role == "array":
            raise TypeError("a Codebook can be an operand or `out`. Elsewhere, pass `x.dequantize()`.")
        if role == "out" and self.bits != 8:
            raise TypeError(
                f"out can be a Codebook of 8 bits, not {self.bits}. Use `gs.quantize` on the result."
            )

    def storage(self, data: View, arrays: Sequence[View], role: Role, transposed: bool) -> Storage:
        return Storage(self, (data, *arrays), transposed)

    def unpacked(self, codes: Array) -> Array:
        """Return the codes with one byte for each element."""
        each = codes[..., None] >> np.arange(0, 8, self.bits, dtype=U8) & 2**self.bits - 1
        found: Array = each.reshape(len(codes), self.row_bytes * 8 // self.bits)[:, : self.shape[1]]
        return found

    def packed(self, each: Array) -> Array:
        codes = np.zeros((len(each), self.row_bytes), U8)
        for i in range(8 // self.bits):
            some = each[:, i :: 8 // self.bits]
            codes[:, : some.shape[1]] |= some << i * self.bits
        return codes

    def spread(self, scales: Array) -> Array:
        """Repeat each group's scale for all of its elements."""
        return scales[:, np.arange(self.shape[1]) // self.group]

    def read(self, arrays: Sequence[Array], dtype: DType) -> Array:
        codes, table, scales = arrays
        with np.errstate(all="ignore"):
            table, scales = (x.astype(F32).astype(dtype).astype(F32) for x in (table, scales))
            dense: Array = (table[self.unpacked(codes)] * self.spread(scales)).astype(dtype)
        return dense

    def write(self, arrays: Sequence[Array], values: Array) -> None:
        codes, table, scales = arrays
        order = sorted_codes(table)
        places = nearest(values.astype(F32), table[order], self.spread(scales.astype(F32)))
        codes[...] = self.packed(order[places])


def sorted_codes(table: Array) -> Array:
    """Return the codes in a stable order of increasing value, as `kernels.copies.table_sort` does.

    This leaves out entries that aren't finite, and the repeats of the last entry that pad a short table. The
    code of the largest entry fills their places at the end.
    """
    entries, codes = table.astype(F32), np.arange(len(table))
    last = np.where(entries != entries[-1], codes + 1, 0).max()
    usable = codes[(codes <= last) & np.isfinite(entries)]
    order = usable[np.argsort(entries[usable], kind="stable")] if len(usable) else codes[:1]
    found: Array = order[np.minimum(codes, len(order) - 1)].astype(U8)
    return found


def nearest(values: Array, table: Array, scales: Array) -> Array:
    """Return the nearest codes to `values` in a sorted table. It matches `kernels.codebook.nearest`."""
    entries, sizes = table.astype(F32), abs(scales)

    def decoded(codes: Array) -> Array:
        found: Array = (entries[codes] * sizes).astype(table.dtype).astype(F32)
        return found

    with np.errstate(all="ignore"):
        x = np.where(np.isnan(values), F32.type(0), np.where(scales < 0, -values, values))
        x, above = np.fmin(x, decoded(np.array(-1))), np.zeros(values.shape, U8)
        for bit in reversed(range(len(table).bit_length() - 1)):
            above += (decoded(above + (2**bit - 1)) < x).astype(U8) << bit
        below = np.maximum(above, 1) - 1
        return np.where(x - decoded(below) < decoded(above) - x, below, above)
