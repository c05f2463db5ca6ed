"""Halve a large product until each piece's scratch memory is bounded.

That memory holds the parts of the operands with `precision="split"`, or a gradient's aligned copy of one.
"""

from __future__ import annotations

import math
from typing import Any

from gemmsmith.arrays import is_complex
from gemmsmith.core import moduli
from gemmsmith.core.branches import has_different_widths
from gemmsmith.core.call import Call, as_operand, formats_of
from gemmsmith.core.checks import check_outs
from gemmsmith.core.dtypes import types_of_any
from gemmsmith.core.pieces import cuts_of
from gemmsmith.core.shapes import checked_shape, result_shape
from gemmsmith.core.view import View
from gemmsmith.lang import F32, F64
from gemmsmith.lowering.passes import copy_values
from gemmsmith.lowering.program import Program, constant
from gemmsmith.lowering.values import part_dtype

MOST_SCRATCH_BYTES = 2**30
MOST_RESIDUE_BYTES = 2**32  # for float64. Each piece converts its own operands, and 8192 ** 3 needs 3 GiB.
MOST_COPY_BYTES = 2**26
_LEAST_ROWS = 2048  # of a copied operand. Halves of fewer would wait to read the other operand again.
_LEAST_COLUMNS = 64  # A product with fewer may run in a kernel that needs no copy.


def needs_pieces(program: Program, call: Call) -> bool:
    """Only a product of strided arrays, with one width and no tile epilogue, can be cut."""
    is_product = call.options.subscripts is None and call.options.reads_operands
    return (
        is_product
        and not (
            call.tile_epilogue or has_different_widths(call) or any(any(formats_of(x)) for x in call.matrices)
        )
        and _excess(program, call) > 1
    )


def _excess(program: Program, call: Call) -> float:
    """Return about how many times its limit the scratch memory is."""
    if call.options.precision == "split":
        return _split_excess(call)
    uses_tma = program.gpu and program.gpu.architecture == "sm_90"
    return _copied_bytes(call) / MOST_COPY_BYTES if uses_tma and call.options.bounds_copies else 0


def _copied_bytes(call: Call) -> int:
    """Count a 16-bit matrix that TMA can't read, unless each piece would copy the other operand again."""
    views = [as_operand(x).data for x in call.operands]
    is_plain = not (call.operator or call.options.params or call.options.symmetry or any(call.transforms))
    if not is_plain or [(len(x.shape), x.dtype.itemsize) for x in views] != [(2, 2)] * 2:
        return 0
    sides, copied = (call.a.shape[0], call.bs[0].shape[1]), [x.is_unaligned for x in views]
    rows, columns = sides if copied[0] else sides[::-1]
    can_halve = sum(copied) == 1 and rows >= _LEAST_ROWS and columns >= _LEAST_COLUMNS
    return int(2 * rows * call.a.shape[1]) if can_halve else 0


def _split_excess(call: Call) -> float:
    def distinct(x: Any) -> int:
        data = as_operand(x).data
        batch = zip(data.shape[:-2], data.strides, strict=False)
        count: int = math.prod(size for size, step in batch if step) * math.prod(data.shape[-2:])
        return count

    is_real, dtype = not any(is_complex(x.dtype) for x in call.operands), part_dtype(call.a.dtype)
    if dtype == F64 and call.a.shape[-1] * (1 if is_real else 2) <= moduli.MOST_K:
        of_a, of_b = distinct(call.a), sum(map(distinct, call.bs))
        elements = of_a + of_b + len(call.bs) * math.prod(result_shape(call))
        # As a real matrix, a complex one has twice the elements. The smaller operand has four times as many.
        return (
            moduli.PLANES * (elements if is_real else 2 * (elements + min(of_a, of_b))) / MOST_RESIDUE_BYTES
        )
    if dtype != F32:
        return 0
    element_bytes = F32.itemsize * (1 if is_real else 8)  # four parts for each element, and then their halves
    return element_bytes * sum(map(distinct, call.operands)) / MOST_SCRATCH_BYTES


def multiply(program: Program, call: Call) -> tuple[Any, ...]:
    """Halve the product along the axis that saves the most. If none can be cut, it takes the plain way."""
    call = call.with_options(symmetry=None)  # a piece's diagonal isn't the whole's
    if not (cuts := cuts_of(call)):
        return program.lower(call.with_options(precision=None))
    shape, (spec, views, _) = checked_shape(call), call.flatten()
    check_outs(call)
    dtypes = types_of_any(spec, tuple([x.dtype for x in views])).results
    is_direct = call.outs and not program.outs_overlap  # or one piece's result may be another's input
    whole = call if is_direct else call._replace(outs=tuple([program.new(shape, x) for x in dtypes]))
    ways = [[cut.piece(whole, *ends, View.sliced, constant) for ends in cut.bounds(2)] for cut in cuts]
    overlap, program.outs_overlap = program.outs_overlap, False
    for piece in min(ways, key=lambda pieces: _excess(program, pieces[0])):
        with program.lending_buffers():
            program.lower(piece)
    program.outs_overlap = overlap
    for copy, out in () if is_direct else zip(whole.outs, call.outs, strict=False):
        copy_values(program, copy, out)
    return call.outs or whole.outs
