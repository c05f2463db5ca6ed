"""The portable kernel's operands, on their way from global into shared memory.

Any strides are read in place. Widening, transforms and users' layouts are applied on the way.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Protocol, TypeAlias

from gemmsmith import lang
from gemmsmith.backends.interface import Argument
from gemmsmith.core.problem import VECTOR_BYTES, Matrix, Problem, Result
from gemmsmith.kernels.elements import Coded
from gemmsmith.kernels.epilogue import access
from gemmsmith.kernels.epilogue.access import Access
from gemmsmith.kernels.epilogue.output import Arrays, Cursor, Output
from gemmsmith.kernels.operands import block_scales
from gemmsmith.kernels.operands.strided import Operand, Window, planes_of, real_dtype
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.lang import Arguments, DType, Index, Shared, Value, Var, where

THREADS = 128

Run: TypeAlias = Sequence[Sequence[Value]]  # neighbours, in each plane. Complex numbers have two.


class Tiling(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def run(self) -> int: ...

    @property
    def block_k(self) -> int: ...


class Side(NamedTuple):
    """How one operand is read."""

    dtype: DType
    runs_along_k: bool
    by_vector: bool
    rows_per_scale: int  # 0 with no scales
    to_tf32: bool
    layout: Access | None
    transform: Output | None  # its rows lie as the runs do

    @classmethod
    def of(cls, name: str, problem: Problem, run: int) -> tuple[Side, dict[str, Argument]]:
        """Return the side, and the arguments that it needs beside the Window's."""
        which, arguments = "ab".index(name), dict[str, Argument]()
        x: Matrix = problem.b.transposed() if which else problem.a
        scales, y = problem.scales[which], x.transposed() if x.is_column_major else x
        count = min(run, VECTOR_BYTES // x.dtype.itemsize)
        aligned = y.alignment >= count * x.dtype.itemsize and math.gcd(*y.strides[:-1]) % count == 0
        by_vector = y.strides[-1] == 1 and aligned and y.cols % run == 0 and not x.indexing
        # A Codebook's rows lie as the runs do.
        layout = (
            Access.of(y, run)
            if x.storage
            else Access.of(x, 1 if x.is_column_major else run)
            if x.indexing
            else None
        )
        transform: Result | None = problem.transforms[which]
        if transform:
            transform = transform.transposed() if x.is_column_major != bool(which) else transform
            arguments |= Output.arguments(transform, f"{name}_transform_")
        arguments |= block_scales.arguments(problem)
        arguments |= access.arguments(name, y if x.storage else x) if x.indexing else {}
        return cls(
            x.dtype,
            not x.is_column_major,
            by_vector,
            scales.rows if scales else 0,
            problem.precision == "tf32",
            layout,
            Output.of(transform, reads=run if by_vector else 1, writes=1) if transform else None,
        ), arguments


class Loader:
    """A loader moves one operand's tiles into shared memory, where K is the slower axis.

    Rows past the edge read the last row again, and the ragged K tile is the first, so later ones need
    no masks.
    """

    def __init__(
        self, name: str, side: Side, kernel: Tiling, size: int, args: Arguments, window: Window
    ) -> None:
        self.side, self.kernel, self.size, self.window = side, kernel, size, window
        run, thread, batch = kernel.run, lang.thread_index(), window.arrays.batch
        top, self.rows = (window.corner.row, window.m) if name == "a" else (window.corner.col, window.n)
        self.planes = planes_of(side.dtype)
        self.layout = side.layout and side.layout.declare(name, args, batch)
        if not self.layout:
            unit = ("along" if side.runs_along_k else "down") if side.by_vector else None
            self.source = Operand(name, real_dtype(side.dtype), args, window, unit=unit)
        self.transform = side.transform and Arrays(side.transform, args, f"{name}_transform_", batch)
        width = kernel.block_k if side.runs_along_k else size
        outer, inner, apart = thread * run // width, thread * run % width, THREADS * run // width
        passes = range(0, size * kernel.block_k // width, apart)
        self.row, self.k = (outer, inner) if side.runs_along_k else (inner, outer)
        self.passes = [(i, 0) if side.runs_along_k else (0, i) for i in passes]
        # Transposing stores would meet in the banks without a gap after each run of K.
        self.gap = max(run, 8 * run * run // kernel.block_k) if side.runs_along_k else 0
        self.plane = kernel.block_k * size + kernel.block_k // run * self.gap
        self.elements = self.planes * self.plane
        together = run if side.by_vector else side.layout.vector if side.layout else 1
        last = self.rows - (1 if side.runs_along_k else together)
        self.tops = [lang.minimum(top + self.row + down, last) for down, _ in self.passes]
        self.k_start = Var(
            window.stop - ((window.stop - window.first - 1) // kernel.block_k + 1) * kernel.block_k
        )
        self.indices = [
            Var(self.source.index(row, self.k_start + self.k + deeper) * self.planes)
            for row, (_, deeper) in zip(self.tops, self.passes, strict=True)
            if not self.layout
        ]

    @property
    def only_moves(self) -> bool:
        is_as_wide = self.side.dtype.itemsize == self.planes * self.kernel.dtype.itemsize
        return is_as_wide and not (self.transform or self.side.to_tf32)

    def at(self, k: Index, row: Index) -> Index:
        return k * self.size + row + k // self.kernel.run * self.gap

    def fetch(self, *, is_first: bool = False) -> list[Run]:
        """Load this thread's runs of the next K tile. What lies before the block's part of K is zero."""
        side, run, runs = self.side, self.kernel.run, list[Run]()
        for which, (row, (_, deeper)) in enumerate(zip(self.tops, self.passes, strict=True)):
            k = self.k_start + self.k + deeper
            places = [(row, k + i) if side.runs_along_k else (row + i, k) for i in range(run)]
            masks = [k >= self.window.first if is_first else lang.lift(True) for _, k in places]
            if not (side.by_vector or side.runs_along_k):
                masks = [mask & (row < self.rows) for mask, (row, _) in zip(masks, places, strict=True)]
            values = self._looked_up(places, masks) if self.layout else self._read(self.indices[which], masks)
            if self.transform:
                values = self._transformed(values, places, masks if is_first else None)
            runs.append([list(map(self._widened, values[i :: self.planes])) for i in range(self.planes)])
            if not self.layout:
                index = self.indices[which]
                index.set(index + self.source.along * (self.kernel.block_k * self.planes))
        self.k_start.set(self.k_start + self.kernel.block_k)
        return runs

    def empty_runs(self) -> list[list[list[Var]]]:
        run, planes = range(self.kernel.run), range(self.planes)
        return [[[Var(0, self.kernel.dtype) for _ in run] for _ in planes] for _ in self.passes]

    def fetch_into(self, runs: list[list[list[Var]]]) -> None:
        for registers, values in zip(chain(*runs), chain(*self.fetch()), strict=True):
            for register, value in zip(registers, values, strict=True):
                register.set(value)

    def _looked_up(self, places: list[tuple[Value, Value]], masks: list[Value]) -> list[Value]:
        layout, zero = self.layout, lang.lift(0)
        assert layout
        start, count = layout.start(Place(self.window.corner.batch, zero, zero)), layout.access.vector
        if isinstance(layout.access.lookup, Coded) and not self.side.runs_along_k:
            places = [(k, row) for row, k in places]
        firsts = zip(places[::count], masks[::count], strict=True)
        return [x for place, mask in firsts for x in layout.load(start, *place, mask, count)]

    def _read(self, index: Value, masks: list[Value]) -> list[Value]:
        """Return a run as it lies in memory."""
        data, count = self.source.data, len(masks) * self.planes
        if self.side.by_vector:
            vector = min(count, VECTOR_BYTES // data.dtype.itemsize)
            starts = [index + i if i else index for i in range(0, count, vector)]
            return [x for start in starts for x in data.load_vector(start, vector, masks[0])]
        step = self.source.along if self.side.runs_along_k else self.source.down
        if self.planes == 2:
            return [x for i, m in enumerate(masks) for x in data.load_vector(index + step * (2 * i), 2, m)]
        return [data.load(index + step * i, mask) for i, mask in enumerate(masks)]

    def _transformed(
        self, values: list[Value], places: list[tuple[Value, Value]], masks: list[Value] | None
    ) -> list[Value]:
        """`masks` are for the ragged K tile, where a run may start before the transform's arrays do."""
        arrays = self.transform
        assert arrays

        def finished(run: list[Value], row: Value, k: Value) -> list[Value]:
            place = Place(self.window.corner.batch, *((row, k) if self.side.runs_along_k else (k, row)))
            return [x.to(arrays.output.out.dtype) for x in Cursor(arrays, place).finish([run])[0]]

        if masks is None:
            return finished(values, *places[0])
        each = (finished([x], row, lang.maximum(k, 0))[0] for x, (row, k) in zip(values, places, strict=True))
        return [where(mask, x.to(self.kernel.dtype), 0) for x, mask in zip(each, masks, strict=True)]

    def _widened(self, x: Value) -> Value:
        x = x.to(self.kernel.dtype)
        return lang.round_tf32(x) if self.side.to_tf32 else x

    def put(self, own: Shared, runs: Sequence[Run]) -> None:
        for (down, deeper), planes in zip(self.passes, runs, strict=True):
            for plane, values in enumerate(planes):
                if self.side.runs_along_k:
                    for i, value in enumerate(values):
                        own[self.at(i, down) + plane * self.plane] = value
                else:
                    own.store_vector(self.at(deeper, 0) + plane * self.plane, values)

    def fragment(self, own: Shared, k: Index, starts: range) -> list[Value]:
        """Return the runs from each of `starts`, one plane after the other."""
        places = [self.at(k, i + plane * self.plane) for plane in range(self.planes) for i in starts]
        return [x for place in places for x in own.load_vector(place, self.kernel.run)]
