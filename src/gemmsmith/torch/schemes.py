"""What `convert` was asked to make of each weight, with its arguments checked."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gemmsmith.api.codebook import coding_of
from gemmsmith.api.quantizing import quantize
from gemmsmith.arrays import numpy_dtype
from gemmsmith.formats.block_rows import checked_block
from gemmsmith.formats.block_sparse import BlockSparse
from gemmsmith.lang.types import F32, DType
from gemmsmith.torch.weights import CodedWeight, PackedWeight, SparseWeight, Weight


class Scheme(ABC):
    needs_finite: ClassVar[bool] = True

    def why_not(self, shape: Sequence[int]) -> str | None:
        """Return why a weight of this shape must stay dense, or None if it needn't."""
        return None

    @abstractmethod
    def store(self, dense: Any) -> Weight:
        """Return a module that holds a matrix or a stack. On the meta device it has only the shapes."""


@dataclass(frozen=True)
class _Codebooks(Scheme):
    bits: int
    group: int | None
    table: Any

    def store(self, dense: Any) -> Weight:
        if dense.is_meta:
            return CodedWeight.blank(dense, CodedWeight.shapes_for(dense.shape, self.bits, self.group))
        codebook = quantize(dense.flatten(0, -2), self.bits, group=self.group, table=self.table)
        return CodedWeight.of(codebook, tuple(dense.shape))


@dataclass(frozen=True)
class _Formats(Scheme):
    keywords: dict[str, Any]  # of `quantize`

    def store(self, dense: Any) -> Weight:
        if dense.is_meta:
            sample = self.sample(dense.shape[-2:], numpy_dtype(dense.dtype))
            return PackedWeight.blank(dense, PackedWeight.shapes_for(dense.shape, sample))
        return PackedWeight.of(quantize(dense, **self.keywords))

    def sample(self, shape: Sequence[int], dtype: DType) -> Any:
        """Return an empty stack of matrices in this format."""
        return quantize(np.empty((0, *shape), dtype), **self.keywords)


@dataclass(frozen=True)
class _Blocks(Scheme):
    sides: tuple[int, int]
    needs_finite: ClassVar[bool] = False

    def why_not(self, shape: Sequence[int]) -> str | None:
        return "experts can't be block-sparse" if len(shape) > 2 else None

    def store(self, dense: Any) -> Weight:
        if dense.is_meta:
            return SparseWeight.blank(dense)
        return SparseWeight.of(BlockSparse.from_dense(dense, self.sides))


def scheme_for(bits: int | None, block: Any, **keywords: Any) -> Scheme | None:
    """Return the scheme that `convert`'s arguments ask for, or None for dense layers."""
    given = {key: x for key, x in keywords.items() if x is not (... if key == "group" else None)}
    if (bits is not None or "format" in given) and block is not None:
        raise ValueError("a layer is quantized or sparse, not both. Convert twice, with `only`.")
    if "format" in given:
        scheme = _Formats(given if bits is None else given | {"bits": bits})
        scheme.sample((1, 2**20), F32)  # which refuses wrong settings
        return scheme
    if "activations" in given:
        raise ValueError('activations needs `format="fp8"`')
    if bits is None and "table" in given:
        raise ValueError("a table needs `bits`")
    if bits is not None:
        coding_of((0, 2**20), bits, group := given.get("group", 128))
        return _Codebooks(bits, group, given.get("table"))
    return None if block is None else _Blocks(checked_block(block))
