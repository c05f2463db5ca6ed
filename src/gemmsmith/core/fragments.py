"""Epilogues that aren't elementwise: they are written in the kernel language, on a tile's fragments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar

from gemmsmith import lang
from gemmsmith.core.indexed import Indexed
from gemmsmith.lang import F32, F64, I32, I64, Arguments, DType, Value, lift


@dataclass(frozen=True)
class Fragment:
    """One thread's part of an epilogue subtile. `values[y][x]` is at (`rows[y]`, `columns[x]`).

    A subtile has WIDTH columns from a multiple of WIDTH. A few lanes of a warp share each of its rows.
    """

    WIDTH: ClassVar[int] = 32

    values: list[list[Value]]  # the function may change these. Past the matrix's edge they mean nothing.
    rows: list[Value]
    columns: list[Value]
    lanes: tuple[int, ...]  # a lane shares its rows with those whose numbers differ in these bits
    batch: Value  # counted in row-major order
    m: Value
    n: Value

    @property
    def strip(self) -> Value:
        return self.columns[0] // self.WIDTH

    @property
    def leads(self) -> Value:
        """True in just one of the lanes that share these rows."""
        return self.columns[0] % self.WIDTH == 0

    def across_row(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce `value` over the lanes that share these rows, in a fixed order. All must call this."""
        for bit in self.lanes:
            value = combine(value, lang.shuffle(value, lang.thread_index() ^ bit))
        return value


@dataclass(frozen=True)
class TileEpilogue:
    """`function(fragment, *reads, *writes)` runs once on each Fragment, with the arrays as Indexed."""

    function: Callable[..., None]
    reads: Sequence[Any] = ()
    writes: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"a TileEpilogue takes a function of a fragment, not {self.function!r}")
        if not (isinstance(self.reads, tuple | list) and isinstance(self.writes, tuple | list)):
            raise TypeError("a TileEpilogue's `reads` and `writes` are lists of arrays")


@dataclass(frozen=True)
class TileFunction:
    """A TileEpilogue without its arrays. Two are equal if they generate the same code."""

    # This list holds one function, and equal TileFunctions share the list.
    latest: list[Callable[..., None]] = field(compare=False)
    arrays: tuple[tuple[DType, int], ...]  # the type and rank of each
    reads: int
    dtype: DType  # of the fragment
    source: str

    @classmethod
    def of(
        cls, function: Callable[..., None], arrays: tuple[tuple[DType, int], ...], reads: int, dtype: DType
    ) -> TileFunction:
        source = cls([function], arrays, reads, dtype, "")._printed()
        # A kernel may be traced at a later call, when an earlier function no longer prints this code.
        latest = _latest(source)
        latest[:] = [function]
        return cls(latest, arrays, reads, dtype, source)

    def _printed(self) -> str:
        def probe(args: Arguments) -> None:
            data, place = args.pointer("values", self.dtype), [args.scalar(name, I32) for name in "ijkl"]
            values = [[data[0], data[1]], [data[2], data[3]]]
            whole = (args.scalar(name, I32) for name in ("batch", "m", "n"))
            self(Fragment(values, place[:2], place[2:], (1,), *whole), self.declare(args))
            for i, value in enumerate(x for row in values for x in row):
                data[i] = value.to(self.dtype)

        return lang.to_cuda(lang.trace(probe, "probe", threads=32))

    def check_unchanged(self) -> None:
        if self._printed() != self.source:
            raise ValueError("what this plan's tile epilogue closes over has changed. Make a new plan.")

    def declare(self, args: Arguments) -> list[Indexed]:
        return [
            Indexed(args, f"tile_array_{i}", dtype, rank, writable=i >= self.reads)
            for i, (dtype, rank) in enumerate(self.arrays)
        ]

    def __call__(self, fragment: Fragment, arrays: Sequence[Indexed]) -> None:
        function: Callable[..., object] = self.latest[0]
        dtype = fragment.values[0][0].dtype
        if function(fragment, *arrays) is not None:
            raise TypeError("a tile epilogue returns nothing. Assign to `fragment.values[y][x]` instead.")
        if [len(row) for row in fragment.values] != [len(fragment.columns)] * len(fragment.rows):
            raise TypeError("a tile epilogue must leave `fragment.values` one value for each row and column")
        _unify(fragment.values, dtype)


@cache
def _latest(source: str) -> list[Callable[..., None]]:
    return []


def _unify(rows: list[list[Value]], dtype: DType) -> None:
    """Convert the values to one type, as a vector store needs. `dtype` is their original type."""
    for row in rows:
        row[:] = [lift(x, dtype if dtype.kind == "f" and not isinstance(x, Value) else None) for x in row]
    dtypes = {x.dtype for row in rows for x in row}
    if len(dtypes) > 1:
        common = I64 if all(x.kind in "biu" for x in dtypes) else F64 if F64 in dtypes else F32
        for row in rows:
            row[:] = [x.to(common) for x in row]
