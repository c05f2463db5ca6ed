"""A Program is the steps that compute one call, and the buffers that they need."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from gemmsmith.arrays import CPU
from gemmsmith.backends.device import Device
from gemmsmith.core.branches import branches_of
from gemmsmith.core.call import Call, Spec
from gemmsmith.core.checks import check
from gemmsmith.core.dtypes import types_for
from gemmsmith.core.problem import VECTOR_BYTES, Problem, Reducing
from gemmsmith.core.shapes import blame
from gemmsmith.core.view import View
from gemmsmith.kernels import round_up
from gemmsmith.lang import DType

Number: TypeAlias = Callable[[Sequence[Any]], Any]  # computes one of a step's numbers from the call's

NOWHERE = -1  # this slot marks a view that is never read
_LINE_BYTES = 128  # of the L2. A row of a TMA box that straddles two lines costs two requests.


class Product(NamedTuple):
    """A step that multiplies. Its problem's slots are indices into `views`, followed by its numbers."""

    problem: Problem
    spec: Spec
    views: tuple[View, ...]  # with the program's slots. New results come last.
    numbers: tuple[Number, ...] | None  # None if they are the call's own
    number_dtypes: tuple[DType, ...]
    more_problems: tuple[Problem, ...] = ()  # the call's other branches, which have the same slots

    @property
    def problems(self) -> tuple[Problem, ...]:
        return self.problem, *self.more_problems

    @property
    def signature(self) -> Hashable:
        """Steps for which this is equal differ only in addresses and numbers, as a product's pieces do."""
        views = tuple([x._replace(slot=0, offset=0) for x in self.views])
        return self.spec, views, self.problem.result.reductions


class Copy(NamedTuple):
    """A step that copies between two views of one shape and type that don't overlap."""

    source: View
    target: View

    @property
    def views(self) -> tuple[View, ...]:
        return self.source, self.target


class Mirror(NamedTuple):
    """A step that copies the lower triangle of each matrix onto its upper one."""

    target: View
    conjugates: bool
    max_sms: int | None

    @property
    def views(self) -> tuple[View, ...]:
        return (self.target,)

    @property
    def signature(self) -> Hashable:
        return self


class Quantize(NamedTuple):
    """A step that copies floats as e4m3, with a scale for each `span` of their last axis."""

    source: View
    codes: View
    scales: View
    span: int
    max_sms: int | None

    @property
    def views(self) -> tuple[View, ...]:
        return self.source, self.codes, self.scales

    @property
    def signature(self) -> Hashable:
        return self


class Program:
    """A list of steps. A View's slot is its index among the call's arrays, followed by `buffers`."""

    def __init__(
        self,
        views: Sequence[View],
        gpu: Device | None,
        max_sms: int | None,
        rewrite: Callable[[Program, Call], tuple[Any, ...]],
    ) -> None:
        self.gpu, self.max_sms, self._rewrite = gpu, max_sms, rewrite
        self.device, self.first_buffer = views[0].device if views else CPU, len(views)
        self.buffers: list[View] = []  # each is row-major, and is either a result or scratch memory
        self._spare: list[View] = []  # buffers that `new` can give out again
        self.steps: list[Product | Copy | Mirror | Quantize] = []
        self.results: tuple[Any, ...] = ()  # Views, or pairs of them
        self.outs_overlap = False  # true if a step that writes an out might spoil a later step's input

    def lower(self, call: Call) -> tuple[Any, ...]:
        """Add the steps of any call, and return its results."""
        return self._rewrite(self, call)

    def multiply(self, call: Call, reductions: tuple[Reducing, ...] = ()) -> tuple[Any, ...]:
        """Add a call as one step, and return its results."""
        spec, views, numbers = call.flatten()
        results = self.add_product(spec, views, tuple(numbers), reductions)
        return call.outs or results

    def add_product(
        self,
        spec: Spec,
        views: Sequence[View],
        numbers: tuple[Number, ...] | None,
        reductions: tuple[Reducing, ...] = (),
    ) -> tuple[View, ...]:
        """Add one step, and return the results for which it makes buffers."""
        own = views if numbers is None else [x._replace(slot=i) for i, x in enumerate(views)]
        try:
            problem, new_results, number_dtypes = check(spec, own, reductions=reductions)
        except ValueError as error:
            if (slot := getattr(error, "slot", None)) is not None:
                blame(error, views[slot].slot)
            raise
        results = tuple([self.new(x.shape, x.dtype) for x in new_results])
        self.steps.append(Product(problem, spec, (*views, *results), numbers, number_dtypes))
        return results

    def add_branches(
        self, spec: Spec, views: Sequence[View], numbers: tuple[Number, ...] | None
    ) -> tuple[View, ...]:
        """Add the whole call as one step, in which each branch is a problem of its own."""
        problems, results, branches = list[Problem](), list[View](), branches_of(spec)
        own = list(views) if numbers is None else [x._replace(slot=i) for i, x in enumerate(views)]
        for later, branch in zip(reversed(range(len(branches))), branches, strict=True):
            problem, new_results, _ = check(branch, own, 0 if spec.outs else later)
            problems.append(problem)
            own += new_results
            results += [self.new(x.shape, x.dtype) for x in new_results]
        dtypes = dict(types_for(spec, views).numbers)
        if spec.operator:
            dtypes |= zip(spec.operator.numbers, problem.operator.number_dtypes or (), strict=True)
        number_dtypes = tuple([dtypes[i] for i in range(len(dtypes))])
        self.steps.append(
            Product(problems[0], spec, (*views, *results), numbers, number_dtypes, (*problems[1:],))
        )
        return tuple(results)

    def copy(self, source: View, target: View) -> None:
        if 0 not in source.shape:
            self.steps.append(Copy(source, target))

    @contextmanager
    def lending_buffers(self) -> Iterator[None]:
        """Let later steps reuse the buffers that are made inside this block."""
        spare, start = list(self._spare), len(self.buffers)
        yield
        self._spare = spare + self.buffers[start:]

    def new(self, shape: tuple[int, ...], dtype: DType) -> View:
        for i, x in enumerate(self._spare):
            if (x.shape, x.dtype) == (shape, dtype):
                return self._spare.pop(i)
        self.buffers.append(View.row_major(shape, dtype, self.device, self.first_buffer + len(self.buffers)))
        return self.buffers[-1]

    def temporary(self, shape: tuple[int, ...], dtype: DType, *, column_major: bool = False) -> View:
        """Return a new array whose rows, or columns, start where TMA can read them."""
        axes = list(reversed(range(len(shape))))
        if column_major:
            axes[:2] = reversed(axes[:2])
        strides, count = [0] * len(shape), 1
        for axis in axes:
            strides[axis], count = count, count * max(shape[axis], 1)
            if axis == axes[0]:
                alignment = _LINE_BYTES if count * dtype.itemsize >= 16 * _LINE_BYTES else VECTOR_BYTES
                count = round_up(count, max(1, alignment // dtype.itemsize))
        # A longer spare buffer will do, or a product's uneven pieces would each need their own.
        spare = [x.shape[0] for x in self._spare if x.dtype == dtype and len(x.shape) == 1]
        return self.new((min((x for x in spare if x >= count), default=count),), dtype).strided(
            shape, strides
        )

    def unread(self, shape: Sequence[int], dtype: DType) -> View:
        """Return an operand for a call that doesn't read its operands."""
        return View(dtype, tuple(shape), (0,) * len(shape), self.device, slot=NOWHERE)


def constant(value: Any) -> Number:
    return lambda numbers: value
