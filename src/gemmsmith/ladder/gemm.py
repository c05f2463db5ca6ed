"""What a step's kernel is given. The edges of the matrices are dealt with here, so that steps needn't."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.ladder.tile import Tile
from gemmsmith.lang import F32, I32, I64, Arguments, DType, Index, Shared, TensorMap, Value, when, where

Box = tuple[int, int, int]  # rows, columns, and the swizzle in bytes


class Form(NamedTuple):
    """What a kernel knows when it is compiled."""

    dtype: DType
    b_is_transposed: bool  # stored [n, k]
    vectors: tuple[int, int, int]  # for a, b and c: rows are made of whole, aligned runs of this many
    reads_c: bool  # beta isn't 0
    warp_size: int


class Matrix:
    """Row-major. Outside it, loads give zeros and read nothing."""

    def __init__(
        self, name: str, args: Arguments, dtype: DType, rows: Value, cols: Value, vector: int
    ) -> None:
        self.name, self.args, self.dtype = name, args, dtype
        self.rows, self.cols, self.vector = rows, cols, vector
        self.data, self.pitch = args.pointer(name, dtype), args.scalar(f"{name}_pitch", I64)
        self.box: Box | None = None

    def index(self, row: Index, col: Index) -> Value:
        return self.pitch * row + col

    def has(self, row: Index, col: Index) -> Value:
        return (self.rows > row) & (self.cols > col)

    def __getitem__(self, at: tuple[Index, Index]) -> Value:
        return self.data.load(self.index(*at), self.has(*at))

    def run(self, row: Index, col: Index, count: int) -> list[Value]:
        """Neighbours from a multiple of `count` on: one load, if the matrix's alignment allows it."""
        if count == 1 or self.vector < count:
            return [self[row, col + i] for i in range(count)]
        return [*self.data.load_vector(self.index(row, col), count, self.has(row, col))]

    def store(self, row: Index, col: Index, values: Sequence[Value]) -> None:
        if len(values) == 1 or self.vector < len(values):
            for i, value in enumerate(values):
                with when(self.has(row, col + i)):
                    self.data[self.index(row, col + i)] = value.to(self.dtype)
        else:
            with when(self.has(row, col)):
                self.data.store_vector(self.index(row, col), [x.to(self.dtype) for x in values])

    def copy_async(self, to: Shared, row: Index, col: Index) -> None:
        """Start to copy 16 bytes."""
        size: Index = 16
        if self.vector * self.dtype.itemsize < 16:  # a row can end inside them
            size = lang.minimum(16, lang.minimum(self.cols - col, 16) * self.dtype.itemsize)
        lang.copy_async(to, self.data, self.index(row, col), where(self.has(row, col), size, 0))

    def texture(self) -> lang.Texture:
        return self.args.texture(f"{self.name}_texture", self.dtype)

    def tensor_map(self, rows: int, cols: int, swizzle: int = 128) -> TensorMap:
        """For the copy engine to move boxes of this size. A corner is (row, col)."""
        self.box = rows, cols, swizzle
        return self.args.tensor_map(f"{self.name}_map", self.dtype)


class Gemm:
    """C = alpha * A @ B + beta * C"""

    def __init__(self, args: Arguments, form: Form) -> None:
        self.warp_size, self.reads_c = form.warp_size, form.reads_c
        self.m, self.n, self.k = m, n, k = [args.scalar(name, I32) for name in "mnk"]
        self.alpha = args.scalar("alpha", F32)
        self.beta = args.scalar("beta", F32) if form.reads_c else lang.lift(0.0)
        shapes = (m, k), (n, k) if form.b_is_transposed else (k, n), (m, args.scalar("c_cols", I32))
        self.a, self.b, self.c = (
            Matrix(name, args, form.dtype, *shape, vector)
            for name, shape, vector in zip("abc", shapes, form.vectors, strict=True)
        )

    def corner(self, p: Tile) -> tuple[Value, Value]:
        """Of this block's tile of C, with the tiles in reading order."""
        across, block = (self.n + (p.block_n - 1)) // p.block_n, lang.block_index()
        return block // across * p.block_m, block % across * p.block_n

    def scaled(self, row: Index, col: Index, sums: Sequence[Value]) -> list[Value]:
        """The new values, in F32, of a run of C whose elements of A @ B are `sums`."""
        values = [self.alpha * x.to(F32) for x in sums]
        if not self.reads_c:  # it may hold NaN
            return values
        return [
            x + self.beta * old.to(F32)
            for x, old in zip(values, self.c.run(row, col, len(sums)), strict=True)
        ]

    def update(self, row: Index, col: Index, sums: Sequence[Value]) -> None:
        """Store those values."""
        self.c.store(row, col, self.scaled(row, col, sums))
