"""The storage of a QuantizedWeight, and its decoding in NumPy."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import NormalDist
from typing import Any, ClassVar, TypeVar

import numpy as np

from gemmsmith.arrays import numpy_dtype
from gemmsmith.core.formats import Format, Range, Role, Storage
from gemmsmith.core.view import View
from gemmsmith.lang.types import E4M3, F16, F32, I32, U8, U32, Array, DType

_Array = TypeVar("_Array")

BITS = {"int4": 4, "int8": 8, "fp8": 8, "mxfp4": 4, "nvfp4": 4, "nf4": 4}  # a code's width in each format
CHUNK_BYTES = 16  # codes are reordered within each chunk of a row, and rows are padded to whole chunks
EXACT = "exact"  # the `activations` of a weight that asks for fp8, in a call that must not quantize them
NESTED_BLOCK = 256  # the number of nested scales that share an outer scale
E2M1 = tuple(sign * x for sign in (1.0, -1.0) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


def _normal_floats() -> tuple[float, ...]:
    """Return evenly spaced normal quantiles: 7 below zero and 8 above, scaled to end at 1."""
    last, quantile = 1 - (1 / 30 + 1 / 32) / 2, NormalDist().inv_cdf
    below, above = ([quantile(0.5 + (last - 0.5) * i / n) for i in range(1, n + 1)] for n in (7, 8))
    return *(-x / below[-1] for x in reversed(below)), 0.0, *(x / above[-1] for x in above)


NF4 = _normal_floats()


def bit_place(format: str, pair: int, half: int, bit: int) -> int:
    """Return the position in a 32-bit word of one bit of one of its eight 4-bit codes.

    A tensor core gives lane q of a quad the columns `8 * pair + 2 * q + half`, so word q of a chunk has those
    codes. They lie where the fewest instructions turn them into a pair of 16-bit floats.
    """
    if format == "nf4":  # a byte looks up both values
        return 8 * pair + 4 * half + bit
    if format == "int4":  # one mask picks both
        return 4 * pair + 16 * half + bit
    # A rotation puts the bits of an e2m1 where bfloat16 has them. The last pair takes the bits that are left.
    return ((3, 4, 0, 1)[bit] if pair == 3 else (6, 7, 8, 15)[bit] + 3 * pair) + 16 * half & 31


@cache
def word_tables(format: str, *, packs: bool) -> Array:
    """Return [4, 256] lookup tables that permute a word's bits. Look up each byte, and add the results.

    With `packs`, they turn a word with a pair of codes in each byte into the order of `bit_place`. Without
    it, they do the reverse.
    """
    places = np.array([bit_place(format, i // 8, i // 4 % 2, i % 4) for i in range(32)])
    targets = (places if packs else places.argsort()).reshape(4, 1, 8)
    bits = np.arange(256)[:, None] >> np.arange(8) & 1
    tables: Array = (bits << targets).sum(axis=-1).astype(U32).view(I32)
    return tables


def scale_shift(format: str, dtype: DType) -> int:
    """Return p, where a product multiplies `value * 2 ** -p` by `scale * 2 ** p`.

    That keeps small scales out of float16's subnormal range. Integers reach bfloat16 as multiples of 2 ** -6.
    """
    if dtype == F16:
        return {"int8": 6, "fp8": 8, "nf4": 0}.get(format, 2)
    return 6 if format in ("int4", "int8") else 0


@dataclass(frozen=True)
class Quantization(Format):
    """The encoding of a QuantizedWeight. An element is its code's value times its block's scale.

    The data is the codes, and the other arrays are the scales and then `extras`. `array_shapes` lists them.
    Scales and zero points are stored with K as the outer axis, so that a warp's loads for its rows are
    contiguous.
    """

    name: ClassVar[str] = "QuantizedWeight"
    takes_others_dtype: ClassVar[bool] = True
    needs_contiguous_arrays: ClassVar[bool] = True

    format: str  # a key of BITS
    shape: tuple[int, ...]  # [n, k] or [g, n, k]
    block: tuple[int, int]  # the rows and columns that share a scale
    dtype: str  # the type of the dequantized weight
    extras: tuple[str, ...] = ()
    activations: str | None = None  # the type that products quantize their other operand to

    @property
    def bits(self) -> int:
        return BITS[self.format]

    @property
    def is_interleaved(self) -> bool:
        """Whether word q of each chunk has the columns `8 * pair + 2 * q` and the next, for lane q of a quad.

        The fp8 tensor cores need the codes in their natural order.
        """
        return self.activations is None

    @property
    def row_bytes(self) -> int:
        return -(-self.shape[-1] * self.bits // (8 * CHUNK_BYTES)) * CHUNK_BYTES

    @property
    def blocks(self) -> tuple[int, int]:
        """The number of blocks down and across one matrix."""
        return -(-self.shape[-2] // self.block[0]), -(-self.shape[-1] // self.block[1])

    @property
    def array_names(self) -> tuple[str, ...]:
        return "codes", "scales", *self.extras, *["largest_scale"] * (self.format in ("mxfp4", "fp8"))

    @property
    def array_shapes(self) -> dict[str, tuple[int, ...]]:
        (*stack, n, k), (down, across) = self.shape, self.blocks
        shapes = {
            "codes": (*stack, n, self.row_bytes),
            "scales": (*stack, across, down),
            "zero_points": (*stack, across, -(-down * self.bits // 8)),
            "tensor_scale": (*stack, 1),
            "tensor_divisor": (*stack, 1),
            "largest_scale": (*stack, 1),  # in float32. No scale of the matrix is larger.
            "table": (16,),
            "scale_table": (256,),
            "outer_scales": (*stack, -(-down * across // NESTED_BLOCK)),
            "scale_offset": (*stack, 1),
            "places": (*stack, k),  # the column in which each of the weight's columns is stored
        }
        return {name: shapes[name] for name in self.array_names}

    def named(self, arrays: Sequence[_Array]) -> dict[str, _Array]:
        return dict(zip(self.array_names, arrays, strict=True))

    def matrix_shape(self, data_shape: tuple[int, ...], arrays: Sequence[Any]) -> tuple[int, ...]:
        return self.shape

    def matrix_dtype(self, data: Any, arrays: Sequence[Any]) -> Any:
        return numpy_dtype(self.dtype)

    def rows(self, start: int, stop: int) -> tuple[Format, list[Range | None]] | None:
        (height, width), across = self.block, self.blocks[1]
        is_one_block = height >= self.shape[-2]
        first = 0 if is_one_block else start / height
        units = {
            "scales": 1,
            "zero_points": self.bits / 8,
            "outer_scales": across / NESTED_BLOCK,
        }  # for a block
        units = {name: x for name, x in units.items() if name in self.array_names}
        if len(self.shape) > 2 or any(first * x % 1 for x in units.values()):
            return None
        piece = replace(
            self, shape=(stop - start, self.shape[1]), block=(stop - start if is_one_block else height, width)
        )
        ranges = {"codes": (-2, start, stop)}
        for name, x in units.items():
            ranges[name] = -1, int(first * x), int(first * x) + piece.array_shapes[name][-1]
        return piece, [ranges.get(name) for name in self.array_names]

    def check_role(self, role: Role) -> None:
        if role not in ("a", "b"):
            raise TypeError("a QuantizedWeight can only be an operand. Elsewhere, pass `w.dequantize()`.")

    def storage(self, data: View, arrays: Sequence[View], role: Role, transposed: bool) -> Storage:
        """The codes of a stack become one matrix, in which the experts lie one below the other."""
        for (name, shape), x in zip(self.array_shapes.items(), (data, *arrays), strict=True):
            steps = zip(shape, x.strides, View.row_major(shape, x.dtype, x.device).strides, strict=False)
            if x.shape != shape or (0 not in shape and any(size > 1 and a != b for size, a, b in steps)):
                raise ValueError(
                    f"a QuantizedWeight's {name} must be contiguous and of shape {shape}, not of shape "
                    f"{x.shape} with strides {x.strides}"
                )
        if data.alignment < CHUNK_BYTES:
            raise ValueError("a QuantizedWeight's codes must start at a multiple of 16 bytes. Copy them.")
        codes = data.strided((math.prod(self.shape[:-1]), self.row_bytes), (self.row_bytes, 1))
        return Storage(self, (codes, *arrays), transposed)

    def read(self, arrays: Sequence[Array], dtype: DType) -> Array:
        """Return the rows of all the matrices, as a product in `dtype` sees them.

        A 16-bit product rounds the value and the scale to its type, and then their product.
        """
        (*stack, n, k), held = self.shape, self.named(arrays)
        count, factor = math.prod(stack), F32.type(2.0 ** scale_shift(self.format, dtype))
        with np.errstate(all="ignore"):
            table, scales = self._table(held), self.float_scales(held, is_exact=dtype == F32)
            if dtype != F32:
                table, scales = (x.astype(dtype).astype(F32) for x in (table / factor, scales * factor))
            values = self._values(held["codes"], table).reshape(count, n, self.row_bytes * 8 // self.bits)
            values = values[..., :k]
            if "zero_points" in held:
                zeros = held["zero_points"].reshape(count, *held["zero_points"].shape[-2:])
                values -= self._spread(table[nibbles(zeros) if self.bits == 4 else zeros])
            values *= self._spread(scales)
            if "places" in held:
                values = np.take_along_axis(values, held["places"].reshape(count, 1, k), axis=-1)
            return values.astype(dtype, copy=False).reshape(count * n, k)

    def _table(self, held: Mapping[str, Array]) -> Array:
        """Return each code's value. An integer with no zero point has the middle code as its zero."""
        if self.format in ("int4", "int8"):
            half = 1 << self.bits - 1
            return np.arange(-half, half, dtype=F32)
        if self.format == "fp8":
            return np.arange(256, dtype=U8).view(E4M3).astype(F32)
        return held["table"] if self.format == "nf4" else np.array(E2M1, F32)

    def _values(self, codes: Array, table: Array) -> Array:
        if self.bits == 8:
            pairs = codes.reshape(-1, 4, 2, 2).swapaxes(1, 2) if self.is_interleaved else codes
            found: Array = table.take(pairs)
            return found
        tables, chunks = word_tables(self.format, packs=False), codes.reshape(-1, 4, 4)
        words = sum((tables[i].take(chunks[..., i]) for i in range(1, 4)), tables[0].take(chunks[..., 0]))
        pairs = table[nibbles(np.arange(256, dtype=U8))].view(np.uint64)
        values: Array = pairs.take(words.view(U8).reshape(-1, 4, 4).swapaxes(1, 2)).view(F32)
        return values

    def float_scales(self, held: Mapping[str, Array], *, is_exact: bool = True) -> Array:
        """Return float32 scales of [matrices, blocks across, blocks down]."""
        count, (down, across) = math.prod(self.shape[:-2]), self.blocks
        scales = held["scales"].reshape(count, across, down)
        if "scale_table" in held:
            outer = (np.arange(down) * across + np.arange(across)[:, None]) // NESTED_BLOCK
            factors = held["outer_scales"].reshape(count, held["outer_scales"].shape[-1])[:, outer]
            scales = held["scale_table"][scales] * factors + held["scale_offset"].reshape(count, 1, 1)
        elif self.format == "mxfp4":
            scales = np.ldexp(F32.type(1), scales.astype(I32) - 127)
        else:
            scales = (scales.view(E4M3) if self.format == "nvfp4" else scales).astype(F32)
        if "tensor_scale" in held:
            scales = scales * held["tensor_scale"].reshape(count, 1, 1)
        if "tensor_divisor" in held:
            divisor = held["tensor_divisor"].reshape(count, 1, 1)
            scales = scales / divisor if is_exact else scales * (1 / divisor)
        return scales

    def _spread(self, of_blocks: Array) -> Array:
        """Repeat each block's number for all of its elements."""
        (n, k), (rows, cols) = self.shape[-2:], self.block
        of_rows = of_blocks.swapaxes(1, 2)[:, np.arange(n) // rows]
        return of_rows if cols >= k else of_rows.repeat(cols, axis=-1)[..., :k]


def nibbles(packed: Array) -> Array:
    """Return each byte's low half and then its high half."""
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], 2 * packed.shape[-1])
