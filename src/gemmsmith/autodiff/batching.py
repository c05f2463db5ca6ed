"""The rule for `vmap`, and the step that turns vector operands into matrices for every rule."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from gemmsmith.autodiff.operations import Framework, Operations, Tape
from gemmsmith.core import subscripts
from gemmsmith.core.call import Call, Operand, Spec, as_operand, formats_of, leaves
from gemmsmith.core.reductions import output_shapes, reductions_of
from gemmsmith.core.shapes import result_shape
from gemmsmith.expression.reductions import reduces, split, with_axes
from gemmsmith.formats.groups import Groups, SpreadGroups

_NEW_INDEX = "*"  # no term has it


def has_vectors(call: Call) -> bool:
    return call.options.subscripts is None and 1 in (len(call.a.shape), len(call.bs[0].shape))


def run_as_matrices(framework: Framework, call: Call) -> Any:
    """Run a product that has a vector operand, by treating the vector as a one-row or one-column matrix."""
    shapes = output_shapes(call)
    return _reshaped(framework.run(*_as_matrices(Operations(framework), call).flatten()), shapes)


def runner_as_matrices(
    framework: Framework, spec: Spec, arrays: Sequence[Any]
) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
    """Return a quick `run_as_matrices` for any numbers, and arrays with the shapes of these distinct ones."""
    tape, call = Tape(framework, arrays), spec.bind(arrays)
    shapes, (of_matrices, views, _) = output_shapes(call), _as_matrices(tape, call).flatten()
    viewed = tape.replayer(views)
    return lambda given, numbers: _reshaped(framework.run(of_matrices, viewed([*given]), numbers), shapes)


def _as_matrices(ops: Operations, call: Call) -> Call:
    def with_axis(add_axis: Callable[[Any], Any], x: Any) -> Any:
        data, is_transposed = _dense(x)
        return ops.apply(lambda y: add_axis(as_array(Operand(y, is_transposed))), data)

    call = _with_axes_from_end(call, call, -1 if len(call.bs[0].shape) == 1 else 0)
    if len(call.bs[0].shape) == 1:
        call = call.with_matrices(partial(with_axis, lambda x: x[..., None]), b=True, result=True)
    if len(call.a.shape) == 1:
        as_row = partial(with_axis, lambda x: x[..., None, :] if x.ndim else x)
        call = _with_row_axis_last(ops, call.with_matrices(as_row, a=True, result=True))
    return call


def _reshaped(found: Any, shapes: Sequence[tuple[int, ...]]) -> Any:
    if type(found) is not tuple:
        return found.reshape(shapes[0])
    return tuple([x.reshape(shape) for x, shape in zip(found, shapes, strict=True)])


def _with_row_axis_last(ops: Operations, call: Call) -> Call:
    """Move the new row axis to the end of each array that only meets values whose columns are gone."""
    if not reduces(call.epilogue.expression):
        return call
    parts, reductions = split(call.epilogue.expression), reductions_of(call)
    moved = {
        i
        for _, (first, *_), arithmetic in parts.reduced
        if arithmetic and reductions[first][1:] == (-1, False)
        for i in set(arithmetic.arrays) - set(parts.values.arrays)
    }
    arrays = [
        ops.apply(lambda y: y.mT, x) if i in moved and x.ndim else x
        for i, x in enumerate(call.epilogue.arrays)
    ]
    return call._replace(epilogue=call.epilogue._replace(arrays=tuple(arrays)))


def _with_axes_from_end(call: Call, like: Call, shift: int = 0) -> Call:
    """Count each reduction's axis from the end of `like`'s shape, so that new axes don't shift it."""
    if not reduces(expression := call.epilogue.expression):
        return call
    axes = {
        old.axis: new.axis + shift
        for old, new in zip(split(expression).reductions, reductions_of(like), strict=True)
    }
    return call._replace(epilogue=call.epilogue._replace(expression=with_axes(expression, axes)))


def can_batch(spec: Spec, batched: Collection[int]) -> bool:
    """Return whether `run_batched` takes the call. If not, the framework loops over the batch."""
    if reduces(spec.epilogue.expression):  # an array that meets a reduced value may have an axis fewer
        read = [
            i for x in split(spec.epilogue.expression).reduced if x.arithmetic for i in x.arithmetic.arrays
        ]
        if any(slot in batched for i in read for slot in leaves(spec.epilogue.arrays[i])):
            return False
    for x in spec.matrices:
        forms = set(map(type, formats_of(x)))
        if forms & {Groups, SpreadGroups} or (forms and any(slot in batched for slot in leaves(x))):
            return False
    return not any(form for x in _needing_the_axis(spec, batched) for form in formats_of(x))


def run_batched(
    framework: Framework, spec: Spec, arrays: Sequence[Any], numbers: Sequence[Any], batched: Collection[int]
) -> Any:
    """Run the call once, where the arrays in the slots `batched` have an extra first axis.

    Each result has that axis first too.
    """
    arrays, size = list(arrays), arrays[min(batched)].shape[0]
    batched = set(batched)
    for slot in (next(leaves(x)) for x in _needing_the_axis(spec, batched)):
        if slot not in batched:
            arrays[slot] = framework.broadcast_to(arrays[slot][None], (size, *arrays[slot].shape))
            batched.add(slot)
    unbatched = spec.bind([_Sizes(tuple(x.shape[slot in batched :])) for slot, x in enumerate(arrays)])
    rank, is_einsum = len(result_shape(unbatched)), spec.options.subscripts is not None
    call = spec.bind([_Batched(x) if slot in batched else x for slot, x in enumerate(arrays)], numbers)
    call = _with_axes_from_end(call, unbatched)

    def aligned(x: Any, rank: int | None) -> Any:
        """Put the new axis before `rank` others, so that it broadcasts against the result's."""
        data, is_transposed = as_operand(x)[:2]
        if type(data) is not _Batched:
            return x
        array = data.array
        if is_transposed and array.ndim < 3:
            array, is_transposed = array[..., None] if array.ndim == 2 else array, False
        if rank is not None:
            array = array[(slice(None), *[None] * (rank + 1 - array.ndim))]
        return Operand(array, True) if is_transposed else array

    if is_einsum:
        terms, output = subscripts.of_call(unbatched)
        terms = tuple(
            [_NEW_INDEX * (next(leaves(x)) in batched) + y for x, y in zip(spec.operands, terms, strict=True)]
        )
        call = call.with_options(subscripts=subscripts.written(terms, _NEW_INDEX + output))
    call = call.with_matrices(lambda x: aligned(x, None if is_einsum else rank), a=True, b=True)
    return framework.run(*call.with_matrices(lambda x: aligned(x, rank), result=True).flatten())


class _Sizes:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape


class _Batched:
    def __init__(self, array: Any) -> None:
        self.array = array


def _needing_the_axis(spec: Spec, batched: Collection[int]) -> list[Any]:
    """Return the operands that must have the batch axis.

    A function's arrays broadcast against an operand or the result, which then needs the axis too.
    """

    def is_batched(*matrices: Any) -> bool:
        return any(slot in batched for x in matrices for slot in leaves(x))

    of_a, of_b = (x.arrays if x else () for x in spec.transforms)
    if spec.options.subscripts is not None:
        return [] if is_batched(*spec.operands) else [spec.a]
    needy = list(spec.bs) if is_batched(*spec.bs, *of_b) else []
    return [*needy, spec.a] if is_batched(*of_a) or not needy else needy


def as_array(x: Any) -> Any:
    """Return a dense matrix as the framework's own array, with any transposition made by the framework."""
    data, is_transposed = _dense(x)
    return data if not (is_transposed and data.ndim) else data.mT if data.ndim > 1 else data[:, None]


def _dense(x: Any) -> tuple[Any, bool]:
    """Return a matrix's array, and whether it is transposed."""
    if (x := as_operand(x)).parts:
        raise TypeError(f"this product of a vector can't read a {x.parts[0].kind.name} in a function")
    return x.data, x.transposed
