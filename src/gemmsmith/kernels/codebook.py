"""A Codebook's elements inside a kernel: decoded as they are loaded, and encoded as they are stored."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Argument
from gemmsmith.core.problem import FormatArrays
from gemmsmith.formats.coding import Coding
from gemmsmith.kernels.division import Divisor
from gemmsmith.kernels.quantized import rounded_run
from gemmsmith.lang import F32, I32, I64, U8, Arguments, DType, Global, Index, Value, Var, lift, when, where


class Coded(NamedTuple):
    """What a kernel knows about a Codebook when it is compiled."""

    bits: int
    dtype: DType  # of the table and the scales
    is_dense: bool  # a row's bytes are neighbours

    @classmethod
    def of(cls, storage: FormatArrays) -> Coded:
        codes, table, _ = storage.arrays
        return cls(_coding(storage).bits, table.dtype, codes.strides[1] == 1 or codes.cols == 1)


def _coding(storage: FormatArrays) -> Coding:
    assert isinstance(storage.format, Coding)
    return storage.format


def longest_run(storage: FormatArrays) -> int:
    """Return the most elements of a row that share a scale and have their codes in one vector."""
    coding, codes = _coding(storage), storage.arrays[0]
    aligned = math.gcd(codes.alignment, codes.strides[0]) if Coded.of(storage).is_dense else 1
    return math.gcd(16, coding.shape[1], aligned * 8 // coding.bits)


def arguments(name: str, storage: FormatArrays) -> dict[str, Argument]:
    codes, table, scales = storage.arrays
    return {
        name: codes.region,
        f"{name}_pitch": codes.strides[0],
        f"{name}_step": codes.strides[1],
        f"{name}_table": table.region,
        f"{name}_factors": scales.region,
        f"{name}_factors_pitch": scales.strides[0],
        f"{name}_factors_step": scales.strides[1],
        **Divisor.arguments(f"{name}_group", _coding(storage).group),
    }


class Elements:
    """Row `i` and column `j` are those of the matrix as it is kept."""

    def __init__(self, name: str, coded: Coded, args: Arguments) -> None:
        self.bits = coded.bits
        self.codes, self.pitch = args.pointer(name, U8), args.scalar(f"{name}_pitch", I64)
        self.step = lift(1, I64) if coded.is_dense else args.scalar(f"{name}_step", I64)
        self.table, self.scales = (args.pointer(f"{name}_{x}", coded.dtype) for x in ("table", "factors"))
        self.scale_strides = [args.scalar(f"{name}_factors_{x}", I64) for x in ("pitch", "step")]
        self.group = Divisor.declare(args, f"{name}_group")

    def byte(self, i: Value, j: Value) -> Value:
        return self.pitch * i + self.step * (j // (8 // self.bits))

    def scale(self, i: Value, j: Value, inside: Value) -> Value:
        down, across = self.scale_strides
        return self.scales.load(down * i + across * self.group.divide(j)[0], inside)

    def codes_of(self, i: Value, j: Value, inside: Value, count: int) -> list[Value]:
        """`count` divides `j` and the longest run."""
        bits, size, at = self.bits, count * self.bits // 8, self.byte(i, j)
        loaded = self.codes.load_vector(at, size, inside) if size > 1 else [self.codes.load(at, inside)]
        held = [x.to(I32) for x in loaded]
        if size == 0:
            held = [held[0] >> j % (8 // bits) * bits]
        return [held[n * bits // 8] >> n * bits % 8 & 2**bits - 1 for n in range(count)]

    def load(self, i: Value, j: Value, inside: Value, count: int, dtype: DType) -> list[Value]:
        codes, scale = self.codes_of(i, j, inside, count), self.scale(i, j, inside).to(dtype).to(F32)
        return rounded_run([self.table[code].to(dtype).to(F32) * scale for code in codes], inside, dtype)

    def encoded(self, values: Sequence[Value], scales: Sequence[Value]) -> list[Value]:
        """The table must be the copy that `kernels.copies.table_sort` makes."""
        places = nearest(values, scales, self.table, self.bits)
        return [self.table[2**self.bits + place].to(F32).to(I32).to(U8) for place in places]

    def store(self, i: Value, j: Value, inside: Value, code: Value) -> None:
        assert self.bits == 8  # or threads would share a byte
        with when(inside):
            self.codes[self.byte(i, j)] = code


def nearest(values: Sequence[Value], scales: Sequence[Value], table: Global, bits: int) -> list[Value]:
    """Return the codes that decode nearest to `values`, by bisecting a rising table. NaN counts as zero."""

    def decoded(code: Index, size: Value) -> Value:
        return (table[code].to(F32) * size).to(table.dtype).to(F32)

    searches = []
    for value, scale in zip(values, scales, strict=True):
        x, size = value.to(F32), abs(scale.to(F32))
        x = where(x != x, 0.0, where(scale.to(F32) < 0, -x, x))
        # With nothing above the last entry, the search can't end among the copies of it that pad the table.
        searches.append((lang.apply("fmin", x, decoded(2**bits - 1, size)), size, Var(0)))
    for turn in lang.loop(0, bits, unroll=1):  # unrolled, a large tile would take many seconds to compile
        step = 2 ** (bits - 1) >> turn
        for x, size, above in searches:
            above.set(where(decoded(above + (step - 1), size) < x, above + step, above))
    codes = []
    for x, size, above in searches:
        below = lang.maximum(above, 1) - 1
        codes.append(where(x - decoded(below, size) < decoded(above, size) - x, below, above))
    return codes
