"""Rewrite a product by a weight with `activations="fp8"` as a quantizing step and a product of fp8."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gemmsmith.core.call import Call, Operand, Part, as_operand
from gemmsmith.core.dtypes import types_for
from gemmsmith.core.formats import BlockScales
from gemmsmith.core.gathers import is_gathered
from gemmsmith.core.problem import SCALE_BLOCK, rows_per_scale
from gemmsmith.core.shapes import branch_shapes
from gemmsmith.core.view import View
from gemmsmith.expression import Recording
from gemmsmith.expression.rewrites import with_scaled_accumulators
from gemmsmith.formats.activations import asks_for_fp8
from gemmsmith.formats.groups import group_rows
from gemmsmith.formats.quantization import Quantization
from gemmsmith.kernels import ceil_div
from gemmsmith.lang import BF16, E4M3, F16, F32
from gemmsmith.lowering.passes import after_transforms, copy_values
from gemmsmith.lowering.program import Program, Quantize


def can_quantize(call: Call) -> bool:
    """Return whether the fp8 tensor cores can run the call. Otherwise its activations keep their type.

    A product along a weight's rows, such as the backward one, never quantizes.
    """
    weights, x, is_left = _sides(call)
    options, other = call.options, as_operand(x)
    if call.operator or call.transforms[not is_left] or options.precision or options.acc_dtype is not None:
        return False
    if options.subscripts is not None or not options.reads_operands or (is_left and len(call.bs) > 1):
        return False
    if other.encoding or other.structure or not x.shape or 0 in x.shape:
        return False
    spec, views, _ = call.flatten()
    if types_for(spec, views).multiplied[is_left] not in (F16, BF16, F32):
        return False
    if not all(asks_for_fp8(w) and w.transposed != is_left and 0 not in w.shape for w in weights):
        return False
    forms = [w.encoding.kind for w in weights]
    return all(map(_suits_kernels, forms)) and len({x.block[0] for x in forms if x.blocks[0] > 1}) < 2


def _sides(call: Call) -> tuple[Sequence[Any], Any, bool]:
    """Return the weights, the activations, and whether the weight is the left operand."""
    return ((call.a,), call.bs[0], True) if asks_for_fp8(call.a) and call.bs else (call.bs, call.a, False)


def _suits_kernels(form: Quantization) -> bool:
    (rows, cols), (down, across) = form.block, form.blocks
    fits_rows = down == 1 or rows_per_scale(down, form.shape[-2]) == rows
    return fits_rows and (across == 1 or cols == SCALE_BLOCK) and not form.extras


def quantized(program: Program, call: Call) -> Call:
    """Add the steps that quantize the activations, and return the product that remains.

    The activations have a scale for each 128 of K if a weight does, and otherwise one for each token.
    """
    spec, views, _ = call.flatten()
    branch_shapes(call)  # an error must name the caller's shapes
    call = call.with_options(out_dtype=types_for(spec, views).results)
    call = after_transforms(program, call)
    weights, x, is_left = _sides(call)
    forms = [w.encoding.kind for w in weights]
    span = SCALE_BLOCK if any(form.blocks[1] > 1 for form in forms) else forms[0].shape[-1]
    codes, of_x = _activations(program, x, span, is_right=is_left)
    values, of_weights = zip(*(_weight(program, w) for w in weights), strict=True)
    if len(x.shape) == 1 or any(y.blocks[1] > 1 or (y.blocks[0] > 1 and y.block[0] > 1) for y in forms):
        k_blocks = ceil_div(forms[0].shape[-1], SCALE_BLOCK)
        of_weights = tuple([_along_k(y, k_blocks, axis=-1 if is_left else -2) for y in of_weights])
        codes, values = _with_scales(codes, of_x), tuple(map(_with_scales, values, of_weights))
    else:
        (expression, own, numbers), scales = call.epilogue, (of_x, *map(_for_epilogue, of_weights, weights))
        epilogue = Recording(with_scaled_accumulators(expression, len(own)), (*own, *scales), numbers)
        call = call._replace(epilogue=epilogue)
    return call._replace(a=values[0], bs=(codes,)) if is_left else call._replace(a=codes, bs=values)


def _activations(program: Program, x: Any, span: int, *, is_right: bool) -> tuple[Any, View]:
    """Return the codes and a matrix of their scales, both lying as `x` does."""
    if is_gathered(x) and not (is_right or x.transposed) and x.data.shape[0]:  # each token is quantized once
        codes, scales = _activations(program, x.data, span, is_right=False)
        gathered = _new_scales(program, (x.shape[0], scales.shape[1]))
        copy_values(program, x._replace(data=scales), gathered)
        return x._replace(data=codes), gathered
    if type(x) is Operand and x.layout:
        copy_values(program, x, x := program.temporary(x.shape, x.dtype, column_major=is_right))
    source = x.data.transposed() if type(x) is Operand and x.transposed else as_operand(x).data
    is_vector = len(source.shape) == 1
    source = source.with_new_axis(-2) if is_vector else source.transposed() if is_right else source
    codes = program.temporary(source.shape, E4M3)
    scales = _new_scales(program, (*source.shape[:-1], ceil_div(source.shape[-1], span)))
    program.steps.append(Quantize(source, codes, scales, span, program.max_sms))
    if is_vector:
        codes = codes.strided(x.shape, (1,))
    elif is_right:
        codes = codes.transposed()
    return codes, scales.transposed() if is_right else scales


def _new_scales(program: Program, shape: tuple[int, ...]) -> View:
    """The Hopper kernel reads a row of scales fastest if it is aligned."""
    return program.temporary(shape, F32) if shape[-1] > 1 else program.new(shape, F32)


def _weight(program: Program, w: Operand) -> tuple[Operand, View]:
    """Return the weight's e4m3 values and its float32 scales, both lying as `w` does."""
    assert w.encoding
    form, (scales, *_) = w.encoding.kind, w.encoding.arrays
    form.storage(w.data, w.encoding.arrays, "b", w.transposed)  # checks the arrays
    if scales.dtype != F32:
        copy_values(program, scales, scales := program.new(scales.shape, F32))
    values = w.data.strided(form.shape, w.data.strides, dtype=E4M3)
    if w.transposed:
        return Operand(values.transposed(), structure=w.structure), scales
    return Operand(values), scales.transposed()


def _along_k(scales: View, k_blocks: int, axis: int) -> View:
    """Repeat scales that are the same all along K."""
    shape, strides = list(scales.shape), list(scales.strides)
    if shape[axis] == 1:
        shape[axis], strides[axis] = k_blocks, 0
    return scales.strided(shape, strides)


def _with_scales(x: Any, scales: View) -> Operand:
    return as_operand(x)._replace(encoding=Part(BlockScales(), (scales,)))


def _for_epilogue(scales: View, w: Operand) -> Any:
    """An expert's scales are a row of [g, 1, n], and the epilogue reads the row of each token's group."""
    return group_rows(scales.strided(scales.shape[::2], scales.strides[::2])) if w.structure else scales
