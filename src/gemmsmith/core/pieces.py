"""A call cut into pieces along one axis of its product, so that only one piece need be in memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from gemmsmith.core import subscripts
from gemmsmith.core.call import Call, Operand, Part, formats_of, leaves
from gemmsmith.core.gathers import is_gathered
from gemmsmith.core.problem import SCALE_BLOCK
from gemmsmith.core.reductions import matrix_axes
from gemmsmith.core.shapes import result_shape
from gemmsmith.expression import Expression, Recording
from gemmsmith.expression.shards import shifted

# Pieces start at multiples of this many rows or columns, so they keep their alignment and fill whole tiles.
GRAIN = 256

Slicer: TypeAlias = Callable[[Any, int, int, int], Any]  # takes an array, an axis, a start and a stop
_Position: TypeAlias = tuple[int | None, int | None]  # the axes that `gs.row()` and `gs.column()` count

_COPY = Expression("return array0")
# Offsets that count from a piece's first row. The maximum keeps a very negative one from wrapping around.
_OFFSETS_FROM = Expression("t0 = maximum array0 int0; t1 = subtract t0 int0; return t1")


class Cut(NamedTuple):
    """The pieces of a call. Axes are counted from the end, and None stands for one that a matrix lacks."""

    axis: int  # of the product
    size: int  # of that axis
    operand_axes: tuple[int | None, ...]
    grain: int
    splits_groups: bool  # true for the rows of a grouped product

    def bounds(self, count: int) -> list[tuple[int, int]]:
        """Return where each piece starts and stops. There are about `count`, or as many as can be."""
        step = -(-self.size // (count * self.grain)) * self.grain
        return [(start, min(start + step, self.size)) for start in range(0, self.size, step)]

    def axes_of(self, call: Call) -> list[tuple[Any, int | None]]:
        """Return each matrix of the call with the axis along which it is cut, unless it is broadcast."""
        pairs = list(zip(call.operands, self.operand_axes, strict=True))
        for transform, axis in zip(call.transforms, self.operand_axes, strict=False):
            pairs += [(x, axis) for x in (transform.arrays if transform else ())]
        pairs += [(x, self.axis) for x in (*call.epilogue.arrays, *call.outs)]
        return [(x, _unless_broadcast(x, axis)) for x, axis in pairs]

    def piece(
        self, call: Call, start: int, stop: int, slicer: Slicer, number: Callable[[int], Any] = int
    ) -> Call:
        """Return one piece. `number` gives a whole number the form that the call's numbers have."""

        def part(x: Any, axis: int | None) -> Any:
            axis = _unless_broadcast(x, axis)
            return x if axis is None else _sliced(x, axis, start, stop, slicer)

        def function(x: Recording, axis: int | None, position: _Position) -> Recording:
            x = x._replace(arrays=tuple([part(y, axis) for y in x.arrays]))
            return x if axis is None else _counting_from(x, [number(start * (i == axis)) for i in position])

        a, *bs = map(part, call.operands, self.operand_axes)
        of_a, of_b = (
            x and function(x, self.operand_axes[side], (-2, -1)) for side, x in enumerate(call.transforms)
        )
        return call._replace(
            a=a,
            bs=tuple(bs),
            epilogue=function(call.epilogue, self.axis, matrix_axes(call)),
            transform_a=of_a,
            transform_b=of_b,
            outs=tuple(map(partial(part, axis=self.axis), call.outs)),
        )

    def with_own_arrays(self, piece: Call, start: Any, compute: Callable[[Recording], Any]) -> Call:
        """Return a piece whose groups count from its first row, and whose scales are contiguous if need be.

        `compute` gives a function's values, in a contiguous array.
        """

        def contiguous(x: Any, axis: int | None) -> Any:
            if axis is None or not any(form.needs_contiguous_arrays for form in formats_of(x)):
                return x
            arrays = [
                compute(Recording(_COPY, (y,), ())) if len(y.shape) > 1 else y for y in x.encoding.arrays
            ]
            return x._replace(encoding=x.encoding._replace(arrays=tuple(arrays)))

        a, *bs = map(contiguous, piece.operands, self.operand_axes)
        piece = piece._replace(a=a, bs=tuple(bs))
        if not self.splits_groups:
            return piece
        groups = piece.bs[0].structure
        groups = groups._replace(arrays=(compute(Recording(_OFFSETS_FROM, groups.arrays, (start,))),))
        return piece._replace(bs=tuple([x._replace(structure=groups) for x in piece.bs]))

    def positioned(self, call: Call, function: Recording, start: int) -> Recording:
        """Return a function of a piece's elements that sees their positions in the whole call."""
        return _counting_from(function, [start * (i == self.axis) for i in matrix_axes(call)])


def _counting_from(function: Recording, first: Sequence[Any]) -> Recording:
    expression, arrays, numbers = function
    return (
        Recording(shifted(expression), arrays, (*numbers, *first)) if expression.uses_position else function
    )


def cuts_of(call: Call) -> list[Cut]:
    """Return the ways to cut the call, starting with the one that gives the smallest pieces."""
    is_grouped = any(form.leaves_zeros for x in call.bs for form in formats_of(x))
    shape, found = result_shape(call), []
    for axis in range(-len(shape), 0):
        if (operand_axes := _operand_axes(call, axis)) is not None:
            grain = GRAIN if axis in matrix_axes(call) else 1
            cut = Cut(axis, shape[axis], operand_axes, grain, is_grouped and axis == -2)
            if cut.size > cut.grain and all(i is None or _can_slice(x, i) for x, i in cut.axes_of(call)):
                found.append(cut)
    return sorted(found, key=lambda x: -(x.size // x.grain))


def best_cut(cuts: Sequence[Cut], count: int, reduced_axes: Collection[int] = ()) -> Cut | None:
    """Choose among the `cuts_of` a call that give `count` pieces, or else the one that comes nearest.

    Cutting a reduced axis is a second choice, since the pieces' results must be merged. Cutting a grouped
    product's rows is the last choice, since the planner assumes that every group has rows in every piece.
    """
    enough = [x for x in cuts if x.size >= count * x.grain]
    return min(enough or cuts[:1], key=lambda x: (x.splits_groups, x.axis in reduced_axes), default=None)


def _stored_axis(x: Any, axis: int) -> int:
    """Return the axis of a dense matrix's array that is this axis of the matrix."""
    if type(x) is not Operand or not x.transposed or axis < -2:
        return axis
    return -1 if len(next(leaves(x)).shape) == 1 else -3 - axis


def _operand_axes(call: Call, axis: int) -> tuple[int | None, ...] | None:
    """Return each operand's own axis for one of the product's, or None if an einsum's term repeats it."""
    if call.options.subscripts is not None:
        terms, output = subscripts.of_call(call)
        index = output[axis]
        if any(term.count(index) > 1 for term in terms):
            return None
        return tuple([term.index(index) - len(term) if index in term else None for term in terms])
    row, column = matrix_axes(call)
    batch = axis - (row is None) - (column is None)
    of_a, of_b = (-2, None) if axis == row else (None, -1) if axis == column else (batch, batch)
    return of_a, *[of_b] * len(call.bs)


def _unless_broadcast(x: Any, axis: int | None) -> int | None:
    shape: Sequence[int] = x.shape
    return None if axis is None or len(shape) < -axis or shape[axis] == 1 else axis


def _can_slice(x: Any, axis: int) -> bool:
    if all(form.can_slice for form in formats_of(x)):
        return True
    is_only_coded = x.encoding and len(x.parts) == 1 and type(x.data) is not Operand
    return bool(is_only_coded and _stored_axis(x, axis) == -2 and x.encoding.kind.rows(GRAIN, 2 * GRAIN))


def _sliced(x: Any, axis: int, start: int, stop: int, slicer: Slicer) -> Any:
    if type(x) is not Operand:
        return slicer(x, axis, start, stop)
    own, encoding = _stored_axis(x, axis), x.encoding
    if encoding and (rows := encoding.kind.rows(start, stop)):
        form, ranges = rows
        pairs = zip((x.data, *encoding.arrays), ranges, strict=True)
        data, *arrays = [slicer(y, *part) if part else y for y, part in pairs]
        return x._replace(data=data, encoding=Part(form, tuple(arrays)))
    if encoding and _unless_broadcast(scales := encoding.arrays[0], own):
        step = 1 if scales.shape[own] == x.shape[axis] else SCALE_BLOCK
        encoding = encoding._replace(arrays=(_sliced(scales, own, start // step, -(-stop // step), slicer),))
    if own == -2 and x.layout and is_gathered(x):
        index = _sliced(x.layout.arrays[0], own, start, stop, slicer)
        return x._replace(layout=x.layout._replace(arrays=(index,)), encoding=encoding)
    return x._replace(data=_sliced(x.data, own, start, stop, slicer), encoding=encoding)
