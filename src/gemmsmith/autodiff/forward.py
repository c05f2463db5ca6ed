"""Forward mode: the tangents of a call's results, as calls that are linear in its arrays' tangents.

JAX gets reverse mode by transposing these calls with `reverse.vjp`. They are arranged so that it then runs
the kernels that `vjp` would have run on the original call.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from gemmsmith.autodiff import semirings, term_sums
from gemmsmith.autodiff.derivative import Derivative, is_inexact
from gemmsmith.autodiff.operations import Operations
from gemmsmith.autodiff.passes import COPY, SUM, Passes, has_structure, plus
from gemmsmith.core.call import Call, Operand
from gemmsmith.core.shapes import Shape
from gemmsmith.core.term_sums import is_term_sum
from gemmsmith.expression import Recording, Reverse, reverse
from gemmsmith.formats.groups import SpreadGroups
from gemmsmith.lang import DType
from gemmsmith.lowering.terms import returning, rewired


def jvp(
    derivative: Derivative,
    ops: Operations,
    arrays: Sequence[Any],
    numbers: Sequence[Any],
    saved: Sequence[Any],
    tangents: Sequence[Any],
) -> list[Any]:
    """Return a tangent for each result. None stands for zeros, there and in `tangents`.

    `saved` holds the further results of the derivative's `saving_spec`.
    """
    spec, results, count = derivative.spec, derivative.types.results, derivative.epilogue.saved
    dtype = derivative.product_dtype(numbers, list(filter(is_inexact, results)))
    forward = _Forward(derivative, ops, spec.bind(arrays, numbers), dtype, arrays[0])
    changes = spec.bind([x if y is None else y for x, y in zip(arrays, tangents, strict=True)], numbers)
    if is_term_sum(spec.operator):
        return [term_sums.tangent(forward, changes)]
    operands = [forward.through_transform(place, changes) for place in range(len(spec.operands))]
    if spec.operator and not derivative.is_einsum:
        accs = forward.or_zeros(semirings.tangents(forward, saved[count:], operands))
    else:
        accs = forward.of_einsum(operands) if derivative.is_einsum else forward.of_products(operands)
    _, own, own_numbers = forward.call.epilogue
    given = [*accs, *changes.epilogue.arrays]
    found = forward.push_forward(
        derivative.epilogue, (*saved[:count], *own), own_numbers, given, forward.shape, results
    )
    if derivative.epilogue.backward is not None or any(map(derivative.wants, spec.epilogue.arrays)):
        found = list(map(forward.within_groups, found))
    return [x if is_inexact(dtype) else None for x, dtype in zip(found, results, strict=True)]


@lru_cache(maxsize=1024)
def _transposed(rule: Reverse, known: int, outputs: int) -> Reverse:
    """Differentiate the backward pass with respect to its cotangents, in which it is linear.

    That gives the map from the tangents of the values in `rule.gives` to those of the function's outputs.
    """
    places = [place for place in rule.gives if place is not None]
    results = tuple([f"array{known + place}" if place < outputs else place - outputs for place in places])
    arrays = tuple([f"array{place}" for place in rule.reads])
    whole = rewired(rule.backward or rule.forward, (), arrays, results)
    return reverse(whole, (), (False,) * known + (True,) * outputs)


class _Forward(Passes):
    def push_forward(
        self,
        rule: Reverse,
        known: Sequence[Any],
        numbers: Sequence[Any],
        tangents: Sequence[Any],
        shape: Shape,
        dtypes: Sequence[DType],
        like: DType | None = None,
    ) -> list[Any]:
        """Return the tangents of a function's outputs, given those of its accumulators and arrays."""
        given = [x for x, place in zip(tangents, rule.gives, strict=True) if place is not None]
        if not given:
            return [None] * len(dtypes)
        known, kept = [*known, *[None] * len(dtypes)], [self.dtype] * len(known) + list(dtypes)
        transposed = _transposed(rule, len(known) - len(dtypes), len(dtypes))
        found = self.pull_back(transposed, known, numbers, given, shape, kept, like)[-len(dtypes) :]
        return [
            x if x is None else self.expanded(x, shape, dtype) for x, dtype in zip(found, dtypes, strict=True)
        ]

    def expanded(self, x: Any, shape: Shape, dtype: DType) -> Any:
        """Broadcast and convert a tangent that reaches an output unchanged."""
        if tuple(x.shape) != shape or type(x) is Operand:
            return self.elementwise(Recording(COPY, (x,), ()), shape, dtype)
        return self.converted(x, dtype)

    def through_transform(self, place: int, changes: Call) -> Any:
        """Return the tangent of an operand after its transform. `changes` is the call with the tangents."""
        derivative, x = self.derivative, changes.operands[place]
        transform, changed = derivative.spec.transforms[place > 0], changes.transforms[place > 0]
        if not derivative.reaches(place):
            return None
        if not (transform and changed):
            return self.retyped(x)
        (expression, arrays, numbers), like = self.transform_of(place)
        wanted = tuple(map(derivative.wants, (*transform.arrays, derivative.spec.operands[place])))
        rule = reverse(expression, (), wanted)
        return self.push_forward(
            rule, arrays, numbers, (*changed.arrays, x), tuple(x.shape), [self.dtype], like
        )[0]

    def of_products(self, tangents: Sequence[Any]) -> list[Any]:
        """Return `da @ b + a @ db` for each b."""
        count = len(self.call.bs)
        accs: list[Any] = [None] * count
        if tangents[0] is not None:
            bs, transforms = zip(*map(self.right_operand, range(1, 1 + count)), strict=True)
            each = Recording(returning(tuple([f"acc{i}" for i in range(count)])), (), ())
            options = self.options._replace(batch_invariant=self.call.options.batch_invariant)
            accs = list(self.ops.run(Call(tangents[0], bs, each, options, transform_b=transforms[0])))
        a = self.multiplied(0) if any(x is not None for x in tangents[1:]) else None
        for i, db in enumerate(tangents[1:]):
            if db is not None and accs[i] is not None and has_structure(a, SpreadGroups):
                terms = accs[i], self.ops.run(Call(a, (db,), options=self.options))  # it takes no epilogue
                accs[i] = self.elementwise(Recording(SUM, terms, ()), self.shape, self.dtype)
            elif db is not None:
                accs[i] = self.ops.run(Call(a, (db,), plus(accs[i]), self.options))
        return self.or_zeros(accs)

    def of_einsum(self, tangents: Sequence[Any]) -> list[Any]:
        changed = [place for place, x in enumerate(tangents) if x is not None]
        read = {i: self.multiplied(i) for i in range(len(tangents)) if changed and changed != [i]}
        options, total = self.options._replace(subscripts=self.call.options.subscripts), None
        for place in changed:
            a, *bs = (tangents[i] if i == place else read[i] for i in range(len(tangents)))
            total = self.ops.run(Call(a, tuple(bs), plus(total), options))
        return self.or_zeros([total])

    def or_zeros(self, accs: Sequence[Any]) -> list[Any]:
        """Fill in zeros for each tangent that the epilogue needs but a transform such as `floor` lost."""
        zeros = Recording(returning(("#0",)), (), ())
        return [
            self.elementwise(zeros, self.shape, self.dtype)[0] if x is None and is_needed else x
            for x, is_needed in zip(accs, self.derivative.accs, strict=True)
        ]
