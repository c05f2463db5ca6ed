"""Codebook: a matrix kept as small codes, a table of values and scales."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gemmsmith.api.products import matmul
from gemmsmith.api.transfers import array_of, library_for, placed, to_host, view_of
from gemmsmith.arrays import CPU, numpy_dtype
from gemmsmith.backends.device import Device
from gemmsmith.core.call import Formatted, Operand, Part
from gemmsmith.core.problem import VECTOR_BYTES, Problem
from gemmsmith.formats.coding import Coding
from gemmsmith.formats.layouts import MOST_ROWS
from gemmsmith.frontends.compiling import dynamo, under_dynamo
from gemmsmith.kernels import round_up
from gemmsmith.lang.types import BF16, F16, F32, F64, U8, Array, DType, convert
from gemmsmith.planner.launches import Launches, Overlap, Recipe
from gemmsmith.runtime.context import current

_new: Any = tuple.__new__  # builds a named tuple in half the time that its constructor takes


class Codebook(Formatted):
    """The matrix whose element (i, j) is `table[code] * scales[i, j // group]`.

    `codes` is a matrix of uint8, and row i's codes fill `codes[i]` from the lowest bits up. With
    `group=None`, each row has one scale. The arrays are used in place. `table` may also be a sequence, and
    `scales` a number.
    """

    ndim = 2
    attributes = "codes", "table", "scales", "is_transposed", "_coding"

    def __init__(
        self,
        codes: Any,
        table: Any,
        scales: Any = 1.0,
        *,
        shape: Sequence[int] | None = None,
        bits: int = 8,
        group: int | None = None,
    ) -> None:
        view = view_of(codes)
        if view.dtype != U8 or len(view.shape) != 2:
            raise TypeError(f"codes must be a matrix of uint8, not {view.dtype} of shape {view.shape}")
        if shape is None:
            shape = view.shape[0], view.shape[1] * 8 // coding_of((0, 0), bits, group).bits
        coding = coding_of(shape, bits, group)
        if view.shape != (wanted := (coding.shape[0], coding.row_bytes)):
            raise ValueError(
                f"{bits}-bit codes for the shape {coding.shape} have shape {wanted}, not {view.shape}"
            )
        dtype = _shared_dtype(table, scales)
        self.is_transposed, self._coding = False, coding
        self.codes, self.scales = codes, _scales(scales, coding, dtype, codes)
        if _is_on_same_device(table, codes) and view_of(table)[:3] == (dtype, (2**bits,), (1,)):
            self.table = table
            return
        entries = checked_table(table, bits, dtype)
        if len(entries) < 2**bits:
            most = coding.unpacked(to_host(codes)).max(initial=0)
            if most >= len(entries):
                raise ValueError(f"there is a code {most}, and the table has only {len(entries)} entries")
        self.table = placed(padded(entries, bits), codes)

    @classmethod
    def empty(
        cls,
        shape: Sequence[int],
        table: Any,
        scales: Any = 1.0,
        *,
        group: int | None = None,
        dtype: Any = None,
        like: Any = None,
    ) -> Self:
        """Return an 8-bit Codebook for `out=`, on the device of `like`, or else of the table or scales."""
        arrays = [x for x in (table, scales) if _is_array(x) and not isinstance(x, np.ndarray)]
        like = array_of(arrays[0] if like is None and arrays else like)
        coding = coding_of(shape, 8, group)
        dtype = _shared_dtype(table, scales) if dtype is None else float_dtype(dtype, "dtype")
        entries, codes = checked_table(table, 8, dtype), new_codes(coding, like)
        scales = _scales(scales, coding, dtype, codes)
        return cls(codes, placed(padded(entries, 8), like), scales, shape=shape, group=group)

    @property
    def shape(self) -> tuple[int, int]:
        rows, cols = self._coding.shape
        return (cols, rows) if self.is_transposed else (rows, cols)

    @property
    def dtype(self) -> Any:
        return self.table.dtype

    @property
    def bits(self) -> int:
        return self._coding.bits

    @property
    def group(self) -> int:
        return self._coding.group

    @property
    def nbytes(self) -> int:
        """The size of its codes, table and scales, without any padding."""
        views = map(view_of, (self.codes, self.table, self.scales))
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in views)

    @property
    def T(self) -> Self:  # noqa: N802
        """The transpose, which shares this matrix's arrays."""
        return self.replaced(is_transposed=not self.is_transposed)

    def __repr__(self) -> str:
        dtype = numpy_dtype(self.dtype)
        return f"Codebook(shape={self.shape}, bits={self.bits}, group={self.group}, dtype={dtype})"

    def as_operand(self) -> Operand:
        encoding = _new(Part, (self._coding, (self.table, self.scales), ()))
        fields = self.codes, self.is_transposed, None, encoding, None
        return _new(Operand, fields)  # type: ignore[no-any-return]

    def dequantize(self, dtype: Any = None) -> Any:
        """Return the dense matrix, as a product with operands of `dtype` sees it."""
        if under_dynamo():
            return dynamo().call_eagerly(Codebook.dequantize, self, dtype)
        if self.is_transposed:
            return self.T.dequantize(dtype).T
        dtype = float_dtype(self.dtype if dtype is None else dtype, "dtype")
        if view_of(self.codes).device == CPU and current.get().simulator is None:
            arrays = [to_host(x) for x in (self.codes, self.table, self.scales)]
            return placed(self._coding.read(arrays, dtype), self.codes)
        return decoded_copy(self, dtype, dtype)

    def to(self, like: Any) -> Self:
        """Return a copy with the library and the device of `like`, which is an array or a Codebook."""
        like, coding, other = array_of(like), self._coding, copy.copy(self)
        rows = np.zeros((coding.shape[0], round_up(coding.row_bytes, VECTOR_BYTES)), U8)
        rows[:, : coding.row_bytes] = to_host(self.codes)
        other.codes = _without_padding(placed(rows, like), coding)
        other.table, other.scales = (placed(to_host(x), like) for x in (self.table, self.scales))
        return other


@dataclass(frozen=True)
class _Decoding(Recipe):
    def launches(
        self, problem: Problem, device: Device, overlap: Overlap, gpu: str | None = None
    ) -> Launches:
        launches = Launches(problem)
        if 0 not in problem.a.shape:
            launches.copy(problem.a, problem.result.out, "decode a")
        return launches


def decoded_copy(x: Any, computed: DType, dtype: DType) -> Any:
    """Return a quantized matrix as a product in the type `computed` sees it, rounded to `dtype`."""
    codes, cols = array_of(x), x.shape[-1]
    library = library_for(codes)
    unread = library.view(library.allocator((1,), computed, view_of(codes).device)()[0], (cols, cols), (0, 0))
    return matmul(x, unread, out_dtype=dtype, params=_Decoding())  # type: ignore[arg-type]


def coding_of(shape: Sequence[int], bits: int, group: int | None) -> Coding:
    sizes = tuple(map(operator.index, shape))
    if len(sizes) != 2 or not all(0 <= size <= MOST_ROWS for size in sizes):
        raise ValueError(f"a Codebook's shape is two sizes from 0 to {MOST_ROWS:,}, not {tuple(shape)}")
    if not isinstance(bits, int | np.integer) or bits not in (2, 4, 8):
        raise ValueError(f"bits must be 8, 4 or 2, not {bits!r}")
    whole_row = max(sizes[1], 1)
    group = whole_row if group is None else operator.index(group)
    if not 0 < group <= MOST_ROWS or (group % 16 and group < whole_row):
        raise ValueError(f"group must be a multiple of 16, or None for a scale for each row, not {group}")
    return Coding((sizes[0], sizes[1]), int(bits), whole_row if group % 16 else group)


def float_dtype(dtype: Any, name: str) -> DType:
    if (known := numpy_dtype(dtype)) not in (F16, BF16, F32):
        raise TypeError(f"{name} must be float16, bfloat16 or float32, not {known}")
    return known


def checked_table(table: Any, bits: int, dtype: DType) -> Array:
    given = to_host(table) if _is_array(table) else np.asarray(table)
    if numpy_dtype(given.dtype).kind == "c" or given.ndim != 1 or not 1 <= len(given) <= 2**bits:
        raise ValueError(
            f"a table for {bits} bits is a vector of 1 to {2**bits} real numbers, "
            f"not {given.dtype} of shape {given.shape}"
        )
    with np.errstate(all="ignore"):
        entries = convert(given.astype(F64), dtype)
    if not np.isfinite(entries.astype(F32)).all():
        raise ValueError(f"a table's entries must be finite in {dtype}")
    return entries


def padded(entries: Array, bits: int) -> Array:
    return entries[np.minimum(np.arange(2**bits), len(entries) - 1)]


def new_codes(coding: Coding, like: Any) -> Any:
    shape = coding.shape[0], round_up(coding.row_bytes, VECTOR_BYTES)
    return _without_padding(library_for(like).allocator(shape, U8, view_of(like).device)()[0], coding)


def _without_padding(rows: Any, coding: Coding) -> Any:
    return library_for(rows).view(rows, (coding.shape[0], coding.row_bytes), (rows.shape[1], 1))


def _shared_dtype(table: Any, scales: Any) -> DType:
    """Return the float type of the table and the scales. Values of any other type are rounded to it."""
    found = {numpy_dtype(x.dtype) for x in (table, scales) if _is_array(x)} & {F16, BF16, F32}
    if len(found) > 1:
        raise TypeError(f"the table is {table.dtype} and the scales are {scales.dtype}. Give them one dtype.")
    return found.pop() if found else F32


def _scales(scales: Any, coding: Coding, dtype: DType, codes: Any) -> Any:
    """Return the scales as a [rows, groups] array. One number, or one for each row, is broadcast."""
    if not _is_on_same_device(scales, codes) or numpy_dtype(scales.dtype) != dtype:
        given = to_host(scales) if _is_array(scales) else np.asarray(_number(scales))
        if given.dtype.kind in "cOSU":
            raise TypeError(f"scales must be real numbers, not {scales!r:.60}")
        with np.errstate(all="ignore"):
            rounded = convert(given.astype(F64), dtype)
        if (np.isinf(rounded.astype(F32)) & np.isfinite(given.astype(F64))).any():
            raise ValueError(f"a scale is too large for {dtype}. Give the table a wider type.")
        scales = placed(rounded.reshape(given.shape or (1,)), codes)
    view, wanted = view_of(scales), (coding.shape[0], coding.groups)
    if view.shape == wanted:
        return scales
    shape, strides = (*view.shape, 1)[:2], (*view.strides, 0)[:2]
    if len(view.shape) > 2 or any(size not in (1, full) for size, full in zip(shape, wanted, strict=True)):
        raise ValueError(f"with groups of {coding.group}, the scales have shape {wanted}, not {view.shape}")
    steps = tuple(step * (size > 1) for size, step in zip(shape, strides, strict=True))
    return library_for(scales).view(scales, wanted, steps)


def _number(x: Any) -> Any:
    """Convert a scalar array to a Python number, since it may be on a GPU or of a type that NumPy lacks."""
    return x.item() if hasattr(x, "item") else x


def _is_array(x: Any) -> bool:
    return bool(getattr(x, "shape", ()))


def _is_on_same_device(x: Any, other: Any) -> bool:
    return (
        _is_array(x) and library_for(x) is library_for(other) and view_of(x).device == view_of(other).device
    )
