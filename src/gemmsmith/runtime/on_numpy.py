"""Compute a Problem on the CPU, with NumPy and the same Python functions that the kernels run."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from gemmsmith.arrays import numpy_arrays
from gemmsmith.backends.interface import Launcher, Region
from gemmsmith.core.gathers import row_gather, take_rows
from gemmsmith.core.mixed_types import cast_to
from gemmsmith.core.operators import PLUS_TIMES
from gemmsmith.core.problem import (
    ROW_STRIDE,
    SCALE_BLOCK,
    FormatArrays,
    Indexing,
    Matrix,
    Problem,
    Result,
)
from gemmsmith.core.term_sums import TermSumOperator
from gemmsmith.expression import IDENTITY, evaluate
from gemmsmith.expression.numpy_reductions import reduced
from gemmsmith.expression.reductions import Reduction
from gemmsmith.formats import activations
from gemmsmith.formats.groups import GroupRows, Groups, bounds
from gemmsmith.lang.types import F16, F32, Array, convert, rounded_to_tf32, saturated


def bind(problems: Sequence[Problem]) -> Launcher:
    problems = [x for x in problems if 0 not in x.result.out.shape]
    is_bare = len(problems) == 1 and _is_bare(problems[0])
    return _bind_bare(problems[0]) if is_bare else partial(_compute, problems)


def bind_copy(source: Region, target: Region) -> Launcher:
    return lambda values, stream: np.copyto(array_at(target, values[1]), array_at(source, values[0]))


def bind_mirror(region: Region, *, conjugates: bool) -> Launcher:
    def launch(values: Sequence[Any], stream: int) -> None:
        x = array_at(region, values[0])
        np.copyto(x.swapaxes(-1, -2), x.copy(), where=np.tri(x.shape[-1], dtype=bool))
        if conjugates:
            imag = x[..., None].view(f"f{x.itemsize // 2}")[..., 1]
            np.negative(imag, out=imag, where=~np.tri(x.shape[-1], dtype=bool))
            np.copyto(imag, 0, where=np.eye(x.shape[-1], dtype=bool))

    return launch


def bind_quantize(regions: Sequence[Region], span: int) -> Launcher:
    def launch(values: Sequence[Any], stream: int) -> None:
        source, codes, scales = map(array_at, regions, values)
        codes[...], scales[...] = activations.quantize(source, span)

    return launch


def array_at(region: Region, address: Any) -> Array:
    """Return a NumPy array over memory that someone else owns."""
    return numpy_arrays.viewer(*region[1:])(address)


class _Memory:
    """This reads and writes the matrices of one call as NumPy arrays.

    If the product has a single batch, those arrays have no batch axis.
    """

    def __init__(self, problem: Problem, values: Sequence[Any]) -> None:
        self.values, self.first_axis = values, int(problem.a.shape[:-2] == (1,))
        self.groups = problem.b.storage  # its last array is the offsets, if the product is grouped

    def shape(self, x: Matrix) -> tuple[int, ...]:
        return x.shape[self.first_axis :]

    def strided(self, x: Matrix, whole_axes: int) -> Array:
        """Return a NumPy view of `x`. Each axis of stride 0 gets size 1, except for the last `whole_axes`."""
        shape, strides = list(self.shape(x)), x.strides[self.first_axis :]
        for axis in range(len(shape) - whole_axes):
            if not strides[axis]:
                shape[axis] = min(shape[axis], 1)
        return array_at(Region(x.slot, x.dtype, tuple(shape), strides), self.values[x.slot])

    def stored(self, storage: FormatArrays) -> list[Array]:
        return [array_at(x.region, self.values[x.slot]) for x in storage.arrays]

    def read(self, x: Matrix, whole_axes: int = 0) -> Array:
        if x.indexing is None:
            return self.strided(x, whole_axes)
        if isinstance(x.indexing, FormatArrays):
            if isinstance(x.indexing.format, GroupRows):
                assert self.groups
                return GroupRows.for_tokens(self.stored(x.indexing)[0], self.stored(self.groups)[-1], x.rows)
            dense = x.indexing.format.read(self.stored(x.indexing), x.dtype)
            if any(x.strides[:-2]):  # a stack, whose matrices lie one below the other
                dense = dense.reshape((x.transposed() if x.is_transposed else x).distinct_matrices().shape)
            return dense.swapaxes(-1, -2) if x.is_transposed else dense
        if gather := row_gather(x):  # whole rows are many times faster to copy
            source, index = (array_at(y, self.values[y.slot]) for y in (gather.source.region, gather.index))
            return take_rows(source[0], index)
        data, inside, indices = self.places(x, x.indexing)
        dense = np.zeros(inside.shape, x.dtype)
        dense[inside] = data[indices]
        return dense

    def places(self, x: Matrix, layout: Indexing) -> tuple[Array, Array, tuple[Array, ...]]:
        """Return a Layout's data, a mask of the elements that lie inside the data, and their
        indices in it.
        """
        shape, strides = self.shape(x), x.strides[self.first_axis :]
        grids = np.indices(shape, sparse=True)
        nothing = np.zeros([min(size, 1) for size in shape], int)
        row, column = (grids[strides.index(step)] if step in strides else nothing for step in (ROW_STRIDE, 1))
        tables = [
            array_at(table, self.values[table.slot])[
                row if table.strides[0] else nothing, column if table.strides[1] else nothing
            ]
            for table in layout.tables
        ]
        numbers = [self.values[slot] for slot in layout.number_slots]
        indices = evaluate(layout.expression, (), tables, numbers, (row, column))
        data = array_at(layout.data, self.values[layout.data.slot])
        inside = np.all([(i >= 0) & (i < size) for i, size in zip(indices, data.shape, strict=True)], axis=0)
        return data, inside, tuple(i[inside] for i in indices)

    def apply(self, function: Result, accs: Sequence[Array]) -> list[Array]:
        arrays, numbers = (
            list(map(self.read, function.operands)),
            [self.values[i] for i in function.number_slots],
        )
        if arrays:
            shape = np.broadcast_shapes(*(x.shape for x in (*accs, *arrays)))
            accs = [x if x.shape == shape else np.broadcast_to(x, shape) for x in accs]
        position = None
        if function.expression.uses_position:
            position = np.arange(function.out.rows)[:, None], np.arange(function.out.cols)
        return evaluate(function.expression, accs, arrays, numbers, position)

    def write(self, outs: Sequence[Matrix], results: Sequence[Array]) -> None:
        places = [self.places(x, x.indexing) if isinstance(x.indexing, Indexing) else None for x in outs]
        for out, result, place in zip(outs, results, places, strict=True):
            if place:
                data, inside, indices = place
                data[indices] = result[inside]
            elif isinstance(out.indexing, FormatArrays):
                out.indexing.format.write(
                    self.stored(out.indexing), result.T if out.is_transposed else result
                )
            else:
                self.strided(out, 0)[...] = result


def _bind_bare(problem: Problem) -> Launcher:
    """Bind a product that is a single `np.matmul`.

    A small product's time is all overhead, so as much as possible is prepared here.
    """
    a, b, out, dtype = problem.a, problem.b, problem.result.out, problem.result.acc_dtype
    first = int(a.shape[:-2] == (1,))
    a_at, b_at, out_at = (
        numpy_arrays.viewer(x.dtype, x.shape[first:], x.strides[first:]) for x in (a, b, out)
    )
    only_widens = all(x is None or _only_widens(x) for x in problem.transforms) and not problem.precision
    is_direct = only_widens and all(
        x.dtype == dtype or x.distinct_matrices().shape == x.shape for x in (a, b)
    )

    @np.errstate(all="ignore")
    def launch(values: Sequence[Any], stream: int) -> None:
        if is_direct:
            left, right = (
                a_at(values[a.slot]).astype(dtype, copy=False),
                b_at(values[b.slot]).astype(dtype, copy=False),
            )
        else:
            memory = _Memory(problem, values)
            left, right = _multiplied(problem, memory, a, 0), _multiplied(problem, memory, b, 1)
        np.matmul(left, right, out_at(values[out.slot]))

    return launch


def _only_widens(transform: Result) -> bool:
    dtype = transform.out.dtype
    return transform.expression == cast_to(dtype) and bool(np.can_cast(transform.acc_dtype, dtype))


def _compute(problems: Sequence[Problem], values: Sequence[Any], stream: int) -> None:
    memories = [_Memory(x, values) for x in problems]
    with np.errstate(all="ignore"):
        found = list(map(_results, problems, memories))  # one's out may be another's input
        for problem, memory, results in zip(problems, memories, found, strict=True):
            memory.write(problem.result.outs, results)


def _results(problem: Problem, memory: _Memory) -> list[Array]:
    result = problem.result
    found = memory.apply(result, _accumulators(problem, memory))
    if (storage := problem.b.storage) and storage.format.leaves_zeros:
        found = [storage.format.with_zeros(memory.stored(storage), x) for x in found]
    for i, x in enumerate(result.reductions, len(result.whole_outs)):
        found[i] = reduced(found[i].astype(x.dtype, copy=False), Reduction(x.kind, x.axis, keepdims=True))
    return [saturated(x, out.dtype) for x, out in zip(found, result.outs, strict=True)]


def _is_bare(problem: Problem) -> bool:
    """Return whether NumPy can write the product straight into the result."""
    result = problem.result
    has_formats = any(x.indexing for x in (problem.a, problem.b, result.out))
    has_plain_rounding = result.out.dtype == result.acc_dtype or (result.out.dtype, result.acc_dtype) == (
        F16,
        F32,
    )
    return (
        result.expression == IDENTITY
        and has_plain_rounding
        and problem.operator is PLUS_TIMES
        and problem.k > 0
        and not result.reductions
        and not (has_formats or any(problem.scales))
    )


def _accumulators(problem: Problem, memory: _Memory) -> list[Array]:
    operator, dtype, a = problem.operator, problem.result.acc_dtype, problem.a
    if not problem.k:
        shape = memory.shape(problem.result.out)
        return [np.full(shape, zero, dtype) for _ in problem.bs for zero in operator.zeros]
    if type(operator) is TermSumOperator:
        groups = [list(map(memory.read, x.operands)) for x in (*problem.transforms, problem.result) if x]
        numbers = [memory.values[slot] for slot in problem.operator_slots]
        return [operator.of_groups(groups, memory.shape(problem.result.out), problem.k, numbers)]
    left = None if a.storage and a.storage.format.family else _multiplied(problem, memory, a, 0)

    def times(problem: Problem) -> Sequence[Array]:
        b = problem.b
        if left is None or (b.storage and b.storage.format.family):
            x, other = (a, _multiplied(problem, memory, b, 1)) if left is None else (b, left)
            assert x.storage
            arrays = memory.stored(x.storage)
            if isinstance(x.storage.format, Groups):
                arrays[0] = _experts(problem, memory, x.storage.arrays[0])
                if any(problem.scales):
                    return [_scaled_groups(other, *arrays, *_scales(problem, memory))]
            return [
                x.storage.format.product(
                    arrays, x.dtype, other, is_transposed=x.is_transposed, on_left=left is None
                )
            ]
        right = _multiplied(problem, memory, b, 1)
        if scales := _scales(problem, memory):
            return [_scaled_product(left, right, *scales)]
        if operator is PLUS_TIMES:
            return [left @ right]
        assert operator.on_arrays
        found = operator.on_arrays(left, right, *[memory.values[slot] for slot in problem.operator_slots])
        return [np.array(x) for x in (found if isinstance(operator.zero, tuple) else (found,))]

    each = [problem.with_right_operands(slice(i, i + 1)) for i in range(len(problem.bs))]
    return [x.astype(dtype, copy=False) for one in each for x in times(one)]


def _experts(problem: Problem, memory: _Memory, x: Matrix) -> Array:
    """Return a stack of experts, decoded and transformed. A plain one isn't copied."""
    if x.storage:
        rows = x.storage.format.read(memory.stored(x.storage), x.dtype)
        stack = rows.reshape(x.transposed().shape if x.is_transposed else x.shape)
        stack = stack.swapaxes(1, 2) if x.is_transposed else stack
    else:
        stack = array_at(x.region, memory.values[x.slot])
    return _changed(problem, memory, stack, x, 1) if problem.transforms[1] else stack


def _multiplied(problem: Problem, memory: _Memory, x: Matrix, side: int) -> Array:
    return _changed(problem, memory, memory.read(x, whole_axes=2), x, side)


def _changed(problem: Problem, memory: _Memory, array: Array, x: Matrix, side: int) -> Array:
    """Return an operand's values after its transform, in the type of the accumulators."""
    dtype = problem.result.acc_dtype
    if transform := problem.transforms[side]:
        array = convert(memory.apply(transform, [array])[0], transform.out.dtype)
    array = array.astype(
        np.promote_types(dtype, "c8") if problem.operator.takes_complex else dtype, copy=False
    )
    return rounded_to_tf32(array) if problem.precision == "tf32" else array


def _scales(problem: Problem, memory: _Memory) -> list[Array]:
    """Return the scales of A's rows and of B's columns in float64, each with a column for every 128 of K.

    The list is empty if neither has any.
    """
    if not any(problem.scales):
        return []
    found, k_blocks = [], np.arange(-(-problem.k // SCALE_BLOCK))
    for scales, size in zip(problem.scales, (problem.m, problem.n), strict=True):
        values, sharing = np.ones((1, 1)), 1
        if scales:
            x, sharing = scales.matrix, scales.rows
            values = array_at(x.distinct_matrices().region, memory.values[x.slot]).astype(np.float64)
            values = values.reshape(x.shape[-2:]) if values.size == x.rows * x.cols else values
        found.append(values.take(np.arange(size) // sharing, -2, mode="clip").take(k_blocks, -1, mode="clip"))
    return found


def _scaled_product(a: Array, b: Array, of_rows: Array, of_cols: Array) -> Array:
    """Scale the partial sum of each block of 128 along K, as the kernels do.

    The scales are float64, so that the product of two can't overflow.
    """
    total: Any = 0.0
    for i, first in enumerate(range(0, a.shape[-1], SCALE_BLOCK)):
        part = a[..., first : first + SCALE_BLOCK] @ b[..., first : first + SCALE_BLOCK, :]
        total = total + part * of_rows[..., i, None] * of_cols[..., None, :, i]
    return np.asarray(total)


def _scaled_groups(tokens: Array, experts: Array, offsets: Array, of_tokens: Array, of_cols: Array) -> Array:
    acc = np.zeros((len(tokens), experts.shape[-1]))
    of_cols = np.broadcast_to(of_cols, (len(experts), *of_cols.shape[-2:]))
    for i, (start, stop) in enumerate(pairwise(bounds(offsets, len(tokens)))):
        if start < stop:
            expert = experts[i].astype(tokens.dtype)
            acc[start:stop] = _scaled_product(tokens[start:stop], expert, of_tokens[start:stop], of_cols[i])
    return acc
