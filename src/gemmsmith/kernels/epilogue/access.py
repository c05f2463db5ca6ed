"""How a kernel reads or writes one array of an epilogue: by strides, through a Layout, or as codes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from gemmsmith.backends.interface import Argument, Number
from gemmsmith.core.gathers import row_gather
from gemmsmith.core.indexed import Indexed
from gemmsmith.core.problem import ROW_STRIDE, VECTOR_BYTES, Indexing, Matrix
from gemmsmith.expression import Expression, number_dtypes, replay
from gemmsmith.formats.groups import GroupRows
from gemmsmith.kernels import batches, codebook, elements
from gemmsmith.kernels.batches import Batches
from gemmsmith.kernels.elements import Coded
from gemmsmith.kernels.runs import load_run
from gemmsmith.kernels.schedulers.tile_order import Place
from gemmsmith.lang import I32, I64, Arguments, DType, Index, Value, lift, saturate, when


class Lookup(NamedTuple):
    """The part of a user's Layout that is compiled into a kernel."""

    expression: Expression
    tables: tuple[DType, ...]


class Access(NamedTuple):
    """The facts about an array that are compiled into a kernel."""

    dtype: DType
    varies_down: bool
    across: Literal["same", "next", "strided"]  # where a row's next element is
    vector: int  # how many neighbours in a row one instruction may move
    lookup: Lookup | Coded | None = None
    steps: tuple[int, ...] = ()  # with a lookup, the matrix's last two strides
    by_group: bool = False  # true if its batch axis counts the groups of a grouped product
    saturates: bool = False  # true for an fp8 result
    by_columns: bool = False  # true if it is column-major, and can be read down a column 16 bytes at a time

    @classmethod
    def of(cls, x: Matrix, run: int, *, written: bool = False) -> Access:
        """Describe `x` for threads that each read or write `run` neighbours in a row."""
        if x.indexing and (stack := _as_stack_of_groups(x)):
            return cls.of(stack, run)._replace(by_group=True)
        down, across = x.strides[-2:]
        if isinstance(x.indexing, Indexing):
            tables = tuple(table.dtype for table in x.indexing.tables)
            gather = None if written else row_gather(x)
            vector = cls.of(gather.source, run).vector if gather else 1
            return cls(
                x.dtype, True, "strided", vector, Lookup(x.indexing.expression, tables), (down, across)
            )
        if x.storage:
            vector = math.gcd(run, elements.longest_run(x.storage)) if across == 1 and not written else 1
            return cls(x.dtype, True, "strided", vector, elements.kind_of(x.storage), (down, across))
        if down == 1 and across > 1 and not written:
            column_bytes = cls.of(x.transposed(), run).vector * x.dtype.itemsize
            return cls(x.dtype, True, "strided", 1, by_columns=column_bytes == VECTOR_BYTES)
        if across != 1:
            return cls(x.dtype, written or down != 0, "strided" if written or across else "same", 1)
        # A vector that is read must lie wholly inside its row. The store deals with a ragged end itself.
        vector = math.gcd(run, x.alignment // x.dtype.itemsize, *x.strides[:-1], 0 if written else x.cols)
        return cls(x.dtype, written or down != 0, "next", min(vector, VECTOR_BYTES // x.dtype.itemsize))

    @classmethod
    def strided(cls, dtype: DType) -> Access:
        """Describe an array with any strides, whose elements are moved one by one."""
        return cls(dtype, True, "strided", 1)

    def rounded(self, value: Value) -> Value:
        return saturate(value, self.dtype) if self.saturates else value.to(self.dtype)

    def declare(self, name: str, args: Arguments, batch: Batches) -> Strided:
        kind = _Decoded if isinstance(self.lookup, Coded) else _LookedUp if self.lookup else Strided
        return kind(name, self, args, batch)


def _as_stack_of_groups(x: Matrix) -> Matrix | None:
    """If `x` has a row for each group, return a stack in which each group's matrix repeats its row."""
    if not (x.storage and isinstance(x.storage.format, GroupRows)):
        return None
    (rows,) = x.storage.arrays
    down, across = (rows.strides[1] if step else 0 for step in x.strides[-2:])
    return rows.viewed((rows.rows, x.rows, x.cols), (rows.strides[0], down, across))


def arguments(name: str, x: Matrix) -> dict[str, Argument]:
    if x.indexing:
        x = _as_stack_of_groups(x) or x
    found: dict[str, Argument] = {
        name: x.region,
        f"{name}_down": x.strides[-2],
        f"{name}_across": x.strides[-1],
        **batches.stride_arguments(name, x),
    }
    if not x.indexing:
        return found
    if isinstance(x.indexing, Indexing):
        found |= Indexed.arguments(name, x.region)
        for i, table in enumerate(x.indexing.tables):
            found |= Indexed.arguments(f"{name}_table_{i}", table)
        found |= {f"{name}_number_{i}": Number(slot) for i, slot in enumerate(x.indexing.number_slots)}
    if x.storage:
        found |= elements.arguments(name, x.storage)
    return found


class Strided:
    """A strided array inside a kernel. An element lies `down` and `across` from the offset `start`."""

    def __init__(self, name: str, access: Access, args: Arguments, batch: Batches) -> None:
        self.access = access
        self._declare_data(name, args)
        self.batch_strides = batch.strides(name, I64)
        self.down = args.scalar(f"{name}_down", I64) if access.varies_down else lift(0, I64)
        strided = access.across == "strided"
        self.across = (
            args.scalar(f"{name}_across", I64) if strided else lift(int(access.across == "next"), I64)
        )

    def _declare_data(self, name: str, args: Arguments) -> None:
        self.data = args.pointer(name, self.access.dtype)

    def start(self, place: Place) -> Value:
        return self.index(batches.offset(place.batch, self.batch_strides), place.row, place.col)

    def index(self, start: Value, down: Index, across: Index) -> Value:
        return start + self.down * down + self.across * across

    def load(self, start: Value, down: Index, across: Index, inside: Value, count: int = 1) -> list[Value]:
        return load_run(self.data, self.index(start, down, across), count, inside)

    def rounded(
        self, start: Value, down: Index, across: int, rows_left: Value, cols_left: Value, run: Sequence[Value]
    ) -> list[Value]:
        """Return a run as it will be stored. `rows_left` and `cols_left` count from `start` to the edge."""
        return [self.access.rounded(x) for x in run]

    def store(self, start: Value, down: Index, across: Index, inside: Value, value: Value) -> None:
        with when(inside):
            self.data[self.index(start, down, across)] = value


class _ByPosition(Strided):
    """An array whose offsets are `row * ROW_STRIDE + column`, from which it finds each element itself."""

    def position(self, start: Value, down: Index, across: Index) -> tuple[Value, Value]:
        # With the row and the column apart, the compiler works out once what depends on only one of them.
        i, j = (start >> 32).to(I32), (start & 2**31 - 1).to(I32)
        for step, distance in zip(self.access.steps, (down, across), strict=True):
            i, j = i + distance * (step // ROW_STRIDE), j + distance * (step % ROW_STRIDE)
        return i, j


class _Decoded(_ByPosition):
    """Codes, which are decoded as they are read. A Codebook's are also encoded as they are written."""

    def _declare_data(self, name: str, args: Arguments) -> None:
        assert isinstance(self.access.lookup, Coded)
        self.elements = elements.declare(name, self.access.lookup, args)

    def load(self, start: Value, down: Index, across: Index, inside: Value, count: int = 1) -> list[Value]:
        return self.elements.load(*self.position(start, down, across), inside, count, self.access.dtype)

    def rounded(
        self, start: Value, down: Index, across: int, rows_left: Value, cols_left: Value, run: Sequence[Value]
    ) -> list[Value]:
        assert isinstance(self.elements, codebook.Elements)
        scales = [
            self.elements.scale(*self.position(start, down, at), (rows_left > down) & (cols_left > at))
            for at in range(across, across + len(run))
        ]
        return self.elements.encoded(run, scales)

    def store(self, start: Value, down: Index, across: Index, inside: Value, value: Value) -> None:
        assert isinstance(self.elements, codebook.Elements)
        self.elements.store(*self.position(start, down, across), inside, value)


class _LookedUp(_ByPosition):
    """A user's Layout, whose index function runs for each element."""

    def _declare_data(self, name: str, args: Arguments) -> None:
        assert isinstance(self.access.lookup, Lookup)
        self.expression, tables = self.access.lookup
        self.elements = Indexed(args, name, self.access.dtype, self.expression.outputs)
        self.tables = [Indexed(args, f"{name}_table_{i}", dtype, 2) for i, dtype in enumerate(tables)]
        dtypes = number_dtypes(self.expression, I64, tables)
        self.numbers = [args.scalar(f"{name}_number_{i}", dtype) for i, dtype in enumerate(dtypes)]

    def _indices(self, start: Value, down: Index, across: Index, inside: Value) -> list[Value]:
        i, j = self.position(start, down, across)
        looked_up = [table.load((i, j), inside) for table in self.tables]
        return replay(self.expression, (), looked_up, self.numbers, (i, j))

    def load(self, start: Value, down: Index, across: Index, inside: Value, count: int = 1) -> list[Value]:
        indices = self._indices(start, down, across, inside)
        if count > 1:  # of one gathered row
            return self.elements.load_vector(indices, count, inside)
        return [self.elements.load(indices, inside)]

    def store(self, start: Value, down: Index, across: Index, inside: Value, value: Value) -> None:
        self.elements.store(self._indices(start, down, across, inside), value, inside)
