"""A BlockSparse as a module."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from gemmsmith.formats.block_rows import grid_of
from gemmsmith.formats.block_sparse import BlockSparse
from gemmsmith.torch.weights.base import Parts, Weight, copy_of, is_exporting, rows_and_columns


class SparseWeight(Weight):
    """`values` is a Parameter. The kernels read checked copies of `indices` and `indptr`."""

    names, float_name = ("values", "indices", "indptr", "form"), "values"
    is_trainable = True
    takes_tf32 = False  # the sparse kernels have no such mode
    _checked_versions: list[int] | None = None
    _checked_pattern: tuple[Any, Any]  # a compiled call can count no writes, so it compares

    def get(self) -> Any:
        is_changed = not torch.compiler.is_compiling() and self._versions() != self._checked_versions
        if is_changed and not (self.indices.is_cuda and torch.cuda.is_current_stream_capturing()):
            self._rebuild()
        matrix = super().get()
        if torch.compiler.is_compiling() and not is_exporting():
            indices, indptr = self._checked_pattern
            is_same = (self.indices == indices).all() & (self.indptr == indptr).all()
            torch._assert_async(
                is_same, "a SparseLinear's pattern was written in place. Use load_state_dict."
            )
        return matrix

    def format_name(self) -> str:
        return "block-sparse"

    def _versions(self) -> list[int]:
        """Return the pattern's version counters.

        They reveal in-place writes, such as DistributedDataParallel's, which the checked copies would miss.
        """
        pattern = self._buffers["indices"], self._buffers["indptr"]
        return [0 if x.is_inference() else x._version for x in pattern]

    def _rebuild(self) -> None:
        super()._rebuild()
        self._checked_versions = self._versions()

    @staticmethod
    def _parts_of(matrix: BlockSparse) -> Parts:
        if not isinstance(matrix.dtype, torch.dtype):
            matrix = matrix.to(torch.empty(0))
        elif matrix.is_transposed:
            matrix = matrix.to(matrix)
        values = nn.Parameter(copy_of(matrix.values))
        form = torch.tensor(matrix.shape, device=values.device)
        return {"values": values, "indices": matrix.indices, "indptr": matrix.indptr, "form": form}

    def _copy_of(self, parts: Parts) -> BlockSparse:
        if self._settings(parts):
            raise ValueError("form must hold only the rows and the columns")
        return BlockSparse(parts["values"].detach(), parts["indices"], parts["indptr"], self.shape)

    def _over(self, parts: Parts) -> BlockSparse:
        values, indices, indptr, _ = parts.values()

        def fits(matrix: BlockSparse) -> bool:
            pairs = (matrix.indices, indices), (matrix.indptr, indptr)
            return matrix.block == values.shape[1:] and all(
                x.device == y.device and torch.equal(x, y) for x, y in pairs
            )

        pattern: BlockSparse = self._matrix  # kept if it can be, since a CUDA graph may hold its addresses
        if pattern is None or not fits(pattern):
            pattern = self._copy_of(parts)
            if not fits(pattern):
                raise ValueError("the blocks must be on one device, in order, and without repeats")
            self._checked_pattern = indices.clone(), indptr.clone()
        return pattern.with_values(values)

    def _exported(self, parts: Parts) -> Any:
        return self._matrix.replaced(_values=parts["values"]) if len(parts["values"]) else self._matrix

    def _checked(self, parts: Parts) -> Parts:
        return {name: x.detach() for name, x in self._parts_of(self._copy_of(parts)).items()}

    def dense(self) -> Any:
        if self.values.is_meta:
            return self.values.new_empty(self.shape)
        if self._matrix is None:
            self.get()  # which says what is wrong with the parts
        (rows, columns), (height, width) = self._grid(), self.values.shape[1:]
        grid = self.values.new_zeros(rows, columns, height, width).index_put(self._positions(), self.values)
        padded = grid.transpose(1, 2).reshape(rows * height, columns * width)
        return padded[: self.shape[0], : self.shape[1]].contiguous()

    def blocks_of(self, dense: Any) -> Any:
        """Return the blocks of a dense matrix that this pattern keeps."""
        (rows, columns), (height, width) = self._grid(), self.values.shape[1:]
        padded = nn.functional.pad(dense, (0, -self.shape[1] % width, 0, -self.shape[0] % height))
        return padded.reshape(rows, height, columns, width).transpose(1, 2)[self._positions()]

    def _store(self, dense: Any) -> None:
        blocks = self.blocks_of(dense)
        if outside := int(dense.count_nonzero() - blocks.count_nonzero()):
            raise ValueError(
                f"the new weight has {outside:,} nonzero elements outside the sparse layer's blocks. "
                "Mask the update, or apply it to the dense model and convert that."
            )
        self.values.copy_(blocks)

    def _grid(self) -> tuple[int, int]:
        return grid_of(rows_and_columns(self.shape), tuple(self.values.shape[1:]))

    def _positions(self) -> tuple[Any, Any]:
        """Return each block's row and column in the grid."""
        return torch.repeat_interleave(self.indptr.diff(), output_size=len(self.indices)), self.indices
