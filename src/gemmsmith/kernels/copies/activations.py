"""A copy of activations in e4m3, with a scale for each span of K. `formats/activations.py` has its meaning.

A team of threads takes one span. It holds the values in registers while it finds the largest, so they are
read once. Only a span too long for that is partly read again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch
from gemmsmith.core.problem import VECTOR_BYTES, Matrix
from gemmsmith.core.view import View
from gemmsmith.formats.activations import LARGEST_CODE, LEAST_SCALE
from gemmsmith.kernels import batches, ceil_div, round_up
from gemmsmith.kernels.batches import Batches
from gemmsmith.kernels.copies.teams import THREADS, over_team, team_for
from gemmsmith.kernels.division import Divisor
from gemmsmith.lang import (
    E4M3,
    F32,
    I32,
    I64,
    U32,
    Arguments,
    DType,
    Value,
    Var,
    loop,
    otherwise,
    when,
    where,
)
from gemmsmith.lang.deferred import program_of

_RUN = 8  # neighbours that a thread moves at once
_MOST_RUNS = 4  # that a thread holds


@dataclass(frozen=True)
class _Kernel:
    dtype: DType
    axes: int  # before K
    by_vector: bool
    team: int
    runs: int
    is_long: bool  # true if a span doesn't fit in the team's registers


def launch(source: View, codes: View, scales: View, span: int) -> Launch:
    """The views have the slots 0, 1 and 2. `codes` and `scales` are row-major, but may pad their rows."""
    *rows, k = source.shape
    x = Matrix(0, source.dtype, (*rows, 1, k), (*source.strides[:-1], 0, source.strides[-1]))
    is_aligned = source.alignment == VECTOR_BYTES and math.gcd(k, *x.strides[:-1]) % _RUN == 0
    needed = ceil_div(min(span, k), _RUN)
    team = team_for(needed, _MOST_RUNS)
    runs = min(ceil_div(needed, team), _MOST_RUNS)
    kernel = _Kernel(x.dtype, len(rows), is_aligned and x.strides[-1] == 1, team, runs, needed > team * runs)
    if (teams := math.prod(scales.shape)) > 2**30:
        raise ValueError(f"these activations need {teams:,} scales, and the limit is {2**30:,}. Take fewer.")
    pitch = codes.strides[-2]
    words = codes.strided((math.prod(rows), round_up(k, _RUN) // 4), (pitch // 4, 1), dtype=U32)
    arguments: dict[str, Argument] = {"x": source.region, "codes": words.region, "scales": scales.region}
    arguments |= {"k": k, "span": span, "teams": teams, "step": x.strides[-1], "pitch": pitch // 4}
    arguments |= Divisor.arguments("spans", scales.shape[-1]) | {"scale_pitch": scales.strides[-2]}
    arguments |= batches.size_arguments(x) | batches.stride_arguments("x", x)
    program = program_of(quantize, kernel, name=f"quantize_{kernel.dtype.name}_to_fp8", threads=THREADS)
    return Launch(program, ceil_div(teams * team, THREADS), arguments)


def quantize(kernel: _Kernel, args: Arguments) -> None:
    x, codes, scales = (
        args.pointer("x", kernel.dtype),
        args.pointer("codes", U32),
        args.pointer("scales", F32),
    )
    batch, span, thread = Batches(args, kernel.axes), args.scalar("span", I32), lang.thread_index()
    team, member = lang.block_index() * (THREADS // kernel.team) + thread // kernel.team, thread % kernel.team
    row, which = Divisor.declare(args, "spans").divide(team)
    first, step, stride = which * span, args.scalar("step", I64), kernel.team * _RUN
    length = where(team < args.scalar("teams", I32), lang.minimum(span, args.scalar("k", I32) - first), 0)
    start = batches.offset(batch.indices(row), batch.strides("x", I64))
    target = args.scalar("pitch", I64) * row + first // 4

    def load(at: Value) -> list[Value]:
        """Return the run that starts `at` elements into the span. Past the span's end it is zeros."""
        if not kernel.by_vector:
            return [x.load(start + step * (first + at + i), at + i < length).to(F32) for i in range(_RUN)]
        count = VECTOR_BYTES // kernel.dtype.itemsize
        vectors = [x.load_vector(start + (first + at + i), count, at < length) for i in range(0, _RUN, count)]
        return [value.to(F32) for vector in vectors for value in vector]

    def store(at: Value, values: list[Value]) -> None:
        pairs = [lang.saturate_pair(values[i], values[i + 1], E4M3) for i in range(0, _RUN, 2)]
        with when(at < length):
            codes.store_vector(
                target + at // 4, [lang.permute_bytes(pairs[i], pairs[i + 1], 0x5410) for i in (0, 2)]
            )

    def the_rest() -> Iterator[Value]:
        if kernel.is_long:
            yield from loop(member * _RUN + kernel.runs * stride, length, stride, unroll=4)

    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    places = [member * _RUN + i * stride for i in range(kernel.runs)]
    held = list(map(load, places))
    own = Var(_largest([value for run in held for value in run]))
    for at in the_rest():
        own.set(lang.maximum(own, _largest(load(at))))
    (peak,) = over_team([own], lang.maximum, kernel.team)
    scale = where(peak == 0, peak, lang.maximum(peak / LARGEST_CODE, LEAST_SCALE))
    with when((member == 0) & (length > 0)):
        scales[args.scalar("scale_pitch", I64) * row + which] = scale

    def store_all(change: Callable[[Value], Value]) -> None:
        for at, run in zip(places, held, strict=True):
            store(at, list(map(change, run)))
        for at in the_rest():
            store(at, list(map(change, load(at))))

    with when((scale > 0) & (scale < math.inf)):
        store_all(partial(_divided, scale, 1.0 / scale))
    with otherwise():
        store_all(lambda value: where(abs(value) == math.inf, lang.apply("copysign", 1.0, value), 0.0))


def _largest(values: list[Value]) -> Value:
    """Return the largest size, or NaN if there is one."""
    return reduce(lang.maximum, map(abs, values))


def _divided(scale: Value, reciprocal: Value, x: Value) -> Value:
    """Return x / scale. A bare product with the reciprocal would round some of fp8's ties the other way."""
    guess = x * reciprocal
    return lang.fma(lang.fma(-guess, scale, x), reciprocal, guess)
