"""The shapes of a call whose epilogue reduces, and the plainer calls that it is made of.

These functions read only `shape`, so a call's leaves can be Views or a framework's arrays.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gemmsmith.core.branches import has_different_widths
from gemmsmith.core.call import Call, formats_of, leaves
from gemmsmith.core.dtypes import asked_dtypes
from gemmsmith.core.shapes import Shape, blame, branch_shapes, check_broadcast, checked_shape, result_shape
from gemmsmith.expression import Recording
from gemmsmith.expression.pieces import Piece
from gemmsmith.expression.reductions import REUSE, Reduction, reduces, split

_NEEDING_A_VALUE = "max", "min", "argmax", "argmin"


def recording_of(piece: Piece, epilogue: Recording, first_arrays: Sequence[Any] = ()) -> Recording:
    """Return part of an epilogue with its own arrays and numbers."""
    arrays = (*first_arrays, *(epilogue.arrays[i] for i in piece.arrays))
    return Recording(piece.expression, arrays, tuple([epilogue.numbers[i] for i in piece.numbers]))


def unreduced(call: Call) -> Call:
    """Return the call that would store every element: of the whole outputs, then of what is reduced."""
    epilogue = recording_of(split(call.epilogue.expression).values, call.epilogue)
    return call._replace(epilogue=epilogue, outs=()).with_options(out_dtype=None)


def matrix_axes(call: Call) -> tuple[int | None, int | None]:
    """Return the axes of the product's rows and of its columns, from the end. A vector lacks one."""
    if call.options.subscripts is not None:
        rank = len(result_shape(call))
        return -2 if rank > 1 else None, -1 if rank else None
    has_rows, has_columns = len(call.a.shape) > 1, len(call.bs[0].shape) > 1
    return -1 - has_columns if has_rows else None, -1 if has_columns else None


def reductions_of(call: Call) -> list[Reduction]:
    """Return the epilogue's reductions, with their axes counted from the end."""
    shape, allowed, found = result_shape(call), matrix_axes(call), []
    for x in split(call.epilogue.expression).reductions:
        if (axis := x.axis - len(shape) * (x.axis >= 0)) not in allowed:
            choices = " or ".join(str(i) for i in reversed(allowed) if i is not None)
            raise ValueError(
                f"`{x.kind}` can reduce a product's rows or columns, and axis {x.axis} of its shape {shape} "
                f"is neither. {f'Use the axis {choices}, or reduce' if choices else 'Reduce'} the result."
            )
        found.append(x._replace(axis=axis))
    return found


def reduced_shape(shape: Shape, reduction: Reduction) -> Shape:
    axis = reduction.axis % len(shape)
    return (*shape[:axis], *(1,) * reduction.keepdims, *shape[axis + 1 :])


def output_shapes(call: Call, *, checked: bool = False) -> list[Shape]:
    """Return each result's shape, for any call. Unless they are `checked`, sizes may be symbolic."""
    if has_different_widths(call) or not reduces(call.epilogue.expression):
        return branch_shapes(call, checked_shape if checked else result_shape)
    return _checked_shapes(call) if checked else _shapes(call)


def _shapes(call: Call) -> list[Shape]:
    shape, reductions = result_shape(call), reductions_of(call)
    shapes = [shape] * call.epilogue.expression.outputs
    for place, read, _ in split(call.epilogue.expression).reduced:
        if len({reductions[i][1:] for i in read}) > 1:
            raise ValueError(
                "the reductions that make one output must have the same `axis` and `keepdims`. "
                "Return each of them, and combine the results."
            )
        shapes[place] = reduced_shape(shape, reductions[read[0]])
    return shapes


def _checked_shapes(call: Call) -> list[Shape]:
    asked_dtypes(call)  # counts the outs
    shape, shapes = checked_shape(unreduced(call)), _shapes(call)
    for kind, axis, _ in reductions_of(call):
        if kind in _NEEDING_A_VALUE and not shape[axis]:
            raise ValueError(f"the product has shape {shape}, and `{kind}` of an empty axis has no value")
    for place, _, arithmetic in split(call.epilogue.expression).reduced:
        if call.outs and (form := next(formats_of(call.outs[place]), None)):
            raise TypeError(f"a reduced output needs a plain array as its out, not a {form.name}")
        for x in recording_of(arithmetic, call.epilogue).arrays if arithmetic else ():
            _check_beside_reduced(x, shapes[place])
    for out, wanted in zip(call.outs, shapes, strict=False):
        if tuple(out.shape) != wanted:
            raise ValueError(f"out has shape {tuple(out.shape)}, and its output has shape {wanted}")
    return shapes


def _check_beside_reduced(x: Any, shape: Shape) -> None:
    try:
        check_broadcast([x], shape, "an")
    except ValueError:
        reason = (
            f"an array of shape {tuple(x.shape)} meets a reduced value of shape {shape}, and must broadcast "
            f"to that shape: {REUSE}"
        )
        raise blame(ValueError(reason), getattr(next(leaves(x), None), "slot", None)) from None
