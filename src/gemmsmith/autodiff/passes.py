"""The steps that reverse and forward mode share: elementwise passes, and transforming the operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gemmsmith.arrays import numpy_dtype
from gemmsmith.autodiff.derivative import Derivative, is_inexact
from gemmsmith.autodiff.operations import Operations
from gemmsmith.core.call import PLAIN, Call, Operand, Options, formats_of, leaves
from gemmsmith.core.shapes import Shape, result_shape
from gemmsmith.expression import Expression, Recording, Reverse, with_acc_as_array
from gemmsmith.formats.activations import with_exact_activations
from gemmsmith.formats.groups import GroupRows, Groups, in_groups
from gemmsmith.lang import BF16, F16, F32, DType

COPY = Expression("return array0")
SUM = Expression("t0 = add array0 array1; return t0")
_PLUS = Expression("t0 = add acc0 array0; return t0")
_BEFORE_LAST_END = Expression("t0 = less row array1; t1 = where t0 array0 #0; return t1")


def gradient_dtype(x: Any) -> DType:
    """Return the type to compute the gradient of `x` in. An fp8 store would saturate and hide overflow."""
    dtype = numpy_dtype(x.dtype)
    return BF16 if dtype.itemsize == 1 else dtype


def plus(addend: Any) -> Recording:
    """Return the epilogue that adds an array, if there is one."""
    return PLAIN if addend is None else Recording(_PLUS, (addend,), ())


def has_structure(x: Any, kind: type) -> bool:
    return type(x) is Operand and x.structure is not None and type(x.structure.kind) is kind


class Passes:
    """This makes the calls of one derivative. New arrays go on the device of the array `like`."""

    def __init__(self, derivative: Derivative, ops: Operations, call: Call, dtype: DType, like: Any) -> None:
        self.derivative, self.ops, self.call, self.dtype = derivative, ops, call, dtype
        self.shape, self.like = result_shape(call), like
        own, multiplied = call.options, derivative.types.multiplied[0]
        self.options = Options(acc_dtype=own.acc_dtype, precision=own.precision, max_sms=own.max_sms)
        if multiplied == F16 and dtype == F32:  # tf32 has float16's digits and float32's range
            has_tf32 = not any(form.family for x in call.operands for form in formats_of(x))
            self.options = Options(precision="tf32" if has_tf32 else None, max_sms=own.max_sms)
        self.options = self.options._replace(bounds_copies=True)
        self.compute_dtype = multiplied if is_inexact(multiplied) else F32

    def elementwise(
        self, function: Recording, shape: Shape, out_dtype: Any, like: DType | None = None
    ) -> Any:
        """Run `function` over `shape`, as the epilogue of a product with K = 0 and the type `like`."""
        dtype, empty = self.compute_dtype if like is None else like, self.ops.framework.empty
        left, right = (*shape[:-1], 0), (0, *shape[-1:])
        on_device = next((x for matrix in function.arrays for x in leaves(matrix)), self.like)
        if is_grouped := any(has_structure(x, GroupRows) for x in function.arrays):
            right = (*self.offsets.shape, *right)
        a, b = self.ops.apply(lambda x: (empty(left, dtype, x), empty(right, dtype, x)), on_device)
        options = Options(out_dtype, max_sms=self.options.max_sms, reads_operands=is_grouped)
        return self.ops.run(Call(a, (in_groups(b, self.offsets) if is_grouped else b,), function, options))

    @property
    def offsets(self) -> Any:
        """The ends of the groups, if the call is a grouped product."""
        return self.call.bs[0].structure.arrays[0]

    def converted(self, x: Any, dtype: DType) -> Any:
        if numpy_dtype(x.dtype) == dtype:
            return x
        return self.elementwise(Recording(COPY, (x,), ()), tuple(x.shape), dtype)

    def pull_back(
        self,
        rule: Reverse,
        known: Sequence[Any],
        numbers: Sequence[Any],
        cotangents: Sequence[Any],
        shape: Shape,
        dtypes: Sequence[DType],
        like: DType | None = None,
    ) -> list[Any]:
        """Return the cotangents of a function's accumulators and arrays, after one elementwise pass at most.

        `known` holds its saved values and arrays. `dtypes` has a type for each cotangent that is computed.
        """
        found = list(cotangents)
        if rule.backward is not None:
            values = [*known, *cotangents]
            function = Recording(rule.backward, tuple([values[i] for i in rule.reads]), tuple(numbers))
            places = range(len(found), len(found) + rule.backward.outputs)
            found += self.elementwise(
                function, shape, tuple([dtypes[rule.gives.index(i)] for i in places]), like
            )
        return [None if place is None else found[place] for place in rule.gives]

    def within_groups(self, x: Any) -> Any:
        """Zero the rows of `x` that lie past the last group, as a grouped product does with its result."""
        if x is None or not self.call.bs or not has_structure(self.call.bs[0], Groups):
            return x
        end = self.ops.apply(lambda ends: ends.max() if len(ends) else ends.sum(), self.offsets)
        return self.elementwise(
            Recording(_BEFORE_LAST_END, (x, end), ()), tuple(x.shape), numpy_dtype(x.dtype)
        )

    def transform_of(self, place: int) -> tuple[Recording, DType]:
        """Return the operand's transform, with the operand as its last array, and the type that it takes."""
        x, transform = self.call.operands[place], self.call.transforms[place > 0]
        assert transform
        expression = with_acc_as_array(transform.expression, len(transform.arrays))
        function = Recording(expression, (*transform.arrays, x), transform.numbers)
        return function, self.derivative.types.operands[place > 0]

    def multiplied(self, place: int) -> Any:
        """Return an operand after its transform, in the type of the derivative's products."""
        x = self.call.operands[place]
        if not self.call.transforms[place > 0]:
            return self.retyped(x)
        function, like = self.transform_of(place)
        rounded = F16 if self.derivative.types.multiplied[0] == F16 else self.dtype
        return self.converted(self.elementwise(function, tuple(x.shape), rounded, like), self.dtype)

    def retyped(self, x: Any) -> Any:
        if any(form.takes_others_dtype for form in formats_of(x)):
            return with_exact_activations(x)  # a derivative passes straight through their rounding
        if type(x) is Operand and x.structure:
            return x._replace(data=self.converted(x.data, self.dtype))
        return self.converted(x, self.dtype)

    def right_operand(self, place: int) -> tuple[Any, Recording | None]:
        """Return a right operand, and its transform if the backward product can still fuse that."""
        if self.call.transform_b and self.derivative.types.multiplied[1] == self.dtype:
            return self.call.operands[place], self.call.transform_b
        return self.multiplied(place), None
