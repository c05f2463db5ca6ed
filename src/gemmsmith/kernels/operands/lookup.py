"""A Codebook or a QuantizedWeight, as the kernels that decode into the tensor cores' fragments see it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Argument
from gemmsmith.core.problem import ROW_STRIDE, Matrix
from gemmsmith.formats.coding import Coding
from gemmsmith.formats.quantization import Quantization, bit_place
from gemmsmith.kernels import quantized
from gemmsmith.kernels.batches import fits_tma, stride_arguments
from gemmsmith.kernels.division import Divisor
from gemmsmith.kernels.quantized import Quantized
from gemmsmith.lang import BF16, F16, F32, I32, U32, DType, Global, Index, Shared, Value

_ENTRY_BYTES = 128  # a word for each lane
_NESTED_BYTES = 256 * 4  # of the table of nested scales
LONGEST_SPAN = 256
MOST_SHARED_COLUMNS = 16  # the widest tile that leaves registers for a second block on its SM


class Codes(NamedTuple):
    """What a kernel knows about a coded operand when it is compiled."""

    bits: int
    table: DType
    scales: DType
    span: int  # stored columns, from a multiple of this on, that are sure to share a scale
    is_group: bool  # and no more do
    quantized: Quantized | None = None  # None for a Codebook
    is_transposed: bool = False  # true if K runs down the stored rows, as in a layer's gradient

    @classmethod
    def of(cls, x: Matrix) -> Codes | None:
        if not (x.storage and isinstance(form := x.storage.format, Coding | Quantization)):
            return None
        group = form.group if isinstance(form, Coding) else form.block[1]
        is_whole_row = group >= (x.rows if x.is_transposed else x.cols)
        span = LONGEST_SPAN if is_whole_row else math.gcd(group, LONGEST_SPAN)
        if isinstance(form, Coding):
            _, table, scales = x.storage.arrays
            return cls(form.bits, table.dtype, scales.dtype, span, span == group, None, x.is_transposed)
        kind = Quantized.of(x.storage)  # the other operand is put in the order of the stored columns first
        kind = kind._replace(extras=tuple([name for name in kind.extras if name != "places"]))
        return cls(form.bits, F32, kind.scales, span, span == group, kind, x.is_transposed)

    @property
    def name(self) -> str:
        return self.quantized.format if self.quantized else f"{self.bits}_bits"

    @property
    def registers(self) -> int:
        """What a main loop holds beside its fragments: words of short codes, and their early lookups."""
        return 8 if (self.table_bytes and self.bits < 8) or self.is_transposed else 0

    @property
    def is_interleaved(self) -> bool:
        return self.quantized is not None and self.quantized.is_interleaved

    @property
    def rows_apart(self) -> int:
        """The distance between the two stored rows whose scales a lane holds in one word."""
        return 1 if self.is_transposed else 8

    @property
    def has_zero_points(self) -> bool:
        return self.quantized is not None and "zero_points" in self.quantized.extras

    @property
    def has_nested_scales(self) -> bool:
        return self.quantized is not None and "scale_table" in self.quantized.extras

    @property
    def table_bytes(self) -> int:
        if self.quantized and self.quantized.format != "nf4":
            return 0
        return _ENTRY_BYTES * (16 if self.bits == 2 else 256) + _NESTED_BYTES * self.has_nested_scales

    def column_words(self, column: Value) -> list[tuple[Value, Value, Sequence[Index]]]:
        """Return each word of a row that has the code in `column` or the one 8 further on.

        A word is its byte in the row, the rotation that `paired` takes, and the pairs that are then wanted.
        """
        if not self.is_interleaved:
            return [(x * self.bits // 32 * 4, x * self.bits % 32, [0]) for x in (column, column + 8)]
        chunk, turn = 128 // self.bits, column % 2 * self._halves[1]
        byte, pair = column // chunk * 16 + column % 8 // 2 * 4, column % chunk // 8
        if "fp4" in self.name:  # no rotation turns one of its pairs into another
            return [(byte, turn, [(pair + x).view(U32) for x in range(2)])]
        return [(byte, turn + pair * (8 if self.table_bytes else 4), [0, 1])]

    def paired(self, upper: Value, lower: Value, turn: Value) -> Value:
        """Return a word whose pairs each have one code from each of two rows' words."""
        if self.bits == 8 or self.name == "int4":  # whole bytes move, which takes one instruction
            selector = (0x6240 if self.bits == 8 else 0x4400) + turn // 8 * 0x1111
            return lang.permute_bytes(upper, lower, lang.opaque(selector).view(U32))
        mask, distance = self._halves
        first, second = lang.rotate_right(upper, turn), lang.rotate_right(lower, turn - distance)
        return second ^ (first ^ second) & lang.opaque(lang.lift(mask, U32).view(I32)).view(U32)

    @property
    def _halves(self) -> tuple[int, int]:
        """The bits of a word that hold the first code of each pair, and how much higher the second lies."""
        if self.bits != 4 or self.table_bytes:
            return 0xFFFFFFFF // (2**self.bits + 1), self.bits
        return sum(1 << bit_place(self.name, pair, 0, bit) for pair in range(4) for bit in range(4)), 16


def places_of(x: Matrix) -> Matrix | None:
    """Return where each column is stored, if `x` is a QuantizedWeight that has an order."""
    if x.storage and isinstance(x.storage.format, Quantization):
        return x.storage.format.named(x.storage.arrays).get("places")
    return None


def codes_of(x: Matrix) -> Matrix:
    """Return the codes' bytes, with its batch axes. The matrices of a stack lie one below the other."""
    assert x.storage
    codes = x.storage.arrays[0]
    strides = tuple([step // ROW_STRIDE * codes.strides[0] for step in x.strides[:-2]])
    rows = x.rows if any(strides) else codes.rows
    return codes.viewed((*x.shape[:-2], rows, codes.cols), strides + codes.strides)


@lru_cache(maxsize=1024)
def can_decode(x: Matrix) -> bool:
    """Return whether a kernel can decode `x`, whose last axis is K, straight into fragments."""
    if x.storage is None or Codes.of(x) is None or x.dtype not in (F16, BF16) or x.is_transposed:
        return False
    if places_of(x) and any(x.strides[:-2]):  # each expert would need its own copy of the other operand
        return False
    is_near = all(max(map(abs, y.region.extent)) < 2**31 for y in x.storage.arrays[1:])  # for 32-bit offsets
    return is_near and fits_tma(codes_of(x))


def arguments(name: str, x: Matrix) -> dict[str, Argument]:
    """Return what a decoder reads beside the codes."""
    assert x.storage
    found = stride_arguments(f"{name}_matrix", x, max(x.rows, 1) * ROW_STRIDE)
    if not isinstance(x.storage.format, Coding):
        return found | quantized.scale_arguments(name, x.storage)
    _, table, scales = x.storage.arrays
    found |= {f"{name}_table": table.region, f"{name}_table_step": table.strides[0]}
    sizes = zip(("rows", "cols", "down", "across"), (x.rows, scales.cols, *scales.strides), strict=True)
    found |= {f"{name}_scales": scales.region} | {f"{name}_scales_{key}": size for key, size in sizes}
    return found | Divisor.arguments(f"{name}_group_size", x.storage.format.group)


class Table:
    """Shared memory has a copy of the table for each lane, in that lane's bank, so lookups never meet.

    With 4 or 2 bits, an entry is the pair of values for two codes. One copy of the table of `nested` scales
    follows, if there is one.
    """

    def __init__(
        self, codes: Codes, dtype: DType, values: Global, step: Index = 1, nested: Global | None = None
    ) -> None:
        self.codes, self.dtype, self.values, self.step, self.nested = codes, dtype, values, step, nested
        self.memory = lang.shared(codes.table_bytes, align=_ENTRY_BYTES)
        self.chunks = (codes.table_bytes - _NESTED_BYTES * codes.has_nested_scales) // 16
        self.mine = (self.memory + lang.thread_index() % 32 * 4).operand.view(U32)

    def prefetch(self, thread: Value) -> None:
        """Bring the values to the L2. Each thread takes eight."""
        lang.prefetch(self.values, 8 * thread * self.step, 8 * thread < 2**self.codes.bits)
        if self.nested:
            lang.prefetch(self.nested, 8 * thread, thread < 32)

    def read(self, threads: int) -> list[tuple[Value, list[Value]]]:
        """Load this thread's share of the table for `write`. Only the first `threads` threads call it."""
        bits, count = self.codes.bits, self.chunks
        chunks = [(first + lang.thread_index()) % count for first in range(0, count, threads)]
        entries = (chunk // (_ENTRY_BYTES // 16) for chunk in chunks)
        pairs = ((x, x) if bits == 8 else (x & 2**bits - 1, x >> bits) for x in entries)
        words = (lang.pack_pair(*(self.values[self.step * x].to(self.dtype) for x in pair)) for pair in pairs)
        share = [(4 * chunk, [word] * 4) for chunk, word in zip(chunks, words, strict=True)]
        if self.nested:
            first = lang.thread_index() % 128 * 2
            share.append((4 * count + first, [self.nested[first + i].view(U32) for i in range(2)]))
        return share

    def write(self, share: Iterable[tuple[Value, list[Value]]]) -> None:
        for place, words in share:
            self.memory.view(U32).store_vector(place, words)

    def nested_scale(self, code: Value) -> Value:
        return self.memory.view(U32)[4 * self.chunks + code.view(I32)]

    def _entry(self, word: Value, byte: Index) -> Value:
        selector = lang.lift(_ENTRY_BYTES, U32) << lang.lift(byte, U32) * 8
        return Shared(lang.dot_bytes(word, selector, self.mine).view(I32), U32)[0]

    def pair(self, word: Value, place: Index) -> Value:
        """Return the values of a word's codes `2 * place` and the next. A traced `place` is a U32."""
        if self.codes.bits == 8:
            return lang.permute_bytes(self._entry(word, 2 * place), self._entry(word, 2 * place + 1), 0x5410)
        if self.codes.bits == 4:
            return self._entry(word, place)
        return self._entry(word >> place % 2 * 4 & 0x0F0F0F0F, place // 2)
