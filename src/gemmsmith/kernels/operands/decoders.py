"""The decoders that turn codes into pairs of 16-bit floats, for the tensor cores' fragments.

A codebook and NF4 look their values up in a table. The other formats move a code's bits into a float, and
need no memory. Two rows, 8 apart, share the work on their scales, since a fragment has both.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gemmsmith import lang
from gemmsmith.formats.quantization import scale_shift
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.division import Divisor
from gemmsmith.kernels.operands.lookup import Codes, Table
from gemmsmith.kernels.quantized import BlockFactors, Loaded, Quantized, e2m1_pair
from gemmsmith.lang import BF16, I32, U16, U32, Arguments, DType, Index, Registers, Value, Var, lift

_SECTOR_BYTES = 32
_PREFETCHED_SECTORS = 8  # in each row of a Codebook's scales


class ScaleRegion(NamedTuple):
    """Some rows of one matrix, from `k` up to `end`."""

    matrix: Value
    top: Value
    rows: int
    k: Value
    end: Value


class Factors(NamedTuple):
    """A scale, and a term that subtracts the zero point. Each half of these words is for one row."""

    scale: Value
    offset: Value | None = None

    def of_row(self, half: int) -> Factors:
        """Return one row's factors, in both halves."""
        return Factors(*[None if x is None else lang.repeat_half(x, half) for x in self])  # type: ignore[arg-type]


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

    @abstractmethod
    def load(self, matrix: Value, row: Value, group: Value) -> Loaded:
        """Start to load the factors of a group in a row, which may be past the edge."""

    @abstractmethod
    def factors(self, rows: Sequence[Loaded], row: Value, of_matrix: Value | None) -> Factors:
        """Return the factors of a row and the one 8 below it, from what was loaded for them."""

    @abstractmethod
    def of_word(self, word: Value, pair: Index, factors: Factors) -> Value:
        """Decode one of the pairs of a word of codes. A `pair` that isn't a number is a U32."""

    def of_chunk(self, words: Registers, pair: int, factors: Factors) -> Value:
        """Decode the columns `2 * pair` and the next, of 16 bytes of a row."""
        word, place = divmod(pair, 16 // self.codes.bits)
        return self.of_word(words[word], place, factors)

    def _scaled(self, pair: Value, factors: Factors) -> Value:
        return lang.multiply_pairs(pair, factors.scale, self.dtype)


def decoder_for(name: str, codes: Codes, dtype: DType, args: Arguments) -> Decoder:
    return (_QuantizedDecoder if codes.quantized else _CodebookDecoder)(name, codes, dtype, args)


class _CodebookDecoder(Decoder):
    table: Table

    def __init__(self, name: str, codes: Codes, dtype: DType, args: Arguments) -> None:
        self.codes, self.dtype, self.scales = codes, dtype, args.pointer(f"{name}_scales", codes.scales)
        values, step = args.pointer(f"{name}_table", codes.table), args.scalar(f"{name}_table_step", I32)
        self.table, self.group_size = (
            Table(codes, dtype, values, step),
            Divisor.declare(args, f"{name}_group_size"),
        )
        self.rows, self.groups, self.down, self.across = (
            args.scalar(f"{name}_scales_{x}", I32) for x in ("rows", "cols", "down", "across")
        )

    def prefetch(self, region: ScaleRegion, thread: Value, threads: int) -> None:
        matrix, top, rows, k, _ = region
        row, each = top + thread % rows, _SECTOR_BYTES // self.codes.scales.itemsize
        for sector in lang.loop(thread // rows, _PREFETCHED_SECTORS, max(1, threads // rows), unroll=1):
            group = self.group_at(k) + sector * each
            place = (matrix * self.rows + row) * self.down + group * self.across
            lang.prefetch(self.scales, place, (row < self.rows) & (group < self.groups))

    def load(self, matrix: Value, row: Value, group: Value) -> Loaded:
        start = (matrix * self.rows + lang.minimum(row, self.rows - 1)) * self.down
        return Loaded(self.scales[start + group * self.across], None, None)

    def factors(self, rows: Sequence[Loaded], row: Value, of_matrix: Value | None) -> Factors:
        return Factors(lang.pack_pair(*(x.scale.to(self.dtype) for x in rows)))

    def of_word(self, word: Value, pair: Index, factors: Factors) -> Value:
        return self._scaled(self.table.pair(word, pair), factors)


class _QuantizedDecoder(Decoder):
    """Gives exactly the values of `Quantization.read`."""

    def __init__(self, name: str, codes: Codes, dtype: DType, args: Arguments) -> None:
        assert codes.quantized
        self.kind: Quantized = codes.quantized
        self.codes, self.dtype, self.blocks = codes, dtype, BlockFactors(name, self.kind, args)
        self.table = Table(codes, dtype, self.blocks.arrays["table"]) if codes.table_bytes else None
        self.groups, self.group_size = self.blocks.across, self.blocks.block_cols
        self.shift = scale_shift(self.kind.format, dtype)
        # An integer c in a bfloat16's low byte is c * 2 ** -133. Below float16's 0x6400, it is 1024 + c.
        self.exponent, self.unit = (0, 2.0**127) if dtype == BF16 else (0x64006400, 2.0**-self.shift)

    def prefetch(self, region: ScaleRegion, thread: Value, threads: int) -> None:
        (matrix, top, rows, k, end), blocks = region, self.blocks
        each = _SECTOR_BYTES // self.kind.scales.itemsize  # rows
        sectors, first = ceil_div(rows, each) if self.kind.by_row else 1, self.group_at(k)
        for i in lang.loop(thread, (self.group_at(end - 1) + 1 - first) * sectors, threads, unroll=1):
            blocks.prefetch(matrix, top + i % sectors * each, first + i // sectors)

    def of_matrix(self, matrix: Value) -> Value | None:
        return self.blocks.of_matrix(matrix)

    def load(self, matrix: Value, row: Value, group: Value) -> Loaded:
        return self.blocks.load(matrix, row, group)

    def of_chunk(self, words: Registers, pair: int, factors: Factors) -> Value:
        if self.kind.bits == 4:
            return self.of_word(words[pair % 4], pair // 4, factors)
        return super().of_chunk(words, pair, factors)

    def _constant(self, x: float) -> Value:
        return lift(int(np.array(x, self.dtype).view(U16)) * 0x10001, U32)

    def of_word(self, word: Value, pair: Index, factors: Factors) -> Value:
        if self.kind.bits == 8:
            return self._of_bytes(word, pair, factors)
        assert isinstance(pair, int)
        if self.table:
            return self._scaled(self.table.pair(word, pair), factors)
        if self.kind.format != "int4":
            bits, bias = e2m1_pair(word, pair), 126
            if self.dtype != BF16:  # its binary point is three bits higher
                bits, bias = bits * 9 & 0x8E008E00, 14
            return self._scaled(self._times(bits, 2.0 ** (bias - self.shift)), factors)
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
            return self._scaled(self._times(extended << 4 & 0x87F087F0, 2.0 ** (120 - self.shift)), factors)
        return self._scaled(extended << 7 & 0xBF80BF80, factors)

    def _integers(self, bits: Value, unit: float, factors: Factors) -> Value:
        offset = factors.offset
        if offset is None:
            offset = self._constant(
                -(2 ** (self.kind.bits - 1) + 1024 * bool(self.exponent)) * 2.0**-self.shift
            )
        return self._scaled(lang.fma_pairs(bits, self._constant(unit), offset, self.dtype), factors)

    def _times(self, pair: Value, x: float) -> Value:
        return lang.multiply_pairs(pair, self._constant(x), self.dtype)

    def factors(self, rows: Sequence[Loaded], row: Value, of_matrix: Value | None) -> Factors:
        low, high = (self.blocks.scale(x, of_matrix) * 2.0**self.shift for x in rows)
        scale = lang.round_pair(low, high, self.dtype)
        if rows[0].zero_point is None:
            return Factors(scale)
        low, high = (self.blocks.zero_point(x, row + 8 * i) for i, x in enumerate(rows))
        return Factors(scale, self._times(low | high << 16 | self.exponent, -self.unit))


class FactorsAhead:
    """A thread's factors for some pairs of rows, at some distances along K, loaded a step ahead."""

    def __init__(
        self,
        decoder: Decoder,
        matrix: Value,
        row: Value,
        downs: Sequence[int],
        alongs: Sequence[int],
        k: Value,
    ) -> None:
        self.decoder, self.matrix, self.row, self.downs, self.alongs = decoder, matrix, row, downs, alongs
        self.of_matrix = decoder.of_matrix(matrix)
        self.coming = {
            place: Loaded(*[None if x is None else Var(x) for x in loaded])  # type: ignore[arg-type]
            for place, loaded in self._load(k).items()
        }

    def _load(self, k: Value) -> dict[tuple[int, int], Loaded]:
        groups = {along: self.decoder.group_at(k + along) for along in self.alongs}
        return {
            (down, along): self.decoder.load(self.matrix, self.row + down, group)
            for along, group in groups.items()
            for down in (first + i for first in self.downs for i in (0, 8))
        }

    def take(self) -> dict[tuple[int, int], Factors]:
        """Return the factors by (down, along)."""
        return {
            (down, along): self.decoder.factors(
                [self.coming[down + i, along] for i in (0, 8)], self.row + down, self.of_matrix
            )
            for down in self.downs
            for along in self.alongs
        }

    def fetch(self, k: Value) -> None:
        for place, loaded in self._load(k).items():
            for register, value in zip(self.coming[place], loaded, strict=True):
                if isinstance(register, Var) and value is not None:
                    register.set(value)
