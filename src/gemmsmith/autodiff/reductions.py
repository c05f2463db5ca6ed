"""The derivatives of a call whose epilogue reduces. They recompute the product, one piece at a time.

The forward pass saves only reduced values: each logsumexp, the index of each maximum or minimum, and whatever
later arithmetic reads. Each piece is then differentiated by the rules of a call with no reduction.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from gemmsmith.arrays import is_complex, numpy_dtype
from gemmsmith.autodiff import forward, reverse
from gemmsmith.autodiff.derivative import Derivative, derivative_of, is_inexact, refusal
from gemmsmith.autodiff.operations import Operations
from gemmsmith.autodiff.passes import COPY, SUM
from gemmsmith.core.call import Call, Options, Spec, formats_of
from gemmsmith.core.dtypes import types_of
from gemmsmith.core.pieces import Cut, best_cut, cuts_of
from gemmsmith.core.reductions import matrix_axes, recording_of, reduced_shape, reductions_of, unreduced
from gemmsmith.core.shapes import Shape, result_shape
from gemmsmith.expression import Recording
from gemmsmith.expression.promotion import reduction_dtypes
from gemmsmith.expression.reduction_slopes import Weights, slopes, weighted_sum
from gemmsmith.expression.reductions import ReducedOutput, split, with_more_reductions
from gemmsmith.lang import BOOL, F32, F64, I32, DType
from gemmsmith.lowering.terms import returning

MOST_PIECE_BYTES = 2**28  # of the cotangents or tangents of one piece's elements


class ReducingDerivative:
    """The `Derivative` of a call whose epilogue reduces. It has the attributes that the front ends read."""

    def __init__(self, spec: Spec, dtypes: tuple[Any, ...], wanted: tuple[bool, ...]) -> None:
        if spec.outs:
            raise refusal("a product with `out=`")
        if any(map(is_complex, dtypes)):
            raise refusal("a complex product whose epilogue has a reduction")
        self.spec, self.wanted, self.is_einsum = spec, wanted, spec.options.subscripts is not None
        self.types, self.parts = types_of(spec, dtypes), split(spec.epilogue.expression)
        values, slots, _ = unreduced(spec).flatten()
        own_dtypes, own_wanted = (tuple([x[i] for i in slots]) for x in (dtypes, wanted))
        types = derivative_of(values, own_dtypes, own_wanted).types  # it refuses what has no derivative
        self.wide = F64 if F64 in (types.acc, *types.computed) else F32
        self.value_dtypes = types.computed[len(self.parts.whole) :]
        # For each saved value, this lists the index of its reduction and the kind of value to save.
        self.saves = list(dict.fromkeys(self._saves()))
        self.saved, self.saving_spec = len(self.saves), spec
        if self.saves:
            expression = with_more_reductions(spec.epilogue.expression, tuple(self.saves))
            saving = spec._replace(epilogue=spec.epilogue._replace(expression=expression))
            saved = [self._saved_dtype(i, kind, types.acc) for i, kind in self.saves]
            self.saving_spec = saving.with_options(out_dtype=(*self.types.results, *saved))

    def read_slots(self) -> list[int]:
        return list(range(len(self.wanted)))

    def is_smooth(self, index: int) -> bool:
        """Return whether that reduction has a derivative."""
        return is_inexact(self.value_dtypes[index]) and not self.parts.reductions[index].kind.startswith(
            "arg"
        )

    def _saves(self) -> Iterator[tuple[int, str]]:
        for place, read, arithmetic in self.parts.reduced:
            for i in read if is_inexact(self.types.results[place]) else ():
                kind = self.parts.reductions[i].kind
                if arithmetic or kind == "logsumexp":
                    yield i, kind
                if kind in ("max", "min") and self.is_smooth(i):
                    yield i, f"arg{kind}"

    def _saved_dtype(self, index: int, kind: str, acc: DType) -> DType:
        """Return a saved value's type. Indices and counts are int32, which JAX always has."""
        is_index = kind.startswith("arg") or (kind == "sum" and self.value_dtypes[index] == BOOL)
        return I32 if is_index else reduction_dtypes(kind, self.value_dtypes[index], acc)[1]


class _Leaf:
    """An array in a call that a rule makes. `slot` is its place in the rule's lists, if it has one."""

    def __init__(self, array: Any, slot: int | None = None, axis: int | None = None) -> None:
        self.array, self.slot, self.axis = array, slot, axis  # `axis` is the one along which it was cut
        self.shape, self.dtype = tuple(array.shape), array.dtype


class _Rule:
    """The base class of the backward and forward rules.

    The slots after those of the call's arrays stand for its reduced values.
    """

    def __init__(
        self,
        derivative: ReducingDerivative,
        ops: Operations,
        arrays: Sequence[Any],
        numbers: Sequence[Any],
        saved: Sequence[Any],
    ) -> None:
        self.derivative, self.ops, self.parts, self.like = derivative, ops, derivative.parts, arrays[0]
        self.call = derivative.spec.bind([_Leaf(x, slot) for slot, x in enumerate(arrays)], numbers)
        self.values = unreduced(self.call).with_options(params=None, autocast=False)
        self.shape, self.reductions = result_shape(self.call), reductions_of(self.call)
        self.saved, self.first_reduction = dict(zip(derivative.saves, saved, strict=True)), len(arrays)
        self.wanted = [*derivative.wanted, *map(derivative.is_smooth, range(len(self.reductions)))]

    def run(self, call: Call) -> Any:
        spec, leaves, numbers = call.flatten()
        return self.ops.run(spec.bind([x.array for x in leaves], numbers))

    def elementwise(self, function: Recording, shape: Shape, out_dtype: Any) -> Call:
        """Return a product with K = 0, whose epilogue is `function`."""
        empty, dtype = self.ops.framework.empty, self.derivative.wide
        left, right = (*shape[:-1], 0), (0, *shape[-1:])
        a, b = self.ops.apply(lambda x: (empty(left, dtype, x), empty(right, dtype, x)), self.like)
        options = Options(out_dtype, max_sms=self.call.options.max_sms, reads_operands=False)
        return Call(_Leaf(a), (_Leaf(b),), function, options)

    def arithmetic(self, output: ReducedOutput) -> Call:
        """Return the call that computes an output from the saved values of its reductions."""
        assert output.arithmetic
        read = [
            _Leaf(self.saved[i, self.reductions[i].kind], self.first_reduction + i) for i in output.reductions
        ]
        function = recording_of(output.arithmetic, self.call.epilogue, read)
        return self.elementwise(function, read[0].shape, self.derivative.types.results[output.place])

    def derivative_of(self, call: Call, wanted: Sequence[bool]) -> tuple[Derivative, list[_Leaf], list[Any]]:
        spec, leaves, numbers = call.flatten()
        flags = tuple([x.slot is not None and wanted[x.slot] for x in leaves])
        return derivative_of(spec, tuple([x.dtype for x in leaves]), flags), leaves, numbers

    def with_axis(self, index: int, x: Any) -> _Leaf:
        """Reshape `x`, which has the shape of a reduction's result, to broadcast against the product."""
        return _Leaf(
            self.ops.reshape(x, reduced_shape(self.shape, self.reductions[index]._replace(keepdims=True)))
        )

    def weights(self, index: int) -> tuple[Weights, list[_Leaf], list[Any]]:
        """Return a reduction's weights, with the arrays and the numbers that they read."""
        kind, axis, _ = self.reductions[index]
        known = self.saved.get((index, f"arg{kind}" if kind in ("max", "min") else kind))
        arrays = [] if kind in ("sum", "mean") else [self.with_axis(index, known)]
        position = "column" if axis == matrix_axes(self.call)[1] else "row"
        return Weights(kind, position), arrays, [self.shape[axis]] * (kind == "mean")

    def cut(self, call: Call, element_bytes: int) -> tuple[Cut | None, list[tuple[int, int]]]:
        """Return how to split a call that stores `element_bytes` per element, and the pieces' bounds."""
        size = math.prod(self.shape) * element_bytes
        if size <= MOST_PIECE_BYTES:
            return None, [(0, 0)]
        count = -(-size // MOST_PIECE_BYTES)
        cut = best_cut(cuts_of(call), count)
        return cut, cut.bounds(count) if cut else [(0, 0)]

    def piece(self, call: Call, cut: Cut | None, bounds: tuple[int, int]) -> Call:
        def compute(function: Recording) -> _Leaf:
            like = function.arrays[0]
            return _Leaf(self.run(self.elementwise(function, like.shape, numpy_dtype(like.dtype))))

        return cut.with_own_arrays(cut.piece(call, *bounds, self.sliced), bounds[0], compute) if cut else call

    def sliced(self, x: _Leaf, axis: int, start: int, stop: int) -> _Leaf:
        index = (..., slice(start, stop), *[slice(None)] * (-1 - axis))
        return _Leaf(self.ops.apply(lambda y: y[index], x.array), x.slot, axis)

    def added(self, total: Any, x: Any) -> Any:
        """Return `total + x` in float32 or wider. A `total` of None stands for zeros."""
        if total is None:
            return x
        dtype = max(self.derivative.wide, numpy_dtype(x.dtype), key=lambda y: y.itemsize)
        return self.run(self.elementwise(Recording(SUM, (_Leaf(total), _Leaf(x)), ()), tuple(x.shape), dtype))

    def joined(self, pieces: Sequence[Any], axis: int) -> Any:
        concatenate = self.ops.framework.concatenate
        return self.ops.apply(lambda *xs: concatenate(xs, axis), *pieces)


class _Backward(_Rule):
    def gradients(self, cotangents: Sequence[Any], column_major: Collection[int]) -> list[Any]:
        self.found: list[Any] = [None] * len(self.wanted)
        self.column_major = column_major
        for output in self.parts.reduced:
            if (given := cotangents[output.place]) is None:
                continue
            if output.arithmetic:
                for leaf, x in self._pulled_back(self.arithmetic(output), [given]):
                    self._add(leaf.slot, x)
            elif self.wanted[slot := self.first_reduction + output.reductions[0]]:
                self._add(slot, given)
        self._through_product([cotangents[i] for i in self.parts.whole])
        return self.found[: self.first_reduction]

    def _add(self, slot: Any, x: Any) -> None:
        self.found[slot] = self.added(self.found[slot], x)

    def _pulled_back(
        self, call: Call, cotangents: Sequence[Any], *, is_piece: bool = False
    ) -> list[tuple[_Leaf, Any]]:
        """Return the gradients of a call with no reduction. Those summed over pieces aren't rounded."""
        derivative, leaves, numbers = self.derivative_of(call, self.wanted)
        arrays, saved = [x.array for x in leaves], list[Any]()
        if derivative.saved:
            saved += self.ops.run(derivative.saving_spec.bind(arrays, numbers))[-derivative.saved :]
        by_columns = [i for i, x in enumerate(leaves) if x.slot in self.column_major and not is_piece]
        unrounded = [i for i, x in enumerate(leaves) if is_piece and x.axis is None]
        found = reverse.vjp(derivative, self.ops, arrays, numbers, saved, cotangents, by_columns, unrounded)
        return [(leaf, x) for leaf, x in zip(leaves, found, strict=True) if x is not None]

    def _through_product(self, of_whole: Sequence[Any]) -> None:
        """Add the gradients that flow through the product, one piece at a time.

        Each piece's epilogue writes its accumulators' cotangents, which the usual backward products then
        read.
        """
        _, own, own_numbers = self.values.epilogue
        seeds: list[Weights | bool] = [x is not None for x in of_whole]
        arrays, numbers = [*own, *(_Leaf(x) for x in of_whole if x is not None)], [*own_numbers]
        for i, given in enumerate(self.found[self.first_reduction :]):
            weights, known, counts = (False, [], []) if given is None else self.weights(i)
            seeds.append(weights)
            arrays += [self.with_axis(i, given), *known] if weights else []
            numbers += counts
        derivative = self.derivative_of(self.values, self.wanted)[0]
        rule, count = derivative.of_epilogue(tuple(map(bool, seeds))), len(derivative.accs)
        if not (places := [i for i in dict.fromkeys(rule.gives) if i is not None]):
            return
        of_accs = derivative.product_dtype(own_numbers, [F32])
        dtypes = tuple([of_accs if rule.gives.index(i) < count else self.derivative.wide for i in places])
        function = Recording(slopes(rule, len(own), tuple(seeds)), tuple(arrays), tuple(numbers))
        call = self.values._replace(epilogue=function).with_options(out_dtype=dtypes)
        is_plain = not (derivative.is_einsum or any(form for x in call.operands for form in formats_of(x)))
        reads_product = any(function.expression.uses(f"acc{i}") for i in range(count)) or not is_plain

        # The cotangents are those of a call that returns its accumulators and arrays unchanged.
        names = [*(f"acc{i}" for i in range(count)), *(f"array{i}" for i in range(len(own)))]
        given = {name: places.index(i) for name, i in zip(names, rule.gives, strict=True) if i is not None}
        cut, all_bounds = self.cut(call, sum(x.itemsize for x in dtypes))
        pieces: dict[tuple[Any, int], list[Any]] = {}
        for bounds in all_bounds:
            piece = self.piece(call, cut, bounds)
            found = self.run(piece if reads_product else piece.with_options(reads_operands=False))
            unchanged = Recording(returning(tuple(given)), piece.epilogue.arrays[: len(own)], ())
            piece = piece._replace(epilogue=unchanged).with_options(out_dtype=None)
            for leaf, x in self._pulled_back(piece, [found[i] for i in given.values()], is_piece=bool(cut)):
                if leaf.axis is None:
                    self._add(leaf.slot, x)
                else:
                    pieces.setdefault((leaf.slot, leaf.axis), []).append(x)
            del found
        for (slot, axis), xs in pieces.items():
            self._add(slot, self.joined(xs, axis))


class _Forward(_Rule):
    def tangents(self, given: Sequence[Any]) -> list[Any]:
        results = self.derivative.types.results
        self.given = [*given, *[None] * len(self.reductions)]
        found: list[Any] = [None] * len(results)
        of_values = self._through_product()
        for place, x in zip(self.parts.whole, of_values, strict=False):
            found[place] = x
        self.given[self.first_reduction :] = of_values[len(self.parts.whole) :]
        for output in self.parts.reduced:
            x = self.given[self.first_reduction + output.reductions[0]]
            if not is_inexact(dtype := results[output.place]):
                continue
            if output.arithmetic:
                found[output.place] = self._pushed_forward(self.arithmetic(output), None)[1][0]
            elif x is not None:
                found[output.place] = self.run(
                    self.elementwise(Recording(COPY, (_Leaf(x),), ()), tuple(x.shape), dtype)
                )
        return found

    def _pushed_forward(self, call: Call, bounds: tuple[int, int] | None) -> tuple[Sequence[Any], list[Any]]:
        """Return the results of a call with no reduction, and their tangents."""
        derivative, leaves, numbers = self.derivative_of(call, [x is not None for x in self.given])
        arrays, count = [x.array for x in leaves], len(derivative.types.results)
        tangents = [None if x.slot is None else self.given[x.slot] for x in leaves]
        for i, x in enumerate(leaves):
            if bounds and x.axis is not None and tangents[i] is not None:
                tangents[i] = self.sliced(_Leaf(tangents[i]), x.axis, *bounds).array
        results = self.ops.run(derivative.saving_spec.bind(arrays, numbers))
        return results, forward.jvp(derivative, self.ops, arrays, numbers, results[count:], tangents)

    def _through_product(self) -> list[Any]:
        """Return the tangents of the outputs that aren't reduced, and then those of the reductions."""
        whole, derivative, wide = len(self.parts.whole), self.derivative, self.derivative.wide
        dtypes = (*(derivative.types.results[i] for i in self.parts.whole), *[wide] * len(self.reductions))
        call = self.values.with_options(out_dtype=dtypes)
        cut, all_bounds = self.cut(call, 4 * wide.itemsize * len(dtypes))
        read = {
            i
            for x in self.parts.reduced
            if is_inexact(derivative.types.results[x.place])
            for i in x.reductions
        }
        pieces: list[list[Any]] = [[] for _ in dtypes]
        for bounds in all_bounds:
            values, tangents = self._pushed_forward(self.piece(call, cut, bounds), bounds)
            for place, x in enumerate(tangents):
                if x is not None and place < whole:
                    pieces[place].append(x)
                elif x is not None and (i := place - whole) in read and derivative.is_smooth(i):
                    x = self._weighted_sum(i, x, values[place], cut, bounds)
                    is_across = cut and cut.axis == self.reductions[i].axis and pieces[place]
                    pieces[place].append(self.added(pieces[place].pop(), x) if is_across else x)
        found = [self.joined(x, cut.axis) if cut and len(x) > 1 else x[0] if x else None for x in pieces]
        shapes = [self.shape] * whole + [reduced_shape(self.shape, x) for x in self.reductions]
        return [
            x if x is None else self.ops.reshape(x, shape) for x, shape in zip(found, shapes, strict=True)
        ]

    def _weighted_sum(
        self, index: int, tangents: Any, values: Any, cut: Cut | None, bounds: tuple[int, int]
    ) -> Any:
        weights, known, numbers = self.weights(index)
        expression = weighted_sum(weights, self.reductions[index]._replace(keepdims=True))
        function = Recording(expression, (_Leaf(tangents), _Leaf(values), *known), tuple(numbers))
        if cut:  # the first two arrays are pieces already
            known = [x if x.shape[cut.axis] == 1 else self.sliced(x, cut.axis, *bounds) for x in known]
            function = cut.positioned(
                self.call, function._replace(arrays=(*function.arrays[:2], *known)), bounds[0]
            )
        return self.run(self.elementwise(function, tuple(tangents.shape), self.derivative.wide))


def vjp(
    derivative: ReducingDerivative,
    ops: Operations,
    arrays: Sequence[Any],
    numbers: Sequence[Any],
    saved: list[Any],
    cotangents: Sequence[Any],
    column_major: Collection[int] = (),
) -> list[Any]:
    return _Backward(derivative, ops, arrays, numbers, saved).gradients(cotangents, column_major)


def jvp(
    derivative: ReducingDerivative,
    ops: Operations,
    arrays: Sequence[Any],
    numbers: Sequence[Any],
    saved: Sequence[Any],
    tangents: Sequence[Any],
) -> list[Any]:
    return _Forward(derivative, ops, arrays, numbers, saved).tangents(tangents)
