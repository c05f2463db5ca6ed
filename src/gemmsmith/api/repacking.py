"""Put a QuantizedWeight's arrays in the order that the kernels read, on the device that holds them.

This uses only the operators and the indexing that NumPy, PyTorch and CuPy share.
"""

from __future__ import annotations

import math
from typing import Any

from gemmsmith.api.transfers import library_for, placed, view_of
from gemmsmith.formats.quantization import Quantization, word_tables
from gemmsmith.lang.types import I32, U8, DType

_BAND_BYTES = 2**24  # Codes are repacked this many bytes at a time, to bound the temporary memory.


def new_array(shape: tuple[int, ...], dtype: DType, like: Any) -> Any:
    return library_for(like).allocator(shape, dtype, view_of(like).device)()[0]


def viewed_as(x: Any, dtype: DType) -> Any:
    """Return the same memory as another type of the same size."""
    view = view_of(x)
    return library_for(x).view(x, view.shape, view.strides, dtype=dtype)


def copy_of(x: Any, dtype: DType | None = None) -> Any:
    """Return a row-major copy."""
    copy = new_array(tuple(x.shape), view_of(x).dtype if dtype is None else dtype, x)
    copy[...] = x
    return copy


def two_to_a_byte(codes: Any) -> Any:
    """Pack 4-bit codes along the last axis, with the first of each two in the low bits."""
    packed, high = copy_of(codes[..., ::2]), codes[..., 1::2]
    packed[..., : high.shape[-1]] |= high << 4
    return packed


def one_to_a_byte(packed: Any, count: int) -> Any:
    codes = new_array((*packed.shape[:-1], count), U8, packed)
    codes[..., ::2], codes[..., 1::2] = packed & 15, packed[..., : count // 2] >> 4
    return codes


def repacked_codes(form: Quantization, codes: Any, order: Any, *, is_packed: bool) -> Any:
    """Return the stored codes. With an order, matrix i stores its column `order[i, j]` in column j."""
    stored, (n, k) = new_array(form.array_shapes["codes"], U8, codes), form.shape[-2:]
    if 0 in form.shape:
        return stored
    tables = placed(word_tables(form.format, packs=True), codes) if form.bits == 4 else None
    height = max(1, _BAND_BYTES // form.row_bytes)
    matrices = zip(codes, stored, strict=True) if codes.ndim == 3 else [(codes, stored)]
    for i, (source, target) in enumerate(matrices):
        for top in range(0, n, height):
            band, rows = source[top : top + height], target[top : top + height]
            if order is not None:
                band = (one_to_a_byte(band, k) if is_packed else band)[:, order[i]]
            if form.bits == 4 and (order is not None or not is_packed):
                band = two_to_a_byte(band)
            rows[:, : band.shape[1]], rows[:, band.shape[1] :] = band, 0
            if tables is not None:
                chunks = rows.reshape(-1, 4, 4)
                chunks[...] = _with_bits_moved(chunks.swapaxes(1, 2), tables)
            elif form.is_interleaved:
                rows[...] = _with_pairs_transposed(rows, 2)
    return stored


def natural_codes(form: Quantization, stored: Any) -> Any:
    """Return one code in each byte, in the order of the stored columns."""
    if form.bits == 8:
        return (_with_pairs_transposed(stored, 4) if form.is_interleaved else stored)[..., : form.shape[-1]]
    tables = placed(word_tables(form.format, packs=False), stored)
    chunks = _with_bits_moved(stored.reshape(math.prod(stored.shape) // 16, 4, 4), tables).swapaxes(1, 2)
    return one_to_a_byte(chunks.reshape(stored.shape), 2 * form.row_bytes)[..., : form.shape[-1]]


def _with_pairs_transposed(codes: Any, rows: int) -> Any:
    """Take each chunk's eight pairs of bytes as a matrix with that many rows, and transpose it."""
    pairs = codes.reshape(math.prod(codes.shape) // 16, rows, 8 // rows, 2)
    return copy_of(pairs.swapaxes(1, 2)).reshape(codes.shape)


def _with_bits_moved(chunks: Any, tables: Any) -> Any:
    """Permute each word's bits by `word_tables`. `chunks` and the result are uint8 of [chunks, words, 4]."""
    words = copy_of(tables[0][copy_of(chunks[..., 0], I32)])
    for byte in range(1, 4):
        words |= tables[byte][copy_of(chunks[..., byte], I32)]
    return library_for(words).view(words, tuple(chunks.shape), (16, 4, 1), dtype=U8)
