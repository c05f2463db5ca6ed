"""The backward pass of a call: one elementwise pass for the epilogue, sums for its arrays, then products."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from string import ascii_letters
from typing import Any, NamedTuple

from gemmsmith.arrays import is_complex, numpy_dtype
from gemmsmith.autodiff import semirings, term_sums
from gemmsmith.autodiff.derivative import Derivative
from gemmsmith.autodiff.gradients import OperandGradients, as_array
from gemmsmith.autodiff.operations import Operations
from gemmsmith.autodiff.passes import Passes, gradient_dtype, has_structure
from gemmsmith.core.call import PLAIN, Call, Operand, Options, as_operand, leaves, transposed
from gemmsmith.core.gathers import is_gathered
from gemmsmith.core.term_sums import is_term_sum
from gemmsmith.expression import Expression, Recording, reverse
from gemmsmith.formats.groups import GroupRows, spread
from gemmsmith.formats.row_sums import selection
from gemmsmith.lang import F32, DType

_ONE = Recording(Expression("return #1"), (), ())


class Outline(NamedTuple):
    """The shape and type of an array whose values the backward pass doesn't read."""

    shape: tuple[int, ...]
    dtype: Any


def vjp(
    derivative: Derivative,
    ops: Operations,
    arrays: Sequence[Any],
    numbers: Sequence[Any],
    saved: list[Any],
    cotangents: Sequence[Any],
    column_major: Collection[int] = (),
    unrounded: Collection[int] = (),
) -> list[Any]:
    """Return a gradient for each of `arrays`. None stands for zeros, there and in `cotangents`.

    `saved` holds the further results of the derivative's `saving_spec`, and is emptied to make room. The
    gradients of the arrays in the slots `column_major` are made column-major too, where that costs nothing.
    Operands in the slots `unrounded` get theirs in float32 at least, for the caller to add up.
    """
    spec, given = derivative.spec, [x for x in cotangents if x is not None]
    if not given:
        return [None] * len(arrays)
    dtype = derivative.product_dtype(numbers, [numpy_dtype(x.dtype) for x in given])
    if (conjugate := ops.framework.conjugate) and is_complex(dtype):
        arrays, saved = ([_conjugated(ops, conjugate, x) for x in group] for group in (arrays, saved))
        numbers = [x.conjugate() if type(x) is complex else x for x in numbers]
    backward = _Backward(arrays, derivative, ops, spec.bind(arrays, numbers), dtype, given[0])
    if is_term_sum(spec.operator):
        for matrix, gradient in term_sums.gradients(backward, given[0], backward.summed):
            backward.add(matrix, gradient)
        return [backward.found.get(slot) for slot in range(len(arrays))]
    count = derivative.epilogue.saved
    accs, of_semiring = backward.through_epilogue(saved[:count], cotangents), saved[count:]
    saved.clear()
    by_columns = [next(leaves(x)) in column_major for x in spec.operands]
    if spec.operator:
        gradients = semirings.gradients(backward, of_semiring, accs, backward.summed)
    else:
        is_unrounded = [next(leaves(x)) in unrounded for x in spec.operands]
        gradients = OperandGradients(backward, by_columns, is_unrounded).of(accs)
    for place, gradient in enumerate(gradients):
        if gradient is not None:
            backward.through_transform(place, gradient)
    return [backward.found.get(slot) for slot in range(len(arrays))]


def _conjugated(ops: Operations, conjugate: Any, x: Any) -> Any:
    return ops.apply(conjugate, x) if type(x) is not Outline and is_complex(x.dtype) else x


class _Backward(Passes):
    def __init__(self, arrays: Sequence[Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.arrays = arrays
        self.found: dict[int, Any] = {}  # each gradient, by its array's slot

    def through_epilogue(self, saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        """Find the gradients of the epilogue's arrays, and return the accumulators' cotangents."""
        (_, arrays, numbers), count = self.call.epilogue, len(self.derivative.accs)
        rule = self.derivative.of_epilogue(tuple([x is not None for x in cotangents]))
        dtypes = [self.dtype] * count + list(map(self.wide_enough_for, arrays))
        found = self.pull_back(rule, (*saved, *arrays), numbers, cotangents, self.shape, dtypes)
        for own, array, x in zip(self.derivative.spec.epilogue.arrays, arrays, found[count:], strict=True):
            if has_structure(array, GroupRows):
                self.add(own, self.summed_by_group(x, array.data))
            else:
                self.add(own, self.summed(self.within_groups(x), array))
        return [None if x is None else self.converted(x, self.dtype) for x in found[:count]]

    def through_transform(self, place: int, gradient: Any) -> None:
        """Given the gradient after the transform, find those of the operand and the transform's arrays."""
        own, transform = self.derivative.spec.operands[place], self.derivative.spec.transforms[place > 0]
        if transform is None:
            self.add(own, as_array(self.ops, gradient, transposed=as_operand(own).transposed))
            return
        (expression, arrays, numbers), like = self.transform_of(place)
        matrices, dtypes = (*transform.arrays, own), list(map(self.wide_enough_for, arrays))
        rule = reverse(expression, (), tuple(map(self.derivative.wants, matrices)))
        found = self.pull_back(rule, arrays, numbers, [gradient], tuple(gradient.shape), dtypes, like)
        for matrix, array, x in zip(matrices, arrays, found, strict=True):
            # A row past the last group has a gradient of zero, but its slope may be NaN.
            is_summed = place == 0 and tuple(array.shape) != tuple(gradient.shape)
            self.add(matrix, self.summed(self.within_groups(x) if is_summed else x, array))

    def add(self, matrix: Any, gradient: Any) -> None:
        """Add to the gradient of one of the spec's matrices. `gradient` is oriented like the stored array."""
        if gradient is not None:
            slot = next(leaves(matrix))
            if is_gathered(matrix):
                gradient = self.scattered(gradient, *(self.arrays[i] for i in leaves(matrix)))
            if slot in self.found:
                gradient = self.ops.apply(lambda x, y: x + y, self.found[slot], gradient)
            self.found[slot] = gradient

    def scattered(self, gradient: Any, data: Any, index: Any) -> Any:
        """Add the gradient of each gathered row to the row of `data` that it came from, in their order."""
        ops, shape, dtype, empty = (
            self.ops,
            (data.shape[0], 0),
            numpy_dtype(gradient.dtype),
            self.ops.framework.empty,
        )
        places = ops.apply(lambda x: x.argsort(stable=True), index)
        rising = ops.apply(lambda x, order: x[order], index, places)
        matrix = selection(ops.apply(lambda x: empty(shape, dtype, x), index), index, rising, places)
        options = Options(gradient_dtype(data), max_sms=self.options.max_sms)
        return ops.run(Call(transposed(matrix), (gradient,), PLAIN, options))

    def wide_enough_for(self, array: Any) -> DType:
        dtype = gradient_dtype(array)
        if dtype == self.dtype or is_complex(self.dtype):
            return self.dtype
        return max(F32, self.dtype, dtype if dtype.kind == "f" else F32, key=lambda x: x.itemsize)

    def summed_by_group(self, x: Any, rows: Any) -> Any:
        """Sum each group's rows of `x` into an array like `rows`, by a product with a column of ones."""
        if x is None:
            return None
        dtype, groups = self.wide_enough_for(rows), rows.shape[0]
        ones = self.elementwise(_ONE, (self.shape[0], 1), dtype)
        is_whole = tuple(rows.shape) == (groups, self.shape[1])
        sums = gradient_dtype(rows) if is_whole else max(F32, dtype, key=lambda y: y.itemsize)
        options = Options(sums, max_sms=self.options.max_sms)
        found = self.ops.run(Call(spread(ones, self.offsets), (self.converted(x, dtype),), PLAIN, options))
        if is_whole:
            return found
        return self.ops.reshape(self.summed(found, Outline((groups, 1), rows.dtype)), rows.shape)

    def summed(self, x: Any, matrix: Any) -> Any:
        """Sum `x` over the axes along which `matrix` was broadcast, into an array like its own."""
        if x is None:
            return None
        stored, is_transposed = as_operand(matrix)[:2]
        if is_gathered(matrix):
            stored = Outline(matrix._replace(transposed=False).shape, stored.dtype)
        if is_complex(x.dtype) and not is_complex(stored.dtype):
            x = self.ops.apply(lambda y: y.real, as_array(self.ops, x))
        dtype = gradient_dtype(stored)
        # Other code may hold `x`, so we never return a view of it. Autograd would assume that the view is
        # unshared, and add to it in place.
        is_same = tuple(x.shape) == tuple(stored.shape) and numpy_dtype(x.dtype) == dtype
        is_viewed = is_transposed or 1 in x.shape[-2:]  # a vector has become a row or a column
        if is_same and not is_viewed and type(x) is not Operand:
            return x
        letters, sizes = ascii_letters[: len(x.shape)], (1,) * len(x.shape) + tuple(matrix.shape)
        triples = zip(letters, sizes[len(matrix.shape) :], x.shape, strict=True)
        kept = [i if size != 1 or whole == 1 else "" for i, size, whole in triples]
        own = numpy_dtype(x.dtype)
        is_plain = type(x) is not Operand and not (is_transposed or is_complex(own) or own.itemsize == 1)
        is_large = self.ops.most_summed and math.prod(x.shape) > self.ops.most_summed
        if is_plain and "" in kept and not (is_large or self.options.max_sms):
            # The framework's sum is one launch, where a product with ones takes three.
            axes = tuple([axis for axis, i in enumerate(kept) if not i])
            wide = dtype if dtype == own else max(F32, own, dtype, key=lambda y: y.itemsize)
            add_up = self.ops.framework.sum
            total = self.ops.apply(lambda y: add_up(y, axes, wide), x)
            return self.converted(self.ops.reshape(total, stored.shape), dtype)
        if is_transposed:
            kept[-2:] = reversed(kept[-2:])
        options = Options(dtype, subscripts=f"{letters}->{''.join(kept)}", max_sms=self.options.max_sms)
        return self.ops.reshape(self.ops.run(Call(x, (), PLAIN, options)), stored.shape)
