"""Check a call on real matrices, and turn it into a Problem."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from gemmsmith.arrays import CPU
from gemmsmith.backends.interface import Region
from gemmsmith.core.call import Call, Operand, Spec, formats_of
from gemmsmith.core.dtypes import Types, types_for
from gemmsmith.core.formats import BlockScales, Role
from gemmsmith.core.mma_operators import RecordedMmaOperator
from gemmsmith.core.operators import PLUS_TIMES, Operator
from gemmsmith.core.problem import (
    ROW_STRIDE,
    FormatArrays,
    Indexing,
    Matrix,
    Problem,
    Reducing,
    Result,
    Scales,
    TileCall,
    rows_per_scale,
)
from gemmsmith.core.shapes import blame, checked_shape
from gemmsmith.core.view import View
from gemmsmith.expression import Recording
from gemmsmith.expression.rewrites import with_positions_swapped, without_last_casts
from gemmsmith.lang import DType
from gemmsmith.lang.types import BYTE_FLOATS


class Checked(NamedTuple):
    """The slots of `problem` count the call's arrays, then its new results, then its numbers."""

    problem: Problem
    new_results: tuple[View, ...]  # empty if the call has outs
    number_dtypes: tuple[DType, ...]


def check(
    spec: Spec, views: Sequence[View], later_results: int = 0, reductions: tuple[Reducing, ...] = ()
) -> Checked:
    """Check a call, and build its Problem. `views[i]` must have the slot i.

    For a branch, `later_results` reserves slots for the new results of the branches after it.

    With `reductions`, the last outs are broadcast along the axes that those reduce.
    """
    check_devices(views)
    call = spec.bind(views)
    shape, types = checked_shape(call), types_for(spec, views)
    if not reductions:
        check_outs(call)
    new: tuple[View, ...] = ()
    if not call.outs:
        device, slot = views[0].device, len(views)
        new = tuple([View.row_major(shape, x, device, slot + i) for i, x in enumerate(types.results)])
    operator, number_dtypes = PLUS_TIMES, types.numbers
    if call.operator:
        kind = call.operator.kind
        if type(kind) is RecordedMmaOperator:
            kind = kind.for_operands(types.multiplied[0], call.options.precision)
        operator = _typed(kind, types.sum_dtype)
        own = zip(call.operator.numbers, operator.number_dtypes or (), strict=True)
        number_dtypes = number_dtypes | dict(own)
    builder = _Builder(call, types, shape, first_number=len(views) + len(new) + later_results)
    problem = builder.problem(call.outs or new, operator, len(number_dtypes))
    problem.result.reductions, problem.result.symmetry = reductions, spec.options.symmetry
    if spec.options.is_interleaved:
        problem.result.interleaved_slot = problem.result.out.slot
    return Checked(problem, new, tuple([number_dtypes[i] for i in range(len(number_dtypes))]))


def check_devices(views: Sequence[View]) -> None:
    for x in views:
        if x.device != views[0].device:
            names = {"the CPU" if x.device == CPU else f"GPU {x.device}" for x in views}
            places = " and ".join(sorted(names))
            reason = f"all the arrays must be on one device, and these are on {places}. Move them to a's."
            raise blame(ValueError(reason), x.slot)


def check_outs(call: Call) -> None:
    for out in call.outs:
        data = out.data if type(out) is Operand else out
        if not data.overlaps_itself:
            continue
        if type(out) is Operand and out.layout:
            raise ValueError("the data of out's Layout overlaps itself, so it can't hold a result")
        if type(out) is Operand and out.encoding:
            raise ValueError("out's codes overlap themselves, so they can't hold a result")
        raise ValueError(
            f"out overlaps itself (shape {data.shape}, strides {data.strides}), so it can't hold a result"
        )


def _typed(operator: Any, sum_dtype: DType) -> Operator:
    """Return the operator for this accumulator type.

    An Operator with no key may close over values that change, so it is traced each time.
    """
    is_fixed = not isinstance(operator, Operator) or operator.key is not None
    typed: Operator = _typed_once(operator, sum_dtype) if is_fixed else operator.typed(sum_dtype)
    return typed


@lru_cache(maxsize=256)
def _typed_once(operator: Any, sum_dtype: DType) -> Any:
    return operator.typed(sum_dtype)


class _Builder:
    """This makes every array of a call a stack of matrices, all with the same batch axes."""

    def __init__(self, call: Call, types: Types, shape: tuple[int, ...], first_number: int) -> None:
        self.call, self.types, self.first_number = call, types, first_number
        a, b = call.a.shape, call.bs[0].shape
        # A vector lacks one of these axes, and None stands for its size.
        self.m, self.n = a[-2] if len(a) > 1 else None, b[-1] if len(b) > 1 else None
        self.k = a[-1] if call.options.reads_operands else 0
        sizes = shape[: len(shape) - (len(a) > 1) - (len(b) > 1)]
        self.batch_axes = [axis - len(sizes) for axis, size in enumerate(sizes) if size != 1]
        self.batch = tuple([sizes[axis] for axis in self.batch_axes]) or (1,)

    def problem(self, outs: Sequence[Any], operator: Operator, number_count: int) -> Problem:
        call, types, options, (m, n, k) = self.call, self.types, self.call.options, (self.m, self.n, self.k)
        a = self.matrix(call.a, "a", m, k, types.operands[0])
        bs = tuple([self.matrix(x, "b", k, n, types.operands[1]) for x in call.bs])
        results = [self.matrix(x, "out", m, n, dtype) for x, dtype in zip(outs, types.results, strict=True)]
        tile = call.tile_epilogue
        tile_call = tile and TileCall(tile.kind, tuple([x.region for x in tile.arrays]))
        of_a, of_b = call.transforms if options.reads_operands else (None, None)
        return Problem(
            a=a,
            bs=bs,
            result=self.result(self.epilogue(), results, m, n, types.acc, tile_call),
            value_count=self.first_number + number_count,
            sum_dtype=types.sum_dtype,
            precision=options.precision,
            scales=(self.scales([call.a], a.rows, is_left=True), self.scales(call.bs, bs[0].cols)),
            transforms=(
                of_a and self.transform(of_a, a, types.multiplied[0], m, k),
                of_b and self.transform(of_b, bs[0], types.multiplied[1], k, n),
            ),
            operator=operator,
            operator_slots=self.slots(call.operator.numbers) if call.operator else (),
            batch_invariant=options.batch_invariant,
            max_sms=options.max_sms,
        )

    def epilogue(self) -> Recording:
        """Return the epilogue without a last cast to its fp8 result's type.

        That cast could overflow, so the conversion is left to the store, which saturates.
        """
        epilogue, dtypes = self.call.epilogue, self.types.results
        if self.call.tile_epilogue or not any(x in BYTE_FLOATS for x in dtypes):
            return epilogue
        casts = zip(epilogue.expression.casts, dtypes, strict=True)
        outputs = tuple([cast is not None and cast == x and x in BYTE_FLOATS for cast, x in casts])
        return epilogue._replace(expression=without_last_casts(epilogue.expression, outputs))

    def transform(
        self, function: Recording, x: Matrix, dtype: DType, rows: int | None, cols: int | None
    ) -> Result:
        result = self.result(function, [_retyped(x, dtype)], rows, cols, x.dtype)
        result.saturates = False
        return result

    def slots(self, numbers: Sequence[int]) -> tuple[int, ...]:
        return tuple([self.first_number + i for i in numbers])

    def result(
        self,
        function: Recording,
        outs: Sequence[Matrix],
        rows: int | None,
        cols: int | None,
        acc_dtype: DType,
        tile: TileCall | None = None,
    ) -> Result:
        arrays = tuple([self.matrix(x, "array", rows, cols, x.dtype) for x in function.arrays])
        slots, more_outs = self.slots(function.numbers), tuple(outs[1:])
        return Result(outs[0], function.expression, arrays, slots, False, acc_dtype, more_outs, tile=tile)

    def matrix(self, x: Any, role: Role, rows: int | None, cols: int | None, dtype: DType) -> Matrix:
        indexing = None
        if type(x) is Operand:
            x, indexing = self.located(x, role, dtype)
            if role in ("a", "b") and not self.call.options.reads_operands:
                indexing = None
        strides = _broadcast_strides(x, 2 - min(self.batch_axes, default=0))
        across = 0 if cols is None else strides.pop()
        down = 0 if rows is None else strides.pop()
        batch_strides = [strides[axis] for axis in self.batch_axes] or [0]
        shape = (*self.batch, 1 if rows is None else rows, 1 if cols is None else cols)
        return Matrix(x.slot, dtype, shape, (*batch_strides, down, across), x.alignment, indexing)

    def located(self, x: Operand, role: Role, dtype: DType) -> tuple[View, Indexing | FormatArrays | None]:
        """Return a view that gives each element an offset, and the rule that maps an offset to memory."""
        data: View = x.data
        if x.layout:
            index, tables = x.layout.kind.index, [_strided(table) for table in x.layout.arrays]
            if index.outputs != len(data.shape):
                raise ValueError(
                    f"a Layout's index must give one integer for each of its data's {len(data.shape)} axes, "
                    f"and this one gives {index.outputs}"
                )
            if x.transposed:
                index, tables = with_positions_swapped(index), [table.transposed() for table in tables]
            regions = [Region(y.slot, y.dtype, x.shape, tuple(_broadcast_strides(y, 2))) for y in tables]
            indexing = Indexing(data.region, index, tuple(regions), self.slots(x.layout.numbers))
            return data.strided(x.shape, (ROW_STRIDE, 1)), indexing
        found: tuple[View, FormatArrays] | None = None
        for part in x.parts:
            if storage := part.kind.storage(data, part.arrays, role, x.transposed):
                arrays = [Matrix(y.slot, y.dtype, y.shape, y.strides, y.alignment) for y in storage.arrays]
                if found:  # a stack of encoded matrices, which lie one below the other
                    (view, encoded), count = found, part.arrays[0].shape[0]
                    strides = (x.shape[x.transposed] * ROW_STRIDE, *view.strides)
                    arrays[0] = Matrix(data.slot, dtype, (count, *x.shape), strides, data.alignment, encoded)
                steps = (1, ROW_STRIDE) if storage.transposed else (ROW_STRIDE, 1)
                between = (x.shape[-1 if storage.transposed else -2] * ROW_STRIDE,) * (len(x.shape) - 2)
                view = data.strided(x.shape, between + steps)
                found = view, FormatArrays(storage.format, tuple(arrays))
        return found or (_strided(x), None)

    def scales(self, operands: Sequence[Any], size: int, *, is_left: bool = False) -> Scales | None:
        found = [self.scale_matrix(x, is_left) for x in operands if BlockScales() in formats_of(x)]
        if not found:
            return None
        counts = {x.rows for x in found} - {1}  # a single row of scales suits any
        if len(found) < len(operands) or len(counts) > 1:
            raise ValueError(
                "if any scale varies along K, each right operand needs float32 scales, "
                "with equally many along N or just one"
            )
        sharing = rows_per_scale(max(counts, default=1), size)
        assert sharing
        return Scales(found[0], sharing, tuple(found[1:]))

    def scale_matrix(self, x: Operand, is_left: bool) -> Matrix:
        """Return an operand's scales, with K as their last axis."""
        assert x.encoding
        view = _strided(x.encoding.arrays[0])
        view = view.transposed() if x.transposed == is_left else view
        if not x.structure:
            return self.matrix(view, "array", view.shape[-2], view.shape[-1], view.dtype)
        shape = (x.structure.arrays[0].shape[0], *view.shape[-2:])  # a matrix for each expert
        return Matrix(view.slot, view.dtype, shape, tuple(_broadcast_strides(view, 3)), view.alignment)


def _strided(x: Any) -> View:
    if type(x) is not Operand:
        return x  # type: ignore[no-any-return]
    data: View = x.data
    return data.transposed() if x.transposed else data


def _retyped(x: Matrix, dtype: DType) -> Matrix:
    return Matrix(x.slot, dtype, x.shape, x.strides, x.alignment)


def _broadcast_strides(x: View, rank: int) -> list[int]:
    own = [0 if size == 1 else step for size, step in zip(x.shape, x.strides, strict=True)]
    return [0] * (rank - len(own)) + own
