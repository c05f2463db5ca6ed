"""A kernel that finds each float64 sum from its residues, and runs the epilogue. See `core/moduli.py`.

The sum is that of each residue times its modulus's weight, less a multiple of the moduli's product. Those
have 110 bits, so each is cut into three limbs, whose sums float64 holds exactly.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch
from gemmsmith.core.moduli import MODULI, PRODUCT, weight
from gemmsmith.core.problem import Matrix, Result
from gemmsmith.kernels.epilogue.elementwise import THREADS, spread, thread_cursor
from gemmsmith.kernels.epilogue.output import Output
from gemmsmith.kernels.epilogue.row_scales import power_of_two, scale_exponent
from gemmsmith.lang import F64, I64, Arguments, Value, lift
from gemmsmith.lang.deferred import program_of

_RUN = 4  # neighbours that one thread takes
_LIMB_BITS, _LIMBS = 37, 3
_LIMB = 2.0**_LIMB_BITS


class Residues(NamedTuple):
    """One accumulator. The sums of squares of A's rows and of B's columns broadcast against the result."""

    planes: Matrix  # has a first axis of moduli
    of_rows: Matrix
    of_columns: Matrix


def launch(result: Result, accumulators: Sequence[Residues]) -> Launch:
    planes = {}
    for x in accumulators:
        planes[f"x{len(result.operands)}"] = x.planes.region
        first = x.planes.viewed(x.planes.shape[1:], x.planes.strides[1:])
        result = result.with_matrices(result.outs, (*result.operands, first, *x[1:]), result.stored)
    result = result.transposed() if result.out.is_column_major else result
    blocks, grid = spread(result.out, result.out.cols, _RUN, 1)
    output = Output.of(result, reads=_RUN, writes=_RUN)
    arguments: dict[str, Argument] = {**output.arguments(result), **grid, **planes}
    arguments["plane_stride"] = accumulators[0].planes.strides[0]
    program = program_of(reconstruct, output, len(accumulators), name="from_residues", threads=THREADS)
    return Launch(program, blocks, arguments)


def reconstruct(output: Output, count: int, args: Arguments) -> None:
    cursor, stride = thread_cursor(output, _RUN, args, 1), args.scalar("plane_stride", I64)
    own = cursor.arrays.operands[-len(Residues._fields) * count :]
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    accs = []
    for planes, *squares in zip(own[::3], own[1::3], own[2::3], strict=True):
        residues = zip(
            *[cursor.load(planes, 0, 0, _RUN, stride * i) for i in range(len(MODULI))], strict=True
        )
        of_rows, of_columns = ([*map(scale_exponent, cursor.load(x, 0, 0, _RUN))] for x in squares)
        accs.append(
            [
                _whole(x) * power_of_two(-(i + j))
                for x, i, j in zip(residues, of_rows, of_columns, strict=True)
            ]
        )
    cursor.store_each(cursor.finish(accs))


def _limbs(x: int) -> list[float]:
    return [float(x >> _LIMB_BITS * i & 2**_LIMB_BITS - 1) for i in range(_LIMBS)]


def _whole(residues: Sequence[Value]) -> Value:
    """Return the integer nearest zero that has these residues. It is exact if float64 can hold it."""
    sums = [lift(0.0, F64)] * _LIMBS
    for residue, modulus in zip(residues, MODULI, strict=True):
        x = residue.to(F64)
        sums = [lang.fma(x, limb, total) for limb, total in zip(_limbs(weight(modulus)), sums, strict=True)]
    turns = lang.apply("rint", sums[-1] * (_LIMB ** (_LIMBS - 1) / PRODUCT))
    low, middle, high = (
        lang.fma(turns, -limb, total) for limb, total in zip(_limbs(PRODUCT), sums, strict=True)
    )
    carry = lang.apply("rint", low * (1 / _LIMB))  # or the upper limbs' sum would be rounded without it
    return lang.fma(lang.fma(high, _LIMB, middle + carry), _LIMB, lang.fma(carry, -_LIMB, low))
