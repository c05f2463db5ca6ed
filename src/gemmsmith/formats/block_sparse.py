"""`BlockSparse`, a matrix that stores only some of its blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gemmsmith.arrays import CPU, Library, decoded, library_of, numpy_dtype
from gemmsmith.core.call import Formatted, Operand, Part, leaves
from gemmsmith.formats.block_rows import (
    SIDES,
    USUAL_BLOCK,
    BlockRows,
    Pair,
    check_dtype,
    checked_block,
    checked_shape,
    grid_of,
    starts_of,
)
from gemmsmith.formats.blocks import BlockPattern, Blocks
from gemmsmith.lang.types import F32, F64, I32, Array, convert

Location = tuple[Library, int]  # an array library and a device index

_FREE_LINES, _LINES_PER_BLOCK = 2**14, 64  # these limit the size of an index that is built with the matrix


def _location_of(x: Any) -> Location:
    if isinstance(x, Formatted):
        return x._location if isinstance(x, BlockSparse) else _location_of(next(leaves(x)))
    library = library_of(type(x))
    return library, library.describe(x.detach() if hasattr(x, "detach") else x)[3]


def _on_host(x: Any) -> Array:
    return np.asarray(x) if isinstance(x, list | tuple | range) else library_of(type(x)).to_host(x)


def _block_for(given: Any, own: Sequence[int]) -> Pair:
    return checked_block(given if given is not None else own if set(own) <= set(SIDES) else USUAL_BLOCK)


def _never_empty(x: Array) -> Array:
    return x if len(x) else np.zeros((1, *x.shape[1:]), x.dtype)


@dataclass(frozen=True, eq=False)
class _Coordinates:
    """The block row and the block column of each block, on the host."""

    rows: Array
    cols: Array


class BlockSparse(Formatted):
    """A block-sparse matrix, as in SciPy's BSR format. It can be either operand of a product.

    Block row i has the blocks `values[indptr[i]:indptr[i + 1]]`, in the block columns that `indices` gives.
    Blocks may come in any order, and duplicates are added. The matrix is a copy, in `values`' library and on
    its device.
    """

    attributes = "is_transposed", "_location", "_coordinates", "_values", "_indices", "_form"

    def __init__(self, values: Any, indices: Any, indptr: Any, shape: Sequence[int]) -> None:
        location = _location_of(values)
        values, indices, indptr = map(_on_host, (values, indices, indptr))
        self._store(BlockRows.of_compressed(values, indices, indptr, checked_shape(shape)), location)

    def _store(self, matrix: BlockRows, location: Location) -> None:
        check_dtype(matrix.values.dtype)
        block, (library, device) = checked_block(matrix.block), location
        values, rows, cols, shape = matrix.sorted_copy()
        self.is_transposed, self._location, self._coordinates = False, location, _Coordinates(rows, cols)
        self._values = library.from_host(_never_empty(values), device)
        self._form = Blocks(shape, block, len(values), longest=0)
        # An index has an entry for each block row or column, even an empty one. If those far outnumber the
        # blocks, the index is built only for a product, whose dense operand or result is larger still.
        most_lines = _FREE_LINES + _LINES_PER_BLOCK * len(values)
        self._indices = [self._index(axis) if matrix.grid[axis] <= most_lines else None for axis in (0, 1)]

    def _index(self, axis: int) -> tuple[Blocks, tuple[Any, ...]]:
        """List the blocks by rows (axis 0) or by columns, in the arrays that `Blocks` describes."""
        coordinates = self._coordinates.rows, self._coordinates.cols
        lines, k_blocks = coordinates[axis], coordinates[1 - axis]
        starts = starts_of(lines, grid_of(self._form.shape, self._form.block)[axis])
        places, lengths = np.argsort(lines, kind="stable"), np.diff(starts)
        lists = starts, k_blocks[places], places, np.argsort(-lengths, kind="stable")
        arrays = (self._from_host(_never_empty(x.astype(I32))) for x in lists)
        return replace(self._form, longest=int(lengths.max(initial=0))), tuple(arrays)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Look up the library and the device again, since unpickling copies one and may change the other."""
        vars(self).update(state, _location=_location_of(state["_values"]))

    @classmethod
    def _of(cls, matrix: BlockRows, location: Location) -> Self:
        new = cls.__new__(cls)
        new._store(matrix, location)
        return new

    @classmethod
    def from_dense(cls, a: Any, block: int | Sequence[int] = USUAL_BLOCK, mask: Any = None) -> Self:
        """Keep the blocks that have a nonzero element, or those where the boolean `mask` is true."""
        a = decoded(a)
        location, dense, chosen = _location_of(a), _on_host(a), None if mask is None else _on_host(mask)
        check_dtype(dense.dtype)
        if chosen is not None and chosen.dtype.kind != "b":
            raise TypeError(f"a mask must be boolean, not {chosen.dtype}. Pass `mask != 0`.")
        return cls._of(BlockRows.of_dense(dense, checked_block(block), chosen), location)

    @classmethod
    def from_mask(cls, a: Any, mask: Any, block: int | Sequence[int] | None = None) -> Self:
        """Keep the blocks where `mask` is true. The default `block` is the smallest that fits the mask."""
        if block is None:
            shape, grid = checked_shape(getattr(a, "shape", None)), _on_host(mask).shape
            fitting = [(x, y) for x in SIDES for y in SIDES if grid_of(shape, (x, y)) == grid]
            if not fitting:
                raise ValueError(f"no size of block gives a matrix of shape {shape} a mask of shape {grid}")
            block = fitting[0]
        return cls.from_dense(a, block, mask)

    @classmethod
    def from_scipy(
        cls, m: Any, block: int | Sequence[int] | None = None, like: Any = None, *, dtype: Any = None
    ) -> Self:
        """Convert a SciPy sparse matrix of any format, and round it to `dtype` if that is given.

        The result is in NumPy, or in the library and on the device of the array `like`.
        """
        if not hasattr(m, "tocoo"):
            raise TypeError(f"from_scipy takes one of SciPy's sparse matrices, not {type(m).__name__}")
        location = (library_of(np.ndarray), CPU) if like is None else _location_of(like)
        if m.dtype.kind == "c" or (dtype is None and m.dtype not in (F32, F64)):
            remedy = "" if m.dtype.kind == "c" else ' Pass `dtype="float32"` to convert it.'
            raise TypeError(f"a BlockSparse holds real floats of 16 bits or more, not {m.dtype}.{remedy}")
        shape, dtype = checked_shape(m.shape), numpy_dtype(m.dtype if dtype is None else dtype)
        check_dtype(dtype)
        if m.format in ("bsr", "csr"):  # checked here, since SciPy's conversions trust the indices
            values = m.data if m.format == "bsr" else m.data[:, None, None]
            matrix = BlockRows.of_compressed(values, m.indices, m.indptr, shape)
            matrix = matrix.in_blocks_of(_block_for(block, matrix.block))
        else:
            if m.format == "csc":
                m.copy().check_format(full_check=True)
            m = m.tocoo()
            matrix = BlockRows.of_elements(m.data, m.row, m.col, shape, _block_for(block, USUAL_BLOCK))
        return cls._of(matrix._replace(values=convert(matrix.values, dtype)), location)

    @classmethod
    def from_torch(cls, tensor: Any, block: int | Sequence[int] | None = None) -> Self:
        """Convert a BSR tensor. The result is on the same device."""
        if str(getattr(tensor, "layout", None)) != "torch.sparse_bsr" or tensor.ndim != 2:
            raise TypeError(
                "from_torch takes one matrix in the BSR layout, as `x.to_sparse_bsr(block)` gives"
            )
        tensor = tensor.detach()
        values, indices, indptr = map(
            _on_host, (tensor.values(), tensor.col_indices(), tensor.crow_indices())
        )
        check_dtype(values.dtype)
        matrix = BlockRows.of_compressed(values, indices, indptr, checked_shape(tensor.shape))
        return cls._of(matrix.in_blocks_of(_block_for(block, matrix.block)), _location_of(tensor.values()))

    def _block_rows(self) -> BlockRows:
        values = _on_host(self._values)[: self._form.count]
        matrix = BlockRows(values, self._coordinates.rows, self._coordinates.cols, self._form.shape)
        return matrix.transposed() if self.is_transposed else matrix

    def _from_host(self, x: Array) -> Any:
        return self._location[0].from_host(x, self._location[1])

    def to(self, like: Any) -> Self:
        """Return a copy in the library of the array `like`, and on its device."""
        return self._of(self._block_rows(), _location_of(like))

    def with_values(self, values: Any) -> Self:
        """Return the same pattern with new `values`, which aren't copied and must be zero past the edges."""
        wanted = self._form.count, *self._form.block
        if self.is_transposed or tuple(values.shape) != wanted or _location_of(values) != self._location:
            raise ValueError(
                f"with_values takes values of shape {wanted} beside a matrix that isn't transposed"
            )
        check_dtype(dtype := numpy_dtype(values.dtype))
        if not (values.is_contiguous() if hasattr(values, "is_contiguous") else values.flags.c_contiguous):
            raise ValueError("with_values takes contiguous values")
        return self.replaced(
            _values=values if wanted[0] else self._from_host(np.zeros((1, *wanted[1:]), dtype))
        )

    def to_dense(self) -> Any:
        return self._from_host(self._block_rows().dense())

    def to_scipy(self) -> Any:
        """Return a `bsr_array` of at least float32. Its blocks are smaller if ours don't divide the shape."""
        from scipy.sparse import bsr_array

        matrix = self._block_rows().dividing_shape()
        values = matrix.values.astype(F64 if matrix.values.dtype == F64 else F32)
        return bsr_array((values, matrix.cols, matrix.indptr), matrix.shape)

    def to_torch(self) -> Any:
        """Return a BSR tensor on the same device. Its blocks are smaller if ours don't divide the shape."""
        import torch

        matrix, library = self._block_rows().dividing_shape(), library_of(torch.Tensor)
        parts = matrix.indptr.astype(np.int64), matrix.cols, matrix.values
        indptr, indices, values = (library.from_host(x, self._location[1]) for x in parts)
        return torch.sparse_bsr_tensor(indptr, indices, values, matrix.shape, check_invariants=False)

    @property
    def values(self) -> Any:
        """The blocks, as [blocks, rows, columns].

        This is the matrix's own memory. For a transpose, it is a read-only copy.
        """
        if not self._form.count:
            return self._from_host(self._block_rows().values)
        if not self.is_transposed:
            return self._values
        # A transpose lists its blocks in another order, which no view of the memory has.
        library = self._location[0]
        if (values := library.read_only(self._from_host(self._block_rows().values))) is None:
            raise TypeError(
                f"a transpose's values are a copy, and {library.name} can't refuse a write to one. Change "
                "the values of the matrix that was transposed, or read those of the copy `w.T.to(w)`."
            )
        return values

    @property
    def indices(self) -> Any:
        """The block column of each block, as a copy."""
        by_columns = np.argsort(self._coordinates.cols, kind="stable")
        return self._from_host(
            (self._coordinates.rows[by_columns] if self.is_transposed else self._coordinates.cols).astype(I32)
        )

    @property
    def indptr(self) -> Any:
        """The start of each block row in `indices`, as a copy."""
        lines = grid_of(self.shape, self.block)[0]
        return self._from_host(
            starts_of(self._coordinates.cols if self.is_transposed else self._coordinates.rows, lines)
        )

    @property
    def shape(self) -> Pair:
        return self._form.shape[::-1] if self.is_transposed else self._form.shape

    @property
    def block(self) -> Pair:
        return self._form.block[::-1] if self.is_transposed else self._form.block

    @property
    def dtype(self) -> Any:
        return self._values.dtype

    @property
    def density(self) -> float:
        """The fraction of the blocks that are present."""
        lines, across = grid_of(self.shape, self.block)
        return self._form.count / max(lines * across, 1)

    @property
    def T(self) -> Self:  # noqa: N802
        return self.replaced(is_transposed=not self.is_transposed)

    def as_operand(self) -> Operand:
        self._indices[:] = indices = [index or self._index(axis) for axis, index in enumerate(self._indices)]
        (by_rows, of_rows), (by_columns, of_columns) = indices
        pattern = Part(BlockPattern(by_rows, by_columns), (*of_rows, *of_columns))
        return Operand(self._values, self.is_transposed, structure=pattern)

    def __repr__(self) -> str:
        return f"BlockSparse({self.shape}, {self.dtype}, {self._form.count:,} blocks of {self.block})"
