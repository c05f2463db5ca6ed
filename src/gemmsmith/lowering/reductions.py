"""A call whose epilogue reduces: the product in pieces whose scratch memory is bounded, then any arithmetic.

A kernel sees each reduced output as a matrix of the product's shape, with the stride 0 along the axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gemmsmith.arrays import is_complex, numpy_dtype
from gemmsmith.core.call import Call, formats_of
from gemmsmith.core.checks import check, check_outs
from gemmsmith.core.dtypes import Types, types_of_any
from gemmsmith.core.pieces import Cut, best_cut, cuts_of
from gemmsmith.core.problem import Reducing
from gemmsmith.core.reductions import (
    matrix_axes,
    output_shapes,
    recording_of,
    reduced_shape,
    reductions_of,
    unreduced,
)
from gemmsmith.core.shapes import result_shape
from gemmsmith.core.view import View
from gemmsmith.expression import Expression, Recording
from gemmsmith.expression.promotion import reduction_dtypes
from gemmsmith.expression.reductions import Reduction, split
from gemmsmith.formats.structures import DualParts, SplitParts
from gemmsmith.kernels.epilogue.elementwise import COPY
from gemmsmith.lang import BOOL, I32, DType
from gemmsmith.lowering.batch_axes import for_kernels
from gemmsmith.lowering.passes import copy_values, elementwise
from gemmsmith.lowering.program import Program, constant
from gemmsmith.lowering.terms import returning, rewired
from gemmsmith.lowering.values import part_dtype
from gemmsmith.planner.choice import NO_PINS
from gemmsmith.planner.launches import Recipe
from gemmsmith.planner.schedule import Plan

MOST_SCRATCH_BYTES = 2**26  # for the values or the partial results of one piece
_CPU_DIVISOR = 8  # NumPy's pieces are this many times smaller, to stay in the processor's cache.

_OF_NOTHING = {"sum": "#0", "mean": "#nan", "logsumexp": "#-inf"}
# Each takes the result of the earlier pieces, and that of the next. A mean also takes the next one's share.
_MERGES = {
    "sum": Expression("t0 = add array0 array1; return t0"),
    "max": Expression("t0 = maximum array0 array1; return t0"),
    "min": Expression("t0 = minimum array0 array1; return t0"),
    "logsumexp": Expression("t0 = logaddexp array0 array1; return t0"),
    "mean": Expression("t0 = multiply array0 float0; t1 = multiply array1 float1; t2 = add t0 t1; return t2"),
}
# This takes the two indices, the two extremes, and the next piece's first index. A NaN wins over a number.
_LATER_INDEX = (
    "t0 = {keeps} array2 array3; t1 = isnan array2; t2 = logical_or t0 t1; t3 = add array1 int0; "
    "t4 = where t2 array0 t3; return t4"
)
_KEEPS_EARLIER = {"argmax": "greater_equal", "argmin": "less_equal"}


def multiply(program: Program, call: Call, *, is_one_step: bool) -> tuple[Any, ...]:
    """`is_one_step` says that the product is real and needs no rewrite, so that its kernel can reduce."""
    for form in (form for x in call.matrices for form in formats_of(x)):
        if type(form) in (DualParts, SplitParts):
            raise TypeError(
                f"an epilogue with a reduction takes no {form.name}. Reduce each part of the stored result, "
                "or for the rows' sums, multiply by the sums of b's rows."
            )
    shapes, types = output_shapes(call, checked=True), _types(call)
    check_outs(call)
    if call.outs and not program.outs_overlap:
        _write(program, call, call.outs, is_one_step)
        return call.outs
    _write(program, call, results := tuple(map(program.new, shapes, types.results)), is_one_step)
    for result, out in zip(results, call.outs, strict=False):
        copy_values(program, result, out)
    return call.outs or results


def _types(call: Call) -> Types:
    spec, views, _ = call.flatten()
    return types_of_any(spec, tuple([x.dtype for x in views]))


def _is_coded(x: Any) -> bool:
    return any(form.takes_others_dtype for form in formats_of(x))


def _write(program: Program, call: Call, outs: Sequence[Any], is_one_step: bool) -> None:
    parts, values, reductions = split(call.epilogue.expression), unreduced(call), reductions_of(call)
    shape, types = result_shape(call), _types(values)
    # A reduction goes straight into an out, unless it is needed again and that out would round it.
    readers = [[x for x in parts.reduced if i in x.reductions] for i in range(len(reductions))]
    targets, value_dtypes = [], types.computed[len(parts.whole) :]
    for reduction, dtype, own in zip(reductions, value_dtypes, readers, strict=True):
        exact = reduction_dtypes(reduction.kind, dtype, types.acc)[1]
        plain = [outs[x.place] for x in own if not x.arithmetic]
        direct = [x for x in plain if len(own) == 1 or numpy_dtype(x.dtype) == exact]
        direct = [x for x in direct if x.dtype.itemsize > 1 and not is_complex(x.dtype)]
        targets.append(direct[0] if direct else program.new(reduced_shape(shape, reduction), exact))
    values = values._replace(outs=tuple([outs[i] for i in parts.whole]))
    _Reductions(program, values, reductions, value_dtypes, types.acc, is_one_step).write(targets)
    for place, read, arithmetic in parts.reduced:
        if (given := [targets[i] for i in read])[0] is not outs[place]:
            function = recording_of(arithmetic, call.epilogue, given) if arithmetic else None
            function = function or Recording(COPY, tuple(given), ())
            program.lower(elementwise(program, function, (outs[place],), part_dtype(types.acc)))


class _Reductions:
    """The last outputs of `call` have no outs, and are reduced."""

    def __init__(
        self,
        program: Program,
        call: Call,
        reductions: Sequence[Reduction],
        dtypes: Sequence[DType],
        acc: DType,
        is_one_step: bool,
    ) -> None:
        self.program, self.call, self.acc, self.shape = program, call, acc, result_shape(call)
        self.reductions, self.dtypes = list(reductions), list(dtypes)
        self.is_one_step = is_one_step

    def write(self, targets: Sequence[View]) -> None:
        targets = [
            x if y.keepdims else x.with_new_axis(y.axis)
            for x, y in zip(targets, self.reductions, strict=True)
        ]
        if 0 in self.shape:
            for x, reduction in zip(targets, self.reductions, strict=True):
                if 0 not in x.shape:
                    self._pass(Recording(returning((_OF_NOTHING[reduction.kind],)), (), ()), x)
            return
        cut, count = self._cut(targets)
        if cut:
            self._add_pieces(cut, count, targets)
        else:
            self._add(self.call, targets)

    def _pass(self, function: Recording, out: View) -> None:
        self.program.lower(elementwise(self.program, function, (out,), part_dtype(self.acc)))

    def _as_step(self, call: Call, targets: Sequence[View]) -> tuple[Call, tuple[Reducing, ...]]:
        """Return a real product with all of its outs, and how the last ones are reduced."""
        shape, row, outs, found = result_shape(call), matrix_axes(call)[0], [], []
        for (kind, axis, _), dtype, x in zip(self.reductions, self.dtypes, targets, strict=True):
            strides = list(x.strides)
            strides[axis] = 0
            outs.append(x.strided(shape, strides))
            working = reduction_dtypes(kind, dtype, self.acc)[0]
            is_small = working.itemsize < 4 or (dtype == BOOL and kind == "sum")
            found.append(Reducing(kind, -2 if axis == row else -1, I32 if is_small else working, dtype))
        return call._replace(outs=(*call.outs, *outs)), tuple(found)

    def _add(self, call: Call, targets: Sequence[View]) -> None:
        if not self.is_one_step:  # store the values, and reduce them in a product with no K
            values = tuple([self.program.temporary(result_shape(call), x) for x in self.dtypes])
            self.program.lower(call._replace(outs=(*call.outs, *values)))
            each = Recording(returning(tuple([f"array{i}" for i in range(len(values))])), values, ())
            is_column = matrix_axes(call) == (-1, None)
            call = elementwise(self.program, each, values, part_dtype(self.acc), is_column=is_column)
            call = call._replace(outs=())
        self.program.multiply(*self._as_step(call, targets))

    def _scratch_bytes(self, targets: Sequence[View]) -> tuple[int, int]:
        """Return the scratch memory for values or partial results, and for dense copies of coded operands."""
        call, gpu, pins = self.call, self.program.gpu, self.call.options.params
        stored = math.prod(self.shape) * sum(x.itemsize for x in self.dtypes)
        decoded = sum(math.prod(x.shape) * self.acc.itemsize for x in call.operands if _is_coded(x))
        if gpu is None or not self.is_one_step:
            return stored, decoded
        if stored * len(call.bs) + decoded <= MOST_SCRATCH_BYTES:
            return stored, 0
        step, reductions = self._as_step(call, targets)
        spec, views, _ = step.flatten()
        views = [x._replace(slot=i) for i, x in enumerate(views)]
        problem = for_kernels(check(spec, views, 0, reductions).problem)
        is_recipe = isinstance(pins, Recipe)
        plan = pins.launches(problem, gpu, "none") if is_recipe else Plan(problem, gpu, pins or NO_PINS)
        return plan.result_scratch_bytes, min(decoded, sum(plan.scratch_bytes) - plan.result_scratch_bytes)

    def _cut(self, targets: Sequence[View]) -> tuple[Cut | None, int]:
        """Choose how to cut the product, and into how many pieces."""
        call, axes = self.call, {x.axis for x in self.reductions}
        most = MOST_SCRATCH_BYTES if self.program.gpu else MOST_SCRATCH_BYTES // _CPU_DIVISOR
        count, for_copies = (-(-x // most) for x in self._scratch_bytes(targets))
        cuts = cuts_of(call) if max(count, for_copies) > 1 else []
        if call.options.batch_invariant:  # a row's sum must be taken in one order, whatever M is
            cuts = [x for x in cuts if x.axis not in axes or x.axis != matrix_axes(call)[1]]
        # A cut that leaves a coded operand whole decodes all of it for each piece.
        own = [x for x in cuts if any(_is_coded(y) and i is not None for y, i in x.axes_of(call))]
        if for_copies and (own := [x for x in own if x.size >= count * x.grain]):
            cuts, count = own, max(count, for_copies)
        return best_cut(cuts, count, axes) if count > 1 else None, count

    def _piece(self, cut: Cut, start: int, stop: int) -> Call:
        def compute(function: Recording) -> View:
            like = function.arrays[0]
            self._pass(function, out := self.program.new(like.shape, numpy_dtype(like.dtype)))
            return out

        piece = cut.piece(self.call, start, stop, View.sliced, constant)
        return cut.with_own_arrays(piece, constant(start), compute)

    def _add_pieces(self, cut: Cut, count: int, targets: Sequence[View]) -> None:
        """Where the cut axis is reduced, each piece's result is merged into that of the earlier ones."""
        program, given = self.program, len(targets)
        for i, x in enumerate(self.reductions[:given]):  # to merge indices, it needs the extremes too
            if x.axis == cut.axis and x.kind in _KEEPS_EARLIER:
                self._add_extreme(i)
        totals, nexts = dict[int, View](), dict[int, View]()
        for i, (x, dtype) in enumerate(zip(self.reductions, self.dtypes, strict=True)):
            if x.axis == cut.axis:
                like = reduced_shape(self.shape, x._replace(keepdims=True))
                exact = reduction_dtypes(x.kind, dtype, self.acc)[1]
                totals[i], nexts[i] = program.new(like, exact), program.new(like, exact)
        for start, stop in cut.bounds(count):
            merged = nexts if start else totals
            own = [merged.get(i) or targets[i].sliced(cut.axis, start, stop) for i in range(len(self.dtypes))]
            with program.lending_buffers():
                self._add(self._piece(cut, start, stop), own)
            extremes = iter(range(given, len(self.dtypes)))
            for i in totals if start else ():
                kind, pair = self.reductions[i].kind, (totals[i], nexts[i])
                if kind in _KEEPS_EARLIER:
                    j, expression = (
                        next(extremes),
                        Expression(_LATER_INDEX.format(keeps=_KEEPS_EARLIER[kind])),
                    )
                    function = Recording(expression, (*pair, totals[j], nexts[j]), (constant(start),))
                else:
                    shares = (start / stop, 1 - start / stop) if kind == "mean" else ()
                    function = Recording(_MERGES[kind], pair, tuple(map(constant, shares)))
                self._pass(function, totals[i])
        for i in totals.keys() & range(given):
            self._pass(Recording(COPY, (totals[i],), ()), targets[i])

    def _add_extreme(self, index: int) -> None:
        """Add the maximum or minimum whose place that reduction finds."""
        epilogue, reduction = self.call.epilogue, self.reductions[index]
        outputs = (*range(epilogue.expression.outputs), len(self.call.outs) + index)
        expression = rewired(epilogue.expression, results=outputs)
        self.call = self.call._replace(epilogue=epilogue._replace(expression=expression))
        self.reductions.append(reduction._replace(kind=reduction.kind.removeprefix("arg")))
        self.dtypes.append(self.dtypes[index])
