"""Convert float64 to the bytes that `core/moduli.py` multiplies: a plane of residues for each modulus.

It also writes a plane of magnitudes. Those of a row that can't be scaled are zeros, so it fails the check on
the error. Those of a row of zeros are 255, since it has no error.
"""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith import lang
from gemmsmith.backends.interface import Argument, Launch, Region
from gemmsmith.core import moduli
from gemmsmith.core.moduli import MODULI
from gemmsmith.core.problem import Matrix, Result
from gemmsmith.expression import Expression
from gemmsmith.kernels import ceil_div, round_up
from gemmsmith.kernels.epilogue.elementwise import COPY
from gemmsmith.kernels.epilogue.output import Arrays, Cursor, Output
from gemmsmith.kernels.epilogue.row_scales import FRACTION_BITS, is_scalable, power_of_two, scale_exponent
from gemmsmith.kernels.schedulers.tile_order import Place, place_row_by_row, row_by_row
from gemmsmith.lang import F64, I64, U8, U32, U64, Arguments, Value, lift, when, where
from gemmsmith.lang.deferred import program_of

RUN = 8  # neighbours along K that one thread takes
_THREADS = 256
_WORD_BITS = 28  # A scaled value is cut into two words here,
_WORD_BIAS = 2**27  # and this makes each of them positive.
_ROUNDER = 1.5 * 2**FRACTION_BITS  # Adding this rounds to an integer, which is then the sum's low bits.
_SHIFT = 39  # With 2 ** this over a modulus, a multiplication divides any int32 that isn't negative.

# The epilogue of the products of residues. Its array has each plane's modulus above its multiplier.
REMAINDER = Expression(
    "t0 = cast_uint32 acc0; t1 = cast_uint64 t0; t2 = cast_uint32 array0; t3 = cast_uint64 t2; "
    f"t4 = multiply t1 t3; t5 = right_shift t4 #{_SHIFT}; t6 = cast_uint32 t5; t7 = right_shift array0 #32; "
    "t8 = cast_uint32 t7; t9 = multiply t6 t8; t10 = subtract t0 t9; return t10"
)


def launch(source: Matrix, squares: Matrix, planes: Matrix, magnitudes: Matrix, table: Region) -> Launch:
    """K runs along the rows. `planes` has a first axis of moduli, and `table` gets the array of REMAINDER."""
    padded = (*source.shape[:-1], round_up(source.cols, RUN))
    outs = planes.viewed(padded, planes.strides[1:]), magnitudes.viewed(padded)
    result = Result(outs[0], COPY, (source, squares.viewed(source.shape)), more_outs=outs[1:])
    # If columns are contiguous, a warp takes 4 rows, so that its loads and its stores both fill sectors.
    lanes = 8 if source.is_column_major else 32
    across, down = ceil_div(source.cols, lanes * RUN), ceil_div(source.rows, _THREADS // lanes)
    arguments: dict[str, Argument] = {
        **Output.arguments(result),
        **row_by_row(down, across),
        "cols": source.cols,
        "out": planes.viewed((len(MODULI), *padded)).region,
        "plane_stride": planes.strides[0],
        "per_unit": 1 / moduli.magnitude_unit(source.cols),
        "table": table,
    }
    output = Output.of(result, reads=RUN, writes=RUN)
    program = program_of(convert, output, lanes, name="pack_residues", threads=_THREADS, blocks_per_sm=4)
    return Launch(program, source.batches * down * across, arguments)


def convert(output: Output, lanes: int, args: Arguments) -> None:
    arrays, thread = Arrays(output, args), lang.thread_index()
    (source, of_squares), (planes, magnitudes) = arrays.operands, arrays.outs
    number, down, across = place_row_by_row(args)
    row, col = down * (_THREADS // lanes) + thread // lanes, (across * lanes + thread % lanes) * RUN
    cursor = Cursor(arrays, Place(arrays.batch.indices(number), row, col))
    table, stride = args.pointer("table", U64), args.scalar("plane_stride", I64)
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()
    with when((lang.block_index() == 0) & (thread == 0)):
        for i, modulus in enumerate(MODULI):
            table[i] = lift(modulus << 32 | ceil_div(2**_SHIFT, modulus), U64)

    run, (squares,) = cursor.load(source, 0, 0, RUN), cursor.load(of_squares, 0, 0, 1)
    scale, is_usable = power_of_two(scale_exponent(squares)), is_scalable(squares)
    scaled = [where(is_usable, x * scale, 0.0) for x in run]
    with when((cursor.rows_left > 0) & (cursor.cols_left > 0)):
        per_unit = args.scalar("per_unit", F64)
        sizes = [_low_bits(lang.fma(abs(x), per_unit, -0.5) + _ROUNDER) for x in scaled]  # these round down
        sizes = [where(squares == 0, 255, lang.minimum(x, 255)) for x in sizes]
        magnitudes.data.store_vector(cursor.starts[magnitudes], [x.to(U8) for x in sizes])
        words = [_words(x) for x in scaled]
        for i, modulus in enumerate(MODULI):
            planes.data.store_vector(
                cursor.starts[planes] + stride * i, [_residue(x, modulus) for x in words]
            )


def _low_bits(x: Value) -> Value:
    return x.view(U64).to(U32)


def _words(x: Value) -> tuple[Value, Value]:
    """Return the low and the high word of the nearest integer, each plus _WORD_BIAS."""
    high = lang.fma(x, 2.0**-_WORD_BITS, _ROUNDER + _WORD_BIAS)
    low = lang.fma(high - (_ROUNDER + _WORD_BIAS), -(2.0**_WORD_BITS), x)
    return _low_bits(low + (_ROUNDER + _WORD_BIAS)), _low_bits(high)


def _residue(words: Sequence[Value], modulus: int) -> Value:
    """Add up the bytes, each times its place's own residue, and take the remainder of that small sum."""
    if modulus == 256:
        return words[0].to(U8)
    total = lift(-_WORD_BIAS * (1 + 2**_WORD_BITS) % modulus, U32)
    for half, word in enumerate(words):
        places = sum(pow(2, _WORD_BITS * half + 8 * i, modulus) << 8 * i for i in range(4))
        total = lang.dot_bytes(word, places, total)
    quotient = (total.to(U64) * ceil_div(2**32, modulus) >> 32).to(U32)
    return (total - quotient * modulus).to(U8)
