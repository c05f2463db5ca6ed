"""Send a call to the rewrite that knows its kinds of matrix."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

from gemmsmith.arrays import is_complex
from gemmsmith.backends.device import Device
from gemmsmith.core.branches import has_branches, has_different_widths
from gemmsmith.core.call import Call, Spec, formats_of
from gemmsmith.core.checks import check_devices
from gemmsmith.core.view import View
from gemmsmith.expression.reductions import reduces
from gemmsmith.formats.activations import asks_for_fp8
from gemmsmith.formats.structures import Diagonal, Dual, LoweredFormat, Zeros
from gemmsmith.lowering import symmetry
from gemmsmith.lowering.program import Program
from gemmsmith.planner.joint import MOST_BRANCHES


def lower(spec: Spec, views: Sequence[View], gpu: Device | None, *, outs_overlap: bool = False) -> Program:
    """Return a call's steps. `views[i]` must have the slot i. With no `gpu`, the steps are for NumPy."""
    program = Program(views, gpu, spec.options.max_sms, _rewrite)
    program.outs_overlap = outs_overlap
    if _quantizes_activations(spec, views):
        program.results = _with_fp8_activations(program, _as_call(spec, views))
    elif (
        spec.options.subscripts is None
        and is_real_and_dense(spec, views)
        and not reduces(spec.epilogue.expression)
        and not _needs_pieces(program, spec, views)
    ):
        is_branched = len(spec.bs) > 1 and _runs_as_branches(spec.bind(views), gpu)
        program.results = (
            program.add_branches(spec, views, None) if is_branched else program.add_product(spec, views, None)
        )
    else:
        program.results = _rewrite(program, _as_call(spec, views))
    return program


def lower_symmetric(spec: Spec, views: Sequence[View], gpu: Device | None) -> Program:
    """Lower a call that multiplies a matrix by its own transpose."""
    ordinary, program = lower(spec, views, gpu), Program(views, gpu, spec.options.max_sms, _rewrite)
    call = _as_call(spec, views)
    program.results = symmetry.multiply(program, call, call.outs or ordinary.results)
    return program


def _as_call(spec: Spec, views: Sequence[View]) -> Call:
    """Return the call as the rewrites take it, in which a number is a function of the caller's numbers."""
    check_devices(views)
    count = len(spec.bind(views).flatten()[2])
    return spec.bind(views, list(map(itemgetter, range(count))))


def _quantizes_activations(spec: Spec, views: Sequence[View]) -> bool:
    if not (any(map(asks_for_fp8, spec.operands)) and is_real_and_dense(spec, views)):
        return False
    from gemmsmith.lowering.activations import can_quantize

    return can_quantize(spec.bind(views))


def _with_fp8_activations(program: Program, call: Call) -> tuple[Any, ...]:
    from gemmsmith.lowering.activations import quantized

    call = quantized(program, call)
    if reduces(call.epilogue.expression) or not _runs_as_branches(call, program.gpu):
        return program.lower(call)
    spec, views, numbers = call.flatten()
    return program.add_branches(spec, views, tuple(numbers))


def _needs_pieces(program: Program, spec: Spec, views: Sequence[View]) -> bool:
    if program.gpu is None or not (spec.options.precision == "split" or any(x.is_unaligned for x in views)):
        return False
    from gemmsmith.lowering.halving import needs_pieces

    return needs_pieces(program, spec.bind(views))


def _runs_as_branches(call: Call, gpu: Device | None) -> bool:
    """Operands of one width could also share a tile, but that rules out split-K and decoding codes."""
    if has_different_widths(call):
        return True
    has_own_family = any(form.family for x in call.operands for form in formats_of(x))
    is_free = gpu is not None and call.options.params is None and not (has_own_family or call.options.max_sms)
    return is_free and len(call.bs) <= MOST_BRANCHES and has_branches(call)


def is_real_and_dense(spec: Spec, arrays: Sequence[Any]) -> bool:
    """Return whether the call has no complex number, and no matrix that must be rewritten."""
    return _needs_no_rewrite(spec) and not any(is_complex(x.dtype) for x in arrays)


@lru_cache(maxsize=4096)
def _needs_no_rewrite(spec: Spec) -> bool:
    return not (
        any(isinstance(form, LoweredFormat) for x in spec.matrices for form in formats_of(x))
        or any(x.expression.has_complex_values for x in spec.functions)
        or is_complex(spec.options.out_dtype)
    )


def _rewrite(program: Program, call: Call) -> tuple[Any, ...]:
    # These are imported at their first use, to keep importing gemmsmith quick.
    from gemmsmith.lowering import complex_numbers, diagonals, duals, einsum, halving, reductions, values

    spec, views, _ = call.flatten()
    if reduces(call.epilogue.expression):
        is_one_step = call.options.subscripts is None and is_real_and_dense(spec, views)
        return reductions.multiply(program, call, is_one_step=is_one_step)
    if _needs_pieces(program, spec, views):
        return halving.multiply(program, call)
    if call.options.subscripts is not None:
        return einsum.multiply(program, values.as_values(call))
    if is_real_and_dense(spec, views):
        return program.multiply(call)
    call = values.as_values(call)
    values.refuse_stored_formats(call)
    kinds = set(map(type, call.matrices))
    if Diagonal in kinds or Zeros in kinds:
        return diagonals.multiply(program, call)
    return (duals if Dual in kinds else complex_numbers).multiply(program, call)  # type: ignore[no-any-return]
