"""Find the types and results of a product that has complex values, and whether NumPy can compute it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from gemmsmith.arrays import COMPLEX32, is_complex, numpy_dtype
from gemmsmith.core.arithmetic import rank
from gemmsmith.core.call import Call, leaves
from gemmsmith.core.dtypes import asked_dtypes
from gemmsmith.core.shapes import checked_shape
from gemmsmith.core.view import View
from gemmsmith.expression import Expression, as_real, integer_outputs, result_dtypes
from gemmsmith.formats.structures import PART_DTYPES, SplitComplex
from gemmsmith.lang import DType
from gemmsmith.lowering.complex_parts import Parts
from gemmsmith.lowering.complex_products import ComplexProduct
from gemmsmith.lowering.passes import after_transforms, copy_values
from gemmsmith.lowering.program import Program
from gemmsmith.lowering.values import COMPLEX_OF, part_dtype, real_types, refuse_extras

CONJUGATE = Expression("t0 = conjugate acc0; return t0")


def multiply(program: Program, call: Call) -> tuple[Any, ...]:
    if call.operator and call.operator.kind.takes_complex:  # its sums are real
        return program.multiply(call.with_matrices(partial(_resolved, program), a=True, b=True, result=True))
    refuse_extras(call, "complex numbers")
    asked = asked_dtypes(call)
    flips = [x is not None and x.expression == CONJUGATE for x in call.transforms]
    call = after_transforms(program, call, [not x for x in flips])
    if program.gpu is None and not call.options.batch_invariant and _suits_numpy(call):
        return program.multiply(call.with_options(out_dtype=_for_numpy(call, asked), precision=None))
    for dtype in (*(x.dtype for x in call.matrices), *(numpy_dtype(x) for x in asked if x is not None)):
        if dtype.char in "gG":
            raise TypeError(f"a complex product can't use {dtype} here. Convert it to complex128 or float64.")

    shape, types, expression = checked_shape(call), real_types(call), call.epilogue.expression
    a, bs = Parts(call.a), tuple(map(Parts, call.bs))
    if len({x.is_complex for x in bs}) > 1:
        raise ValueError("the right operands must be alike, and these mix real with complex")
    for x, flip in ((a, flips[0]), *((b, flips[1]) for b in bs)):
        x.conjugated ^= flip and x.is_complex
    arrays, has_pairs = tuple(map(Parts, call.epilogue.arrays)), a.is_complex or bs[0].is_complex
    real, are_complex = as_real(expression, has_pairs, tuple([x.is_complex for x in arrays]))
    if outs := call.outs:
        _check_outs(outs, are_complex)
    else:
        dtypes = [x.dtype for x in arrays for _ in range(1 + x.is_complex)]
        computed = result_dtypes(real, types.acc, dtypes)
        is_split, usual = SplitComplex in map(type, call.operands), types.results[0]
        integers = integer_outputs(real, types.acc, dtypes)
        for i, (has_imag, cast) in enumerate(zip(are_complex, expression.casts, strict=True)):
            place = i + sum(are_complex[:i])
            own, dtype = computed[place], cast if asked[i] is None else numpy_dtype(asked[i])
            if dtype is None:
                keeps_own = integers[place] or rank(own) > rank(usual) or (has_imag and not has_pairs)
                dtype = own if keeps_own else usual
            elif has_imag and not is_complex(dtype) and not (is_split and dtype in PART_DTYPES):
                raise _drops_imaginary_part(dtype)
            outs += (_new_result(program, shape, dtype, has_imag=has_imag, is_split=is_split),)
    sums = None if call.options.acc_dtype is None else part_dtype(call.options.acc_dtype)
    bare = call._replace(transform_a=None, transform_b=None).with_options(out_dtype=None, acc_dtype=sums)
    ComplexProduct(program, bare, types, a, bs, arrays, tuple(map(Parts, outs))).add()
    return outs


def _resolved(program: Program, x: Any) -> Any:
    """Return `x`, or a plain copy of it if it is lazily conjugated."""
    if type(x) is not View or not x.conjugated:
        return x
    copy_values(program, x, copy := program.temporary(x.shape, x.dtype))
    return copy


def _suits_numpy(call: Call) -> bool:
    dtypes = [x.dtype for x in call.matrices]
    if SplitComplex in map(type, call.matrices) or COMPLEX32 in dtypes:
        return False
    if any(view.conjugated for x in call.matrices for view in leaves(x)):
        return False
    options, operands = call.options, dtypes[: len(call.operands)]
    return not any(map(is_complex, operands)) or (
        len(set(operands)) == 1 and options.acc_dtype is None and options.precision in (None, "split")
    )


def _for_numpy(call: Call, asked: Sequence[Any]) -> tuple[Any, ...]:
    """Return the `out_dtype` that keeps a real function of a complex product real."""
    expression, arrays, _ = call.epilogue
    dtype = call.a.dtype
    if dtype.kind != "c":
        return tuple(asked)
    computed = result_dtypes(expression, dtype, [x.dtype for x in arrays])
    integers = integer_outputs(expression, dtype, [x.dtype for x in arrays])
    return tuple(
        part_dtype(dtype) if x is None and cast is None and y.kind != "c" and not integer else x
        for x, y, cast, integer in zip(asked, computed, expression.casts, integers, strict=True)
    )


def _drops_imaginary_part(dtype: DType) -> TypeError:
    return TypeError(f"the result is complex, and {dtype} would drop its imaginary part")


def _check_outs(outs: Sequence[Any], are_complex: Sequence[bool]) -> None:
    for out, has_imag in zip(outs, are_complex, strict=True):
        if getattr(out, "conjugated", False):
            raise ValueError("out can't be a conjugated view. Conjugate in the epilogue.")
        if has_imag and type(out) is not SplitComplex and not is_complex(out.dtype):
            raise _drops_imaginary_part(out.dtype)


def _new_result(
    program: Program, shape: tuple[int, ...], dtype: DType, *, has_imag: bool, is_split: bool
) -> Any:
    if not has_imag and not is_complex(dtype):
        return program.new(shape, dtype)
    part = part_dtype(dtype)
    if is_split:
        return SplitComplex(program.new(shape, part), program.new(shape, part))
    return program.new(shape, COMPLEX_OF[part])
