"""The formats in which a step may take B. Its file names one as `FORMAT`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.api.codebook import Codebook
from gemmsmith.api.quantizing import quantize
from gemmsmith.backends.interface import Argument, Region
from gemmsmith.core.problem import Matrix
from gemmsmith.formats.block_sparse import BlockSparse
from gemmsmith.formats.blocks import Blocks
from gemmsmith.formats.coding import Coding
from gemmsmith.lang import F16, U32

_BLOCK = 32
DENSITY = 0.25  # of the sparse weights that the commands make


class WeightFormat(NamedTuple):
    description: str
    # It takes dense weights of shape [n, k], and returns them in this format and as that format's values.
    example: Callable[[Any], tuple[Any, Any]]
    # It takes such weights and a function that copies an array, and returns them with their values copied.
    copied: Callable[[Any, Callable[[Any], Any]], Any]
    arrays: Callable[[Matrix], dict[str, Argument] | None]  # of B, or None if B is not in this format


def _is_transposed(b: Matrix) -> bool:
    return b.is_transposed or b.rows == b.cols == 1


def _pruned(weights: Any) -> tuple[Any, Any]:
    mask = np.random.default_rng(0).random([-(-x // _BLOCK) for x in weights.shape]) < DENSITY
    mask[0, -1] = True
    sparse = BlockSparse.from_dense(weights, _BLOCK, mask)
    return sparse, sparse.to_dense()


def _sparse_copied(sparse: BlockSparse, copy: Callable[[Any], Any]) -> BlockSparse:
    return sparse.with_values(copy(sparse.values))


def _sparse_arrays(b: Matrix) -> dict[str, Argument] | None:
    if not (b.storage and isinstance(form := b.storage.format, Blocks)):
        return None
    arrays = zip(("values", "starts", "k_blocks", "places"), b.storage.arrays, strict=False)
    fits = form.block == (_BLOCK, _BLOCK) and _is_transposed(b)
    return {name: x.region for name, x in arrays} if fits else None


def _quantized(weights: Any) -> tuple[Any, Any]:
    coded = quantize(weights, bits=8, group=None)
    return coded, coded.dequantize()


def _codes_copied(coded: Codebook, copy: Callable[[Any], Any]) -> Codebook:
    return Codebook(copy(coded.codes), coded.table, coded.scales)


def _coded_arrays(b: Matrix) -> dict[str, Argument] | None:
    if not (b.storage and isinstance(form := b.storage.format, Coding) and _is_transposed(b)):
        return None
    codes, table, scales = b.storage.arrays
    is_contiguous = codes.strides[1] == table.strides[0] == 1 and scales.strides[0] <= 1
    is_aligned = (codes.alignment | codes.strides[0] | codes.cols) % 16 == 0
    if (form.bits, form.groups, table.dtype) != (8, 1, F16) or not (is_contiguous and is_aligned):
        return None
    words = Region(codes.slot, U32, (codes.rows, codes.cols // 4), (codes.strides[0] // 4, 1))
    return {"codes": words, "pitch": codes.strides[0], "table": table.region, "scales": scales.region}


SPARSE = WeightFormat("`gs.BlockSparse.from_dense(weights, 32).T`", _pruned, _sparse_copied, _sparse_arrays)
CODED = WeightFormat(
    "`gs.quantize(weights, bits=8, group=None).T`, with K a multiple of 16",
    _quantized,
    _codes_copied,
    _coded_arrays,
)
