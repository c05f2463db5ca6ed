"""Split float32 into two halves of fp16 for `precision="split"`, and check that they are accurate enough.

Each row is scaled by a power of two, so that its largest element lies from 2 ** 14 to 2 ** 15. An element's
high half is its nearest fp16, and its low half is the nearest to the rest. Along K the copy has 16 low
halves, then their high halves, and so on, padded with zeros.

The bound of docs/types.md allows K + 8 units, where a unit is 2 ** -24 of |A| @ |B|. They are spent thus:

- The tensor cores truncate, by up to 11 units in each MMA. The main loop keeps that within K / 2 - 8.
- The halves' rounding, and the product of the two low halves, which is left out, take 20 units.
- A low half may be subnormal, and off by 2 ** -25. That takes K / 4, unless an element is *tiny*.
- Each tiny element is off by at most 2 ** -25 too, and meets one below 2 ** 15. To cover that with K / 8
  units, |A| @ |B| must be at least 2 ** 17 / K for each. Every place where both the row and the column have a
  *large* element gives 2 ** 8.

A row's *margin* is its number of large elements, less those that its tiny ones need. If the margins of a row
and a column add up to K, they have enough large elements in the same places.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch, Region
from gemmsmith.core.problem import VECTOR_BYTES, Matrix
from gemmsmith.kernels import batches, ceil_div, round_up
from gemmsmith.kernels.batches import Batches
from gemmsmith.kernels.copies.teams import THREADS, over_team, team_for
from gemmsmith.kernels.division import Divisor
from gemmsmith.lang import F16, F32, I32, I64, Arguments, Value, Var, loop, when, where
from gemmsmith.lang.deferred import program_of

LEAST_K = 64  # below this, the bound is too tight for tensor cores
RUN = 8  # neighbours that a thread takes at once
_K_MULTIPLE = 16  # of one MMA
_CHECKED_AT_ONCE = 32  # margins, by each thread
_RUNS_ACROSS = 4  # of a block, if the runs go across the rows
_LARGE, _LARGE_FOR_TINY = 2.0**4, 2**9  # a tiny element needs this many large ones, over K
_LEAST_NORMAL = 2.0**-14  # of fp16. Tensor cores align a smaller element's products too coarsely.
_FRACTION_BITS, _BIAS, _TOP = 23, 127, 14


def padded_k(k: int) -> int:
    return 2 * round_up(k, _K_MULTIPLE)


@dataclass(frozen=True)
class _Kernel:
    batch_axes: int
    runs_along_k: bool
    by_vector: bool
    team: int  # threads that share out K

    @property
    def apart(self) -> int:
        return 1 if self.runs_along_k else _RUNS_ACROSS

    @property
    def block_rows(self) -> int:
        return THREADS // self.team * (1 if self.runs_along_k else RUN)


def launch(x: Matrix, halves: Matrix, scales: Region, margins: Region) -> Launch:
    """K is the last axis of `x` and of `halves`, which has whole runs along its contiguous axis.

    `scales` and `margins` have one element for each row of every matrix. A scale undoes its row's.
    """
    along_k = halves.strides[-1] == 1
    lines = x if along_k else x.transposed()
    is_aligned = x.alignment == VECTOR_BYTES and math.gcd(lines.cols, *lines.strides[:-1]) % 4 == 0
    team = team_for(ceil_div(x.cols, RUN), 2) if along_k else THREADS // _RUNS_ACROSS
    kernel = _Kernel(len(x.shape) - 2, along_k, is_aligned and lines.strides[-1] == 1, team)
    blocks = ceil_div(x.rows, kernel.block_rows)
    arguments: dict[str, Argument] = {"scales": scales, "margins": margins, "rows": x.rows, "k": x.cols}
    for name, y in (("x", x), ("halves", halves)):
        arguments |= {name: y.region, f"{name}_down": y.strides[-2], f"{name}_along": y.strides[-1]}
        arguments |= batches.stride_arguments(name, y)
    arguments |= {"tiny": max(4 / x.cols, _LEAST_NORMAL), "need": _LARGE_FOR_TINY / x.cols}
    arguments |= Divisor.arguments("matrix_blocks", blocks) | batches.size_arguments(x)
    program = program_of(split, kernel, name="split_into_halves", threads=THREADS)
    return Launch(program, x.batches * blocks, arguments)


def split(kernel: _Kernel, args: Arguments) -> None:
    """Read the rows twice: for their largest elements, and then from the cache for their halves."""
    along_k, thread, batch = kernel.runs_along_k, lang.thread_index(), Batches(args, kernel.batch_axes)
    rows, k, tiny = args.scalar("rows", I32), args.scalar("k", I32), args.scalar("tiny", F32)
    matrix, block = Divisor.declare(args, "matrix_blocks").divide(lang.block_index())
    member = thread // kernel.apart % kernel.team
    row = block * kernel.block_rows + (thread // kernel.team if along_k else thread % kernel.apart * RUN)
    x, halves = args.pointer("x", F32), args.pointer("halves", F16)
    (x_down, x_along), (down, along) = (
        [args.scalar(f"{name}_{axis}", I64) for axis in ("down", "along")] for name in ("x", "halves")
    )
    source = batches.offset(batch.indices(matrix), batch.strides("x", I64)) + x_down * row
    target = batches.offset(batch.indices(matrix), batch.strides("halves", I64)) + down * row
    owners = [0] * RUN if along_k else list(range(RUN))  # of each element of a run, among the thread's rows

    def runs() -> Iterator[tuple[Value, list[Value]]]:
        """Loop over the thread's runs, and yield where each lies along K. Past the edges they are zeros."""
        step, packed_k = RUN if along_k else 1, (k + (_K_MULTIPLE - 1)) // _K_MULTIPLE * _K_MULTIPLE
        for at in loop(member * step, where(row < rows, packed_k, 0), kernel.team * step, unroll=4):
            start = source + x_along * at
            inside = [at + i < k if along_k else (at < k) & (row + i < rows) for i in range(RUN)]
            if kernel.by_vector:
                yield at, [y for i in (0, 4) for y in x.load_vector(start + i, 4, inside[i])]
            else:
                yield (
                    at,
                    [x.load(start + (x_along if along_k else x_down) * i, inside[i]) for i in range(RUN)],
                )

    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    own_peaks = [Var(0.0) for _ in set(owners)]
    for _, run in runs():
        for owner, value in zip(owners, run, strict=True):
            own_peaks[owner].set(lang.maximum(own_peaks[owner], abs(value)))
    peaks = over_team(own_peaks, lang.maximum, kernel.team, kernel.apart)
    exponents = [lang.maximum((abs(y).view(I32) >> _FRACTION_BITS) - _TOP, 1) for y in peaks]
    factors = [(2 * _BIAS - y << _FRACTION_BITS).view(F32) for y in exponents]

    larges, tinies = ([Var(0) for _ in peaks] for _ in range(2))
    for at, run in runs():
        scaled = [value * factors[owner] for owner, value in zip(owners, run, strict=True)]
        for owner, value, size in zip(owners, run, map(abs, scaled), strict=True):
            larges[owner].set(larges[owner] + (size >= _LARGE).to(I32))
            tinies[owner].set(tinies[owner] + ((size < tiny) & (value != 0)).to(I32))
        highs = [value.to(F16) for value in scaled]
        place = target + along * (at + at // _K_MULTIPLE * _K_MULTIPLE)
        halves.store_vector(
            place, [(y - high.to(F32)).to(F16) for y, high in zip(scaled, highs, strict=True)]
        )
        halves.store_vector(place + along * _K_MULTIPLE, highs)
    counts = over_team([*larges, *tinies], operator.add, kernel.team, kernel.apart)

    scales, margins, need = (
        args.pointer("scales", F32),
        args.pointer("margins", I32),
        args.scalar("need", F32),
    )
    for i, (peak, exponent) in enumerate(zip(peaks, exponents, strict=True)):
        with when((member == 0) & (row + i < rows)):
            index = matrix.to(I64) * rows + (row + i)
            scales[index] = (exponent << _FRACTION_BITS).view(F32)
            margins[index] = _margin(peak, counts[i], counts[len(peaks) + i], k, need)


def _margin(peak: Value, larges: Value, tinies: Value, k: Value, need: Value) -> Value:
    """Return twice a row's margin, plus 1 if it has no tiny element. With an infinity or a NaN, it fails."""
    margin = where(tinies > 0, 2 * (larges - (tinies.to(F32) * need).to(I32) - 1), 2 * larges + 1)
    return where(peak == 0, 2 * k + 1, where(peak < math.inf, margin, -2))


def check_launch(margins: Sequence[Region], k: int, flag: Region) -> Launch:
    """Set `flag` to 1 if the halves keep the bound, and else to 0. The first margins are A's."""
    arguments: dict[str, Argument] = {"k": k, "flag": flag}
    for i, x in enumerate(margins):
        arguments |= {f"margins_{i}": x, f"count_{i}": x.shape[0]}
    program = program_of(check, len(margins), name="check_halves", threads=THREADS)
    return Launch(program, 1, arguments)


def check(operands: int, args: Arguments) -> None:
    """Pair the least margin of the rows that have a tiny element with the least of the other side."""
    k, thread = args.scalar("k", I32), lang.thread_index()
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    least = [Var(k) for _ in range(4)]  # of A's rows, of those with a tiny element, and the same for B
    for i in range(operands):
        margins, count = args.pointer(f"margins_{i}", I32), args.scalar(f"count_{i}", I32)
        of_all, with_tiny = least[2:] if i else least[:2]
        for first in loop(0, count, THREADS * _CHECKED_AT_ONCE, unroll=1):
            places = [first + thread + j * THREADS for j in range(_CHECKED_AT_ONCE)]
            words = [margins[lang.minimum(at, count - 1)] for at in places]
            of_all.set(reduce(lang.minimum, [of_all, *(x >> 1 for x in words)]))
            with_tiny.set(reduce(lang.minimum, [with_tiny, *(where(x & 1 == 0, x >> 1, k) for x in words)]))
    a, tiny_a, b, tiny_b = over_team(least, lang.minimum, THREADS)
    passes = ((tiny_a == k) | (tiny_a + b >= k)) & ((tiny_b == k) | (tiny_b + a >= k))
    with when(thread == 0):
        args.pointer("flag", I32)[0] = passes.to(I32)
