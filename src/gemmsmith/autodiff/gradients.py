"""The backward products, which give each operand's gradient from the accumulators' cotangents."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gemmsmith.arrays import numpy_dtype
from gemmsmith.autodiff.operations import Operations
from gemmsmith.autodiff.passes import COPY, SUM, Passes, gradient_dtype, has_structure, plus
from gemmsmith.core import subscripts
from gemmsmith.core.call import (
    Call,
    Operand,
    Options,
    Part,
    as_operand,
    for_transpose,
    formats_of,
    transposed,
)
from gemmsmith.core.gathers import is_gathered
from gemmsmith.expression import Expression, Recording
from gemmsmith.formats.blocks import BlockPattern, Blocks, sampled
from gemmsmith.formats.gathers import gathered
from gemmsmith.formats.groups import Groups, SpreadGroups, in_groups, spread
from gemmsmith.formats.layouts import Layout
from gemmsmith.formats.row_sums import Routing
from gemmsmith.lang import F32, DType

_WHERE_EQUAL = Expression("t0 = equal array1 array2; t1 = where t0 array0 #0; return t1")
_BEFORE_EDGES = Expression(
    "t0 = less row array1; t1 = less column array2; t2 = where t0 array0 #0; t3 = where t1 t2 #0; return t3"
)
_LEAST_STRIP = 2**24  # elements. A smaller strip of a sparse matrix's gradient would leave a GPU idle.
# Measured on an H200, in bfloat16.
_LINE_COST = 56  # elements of a dense product that take about as long as loading one row or column
_LEAST_LINES = 80  # a block with fewer rows and columns takes no less time
_BLOCKS_AT_ONCE = 128  # about as many as a large GPU computes together, so fewer take no less time


def as_array(ops: Operations, x: Any, *, transposed: bool = False) -> Any:
    """Return a dense matrix, or its transpose, as the framework's own array."""
    data, is_transposed = as_operand(x)[:2]
    return data if is_transposed == transposed else ops.apply(lambda y: y.mT, data)


class OperandGradients:
    """Computes the gradients of a call's operands.

    `column_major` says, for each operand, whether the array that it stores is column-major.
    """

    def __init__(self, passes: Passes, column_major: Sequence[bool], unrounded: Sequence[bool]) -> None:
        self.passes, self.ops, self.call, self.options = passes, passes.ops, passes.call, passes.options
        self.unrounded = [x and passes.dtype.itemsize < 4 for x in unrounded]
        pairs = zip(column_major, self.call.operands, strict=True)
        self.column_major = [flag != as_operand(x).transposed for flag, x in pairs]

    def of(self, accs: list[Any]) -> list[Any]:
        """Return the gradients. `accs` is emptied, so that each cotangent is freed when it is done."""
        operands, reaches = self.call.operands, self.passes.derivative.reaches
        found: list[Any] = [None] * len(operands)
        if all(x is None for x in accs):
            return found
        if self.passes.derivative.is_einsum:
            return self._of_einsum(accs.pop())
        if has_structure(self.call.a, SpreadGroups):
            return self._of_spread(accs.pop())
        a = self.passes.multiplied(0) if any(map(reaches, range(1, len(operands)))) else None
        if len(operands) > 2 and is_gathered(a) and has_structure(operands[1], Groups):
            a = self._strided(a)  # each stack's gradient would otherwise make this copy
        for place in range(1, len(operands)):
            if (d := accs.pop(0)) is None:
                continue
            if reaches(0):
                self.options = self._options_for(0)
                found[0] = self._of_a(d, place, found[0])
            if reaches(place):
                self.options = self._options_for(place)
                found[place] = self._of_b(d, a, place)
        return found

    def _options_for(self, place: int) -> Options:
        return self.passes.options._replace(out_dtype=F32) if self.unrounded[place] else self.passes.options

    def _product(self, x: Any, y: Any, addend: Any = None, *, column_major: bool = False) -> Any:
        if column_major and not any(form for matrix in (x, y) for form in formats_of(matrix)):
            addend = None if addend is None else transposed(addend)
            return transposed(self._product(transposed(y), transposed(x), addend))
        return self.ops.run(Call(x, (y,), plus(addend), self.options))

    def _rows(self, x: Any) -> Any:
        """Return a stack of matrices as one tall matrix."""
        if len(x.shape) == 2:
            return x
        return self.ops.reshape(as_array(self.ops, x), (math.prod(x.shape[:-1]), x.shape[-1]))

    def _of_a(self, d: Any, place: int, addend: Any) -> Any:
        a, b = self.call.a, self.call.operands[place]
        if has_structure(a, BlockPattern):
            left, right = (self._rows(transposed(x)) for x in (d, self.passes.multiplied(place)))
            return self._of_blocks(a, transposed(left), right, addend)
        if has_structure(a, Routing):
            return self._of_routing(a, d, self.passes.multiplied(place))
        if tuple(d.shape[:-2]) != tuple(a.shape[:-2]):
            terms, output = subscripts.parse("...mk,...kn->...mn", (len(a.shape), len(b.shape)))
            return self._of_tensor(d, terms, output, [self.passes.multiplied(place)], 0, a.shape, addend)
        b, transform = self.passes.right_operand(place)
        if transform is None and not self.call.options.batch_invariant:
            return self._product(d, transposed(b), addend, column_major=self.column_major[0])
        options = self.options._replace(batch_invariant=self.call.options.batch_invariant)
        transform = transform and for_transpose(transform)
        return self.ops.run(Call(d, (transposed(b),), plus(addend), options, transform_b=transform))

    def _of_b(self, d: Any, a: Any, place: int) -> Any:
        b, column_major = self.call.operands[place], self.column_major[place]
        if has_structure(b, Groups):
            (offsets,), (left, right) = b.structure.arrays, (d, a) if column_major else (a, d)
            stack = self._product(spread(self._strided(left), offsets), right)
            stack = self.ops.reshape(stack, (offsets.shape[0], left.shape[1], right.shape[1]))
            return transposed(stack) if column_major else stack
        if len(b.shape) == 2:
            a, d = self._rows(a), self._rows(d)
        if has_structure(b, BlockPattern):
            return self._of_blocks(b, transposed(a), d, None)
        if tuple(d.shape[:-2]) == tuple(b.shape[:-2]):
            return self._product(transposed(a), d, column_major=column_major)
        terms, output = subscripts.parse("...mk,...kn->...mn", (len(a.shape), len(b.shape)))
        return self._of_tensor(d, terms, output, [a], 1, b.shape)

    def _of_routing(self, a: Operand, d: Any, b: Any) -> Any:
        """Return the routing weights' gradient. Each is a dot product of a token's row and an expert's."""
        assert a.structure
        rows, (of_tokens, of_experts) = a.structure.arrays[0], (b, d) if a.transposed else (d, b)
        index = self.ops.reshape(rows, (math.prod(rows.shape),))
        chosen = self._strided(gathered(as_array(self.ops, of_experts), index))
        chosen = self.ops.reshape(chosen, (*rows.shape, d.shape[1]))
        options = self.options._replace(out_dtype=gradient_dtype(a.data), subscripts="tjk,tk->tj")
        return Operand(self.ops.run(Call(chosen, (of_tokens,), options=options)), a.transposed)

    def _of_spread(self, d: Any) -> list[Any]:
        """Differentiate the call that gives the experts' gradient. Both results are grouped products."""
        passes, a = self.passes, self.call.a
        (offsets,), k = a.structure.arrays, a.data.shape[1]
        experts = in_groups(self.ops.reshape(d, (offsets.shape[0], k, d.shape[1])), offsets)
        return [
            self._product(passes.multiplied(1), transposed(experts))
            if passes.derivative.reaches(0)
            else None,
            self._product(passes.multiplied(0).data, experts) if passes.derivative.reaches(1) else None,
        ]

    def _of_einsum(self, d: Any) -> list[Any]:
        terms, output = subscripts.of_call(self.call)
        reached = [place for place in range(len(terms)) if self.passes.derivative.reaches(place)]
        read = {i: self.passes.multiplied(i) for i in range(len(terms)) if reached != [i]}
        return [
            self._of_tensor(d, terms, output, [y for i, y in read.items() if i != place], place, x.shape)
            if place in reached
            else None
            for place, x in enumerate(self.call.operands)
        ]

    def _of_tensor(
        self,
        d: Any,
        terms: Sequence[str],
        output: str,
        others: Sequence[Any],
        place: int,
        shape: Sequence[int],
        addend: Any = None,
    ) -> Any:
        """Return the gradient of an einsum's operand at `place`."""
        own, given = terms[place], [output, *terms[:place], *terms[place + 1 :]]
        first = [own.index(i) for i in own]  # the axes of a diagonal share one index
        kept = [
            axis
            for axis, i in enumerate(own)
            if first[axis] == axis and shape[axis] != 1 and i in "".join(given)
        ]
        written = subscripts.written(given, "".join(own[axis] for axis in kept))
        addend = None if addend is None else self.ops.reshape(addend, [shape[axis] for axis in kept])
        gradient = self.ops.run(
            Call(d, tuple(others), plus(addend), self.options._replace(subscripts=written))
        )
        sizes = iter(gradient.shape)
        gradient = self.ops.reshape(
            gradient, [next(sizes) if axis in kept else 1 for axis in range(len(own))]
        )
        gradient = self.ops.broadcast_to(gradient, shape)
        for axis, twin in enumerate(first):
            if twin != axis:
                positions = [self._positions(shape[i], len(own) - 1 - i, d) for i in (axis, twin)]
                function = Recording(_WHERE_EQUAL, (gradient, *positions), ())
                gradient = self.passes.elementwise(function, tuple(shape), numpy_dtype(gradient.dtype))
        return gradient

    def _positions(self, count: int, later_axes: int, like: Any) -> Any:
        arange = self.ops.framework.arange
        return self.ops.apply(lambda x: arange(count, x).reshape((count, *[1] * later_axes)), like)

    def _of_blocks(self, matrix: Operand, left: Any, right: Any, addend: Any) -> Any:
        """Return the blocks of `left @ right` that the sparse `matrix` has, transposed if it is."""
        assert matrix.structure
        form, dtype = matrix.structure.kind.by_rows, numpy_dtype(matrix.dtype)
        if not form.count:
            return None
        if matrix.transposed:
            left, right = transposed(right), transposed(left)
        make = self._sampled if _is_quicker_sampled(form) else self._gathered
        blocks = make(matrix.structure, self._strided(left), self._strided(right), dtype)
        if addend is not None:
            terms = blocks, self.ops.reshape(addend.data, blocks.shape)
            blocks = self.passes.elementwise(Recording(SUM, terms, ()), tuple(blocks.shape), dtype)
        return Operand(self.ops.reshape(blocks, matrix.data.shape), matrix.transposed)

    def _strided(self, x: Any) -> Any:
        if any(formats_of(x)):
            return self.passes.elementwise(Recording(COPY, (x,), ()), tuple(x.shape), self.passes.dtype)
        return as_array(self.ops, x)

    def _corners(self, pattern: Part) -> tuple[Any, Any]:
        """Return each block's first row and first column, as arrays of [blocks, 1]."""
        (height, width), (_, columns, _, _, _, rows, places, _) = pattern.kind.by_rows.block, pattern.arrays
        tops = self.ops.apply(lambda rows, places: rows[places.argsort()][:, None] * height, rows, places)
        return tops, self.ops.apply(lambda columns: columns[:, None] * width, columns)

    def _sampled(self, pattern: Part, left: Any, right: Any, dtype: DType) -> Any:
        """Compute only the blocks, and then zero what lies past the matrix's edge."""
        form, (a, b) = pattern.kind.by_rows, sampled(left, right, pattern)
        blocks = self.ops.run(Call(a, (b,), options=self.options._replace(out_dtype=dtype)))
        if not any(size % side for size, side in zip(form.shape, form.block, strict=True)):
            return blocks
        shape, pairs = (form.count, *form.block), zip(self._corners(pattern), form.shape, strict=True)
        limits = [self.ops.apply(lambda x, size=size: size - x[..., None], x) for x, size in pairs]
        function = Recording(_BEFORE_EDGES, (self.ops.reshape(blocks, shape), *limits), ())
        return self.passes.elementwise(function, shape, dtype)

    def _gathered(self, pattern: Part, left: Any, right: Any, dtype: DType) -> Any:
        """Compute the whole product in bands of rows, and gather the blocks from each band.

        A band is about as large as all the blocks together.
        """
        form, (tops, lefts) = pattern.kind.by_rows, self._corners(pattern)
        (height, width), shape, total = form.block, (form.count, math.prod(form.block)), None
        step = height * max(1, max(math.prod(shape), _LEAST_STRIP) // (height * form.shape[1]))
        for start in range(0, form.shape[0], step):

            def index(block: Any, element: Any, start: int = start) -> tuple[Any, Any]:
                return element // width - start + tops, element % width + lefts

            strip = self.ops.apply(lambda x, start=start: x[start : start + step], left)
            part = Layout(self._product(strip, right), shape, index)  # it reads zeros outside the strip
            function = Recording(COPY, (part,), ()) if total is None else Recording(SUM, (part, total), ())
            total = self.passes.elementwise(function, shape, dtype)
            del part, function
        return total


def _is_quicker_sampled(form: Blocks) -> bool:
    """Return whether computing only the blocks is faster than computing the whole product.

    A sampled block shares no loads with others, so it costs the rows and columns that it reads.
    """
    lines = max(form.count, _BLOCKS_AT_ONCE) * max(sum(form.block), _LEAST_LINES)
    return lines * _LINE_COST < math.prod(form.shape)
