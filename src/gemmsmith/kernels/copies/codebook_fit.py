"""The passes over a weight that fit a Codebook.

`runtime.quantizing` has each in NumPy, with the same bits.
"""

from __future__ import annotations

from gemmsmith import lang
from gemmsmith.formats import fitting
from gemmsmith.kernels.codebook import nearest
from gemmsmith.kernels.copies.block_rounding import TEAM, Block, over_team
from gemmsmith.lang import F32, I32, I64, U8, Arguments, DType, Value, Var, loop, when, where


class _Group(Block):
    def __init__(self, args: Arguments, dtype: DType) -> None:
        super().__init__(args, dtype)
        self.scales = args.pointer("scales", dtype)
        self.scale = self.scales.load(self.number, self.exists).to(F32)


def _bin_of(x: Value) -> Value:
    bits = x.view(I32)
    size = ((bits & 2**31 - 1) >> fitting.DROPPED_BITS - 1) + 1 >> 1
    return lang.minimum(lang.maximum(size - fitting.FIRST_BIN, 0), fitting.SIDE - 1) + (
        bits >> 31 & fitting.SIDE
    )


def histogram(dtype: DType, args: Arguments) -> None:
    """An element counts as its scale's square, in integers, whose sums have no order."""
    group, counts = _Group(args, dtype), args.pointer("counts", I64)
    share = lang.minimum(abs(group.scale) / args.scalar("largest", F32), 2.0)
    weight = (share * share * args.scalar("whole", F32)).to(I64) + 1
    with when(group.scale != 0):
        for w, _ in group.elements():
            counts.add(_bin_of(w / group.scale), weight)


def rescale(dtype: DType, args: Arguments) -> None:
    """Try multiples of the scale, refine each by least squares, and keep the one with the least error."""
    group, factors, snapped = _Group(args, dtype), args.pointer("factors", F32), args.pointer("snapped", F32)
    limits, unit, old = fitting.range_of(dtype), args.scalar("unit", F32), group.scale

    def storable(x: Value) -> Value:
        size = lang.apply("fmin", lang.apply("fmax", abs(x), limits[0]), limits[1])
        return lang.apply("copysign", size, x).to(dtype).to(F32)

    first = storable(old * factors[0])
    best, least = Var(first), Var(float("inf"))
    for trial in loop(0, args.scalar("trials", I32), unroll=1):
        scale, sums = storable(old * factors[trial]), [Var(0.0) for _ in range(3)]
        for w, _ in group.elements():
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
    group.store(group.scales, where(old == 0, 0.0, best))


def encode(bits: int, dtype: DType, args: Arguments) -> None:
    """A thread fills a byte at a time. `table` rises, and `names` has its entries' codes."""
    group, codes, each = _Group(args, dtype), args.pointer("codes", U8), 8 // bits
    table, names = args.pointer("table", dtype), args.pointer("names", U8)
    for first in loop(group.left + group.lane * each, group.right, TEAM * each, unroll=1):
        masks, packed = [first + i < group.cols for i in range(each)], lang.lift(0)
        values = [group.load(group.top, first + i, mask) for i, mask in enumerate(masks)]
        for i, place in enumerate(nearest(values, [group.scale] * each, table, bits)):
            packed = packed | names.load(place, masks[i]).to(I32) << i * bits
        codes[group.top * args.scalar("pitch", I64) + first // each] = packed.to(U8)
