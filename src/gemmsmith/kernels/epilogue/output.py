"""Apply an epilogue to a thread's accumulators, and store the values with checks at the result's edges.

Every kernel uses these three classes. `Output` is what is compiled in, `Arrays` holds the kernel's arguments,
and a `Cursor` loads, computes and stores. Its unit is a run: one thread's neighbours in a row. A transform
is applied in the same way, with a prefix on its arguments' names.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gemmsmith.backends.interface import Argument, Number
from gemmsmith.core.fragments import Fragment, TileFunction
from gemmsmith.core.indexed import Indexed
from gemmsmith.core.problem import Reducing, Result, Triangle
from gemmsmith.expression import Expression, number_dtypes, replay
from gemmsmith.kernels import batches
from gemmsmith.kernels.batches import Batches
from gemmsmith.kernels.epilogue import access
from gemmsmith.kernels.epilogue.access import Access, Strided
from gemmsmith.kernels.epilogue.monoids import State, monoid_of
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.lang import BOOL, I32, Arguments, DType, Index, Value, lift, otherwise, when
from gemmsmith.lang.types import BYTE_FLOATS

Runs: TypeAlias = list[list[Value]]  # the same run, for each accumulator or each output


def out_name(i: int) -> str:
    return f"out{i or ''}"


@dataclass(frozen=True)
class Output:
    """The facts about a Result that are compiled into a kernel."""

    expression: Expression
    outs: tuple[Access, ...]  # of the outputs that aren't reduced
    operands: tuple[Access, ...]
    stored: tuple[Access, ...]
    batch_axes: int
    acc_dtype: DType
    is_transposed: bool
    tile: TileFunction | None
    reductions: tuple[Reducing, ...] = ()  # of the other outputs
    triangle: Triangle | None = None  # the only part that the tiles cover
    is_paired: bool = False

    @classmethod
    def of(cls, result: Result, *, reads: int, writes: int) -> Output:
        """Describe a result for threads that read runs of `reads` elements, and write runs of `writes`."""
        outs = tuple(Access.of(x, writes, written=True) for x in result.whole_outs)
        if result.saturates:
            outs = tuple(x._replace(saturates=True) if x.dtype in BYTE_FLOATS else x for x in outs)
        operands, stored = (tuple(Access.of(x, reads) for x in xs) for xs in (result.operands, result.stored))
        axes, tile = len(result.out.shape) - 2, result.tile.function if result.tile else None
        reductions = tuple([x._replace(partials=()) for x in result.reductions])
        return cls(
            result.expression,
            outs,
            operands,
            stored,
            axes,
            result.acc_dtype,
            result.is_transposed,
            tile,
            reductions,
            result.triangle,
            result.is_paired,
        )

    @property
    def out(self) -> Access:
        return self.outs[0]

    @property
    def inputs(self) -> tuple[Access, ...]:
        return *self.stored, *self.operands

    @property
    def reads_matrix(self) -> bool:
        return any(x.varies_down for x in self.inputs)

    @property
    def reads_group(self) -> bool:
        """Whether the epilogue needs to know each token's group."""
        return any(x.by_group for x in self.operands)

    @staticmethod
    def arguments(result: Result, prefix: str = "") -> dict[str, Argument]:
        out = result.out
        found: dict[str, Argument] = {"rows": out.shape[-2], "cols": out.shape[-1]}
        for i, slot in enumerate(result.number_slots):
            found[f"number_{i}"] = Number(slot)
        for i, x in enumerate(() if prefix else result.whole_outs):
            found |= access.arguments(out_name(i), x)
        if result.is_paired:
            found[out_name(0)] = out.region._replace(shape=(*out.shape, 2), strides=(*out.strides, 1))
        for i, reducing in enumerate(result.reductions):
            for field, x in enumerate(reducing.partials):
                found |= access.arguments(f"partials{i}_{field}", x)
        for i, x in enumerate(result.operands):
            found |= access.arguments(f"x{i}", x)
        for i, x in enumerate(result.stored):
            found |= access.arguments(f"acc{i}", x)
        if result.tile:
            for i, region in enumerate(result.tile.arrays):
                found |= Indexed.arguments(f"tile_array_{i}", region)
        if prefix:
            found = {prefix + name: x for name, x in found.items()}
        return found | batches.size_arguments(out) if len(out.shape) > 3 else found


class Arrays:
    """An Output's arguments inside a kernel. A transform has no outs, and shares the product's `batch`."""

    def __init__(
        self, output: Output, args: Arguments, prefix: str = "", batch: Batches | None = None
    ) -> None:
        self.output = output
        self.batch = batch or Batches(args, output.batch_axes)
        self.rows, self.cols = args.scalar(f"{prefix}rows", I32), args.scalar(f"{prefix}cols", I32)
        outs = () if prefix else output.outs
        self.outs = [x.declare(out_name(i), args, self.batch) for i, x in enumerate(outs)]
        self.partials = [Partials(f"partials{i}", x, self, args) for i, x in enumerate(output.reductions)]
        self.operands, self.stored = (
            [x.declare(f"{prefix}{name}{i}", args, self.batch) for i, x in enumerate(accesses)]
            for name, accesses in (("x", output.operands), ("acc", output.stored))
        )
        dtypes = number_dtypes(output.expression, output.acc_dtype, tuple(x.dtype for x in output.operands))
        self.numbers = [args.scalar(f"{prefix}number_{i}", dtype) for i, dtype in enumerate(dtypes)]
        self.tile_arrays = output.tile.declare(args) if output.tile else []

    def before(self, *, row: Value | None = None, col: Value | None = None) -> Arrays:
        """Return these arrays with the result's edge moved in to this row or column."""
        less = copy.copy(self)
        less.rows, less.cols = self.rows if row is None else row, self.cols if col is None else col
        return less

    @property
    def out(self) -> Strided:
        return self.outs[0]

    @property
    def inputs(self) -> list[Strided]:
        return [*self.stored, *self.operands]


class Partials:
    """The arrays to which a kernel writes a reduction's states, or its results if the axis has one part."""

    def __init__(self, name: str, reducing: Reducing, arrays: Arrays, args: Arguments) -> None:
        self.monoid, self.is_final = monoid_of(reducing), bool(reducing.final_dtypes)
        self.count = arrays.cols if reducing.axis == -1 else arrays.rows
        dtypes = reducing.final_dtypes or self.monoid.fields
        self.fields = [
            Access.strided(x).declare(f"{name}_{i}", args, arrays.batch) for i, x in enumerate(dtypes)
        ]

    def store(self, corner: Place, down: Index, across: Index, inside: Value, state: State) -> None:
        values = [self.monoid.final(state, self.count)] if self.is_final else state
        for x, value in zip(self.fields, values, strict=True):
            x.store(x.start(corner), down, across, inside, x.access.rounded(value))


class Cursor:
    """A thread's position in the result. Its methods take runs that start `down` and `across` from there."""

    def __init__(self, arrays: Arrays, place: Place) -> None:
        self.arrays, self.place = arrays, place
        self.rows_left, self.cols_left = arrays.rows - place.row, arrays.cols - place.col
        self.starts = {x: x.start(place) for x in (*arrays.outs, *arrays.inputs)}
        self._loaded: dict[tuple[Strided, int, int], list[Value]] = {}

    def finish(
        self, accs: Sequence[Sequence[Value]], down: int = 0, across: int = 0, *, count: int = 0
    ) -> Runs:
        """Return the epilogue's values for a run, before rounding. Those past the edge are meaningless.

        `accs` are the accumulators that are in registers. If there are none, `count` gives the run's length.
        """
        arrays, output, count = self.arrays, self.arrays.output, count or len(accs[0])
        stored, operands = (
            [self.run(x, down, across, count) for x in xs] for xs in (arrays.stored, arrays.operands)
        )
        rounded_to, results = [x.dtype for x in output.outs] + [x.dtype for x in output.reductions], []
        for i in range(count):
            position, offsets = None, (across + i, down) if output.is_transposed else (down, across + i)
            if output.expression.uses_position:
                row, col = self.place.row + down, self.place.col + (across + i)
                position = (col, row) if output.is_transposed else (row, col)
            accumulators = [run[i].to(output.acc_dtype) for run in (*stored, *accs)]
            values = [run[i] for run in operands]
            exact = () if output.tile else rounded_to  # a tile epilogue sees the values before rounding
            results.append(
                replay(output.expression, accumulators, values, arrays.numbers, position, exact, offsets)
            )
        return [list(run) for run in zip(*results, strict=True)]

    def finish_fragment(self, runs: Mapping[tuple[int, int], Runs], lanes: Sequence[int]) -> None:
        """Apply the tile epilogue, if there is one, to finished runs that are keyed by (down, across).

        The lanes whose numbers differ only in the bits `lanes` must together hold whole rows of a Fragment.
        """
        arrays, place, tile = self.arrays, self.place, self.arrays.output.tile
        if tile is None:
            return
        downs, acrosses = (sorted({key[axis] for key in runs}) for axis in (0, 1))
        spots = [(across, i) for across in acrosses for i in range(len(runs[downs[0], across][0]))]
        values = [[runs[down, across][0][i] for across, i in spots] for down in downs]
        rows, cols = [place.row + down for down in downs], [place.col + sum(spot) for spot in spots]
        whole = arrays.batch.number(place.batch), arrays.rows, arrays.cols
        tile(Fragment(values, rows, cols, tuple(lanes), *whole), arrays.tile_arrays)
        for down, changed in zip(downs, values, strict=True):
            for (across, i), value in zip(spots, changed, strict=True):
                runs[down, across][0][i] = lift(value)

    def _key(self, x: Strided, down: int, across: int) -> tuple[Strided, int, int]:
        return x, down * x.access.varies_down, across * (x.access.across != "same")  # a bias is read once

    def supply(self, x: Strided, down: int, across: int, values: Sequence[Value]) -> None:
        """Take a run of an input that the kernel has loaded itself, so that `finish` doesn't load it."""
        self._loaded[self._key(x, down, across)] = list(values)

    def run(self, x: Strided, down: int, across: int, count: int) -> list[Value]:
        """Return a run of an input, and load it only the first time."""
        if (key := self._key(x, down, across)) not in self._loaded:
            self._loaded[key] = self.load(x, down, across, count)
        return self._loaded[key]

    def load(self, x: Strided, down: int, across: int, count: int, shift: Index = 0) -> list[Value]:
        """Load a run of an input, or the run `shift` elements after it. Elements past the edge are zeros."""
        varies_across, vector = x.access.across != "same", min(x.access.vector, count)
        row_inside = self.rows_left > down if x.access.varies_down else lift(True, BOOL)
        run: list[Value] = []
        for at in range(across, across + (count if varies_across else 1), vector):
            inside = row_inside & (self.cols_left > at) if varies_across else row_inside
            run += x.load(self.starts[x] + shift, down, at, inside, vector)
        return run if varies_across else run * count

    def store_each(self, runs: Runs, down: Index = 0, across: int = 0) -> None:
        if self.arrays.output.is_paired:
            out = self.arrays.out
            for col, pair in enumerate(zip(*runs, strict=True), start=across):
                with when((self.rows_left > down) & (self.cols_left > col)):
                    out.data.store_vector(
                        out.index(self.starts[out], down, col), list(map(out.access.rounded, pair))
                    )
            return
        for which, values in enumerate(runs):
            self.store(values, down, across, which)

    def store(self, values: Sequence[Value], down: Index = 0, across: int = 0, which: int = 0) -> None:
        """Round a run of one output, and write the part of it that lies inside the result."""
        out = self.arrays.outs[which]
        row_inside, start, vector = self.rows_left > down, self.starts[out], out.access.vector
        rounded = out.rounded(start, down, across, self.rows_left, self.cols_left, values)

        def one_by_one(count: int) -> None:
            for i in range(count):
                out.store(start, down, across + i, row_inside & (self.cols_left > across + i), rounded[i])

        if vector == 1:
            one_by_one(len(values))
            return
        with when(row_inside & (self.cols_left >= across + len(values))):
            for i in range(0, len(values), vector):
                out.data.store_vector(out.index(start, down, across + i), rounded[i : i + vector])
        with otherwise():
            one_by_one(len(values) - 1)
