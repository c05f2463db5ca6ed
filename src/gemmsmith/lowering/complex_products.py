"""Rewrite a complex product as real ones. Every method takes four real multiplications for each term."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from gemmsmith.core.call import Call, Part
from gemmsmith.core.dtypes import Types
from gemmsmith.core.operators import complex_operator
from gemmsmith.core.problem import TRANSPOSED, Matrix, Problem, Result
from gemmsmith.expression import Expression, Recording, as_real
from gemmsmith.expression.form import parse
from gemmsmith.expression.rewrites import with_positions_swapped
from gemmsmith.expression.shards import is_linear
from gemmsmith.lang import F32, F64
from gemmsmith.lowering.complex_parts import IMAG, REAL, Parts, expanded, in_pairs, pair_places
from gemmsmith.lowering.program import Number, Program
from gemmsmith.lowering.terms import Term, returning, rewired, signed
from gemmsmith.planner import split_precision
from gemmsmith.planner.choice import NO_PINS
from gemmsmith.planner.schedule import Plan

_LEAST_SPLIT_SIDE = 192  # with a shorter side, the copy into a real product costs more than splitting saves
_SCATTERED = 8  # storing an element's parts one at a time costs as much as copying this many parts


@dataclass(frozen=True)
class ComplexProduct:
    program: Program
    call: Call  # only its options and its epilogue's expression and numbers are used
    types: Types  # the types that the product would have if its operands were real
    a: Parts
    bs: tuple[Parts, ...]
    arrays: tuple[Parts, ...]
    outs: tuple[Parts, ...]

    def add(self) -> None:
        a, b = self.a, self.bs[0]
        if not self.call.options.reads_operands or 0 in (*self.outs[0].shape, a.shape[-1]):
            self._only_epilogue()
        elif self.call.options.batch_invariant:  # the one way that suits every shape and layout
            self._by_planes()
        elif not (a.is_complex and b.is_complex):
            self._real_by_complex()
        elif self._loses_by_splitting():
            replace(self, call=self.call.with_options(precision=None)).add()
        elif self._is_read_in_place():
            operator = Part(complex_operator(a.conjugated, b.conjugated))
            last = self._last_call(a.whole, (b.whole,), ()).with_options(acc_dtype=None)
            is_interleaved = len(self.outs) == 1 and self.outs[0].whole is not None
            self.program.multiply(
                last._replace(operator=operator).with_options(is_interleaved=is_interleaved)
            )
        else:
            ways = [self] if self._transposed is None else [self, self._transposed]
            best = min(ways, key=ComplexProduct._expansion_cost)
            sums = 4 * math.prod(self.outs[0].shape) * self.types.acc.itemsize
            if a.whole is None and b.whole is None and sums <= best._expansion_cost() * a.dtype.itemsize:
                self._by_planes()
            else:
                best._by_expansion()

    def _last_call(self, a: Any, bs: tuple[Any, ...], accs: tuple[Term, ...], *stored: Any) -> Call:
        """Return the real call that applies the user's epilogue and writes the outs.

        `accs` are expressions for the complex accumulators' parts. In them, `self._stored(i)` is `stored[i]`.
        """
        expression, _, numbers = self.call.epilogue
        is_complex = self.a.is_complex or self.bs[0].is_complex
        real, outputs = as_real(expression, is_complex, tuple([x.is_complex for x in self.arrays]))
        negated = [x.conjugated and part == 1 for x in self.arrays for part in range(1 + x.is_complex)]
        arrays = tuple([signed(f"array{i}", negative=x) for i, x in enumerate(negated)])
        results: list[int | str] = []
        for i, (has_imag, out) in enumerate(zip(outputs, self.outs, strict=True)):
            first = i + sum(outputs[:i])
            results += [first, first + 1 if has_imag else "#0"][: 1 + out.is_complex]
        planes = (*(plane for x in self.arrays for plane in x.planes), *stored)
        epilogue = Recording(
            rewired(real, accs, arrays, tuple(results)), planes, _real_numbers(expression, numbers)
        )
        outs = tuple([plane for x in self.outs for plane in x.planes])
        return self.call._replace(a=a, bs=bs, epilogue=epilogue, outs=outs)

    def _stored(self, i: int) -> str:
        return f"array{sum(1 + x.is_complex for x in self.arrays) + i}"

    def _only_epilogue(self) -> None:
        a, b = (self.program.unread(x.shape, x.dtype) for x in (self.a, self.bs[0]))
        last = self._last_call(a, (b,), ("acc0",) * (2 * len(self.bs))).with_options(reads_operands=False)
        self.program.multiply(in_pairs(last, pair_places(self.arrays), pair_places(self.outs)))

    def _loses_by_splitting(self) -> bool:
        """Return whether `precision="split"` would gain nothing in the real product that this becomes."""
        a, b, options, gpu = self.a, self.bs[0], self.call.options, self.program.gpu
        if options.precision != "split" or a.dtype not in (F32, F64) or options.params:
            return False
        if gpu is None or min(len(a.shape), len(b.shape)) == 1:
            return True
        (*batch, m, n), k = self.outs[0].shape, a.shape[-1]
        if min(m, n, k) < _LEAST_SPLIT_SIDE:
            return True
        left, right, out = (
            Matrix(slot, a.dtype, (math.prod(batch), rows, cols), (rows * cols, cols, 1))
            for slot, (rows, cols) in enumerate([(m, 2 * k), (2 * k, 2 * n), (m, 2 * n)])
        )
        real = Problem(left, (right,), Result.of_sums([out]), 3, a.dtype, max_sms=options.max_sms)
        return not split_precision.is_worth_it(real, gpu, NO_PINS, lambda x: Plan(x, gpu, NO_PINS).choice)

    def _is_read_in_place(self) -> bool:
        """Return whether the kernels can multiply the complex numbers as they lie."""
        a, b = self.a, self.bs[0]
        if len(self.bs) > 1 or any(x.whole is None or any(y % 2 for y in x.strides) for x in (a, b)):
            return False
        if self.program.gpu is None or a.dtype not in (F32, F64):
            return False
        return not self.call.options.precision and self.types.sum_dtype == a.dtype

    def _real_by_complex(self) -> None:
        """Multiply a real and a complex matrix. Interleaved rows count as real rows, twice as long."""
        for x in (self, self._transposed):
            if x is None or x.a.is_complex or not x._writes_long_rows():
                continue
            if all(b.has_pairs_in_rows and not b.conjugated for b in x.bs):
                x._into_long_rows(x.a.planes[0], tuple([b.long_rows for b in x.bs]))
                return
        self._by_planes()

    def _planes(self, x: Parts) -> Any:
        return x.planes if x.whole is None else expanded(self.program, x, ([[REAL]], [[IMAG]]))

    def _by_planes(self) -> None:
        """Multiply A's real part by each plane of B into temporaries, and then its imaginary part."""
        a, width = self._planes(self.a), 1 + self.bs[0].is_complex
        bs = tuple([plane for x in self.bs for plane in self._planes(x)])
        own, stored = tuple([f"acc{i}" for i in range(len(bs))]), []
        if self.a.is_complex:
            stored = [self.program.temporary(self.outs[0].shape, self.types.acc) for _ in bs]
            sums = Recording(returning(own), (), ())
            self.program.multiply(self.call._replace(a=a[0], bs=bs, epilogue=sums, outs=tuple(stored)))
        accs: list[Term] = []
        for i, b in enumerate(self.bs):
            last, first = (
                own[i * width : (i + 1) * width],
                [self._stored(i * width + j) for j in range(width)],
            )
            if not self.a.is_complex:
                accs += [last[0], signed(last[-1], negative=b.conjugated)][:width]
            elif not b.is_complex:
                accs += first[0], signed(last[0], negative=self.a.conjugated)
            else:
                real = "subtract" if self.a.conjugated == b.conjugated else "add", first[0], last[1]
                imag = (
                    "subtract" if self.a.conjugated else "add",
                    signed(first[1], negative=b.conjugated),
                    last[0],
                )
                accs += real, imag
        self.program.multiply(self._last_call(a[-1], bs, tuple(accs), *stored))

    def _expansion_cost(self) -> int:
        """Return how many parts are read or written beside the product's own."""
        a, b, out = (math.prod(x.shape) for x in (self.a, self.bs[0], self.outs[0]))
        is_scattered = (
            any(x.whole is not None or x.is_column_major for x in self.outs) and not self._writes_long_rows()
        )
        return 6 * b + 4 * a * (not self.a.has_pairs_in_rows) + _SCATTERED * out * is_scattered

    def _by_expansion(self) -> None:
        """Multiply A as a real [M, 2K] by B with the block [[re, im], [-im, re]] for each element."""
        program, flips = self.program, self.a.conjugated
        a = self.a.long_rows if self.a.has_pairs_in_rows else expanded(program, self.a, [[[REAL, IMAG]]])[0]
        is_long, bs = self._writes_long_rows(), []
        for b in self.bs:
            top = REAL, signed(IMAG, negative=b.conjugated)
            bottom = signed(IMAG, negative=flips == b.conjugated), signed(REAL, negative=flips)
            columns = [[[x], [y]] for x, y in zip(top, bottom, strict=True)]
            bs += expanded(program, b, [[top, bottom]] if is_long else columns)
        if is_long:
            self._into_long_rows(a, tuple(bs))
        else:
            self.program.multiply(self._last_call(a, tuple(bs), ()))

    def _writes_long_rows(self) -> bool:
        """Return whether the caller's own epilogue can write the result as a real [M, 2N]."""
        b = self.bs[0]
        if len(b.shape) < 2 or not b.is_complex or not all(x.has_pairs_in_rows for x in self.outs):
            return False
        for x in self.arrays:
            is_long = x.has_pairs_in_rows and not x.conjugated and x.shape[-1] == b.shape[-1]
            if not (is_long if x.is_complex else x.shape[-1:] in ((), (1,))):
                return False
        return _treats_parts_alike(self.call.epilogue.expression, tuple([x.is_complex for x in self.arrays]))

    def _into_long_rows(self, a: Any, bs: tuple[Any, ...]) -> None:
        arrays = tuple([x.long_rows if x.is_complex else x.planes[0] for x in self.arrays])
        epilogue, outs = (
            self.call.epilogue._replace(arrays=arrays),
            tuple([x.long_rows for x in self.outs]),
        )
        self.program.multiply(self.call._replace(a=a, bs=bs, epilogue=epilogue, outs=outs))

    @cached_property
    def _transposed(self) -> ComplexProduct | None:
        """Return the transposed product, if there is one."""
        if len(self.bs) > 1 or min(len(self.a.shape), len(self.bs[0].shape)) < 2:
            return None
        epilogue = self.call.epilogue._replace(
            expression=with_positions_swapped(self.call.epilogue.expression)
        )
        return replace(
            self,
            call=self.call._replace(epilogue=epilogue).with_options(
                symmetry=TRANSPOSED[self.call.options.symmetry]
            ),
            a=self.bs[0].transposed(),
            bs=(self.a.transposed(),),
            arrays=tuple([x.transposed() for x in self.arrays]),
            outs=tuple([x.transposed() for x in self.outs]),
        )


def _real_numbers(expression: Expression, numbers: tuple[Number, ...]) -> tuple[Number, ...]:
    """Return the numbers that `as_real(expression)` takes: two for each complex one."""

    def part(number: Number, name: str) -> Number:
        return lambda given: getattr(number(given), name)

    found: list[Number] = []
    for number, kind in zip(numbers, parse(expression.text).numbers.values(), strict=True):
        found += (part(number, "real"), part(number, "imag")) if kind is complex else (number,)
    return tuple(found)


@lru_cache(maxsize=1024)
def _treats_parts_alike(expression: Expression, complex_arrays: tuple[bool, ...]) -> bool:
    """Return whether the expression only adds complex values and scales them by real ones."""
    if expression.has_complex_values or expression.uses("column"):
        return False
    return is_linear(expression, frozenset(i for i, x in enumerate(complex_arrays) if x))
