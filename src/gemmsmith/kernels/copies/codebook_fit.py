"""The passes over a weight that fit a Codebook.

`runtime.quantizing` has each in NumPy, with the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial

from gemmsmith import lang
from gemmsmith.formats import fitting
from gemmsmith.kernels.codebook import nearest
from gemmsmith.lang import F32, I32, I64, U8, U32, Arguments, DType, Program, Value, Var, loop, when, where
from gemmsmith.lang.deferred import defer

THREADS = 512
TEAM = 16  # neighbouring lanes, which share a group


class _Weights:
    def __init__(self, args: Arguments, dtype: DType) -> None:
        self.data, self.scales = args.pointer("w", dtype), args.pointer("scales", dtype)
        self.rows, self.cols, self.group, self.groups, self.down, self.across = (
            args.scalar(name, I64) for name in ("rows", "cols", "group", "groups", "down", "across")
        )
        self.thread = lang.block_index().to(I64) * THREADS + lang.thread_index()

    def load(self, row: Value, col: Value, inside: Value | bool = True) -> Value:
        return self.data.load(row * self.down + col * self.across, inside).to(F32)


class _Group(_Weights):
    """Teams past the last group have no elements, and stay for their warp's shuffles."""

    def __init__(self, args: Arguments, dtype: DType) -> None:
        super().__init__(args, dtype)
        self.number, self.lane = self.thread // TEAM, self.thread % TEAM
        self.row, self.first = self.number // self.groups, self.number % self.groups * self.group
        self.exists = self.row < self.rows
        self.stop = where(self.exists, lang.minimum(self.first + self.group, self.cols), 0)

    def elements(self) -> Iterator[Value]:
        for col in loop(self.first + self.lane, self.stop, TEAM, unroll=1):
            yield self.load(self.row, col)

    def scale(self) -> Value:
        return self.scales.load(self.number, self.exists).to(F32)

    def set_scale(self, scale: Value) -> None:
        with when(self.exists & (self.lane == 0)):
            self.scales[self.number] = scale.to(self.scales.dtype)


def over_team(name: str, x: Value) -> Value:
    for bit in (8, 4, 2, 1):
        x = lang.apply(name, x, lang.shuffle(x, lang.thread_index() ^ bit))
    return x


def _bin_of(x: Value) -> Value:
    bits = x.view(I32)
    size = ((bits & 2**31 - 1) >> fitting.DROPPED_BITS - 1) + 1 >> 1
    return lang.minimum(lang.maximum(size - fitting.FIRST_BIN, 0), fitting.SIDE - 1) + (
        bits >> 31 & fitting.SIDE
    )


def peaks(args: Arguments, dtype: DType) -> None:
    """A group's scale becomes its element of greatest size. NaN is greater than all."""
    group, most = _Group(args, dtype), Var(0, U32)
    for w in group.elements():
        most.set(lang.maximum(most, w.view(U32) << 1 | ~w.view(U32) >> 31))
    key = over_team("maximum", most)
    group.set_scale(where(key > 1, (key >> 1 | ~key << 31).view(F32), 0.0))


def histogram(args: Arguments, dtype: DType) -> None:
    """An element counts as its scale's square, in integers, whose sums have no order."""
    group, counts = _Group(args, dtype), args.pointer("counts", I64)
    scale = group.scale()
    share = lang.minimum(abs(scale) / args.scalar("largest", F32), 2.0)
    weight = (share * share * args.scalar("whole", F32)).to(I64) + 1
    with when(scale != 0):
        for w in group.elements():
            counts.add(_bin_of(w / scale), weight)


def rescale(args: Arguments, dtype: DType) -> None:
    """Try multiples of the scale, refine each by least squares, and keep the one with the least error."""
    group, factors, snapped = _Group(args, dtype), args.pointer("factors", F32), args.pointer("snapped", F32)
    limits, unit, old = fitting.range_of(dtype), args.scalar("unit", F32), group.scale()

    def storable(x: Value) -> Value:
        size = lang.apply("fmin", lang.apply("fmax", abs(x), limits[0]), limits[1])
        return lang.apply("copysign", size, x).to(dtype).to(F32)

    first = storable(old * factors[0])
    best, least = Var(first), Var(float("inf"))
    for trial in loop(0, args.scalar("trials", I32), unroll=1):
        scale, sums = storable(old * factors[trial]), [Var(0.0) for _ in range(3)]
        for w in group.elements():
            x = w / scale * unit
            entry = snapped[_bin_of(x)]
            miss = x - entry
            for total, term in zip(sums, (miss * miss, miss * entry, entry * entry), strict=True):
                total.set(total + term)
        misses, slope, entries = (over_team("add", total) for total in sums)
        refined = storable(scale + scale * where(entries > 0, slope / entries, 0.0))
        change, size = (refined - scale) / scale, scale / first
        error = (misses + change * (change * entries - (slope + slope))) * (size * size)
        best.set(where(error < least, refined, best))
        least.set(where(error < least, error, least))
    group.set_scale(where(old == 0, 0.0, best))


def encode(args: Arguments, dtype: DType, bits: int) -> None:
    """A thread fills a byte. `table` rises, and `names` has its entries' codes."""
    weights, codes, each = _Weights(args, dtype), args.pointer("codes", U8), 8 // bits
    table, names = args.pointer("table", dtype), args.pointer("names", U8)
    row_bytes = (weights.cols + (each - 1)) // each
    row, byte = weights.thread // row_bytes, weights.thread % row_bytes
    with when(row < weights.rows):
        scale = weights.scales[row * weights.groups + byte * each // weights.group]
        masks = [byte * each + i < weights.cols for i in range(each)]
        values = [weights.load(row, byte * each + i, mask) for i, mask in enumerate(masks)]
        packed = lang.lift(0)
        for i, place in enumerate(nearest(values, [scale] * each, table, bits)):
            packed = packed | names.load(place, masks[i]).to(I32) << i * bits
        codes[row * args.scalar("pitch", I64) + byte] = packed.to(U8)


@cache
def program(kernel: Callable[..., None], dtype: DType, *more: object) -> Program:
    return defer(partial(_call, kernel, (dtype, *more)), f"{kernel.__name__}_{dtype.name}", threads=THREADS)


def _call(kernel: Callable[..., None], settings: tuple[object, ...], args: Arguments) -> None:
    kernel(args, *settings)
