"""The decoders that turn codes into pairs of 16-bit floats, for the tensor cores' fragments.

A codebook and NF4 look their values up in a table. The other formats move a code's bits into a float, and
need no memory. Two rows, 8 apart, share the work on their scales, since a fragment has both.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Region
from gemmsmith.core.problem import Matrix
from gemmsmith.formats.quantization import scale_shift
from gemmsmith.kernels.division import Divisor
from gemmsmith.kernels.operands.lookup import Codes, Table
from gemmsmith.kernels.quantized import BlockFactors, Loaded, Quantized, e2m1_pair, unsigned
from gemmsmith.lang import BF16, F32, I32, U16, U32, Arguments, DType, Index, Registers, Value, Var, lift

_MISSING_POWERS = {"mxfp4": 126, "nvfp4": 126, "fp8": 120}  # of two, as bfloat16 has a larger bias
_SECTOR_BYTES = 32
_PREFETCHED_SECTORS = 8  # in each row of a Codebook's scales


class ScaleRegion(NamedTuple):
    """Some stored rows of one matrix, from the column `k` up to `end`."""

    matrix: Value
    top: Value
    rows: Index
    k: Value
    end: Value


class Factors(NamedTuple):
    """A scale, and a term that subtracts the zero point. Each half of these words is for one row."""

    scale: Value | None  # None leaves it to the accumulators
    offset: Value | None = None

    def of_row(self, half: int) -> Factors:
        """Return one row's factors, in both halves."""
        return Factors(*[None if x is None else lang.repeat_half(x, half) for x in self])


class Decoder(ABC):
    codes: Codes
    dtype: DType
    table: Table | None
    groups: Value  # in a row
    group_size: Divisor

    @abstractmethod
    def prefetch(self, region: ScaleRegion, thread: Value, threads: int) -> None:
        """Bring scales to the L2, since a step is shorter than DRAM's latency. `threads` share the work."""

    def group_at(self, k: Value) -> Value:
        """Past the end of K any finite scale will do, since B has zeros there."""
        group = k // self.codes.span if self.codes.is_group else self.group_size.divide(k)[0]
        return lang.minimum(group, self.groups - 1)

    def of_matrix(self, matrix: Value) -> Value | None:
        """Load the number that all the scales of a matrix share, if there is one."""
        return None

    def correction(self, of_matrix: Value | None) -> Value | None:
        """Return what the accumulators must be multiplied by at the end, if by anything."""
        return None

    @abstractmethod
    def starts(self, matrix: Value, row: Value, down: int) -> list[dict[str, Value]]:
        """Return where the factors start for the two rows of a fragment that lies `down` below `row`."""

    @abstractmethod
    def load(self, starts: Mapping[str, Value], group: Value) -> Loaded: ...

    @abstractmethod
    def factors(self, loaded: Sequence[Loaded], row: Value, of_matrix: Value | None) -> Factors:
        """Return the factors of those two rows, from what was loaded for each of their `starts`."""

    @abstractmethod
    def of_word(self, word: Value, pair: Index, factors: Factors) -> Value:
        """Decode one of the pairs of a word of codes. A `pair` that isn't a number is a U32."""

    def of_chunk(self, words: Registers, pair: int, factors: Factors) -> Value:
        """Decode the columns `2 * pair` and the next, of 16 bytes of a row."""
        word, place = (
            divmod(pair, 4)[::-1] if self.codes.is_interleaved else divmod(pair, 16 // self.codes.bits)
        )
        return self.of_word(words[word], place, factors)

    def scaled(self, pair: Value, factors: Factors) -> Value:
        """Multiply a pair of values by their scale. A pair from the table needs nothing more."""
        return pair if factors.scale is None else lang.multiply_pairs(pair, factors.scale, self.dtype)


def decoder_for(
    name: str, codes: Codes, dtype: DType, args: Arguments, *, neighbours: bool = False
) -> Decoder:
    """With `neighbours`, one load brings the factors of a fragment's two rows. Both must exist."""
    if codes.quantized:
        return _QuantizedDecoder(name, codes, dtype, args, neighbours=neighbours)
    return _CodebookDecoder(name, codes, dtype, args)


def can_pair_rows(x: Matrix) -> bool:
    """Return whether a decoder can take `neighbours`, and a block can move back by whole runs of rows."""
    kind = (codes := Codes.of(x)) and codes.quantized
    if not (x.storage and kind and kind.by_row) or x.rows % 4:
        return False
    is_aligned = x.storage.arrays[1].alignment >= 2 * kind.scales.itemsize
    return kind.bits == 4 and kind.scales.itemsize <= 2 and is_aligned


def pair_arguments(name: str, x: Matrix) -> dict[str, Argument]:
    assert x.storage
    scales = x.storage.arrays[1]
    pairs = Region(scales.slot, unsigned(2 * scales.dtype.itemsize), (math.prod(scales.shape) // 2,), (1,))
    return {f"{name}_scale_pairs": pairs}


class _CodebookDecoder(Decoder):
    table: Table

    def __init__(self, name: str, codes: Codes, dtype: DType, args: Arguments) -> None:
        self.codes, self.dtype, self.scales = codes, dtype, args.pointer(f"{name}_scales", codes.scales)
        values, step = args.pointer(f"{name}_table", codes.table), args.scalar(f"{name}_table_step", I32)
        self.table = Table(codes, dtype, values, step)
        self.group_size = Divisor.declare(args, f"{name}_group_size")
        self.rows, self.groups, self.down, self.across = (
            args.scalar(f"{name}_scales_{x}", I32) for x in ("rows", "cols", "down", "across")
        )

    def prefetch(self, region: ScaleRegion, thread: Value, threads: int) -> None:
        (matrix, top, rows, k, end), each = region, _SECTOR_BYTES // self.codes.scales.itemsize
        first = self.group_at(k)
        sectors = lang.minimum((self.group_at(end - 1) - first) // each + 1, _PREFETCHED_SECTORS)
        for i in lang.loop(thread, rows * sectors, threads, unroll=1):
            row, group = lang.minimum(top + i % rows, self.rows - 1), first + i // rows * each
            lang.prefetch(self.scales, (matrix * self.rows + row) * self.down + group * self.across)

    def starts(self, matrix: Value, row: Value, down: int) -> list[dict[str, Value]]:
        rows = (lang.minimum(row + down + x, self.rows - 1) for x in (0, self.codes.rows_apart))
        return [{"scales": (matrix * self.rows + x) * self.down} for x in rows]

    def load(self, starts: Mapping[str, Value], group: Value) -> Loaded:
        return {"scales": self.scales[starts["scales"] + group * self.across]}

    def factors(self, loaded: Sequence[Loaded], row: Value, of_matrix: Value | None) -> Factors:
        return Factors(lang.pack_pair(*(x["scales"].to(self.dtype) for x in loaded)))

    def of_word(self, word: Value, pair: Index, factors: Factors) -> Value:
        return self.scaled(self.table.pair(word, pair), factors)


class _QuantizedDecoder(Decoder):
    """This decoder gives exactly the values of `Quantization.read`."""

    def __init__(self, name: str, codes: Codes, dtype: DType, args: Arguments, *, neighbours: bool) -> None:
        assert codes.quantized
        self.kind: Quantized = codes.quantized
        self.codes, self.dtype, self.blocks = codes, dtype, BlockFactors(name, self.kind, args)
        values, nested = (self.blocks.arrays.get(x) for x in ("table", "scale_table"))
        self.table = Table(codes, dtype, values, nested=nested) if values else None
        self.groups, self.group_size = self.blocks.across, self.blocks.block_cols
        self.scale_pairs = (
            args.pointer(f"{name}_scale_pairs", unsigned(2 * codes.scales.itemsize)) if neighbours else None
        )
        self.shift = scale_shift(self.kind.format, dtype)
        # An integer c in a bfloat16's low byte is c * 2 ** -133. Below float16's 0x6400, it is 1024 + c.
        self.exponent, self.unit = (0, 2.0**127) if dtype == BF16 else (0x64006400, 2.0**-self.shift)

    def prefetch(self, region: ScaleRegion, thread: Value, threads: int) -> None:
        (matrix, top, rows, k, end), blocks = region, self.blocks
        each = _SECTOR_BYTES // self.kind.scales.itemsize  # rows
        sectors, first = (rows + (each - 1)) // each if self.kind.by_row else 1, self.group_at(k)
        for i in lang.loop(thread, (self.group_at(end - 1) + 1 - first) * sectors, threads, unroll=1):
            starts = blocks.starts(matrix, top + i % sectors * each)
            for name, place in blocks.places(starts, first + i // sectors).items():
                lang.prefetch(blocks.arrays[name], place)

    def of_matrix(self, matrix: Value) -> Value | None:
        return self.blocks.of_matrix(matrix)

    def starts(self, matrix: Value, row: Value, down: int) -> list[dict[str, Value]]:
        if not self.scale_pairs:
            return [self.blocks.starts(matrix, row + down + x) for x in (0, self.codes.rows_apart)]
        # The fragments' addresses differ by constants, which cost a load no instructions.
        pair = matrix * self.groups * (self.blocks.down // 2) + row // 2 + down // 2
        starts = {"scales": pair}
        if "outer_scales" not in self.blocks.arrays:
            return [starts]
        outer = ({"outer_scales": self.blocks.outer_start(matrix, row + down + x)} for x in range(2))
        return [starts, *outer]

    def load(self, starts: Mapping[str, Value], group: Value) -> Loaded:
        if not self.scale_pairs or "scales" not in starts:
            return self.blocks.load(self.blocks.places(starts, group))
        place = starts["scales"] + group * (self.blocks.down // 2)
        zero_points = self.blocks.load({"zero_points": place} if self.codes.has_zero_points else {})
        return {"scales": self.scale_pairs[place].to(U32)} | zero_points

    def _constant(self, x: float) -> Value:
        return lift(int(np.array(x, self.dtype).view(U16)) * 0x10001, U32)

    def of_word(self, word: Value, pair: Index, factors: Factors) -> Value:
        if self.kind.bits == 8:
            return self._of_bytes(word, pair, factors)
        if self.table:
            return self.scaled(self.table.pair(word, pair), factors)
        if self.kind.format != "int4":
            bits = e2m1_pair(word, pair)
            if self.dtype != BF16:  # its binary point is three bits higher
                bits = self._times(bits * 9 & 0x8E008E00, 2.0 ** (14 - self.shift))
            return self.scaled(bits, factors)
        assert isinstance(pair, int)
        if self.dtype == BF16:  # either half of the low byte will do, which saves a shift
            bits = (word >> 8 if pair > 1 else word) & 0x000F000F << pair % 2 * 4
            return self._integers(bits, self.unit / 16 ** (pair % 2), factors)
        return self._integers(word >> 4 * pair & 0x000F000F | self.exponent, self.unit, factors)

    def _of_bytes(self, word: Value, half: Index, factors: Factors) -> Value:
        if self.kind.format == "int8":
            bits = lang.permute_bytes(word, self.exponent, 0x5150 + 0x0202 * half)
            return self._integers(bits, self.unit, factors)
        extended = lang.permute_bytes(word, 0, 0x9180 + 0x2222 * half)  # with copies of each sign
        if self.dtype == BF16:
            return self.scaled(extended << 4 & 0x87F087F0, factors)
        return self.scaled(extended << 7 & 0xBF80BF80, factors)

    def _integers(self, bits: Value, unit: float, factors: Factors) -> Value:
        offset = factors.offset
        if offset is None:
            offset = self._constant(
                -(2 ** (self.kind.bits - 1) + 1024 * bool(self.exponent)) * 2.0**-self.shift
            )
        return self.scaled(lang.fma_pairs(bits, self._constant(unit), offset, self.dtype), factors)

    def _excess(self, of_matrix: Value | None) -> Value | None:
        """A float's bits reach bfloat16 as a tiny multiple of it, and the scale makes up for that.

        A large scale would then overflow. Return the powers of two that are left to the accumulators.
        """
        if self.kind.format not in _MISSING_POWERS or self.dtype != BF16:
            return None
        largest, powers = of_matrix, _MISSING_POWERS[self.kind.format]
        if largest is None or self.kind.format == "nvfp4":
            largest = self.blocks.scale({"scales": lift(0x7E, U32)}, of_matrix)  # the largest e4m3
        exponent = (largest.view(U32) + 0x8000 >> 23 & 255).view(I32)  # once it is rounded
        return lang.minimum(lang.maximum(exponent + powers - 254, 0), 126)

    def correction(self, of_matrix: Value | None) -> Value | None:
        excess = self._excess(of_matrix)
        return None if excess is None else (127 + excess << 23).view(F32)

    def _times(self, pair: Value, x: float) -> Value:
        return lang.multiply_pairs(pair, self._constant(x), self.dtype)

    def factors(self, loaded: Sequence[Loaded], row: Value, of_matrix: Value | None) -> Factors:
        if self.scale_pairs:
            (both, *outer), bits = loaded, 8 * self.kind.scales.itemsize
            scales = both["scales"] & 2**bits - 1, both["scales"] >> bits
            loaded = [both | {"scales": x} | own for x, own in zip(scales, outer or [{}, {}], strict=True)]
        if self.table and self.table.nested:
            loaded = [x | {"inner_scales": self.table.nested_scale(x["scales"])} for x in loaded]
        power: Value | float = 2.0**self.shift
        if (excess := self._excess(of_matrix)) is not None:
            power = (127 + _MISSING_POWERS[self.kind.format] - excess << 23).view(F32)
        low, high = (self.blocks.scale(x, of_matrix, power) for x in loaded)
        scale = lang.round_pair(low, high, self.dtype)
        if not self.codes.has_zero_points:
            return Factors(scale)
        if self.scale_pairs:  # the two halves of one byte
            zeros = loaded[0]["zero_points"] * 0x1001 & 0x000F000F
        else:
            below = self.blocks.zero_point(loaded[1], row + self.codes.rows_apart)
            zeros = self.blocks.zero_point(loaded[0], row) | below << 16
        return Factors(scale, self._times(zeros | self.exponent, -self.unit))


def kept(x: Index) -> Value:
    """Return a value that stays in a register. ptxas sees through `lang.opaque`, and works it out again."""
    return lang.shuffle(lift(x), lang.thread_index() % 32)


class FactorsAhead:
    """A thread's factors for some fragments' rows, at some distances along K, loaded a step ahead."""

    def __init__(
        self,
        decoder: Decoder,
        matrix: Value,
        row: Value,
        downs: Sequence[int],
        alongs: Sequence[int],
        k: Value,
        *,
        keeps: bool = False,
    ) -> None:
        self.decoder, self.alongs, self.of_matrix = decoder, alongs, decoder.of_matrix(matrix)
        self.matrix, self.downs = matrix, downs
        self.move_to(row)
        self.coming = {
            place: [{name: Var(x) for name, x in one.items()} for one in loaded]
            for place, loaded in self._load(k).items()
        }
        for starts in chain(*self.starts.values()) if keeps else ():
            starts.update({name: kept(x) for name, x in starts.items()})

    def move_to(self, row: Value) -> None:
        self.row, self.starts = row, {x: self.decoder.starts(self.matrix, row, x) for x in self.downs}

    def _load(self, k: Value) -> dict[tuple[int, int], list[Loaded]]:
        groups = {along: self.decoder.group_at(k + along) for along in self.alongs}
        return {
            (down, along): [self.decoder.load(x, group) for x in starts]
            for along, group in groups.items()
            for down, starts in self.starts.items()
        }

    def correction(self) -> Value | None:
        return self.decoder.correction(self.of_matrix)

    def take(self) -> dict[tuple[int, int], Factors]:
        """Return the factors by (down, along)."""
        return {
            (down, along): self.decoder.factors([{**x} for x in loaded], self.row + down, self.of_matrix)
            for (down, along), loaded in self.coming.items()
        }

    def fetch(self, k: Value) -> None:
        for place, loaded in self._load(k).items():
            for registers, values in zip(self.coming[place], loaded, strict=True):
                for name, value in values.items():
                    registers[name].set(value)
