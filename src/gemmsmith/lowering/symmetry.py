"""A matrix times its own transpose. Only one triangle is computed, and a copy mirrors it.

Shapes and strides show which calls could be such a product. Only a call's addresses show whether it is one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gemmsmith.arrays import is_complex
from gemmsmith.core.call import PLAIN, Call, Operand, Part, Spec
from gemmsmith.core.formats import BlockScales
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Symmetry
from gemmsmith.core.view import View
from gemmsmith.expression import Recording
from gemmsmith.expression.form import parse
from gemmsmith.expression.reductions import reduces
from gemmsmith.formats.structures import Conjugates
from gemmsmith.lang import BOOL, F32, F64
from gemmsmith.lowering.complex_numbers import CONJUGATE
from gemmsmith.lowering.passes import elementwise
from gemmsmith.lowering.program import Mirror, Program
from gemmsmith.lowering.terms import rewired
from gemmsmith.lowering.values import COMPLEX_OF, real_types
from gemmsmith.planner.costs.symmetry import is_triangle_faster


class Twins(NamedTuple):
    """The pairs of a call's arrays that must have equal addresses, and of its numbers that must be equal."""

    arrays: tuple[tuple[int, int], ...]
    numbers: tuple[tuple[int, int], ...]

    def hold(self, addresses: Sequence[int], numbers: Sequence[Any]) -> bool:
        same_arrays = all(addresses[i] == addresses[j] for i, j in self.arrays)
        return same_arrays and all(repr(numbers[i]) == repr(numbers[j]) for i, j in self.numbers)


class _Side(NamedTuple):
    """An operand, or an array that goes with one."""

    view: View
    scales: View | None = None
    is_conjugated: bool = False


def _side(x: Any) -> _Side | None:
    """Return None for a format or a layout."""
    if type(x) is not Operand:
        return _Side(x, None, x.conjugated) if type(x) is View else None
    if x.layout or x.structure or not (side := _side(x.data)):
        return None
    match x.encoding:
        case Part(Conjugates()):
            side = side._replace(is_conjugated=not side.is_conjugated)
        case Part(BlockScales(), (scales,)) if own := _side(scales):
            side = side._replace(scales=own.view)
        case Part():
            return None
    if not x.transposed:
        return side
    return side._replace(view=side.view.transposed(), scales=side.scales and side.scales.transposed())


def _are_transposes(x: View, y: View) -> bool:
    """Return whether they would be each other's transposes, if they had the same address."""

    def form(view: View) -> Any:
        axes = [(size, step * (size > 1)) for size, step in zip(view.shape, view.strides, strict=True)]
        while axes and axes[0][0] == 1:
            axes.pop(0)
        return view.dtype, view.low_bits, axes

    return bool(form(x.transposed()) == form(y))


def _row_scales(epilogue: Recording) -> dict[int, View]:
    """Return the scales of the rows and of the columns that the epilogue applies first, by their indices.

    There are none unless their addresses would make them equal, and that is the epilogue's only use of them.
    """
    parsed = parse(epilogue.expression.text)
    if not parsed.steps or parsed.steps[0].operation != "scaled":
        return {}
    names = {x for x in parsed.steps[0].operands if x in parsed.arrays}
    if len(names) != 2 or names & {*parsed.results, *(x for step in parsed.steps[1:] for x in step.operands)}:
        return {}
    i, j = (parsed.arrays[x] for x in parsed.steps[0].operands if x in names)
    x, y = _side(epilogue.arrays[i]), _side(epilogue.arrays[j])
    if not (x and y) or math.prod(x.view.shape[-2:]) == 1 or not _are_transposes(x.view, y.view):
        return {}
    return {i: x.view, j: y.view}


def twins_of(spec: Spec, views: Sequence[View]) -> Twins | None:
    """Return what would make the call symmetric, or None if nothing can."""
    options = spec.options
    if len(spec.bs) > 1 or options.subscripts is not None or spec.operator or spec.tile_epilogue:
        return None
    call = spec.bind(views)
    a, b = _side(call.a), _side(call.bs[0])
    if not (a and b) or min(len(a.view.shape), len(b.view.shape)) < 2 or not _are_transposes(a.view, b.view):
        return None
    params = options.params
    if params is not None and (type(params) is not Params or params.kernel == "stream_k"):
        return None
    if options.batch_invariant or not options.reads_operands or reduces(call.epilogue.expression):
        return None
    if 0 in a.view.shape or a.view.dtype == BOOL or any(type(x) is not View for x in call.outs):
        return None
    if not all(map(_side, call.epilogue.arrays)) or (a.scales is None) != (b.scales is None):
        return None
    pairs = [(a.view, b.view), *([(a.scales, b.scales)] if a.scales and b.scales else [])]
    if row_scales := _row_scales(call.epilogue):
        of_rows, of_columns = row_scales.values()
        pairs.append((of_rows, of_columns))
    of_a, of_b = (x if x and x.expression != CONJUGATE else None for x in call.transforms)
    numbers: tuple[tuple[int, int], ...] = ()
    if of_a or of_b:
        if not (of_a and of_b) or of_a.expression != of_b.expression or of_a.expression.uses_position:
            return None
        for x, y in zip(
            map(_side, (call.a, *of_a.arrays)), map(_side, (call.bs[0], *of_b.arrays)), strict=True
        ):
            if not (x and y) or x.is_conjugated != y.is_conjugated:
                return None
            pairs.append((x.view, y.view))
        numbers = tuple(zip(of_a.numbers, of_b.numbers, strict=True))
    if not all(_are_transposes(x, y) for x, y in pairs):
        return None
    return Twins(tuple(dict.fromkeys((x.slot, y.slot) for x, y in pairs)), numbers)


def multiply(program: Program, call: Call, ordinary: Sequence[View]) -> tuple[Any, ...]:
    """Add a symmetric product. `ordinary` are the results that the call would have if it weren't one."""
    a, b = _side(call.a), _side(call.bs[0])
    assert a
    assert b
    flips = [x is not None and x.expression == CONJUGATE for x in call.transforms]
    has_pairs, shape = is_complex(a.view.dtype), ordinary[0].shape
    conjugates = has_pairs and a.is_conjugated ^ b.is_conjugated ^ flips[0] ^ flips[1]
    has_transform = any(x and not flip for x, flip in zip(call.transforms, flips, strict=True))
    is_fused = _keeps_symmetry(call.epilogue, has_pairs) and not (has_pairs and conjugates and has_transform)
    acc_dtype = real_types(call._replace(a=a.view, bs=(b.view,))).acc
    # The types of a transform's values and of integer sums depend on more than the bare product does.
    can_defer = acc_dtype.kind == "f" and not has_transform
    # In these, an element and its mirror image would be rounded differently.
    has_scales = a.scales is not None or bool(_row_scales(call.epilogue))
    is_lopsided = has_pairs or has_scales or call.options.precision == "split"
    if program.gpu is None:
        is_converted = has_transform or call.options.precision or acc_dtype != a.view.dtype
        is_wanted = is_lopsided or is_converted or not _suits_blas(a.view)
    else:
        moved = (
            sum(x.dtype.itemsize for x in ordinary) if is_fused else 3 * acc_dtype.itemsize * (1 + has_pairs)
        )
        is_wanted = is_lopsided or is_triangle_faster(a.view, call.options.precision, moved, program.gpu)
    if not (is_wanted and (is_fused or can_defer)):
        return program.lower(call.with_options(symmetry=None if has_pairs else "whole"))

    def mirrored(call: Call, is_column_major: bool) -> tuple[Any, ...]:
        triangle: Symmetry = "upper" if is_column_major else "lower"
        results = program.lower(call.with_options(symmetry=triangle))
        for x in results:
            target = x.transposed() if is_column_major else x
            program.steps.append(Mirror(target, conjugates and is_complex(x.dtype), program.max_sms))
        return results

    if is_fused:
        return mirrored(call, bool(call.outs) and call.outs[0].is_column_major)
    sums = program.temporary(shape, COMPLEX_OF[acc_dtype] if has_pairs else acc_dtype)
    mirrored(call._replace(epilogue=PLAIN, outs=(sums,)).with_options(out_dtype=None, autocast=False), False)
    expression, arrays, numbers = call.epilogue
    epilogue = Recording(rewired(expression, (f"array{len(arrays)}",)), (*arrays, sums), numbers)
    outs = call.outs or tuple([program.new(x.shape, x.dtype) for x in ordinary])
    program.lower(elementwise(program, epilogue, outs, acc_dtype))
    return outs


def _suits_blas(x: View) -> bool:
    """Return whether BLAS reads it in place. NumPy then notices the symmetry for itself."""
    (rows, cols), (down, across) = x.shape[-2:], x.strides[-2:]
    has_lines = (across == 1 and down >= cols) or (down == 1 and across >= rows)
    return x.dtype in (F32, F64) and x.alignment >= x.dtype.itemsize and has_lines


def _keeps_symmetry(epilogue: Recording, has_pairs: bool) -> bool:
    """Return whether it gives an element and its mirror image the same value."""
    if has_pairs:
        return epilogue.expression == PLAIN.expression
    scales = _row_scales(epilogue)
    others = [x for i, x in enumerate(epilogue.arrays) if i not in scales]
    return not epilogue.expression.uses_position and all(math.prod(x.shape[-2:]) == 1 for x in others)
