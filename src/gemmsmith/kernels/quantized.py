"""A QuantizedWeight inside a kernel: its scales and zero points, and its elements at any position."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Region
from gemmsmith.core.problem import FormatArrays
from gemmsmith.formats.quantization import BITS, NESTED_BLOCK, Quantization, scale_shift
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.division import Divisor
from gemmsmith.lang import E4M3, F32, I32, I64, U8, U16, U32, Arguments, DType, Index, Value, lift, where

E2M1_BITS = 0x81C081C0  # of a pair of bfloat16: the sign, and the three bits around the binary point


class Quantized(NamedTuple):
    """What a kernel knows about a QuantizedWeight when it is compiled."""

    format: str
    scales: DType
    extras: tuple[str, ...]
    by_row: bool  # true if each row has scales of its own
    is_interleaved: bool

    @classmethod
    def of(cls, storage: FormatArrays) -> Quantized:
        form = _form(storage)
        scales, by_row = storage.arrays[1].dtype, form.block[0] == 1
        return cls(form.format, scales, form.array_names[2:], by_row, form.is_interleaved)

    @property
    def bits(self) -> int:
        return BITS[self.format]


def _form(storage: FormatArrays) -> Quantization:
    assert isinstance(storage.format, Quantization)
    return storage.format


def longest_run(storage: FormatArrays) -> int:
    """Return the most elements of a row that `Elements.load` takes."""
    return math.gcd(8, _form(storage).shape[-1])


def scale_arguments(name: str, storage: FormatArrays) -> dict[str, Argument]:
    form = _form(storage)
    (down, across), arrays = form.blocks, form.named(storage.arrays)
    found: dict[str, Argument] = {f"{name}_{key}": x.region for key, x in arrays.items() if key != "codes"}
    found |= {f"{name}_blocks_down": down, f"{name}_blocks_across": across}
    found |= Divisor.arguments(f"{name}_block_rows", form.block[0])
    return found | Divisor.arguments(f"{name}_block_cols", form.block[1])


def arguments(name: str, storage: FormatArrays) -> dict[str, Argument]:
    codes, (n, k) = storage.arrays[0], _form(storage).shape[-2:]
    words = Region(codes.slot, U32, (codes.rows, codes.cols // 4), (codes.cols // 4, 1))
    found: dict[str, Argument] = {name: words, f"{name}_pitch": codes.cols // 4, f"{name}_cols": k}
    return found | Divisor.arguments(f"{name}_rows", max(n, 1)) | scale_arguments(name, storage)


# What a thread has loaded for a block, as a U32 from each array. The loads needn't have ended.
Loaded: TypeAlias = dict[str, Value]


def unsigned(itemsize: int) -> DType:
    return {1: U8, 2: U16, 4: U32}[itemsize]


class BlockFactors:
    """The scales and the zero points of all the matrices of a weight."""

    def __init__(self, name: str, kind: Quantized, args: Arguments) -> None:
        self.kind, dtypes = kind, {"scales": kind.scales, "zero_points": U8, "places": I32}
        self.arrays = {x: args.pointer(f"{name}_{x}", dtypes.get(x, F32)) for x in ("scales", *kind.extras)}
        self.down, self.across = (args.scalar(f"{name}_blocks_{x}", I32) for x in ("down", "across"))
        self.block_rows, self.block_cols = (
            Divisor.declare(args, f"{name}_block_{x}") for x in ("rows", "cols")
        )

    def of_matrix(self, matrix: Value, inside: Value | bool = True) -> Value | None:
        """Load the one number that multiplies, divides, offsets or bounds all of a matrix's scales."""
        names = [
            x for x in ("tensor_scale", "tensor_divisor", "scale_offset", "largest_scale") if x in self.arrays
        ]
        return self.arrays[names[0]].load(matrix, inside) if names else None

    def starts(self, matrix: Value, row: Value) -> dict[str, Value]:
        """Return where each array has a row's first group.

        A row past the edge gets the last one's, which is quicker than a mask.
        """
        block, line = lang.minimum(self._block_of(row), self.down - 1), matrix * self.across
        starts = {"scales": line * self.down + block}
        if "zero_points" in self.arrays:
            starts["zero_points"] = line * self._zero_point_bytes() + block // (8 // self.kind.bits)
        if "outer_scales" in self.arrays:
            starts["outer_scales"] = self.outer_start(matrix, block)
        return starts

    def outer_start(self, matrix: Value, block: Value) -> Value:
        """Return where a row of blocks starts, in nested scales. Each matrix has whole outer scales."""
        count = (self.down * self.across + (NESTED_BLOCK - 1)) // NESTED_BLOCK
        return matrix * count * NESTED_BLOCK + block * self.across

    def places(self, starts: Mapping[str, Value], group: Value) -> dict[str, Value]:
        steps = {"scales": self.down, "zero_points": self._zero_point_bytes()}
        return {
            name: start + group * steps[name] if name in steps else (start + group) // NESTED_BLOCK
            for name, start in starts.items()
        }

    def load(self, places: Mapping[str, Value], inside: Value | bool = True) -> Loaded:
        values = {name: self.arrays[name].load(place, inside) for name, place in places.items()}
        return {name: x.view(unsigned(x.dtype.itemsize)).to(U32) for name, x in values.items()}

    def _zero_point_bytes(self) -> Value:
        return (self.down + 1) // 2 if self.kind.bits == 4 else self.down

    def _block_of(self, row: Value) -> Value:
        return row if self.kind.by_row else self.block_rows.divide(row)[0]

    def scale(
        self, loaded: Loaded, of_matrix: Value | None, power: Value | float = 1.0, *, is_exact: bool = False
    ) -> Value:
        """Return a block's scale in float32, times a `power` of two.

        A nested scale's code must have been looked up, as `inner_scales`.
        """
        code, dtype = loaded["scales"], E4M3 if self.kind.format == "nvfp4" else self.kind.scales
        if "outer_scales" in loaded:
            assert of_matrix is not None
            return (loaded["inner_scales"].view(F32) * loaded["outer_scales"].view(F32) + of_matrix) * power
        if self.kind.format == "mxfp4":  # the least, 2 ** -127, is subnormal
            return lang.apply("fmax", (code << 23).view(F32), 2.0**-127) * power
        scale = code.to(unsigned(dtype.itemsize)).view(dtype).to(F32)
        if of_matrix is None or "largest_scale" in self.arrays:
            return scale * power
        if "tensor_scale" in self.arrays:
            return scale * (of_matrix * power)
        return scale / of_matrix * power if is_exact else scale * (1.0 / of_matrix * power)

    def zero_point(self, loaded: Loaded, row: Value) -> Value:
        """Return the code of a block's zero, as a U32."""
        if "zero_points" not in loaded:
            return lift(2 ** (self.kind.bits - 1), U32)
        if self.kind.bits == 8:
            return loaded["zero_points"]
        return loaded["zero_points"] >> (self._block_of(row) % 2 * 4).view(U32) & 15


def e2m1_pair(word: Value, pair: Index) -> Value:
    """Return two e2m1 as bfloat16, times 2 ** -126. See `formats.quantization.bit_place`."""
    # The product is three shifted copies of the last pair's bits, no two of which meet.
    last = (word & 0x001B001B) * 0x4108
    if isinstance(pair, int):
        return (last if pair == 3 else lang.rotate_right(word, 3 * pair) if pair else word) & E2M1_BITS
    return where(pair == 3, last, lang.rotate_right(word, 3 * pair.view(I32))) & E2M1_BITS


class Elements:
    """Row `i` counts through all the matrices of a stack, and column `j` is the weight's own."""

    def __init__(self, name: str, kind: Quantized, args: Arguments) -> None:
        self.kind, self.factors = kind, BlockFactors(name, kind, args)
        self.words, self.pitch = args.pointer(name, U32), args.scalar(f"{name}_pitch", I64)
        self.rows, self.cols = Divisor.declare(args, f"{name}_rows"), args.scalar(f"{name}_cols", I64)

    def load(self, i: Value, j: Value, inside: Value, count: int, dtype: DType) -> list[Value]:
        """`count` divides `j` and the longest run."""
        matrix, row = self.rows.divide(i)
        runs = [(j, count)]
        if (places := self.factors.arrays.get("places")) is not None:
            runs = [(places.load(self.cols * matrix + (j + n), inside), 1) for n in range(count)]
        products, of_matrix = list[Value](), self.factors.of_matrix(matrix, inside)
        starts = self.factors.starts(matrix, row)
        for col, length in runs:
            group = self.factors.block_cols.divide(col)[0]
            loaded = self.factors.load(self.factors.places(starts, group), inside)
            if (table := self.factors.arrays.get("scale_table")) is not None:
                loaded["inner_scales"] = table[loaded["scales"].view(I32)].view(U32)
            values = self._values(i, col, inside, length, self.factors.zero_point(loaded, row), dtype)
            scale = self.factors.scale(loaded, of_matrix, is_exact=dtype == F32)
            if dtype != F32:
                factor = 2.0 ** scale_shift(self.kind.format, dtype)
                scale = (scale * factor).to(dtype).to(F32) * (1 / factor)
            products += [x * scale for x in values]
        return rounded_run(products, inside, dtype)

    def _values(
        self, i: Value, j: Value, inside: Value, count: int, zero: Value, dtype: DType
    ) -> list[Value]:
        format, bits = self.kind.format, self.kind.bits
        chunk, each = 128 // bits, 2 if self.kind.is_interleaved else 4  # columns, and neighbours in a word
        first = self.pitch * i + (j // chunk * 4 + j % 8 // 2 if self.kind.is_interleaved else j // 4)
        length = ceil_div(count, each)
        words = (
            self.words.load_vector(first, length, inside) if length > 1 else [self.words.load(first, inside)]
        )
        start, pair, values = (j % each).view(U32) if count < each else lift(0, U32), j % chunk // 8, []
        if bits == 8 and self.kind.is_interleaved:
            start += (2 * pair).view(U32)
        for n in range(count):
            word, place = words[n // each], start + n % each
            if "fp4" in format:
                value = (e2m1_pair(word, pair) >> 16 * place << 16).view(F32) * 2.0**126
            elif format == "nf4":
                code = word >> (8 * pair).view(U32) >> 4 * place & 15
                value = self.factors.arrays["table"][code.view(I32)].to(dtype).to(F32)
            elif format == "fp8":
                value = (word >> 8 * place).to(U8).view(E4M3).to(F32)
            else:
                code = (
                    word >> (4 * pair).view(U32) >> 16 * place & 15 if bits == 4 else word >> 8 * place & 255
                )
                value = (code | 0x4B000000).view(F32) - (zero | 0x4B000000).view(F32)  # both are 2 ** 23 more
            values.append(value)
        return values


def rounded_run(products: Sequence[Value], inside: Value, dtype: DType) -> list[Value]:
    """Return a run of decoded values in `dtype`, or zeros if it isn't inside the matrix."""
    if dtype == F32 or len(products) == 1:
        return [where(inside, x, 0.0).to(dtype) for x in products]
    pairs = (lang.round_pair(products[n], products[n + 1], dtype) for n in range(0, len(products), 2))
    return [x for pair in pairs for x in lang.unpack_pair(where(inside, pair, 0), dtype)]
