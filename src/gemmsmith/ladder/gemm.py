"""A step's kernel is given a `Gemm`.

It handles the edges of the matrices, so that the steps don't have to.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith import lang
from gemmsmith.ladder.tile import Tile
from gemmsmith.lang import (
    F32,
    I32,
    I64,
    Arguments,
    DType,
    Global,
    Index,
    Shared,
    TensorMap,
    Value,
    Var,
    when,
    where,
)

Box = tuple[int, int, int]  # rows, columns, and the swizzle in bytes


class Form(NamedTuple):
    """A kernel is compiled for these facts about its matrices."""

    dtype: DType
    b_is_transposed: bool  # stored [n, k]
    vectors: tuple[int, int, int]  # for a, b and c: rows are made of whole, aligned runs of this many
    reads_c: bool  # beta isn't 0
    warp_size: int
    whole_tiles: bool = False  # no access passes an edge, so none needs a mask


class Matrix:
    """A row-major matrix. A load outside it gives zero and reads nothing."""

    def __init__(self, name: str, args: Arguments, form: Form, rows: Value, cols: Value) -> None:
        self.name, self.args, self.dtype, self.is_masked = name, args, form.dtype, not form.whole_tiles
        self.rows, self.cols, self.vector = rows, cols, form.vectors["abc".index(name)]
        self.data, self.pitch = args.pointer(name, form.dtype), args.scalar(f"{name}_pitch", I64)
        self.box: Box | None = None

    def index(self, row: Index, col: Index) -> Value:
        return self.pitch * row + col

    def has(self, row: Index, col: Index) -> Value:
        return (self.rows > row) & (self.cols > col) if self.is_masked else lang.lift(True)

    def __getitem__(self, at: tuple[Index, Index]) -> Value:
        return self.data.load(self.index(*at), self.has(*at))

    def run(self, row: Index, col: Index, count: int) -> list[Value]:
        """Load `count` neighbours from a column that is a multiple of `count`, in one access if aligned."""
        return Cursor(self, row, col).run(0, count)

    def store(self, row: Index, col: Index, values: Sequence[Value]) -> None:
        if len(values) == 1 or self.vector < len(values):
            for i, value in enumerate(values):
                with when(self.has(row, col + i)):
                    self.data[self.index(row, col + i)] = value.to(self.dtype)
        else:
            with when(self.has(row, col)):
                self.data.store_vector(self.index(row, col), [x.to(self.dtype) for x in values])

    def texture(self) -> lang.Texture:
        return self.args.texture(f"{self.name}_texture", self.dtype)

    def tensor_map(self, rows: int, cols: int, swizzle: int = 128) -> TensorMap:
        """Return a tensor map with which TMA moves boxes of this size. A box's corner is (row, col)."""
        self.box = rows, cols, swizzle
        return self.args.tensor_map(f"{self.name}_map", self.dtype)


class Cursor:
    """A thread's place in a matrix. Moving it takes fewer instructions than working out each address."""

    def __init__(self, matrix: Matrix, row: Index, col: Index) -> None:
        self.matrix, self.index = matrix, Var(matrix.index(row, col))
        self.rows_left, self.cols_left = Var(matrix.rows - row), Var(matrix.cols - col)

    def move(self, down: Index, across: Index) -> None:
        self.index.set(self.index + self.matrix.index(down, across))
        self.rows_left.set(self.rows_left - down)
        self.cols_left.set(self.cols_left - across)

    def _below(self, down: int, across: int = 0) -> tuple[Value, Value]:
        inside = (
            (self.rows_left > down) & (self.cols_left > across) if self.matrix.is_masked else lang.lift(True)
        )
        return self.index + self.matrix.index(down, across), inside

    def run(self, down: int, count: int) -> list[Value]:
        """Do what `Matrix.run` does, `down` rows below the cursor."""
        if count == 1 or self.matrix.vector < count:
            return [self.matrix.data.load(*self._below(down, i)) for i in range(count)]
        index, inside = self._below(down)
        return [*self.matrix.data.load_vector(index, count, inside)]

    def copy_async(self, to: Shared, down: int) -> None:
        """Start to copy 16 bytes from `down` rows below here."""
        (index, inside), itemsize = self._below(down), self.matrix.dtype.itemsize
        size: Index = 16
        if self.matrix.vector * itemsize < 16:  # a row can end inside them
            size = lang.minimum(self.cols_left, 16 // itemsize) * itemsize
        lang.copy_async(to, self.matrix.data, index, where(inside, size, 0))


class Gemm:
    """This holds the sizes and the matrices of C = alpha * A @ B + beta * C."""

    def __init__(self, args: Arguments, form: Form) -> None:
        self.args, self.warp_size, self.reads_c = args, form.warp_size, form.reads_c
        self.m, self.n, self.k = m, n, k = [args.scalar(name, I32) for name in "mnk"]
        self.alpha = args.scalar("alpha", F32)
        self.beta = args.scalar("beta", F32) if form.reads_c else lang.lift(0.0)
        shapes = (m, k), (n, k) if form.b_is_transposed else (k, n), (m, args.scalar("c_cols", I32))
        self.a, self.b, self.c = (
            Matrix(name, args, form, *shape) for name, shape in zip("abc", shapes, strict=True)
        )

    def array(self, name: str, dtype: DType) -> Global:
        """Return one of B's arrays, if the step takes B in a format. `weight_formats.py` names them."""
        return self.args.pointer(f"b_{name}", dtype)

    def corner(self, p: Tile, group: int = 1) -> tuple[Value, Value]:
        """Return the first row and column of this block's tile of C.

        Blocks go across C in bands of `group` rows of tiles.
        """
        rows, cols = (self.m - 1) // p.block_m + 1, (self.n - 1) // p.block_n + 1
        band = lang.block_index() // cols // group * group  # its first row
        inside = lang.block_index() - band * cols
        height = lang.minimum(group, rows - band) if group > 1 else 1
        return (band + inside % height) * p.block_m, inside // height * p.block_n

    def scaled(self, row: Index, col: Index, sums: Sequence[Value]) -> list[Value]:
        """Return the new F32 values of neighbouring elements of C, whose accumulators are `sums`."""
        values = [self.alpha * x.to(F32) for x in sums]
        if not self.reads_c:  # it may hold NaN
            return values
        return [
            x + self.beta * old.to(F32)
            for x, old in zip(values, self.c.run(row, col, len(sums)), strict=True)
        ]

    def update(self, row: Index, col: Index, sums: Sequence[Value]) -> None:
        """Scale the accumulators by alpha, add beta * C, and store the results."""
        self.c.store(row, col, self.scaled(row, col, sums))
