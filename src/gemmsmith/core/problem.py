"""A product with everything known about it except the addresses and numbers of one call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from gemmsmith.backends.interface import Region
from gemmsmith.core.formats import Format
from gemmsmith.core.fragments import TileFunction
from gemmsmith.core.operators import PLUS_TIMES, Operator
from gemmsmith.expression import Expression
from gemmsmith.lang import F32, DType

VECTOR_BYTES = 16  # the widest access of a thread, and the alignment that TMA needs
SCALE_BLOCK = 128  # values along K that share a scale
ROW_STRIDE = 2**32  # the nominal row stride of a matrix that isn't strided. See Indexing.

Triangle: TypeAlias = Literal["lower", "upper"]
# What a symmetric product needs of its result: one triangle, which is then mirrored, or else all of it, with
# the terms of each element added in the same order as those of its mirror image.
Symmetry: TypeAlias = Literal[Triangle, "whole"]
TRANSPOSED: dict[Symmetry | None, Symmetry | None] = {
    "lower": "upper",
    "upper": "lower",
    "whole": "whole",
    None: None,
}


class Indexing(NamedTuple):
    """A user's layout. Its element (i, j) is `data[expression(i, j)]`.

    The matrix that has one gives that element the offset `i * ROW_STRIDE + j`, so it can be transposed and
    broadcast as any other.
    """

    data: Region
    expression: Expression
    tables: tuple[Region, ...]  # the expression's arrays, with the layout's shape
    number_slots: tuple[int, ...]


class FormatArrays(NamedTuple):
    """The arrays of a matrix in a Format. Its elements have the same offsets as with an Indexing."""

    format: Format
    arrays: tuple[Matrix, ...]  # of any rank

    @property
    def data(self) -> Region:
        return self.arrays[0].region


# A new shape builds many of these, and a frozen dataclass takes five times as long. Treat them as frozen.
@dataclass(slots=True, unsafe_hash=True)
class Matrix:
    """A strided stack of matrices, with one or more batch axes. An axis of size 1 has stride 0."""

    slot: int  # which of a launch's values is its address
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    alignment: int = VECTOR_BYTES  # the alignment of its address, in bytes
    indexing: Indexing | FormatArrays | None = None

    def __post_init__(self) -> None:
        shape, strides = self.shape, self.strides
        if len(shape) == len(strides) == 3 and shape[1] != 1 != shape[2] and not strides[0]:
            return  # the usual case, with nothing to change
        self.strides = tuple([0 if size == 1 else step for size, step in zip(shape, strides, strict=True)])

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def cols(self) -> int:
        return self.shape[-1]

    @property
    def batches(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else math.prod(self.shape[:-2])

    @property
    def region(self) -> Region:
        return (
            self.indexing.data if self.indexing else Region(self.slot, self.dtype, self.shape, self.strides)
        )

    @property
    def storage(self) -> FormatArrays | None:
        return self.indexing if type(self.indexing) is FormatArrays else None

    @property
    def is_transposed(self) -> bool:
        """True if it is the transpose of what its `indexing` describes."""
        return self.strides[-1] == ROW_STRIDE or self.strides[-2] == 1

    @property
    def is_column_major(self) -> bool:
        """True if a column's elements are closer in memory than a row's."""
        down, across = self.strides[-2:]
        return down != 0 and (self.shape[-1] == 1 or abs(down) < abs(across))

    @property
    def distinct_bytes(self) -> int:
        total = self.dtype.itemsize
        for axis, step in enumerate(self.strides):
            if step:
                total *= self.shape[axis]
        return total

    def viewed(self, shape: tuple[int, ...], strides: tuple[int, ...] | None = None) -> Matrix:
        """Return the same memory with another shape, and by default the same strides."""
        return Matrix(self.slot, self.dtype, shape, strides or self.strides, self.alignment, self.indexing)

    def distinct_matrices(self) -> Matrix:
        """Return the stack with size 1 along each batch axis that only repeats a matrix."""
        batch = [size if stride else 1 for size, stride in zip(self.shape[:-2], self.strides, strict=False)]
        return self.viewed((*batch, *self.shape[-2:]))

    def transposed(self) -> Matrix:
        shape, strides = self.shape, self.strides
        if len(shape) == 3:
            shape, strides = (shape[0], shape[2], shape[1]), (strides[0], strides[2], strides[1])
        else:
            shape, strides = (*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], strides[-2])
        return Matrix(self.slot, self.dtype, shape, strides, self.alignment, self.indexing)


class TileCall(NamedTuple):
    function: TileFunction
    arrays: tuple[Region, ...]


class Reducing(NamedTuple):
    """How one of a Result's outputs is reduced. Its out has the stride 0 along that axis."""

    kind: str  # one of the expressions' REDUCTIONS
    axis: int  # -1 gives a value for each row, and -2 one for each column
    dtype: DType  # the type in which the values are compared or added
    value_dtype: DType  # the type in which the expression computes them
    # The partial reductions that a product's kernel writes for each part of the axis. There is a matrix for
    # each field of the reduction's state.
    partials: tuple[Matrix, ...] = ()
    # If the axis has only one part, the kernel writes the result, and `partials` holds only the out.
    final_dtypes: tuple[DType, ...] = ()  # that out's type, in that case

    def transposed(self) -> Reducing:
        return self._replace(axis=-3 - self.axis, partials=tuple([x.transposed() for x in self.partials]))


@dataclass(slots=True, unsafe_hash=True)
class Result:
    """outs = expression(accumulators, operands, numbers), element by element. The matrices have one shape."""

    out: Matrix
    expression: Expression
    operands: tuple[Matrix, ...] = ()
    number_slots: tuple[int, ...] = ()
    in_place: bool = False  # an operand is one of `outs` itself
    acc_dtype: DType = F32  # the accumulators' type, as the epilogue sees them
    more_outs: tuple[Matrix, ...] = ()
    stored: tuple[Matrix, ...] = ()  # the first accumulators, if an earlier kernel wrote them to memory
    is_transposed: bool = False  # its rows are what the expression calls columns
    tile: TileCall | None = None  # comes after the expression. It is never transposed.
    saturates: bool = True  # applies to fp8 outs. A copy of an operand overflows as a cast does.
    reductions: tuple[Reducing, ...] = ()  # these apply to the last outputs, one for each
    symmetry: Symmetry | None = None
    interleaved_slot: int | None = None  # the slot of an out that is interleaved with the next out in memory

    @property
    def is_paired(self) -> bool:
        """True if one instruction can store an element of both outs, as the parts of a complex number."""
        if (out := self.out).slot != self.interleaved_slot:
            return False
        return out.alignment >= 2 * out.dtype.itemsize and not any(step % 2 for step in out.strides)

    @property
    def triangle(self) -> Triangle | None:
        """The only part that must be written. The rest may get any values."""
        return None if self.symmetry == "whole" else self.symmetry

    @property
    def outs(self) -> tuple[Matrix, ...]:
        return self.out, *self.more_outs

    @property
    def whole_outs(self) -> tuple[Matrix, ...]:
        """The outs that aren't reduced."""
        return self.outs[: -len(self.reductions)] if self.reductions else self.outs

    @property
    def is_column_major(self) -> bool:
        """True if the epilogue is faster on the transpose. Rows are faster to reduce than columns."""
        return self.out.is_column_major if self.whole_outs else self.reductions[0].axis == -2

    @property
    def inputs(self) -> tuple[Matrix, ...]:
        return *self.stored, *self.operands

    @property
    def only_once(self) -> bool:
        """True if computing an element twice would change the result, so tiles must not overlap."""
        return self.in_place or self.tile is not None or bool(self.reductions)

    @property
    def knows_position(self) -> bool:
        return self.expression.uses_position or self.tile is not None

    @staticmethod
    def of_sums(outs: Sequence[Matrix], symmetry: Symmetry | None = None) -> Result:
        """Return a Result that stores the accumulators unchanged, for another kernel's epilogue."""
        expression = Expression("return " + " ".join(f"acc{i}" for i in range(len(outs))))
        return Result(
            outs[0], expression, acc_dtype=outs[0].dtype, more_outs=tuple(outs[1:]), symmetry=symmetry
        )

    def into(self, *outs: Matrix) -> Result:
        return self.with_matrices(outs, self.operands, self.stored)

    def with_matrices(
        self, outs: tuple[Matrix, ...], operands: tuple[Matrix, ...], stored: tuple[Matrix, ...]
    ) -> Result:
        return Result(
            outs[0], self.expression, operands, self.number_slots, self.in_place, self.acc_dtype, outs[1:],
            stored, self.is_transposed, self.tile, self.saturates, self.reductions, self.symmetry,
            self.interleaved_slot,
        )  # fmt: skip

    def map(self, change: Callable[[Matrix], Matrix]) -> Result:
        outs = tuple(map(change, self.outs)) if self.more_outs else (change(self.out),)
        operands, stored = self.operands, self.stored
        return self.with_matrices(
            outs, operands and tuple(map(change, operands)), stored and tuple(map(change, stored))
        )

    def transposed(self) -> Result:
        result = self.map(Matrix.transposed)
        result.is_transposed = not self.is_transposed and self.knows_position
        result.symmetry = TRANSPOSED[self.symmetry]
        if self.reductions:
            result.reductions = tuple([x.transposed() for x in self.reductions])
        return result


def rows_per_scale(scales: int, rows: int) -> int | None:
    """Return how many of a matrix's rows share each of that many scales, or None if they can't.

    Taking every second row of a block-scaled matrix, such as the gate of an interleaved gate and up, halves
    the height of its blocks.
    """
    if scales == rows:
        return 1
    sizes = SCALE_BLOCK, SCALE_BLOCK // 2
    return next((size for size in sizes if scales in (1, -(-rows // size))), None)


class Scales(NamedTuple):
    """Element (i, k) of A, or of B's transpose, is multiplied by `matrix[i // rows, k // SCALE_BLOCK]`."""

    matrix: Matrix  # of F32
    rows: int  # see `rows_per_scale`
    more: tuple[Matrix, ...] = ()  # for the other right operands

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.matrix, *self.more

    def map(self, change: Callable[[Matrix], Matrix]) -> Scales:
        return Scales(change(self.matrix), self.rows, tuple(map(change, self.more)))


@dataclass(slots=True, unsafe_hash=True)
class Problem:
    """The result's accumulators are a times each of `bs`. All the arrays have the same batch axes."""

    a: Matrix
    bs: tuple[Matrix, ...]  # one right operand, or several that each multiply `a`
    result: Result
    value_count: int  # how many addresses and numbers the call has. The slots of scratch buffers follow.
    sum_dtype: DType = F32  # the narrowest type that the accumulators may have
    precision: str | None = None  # the caller's, or "halves" once "split" has turned F32 operands into F16
    scales: tuple[Scales | None, Scales | None] = (None, None)
    # The transform of a, and that of every right operand. Each reads its operand as `acc0`. Its `out` is
    # never written, and only gives the type in which the operand is multiplied.
    transforms: tuple[Result | None, Result | None] = (None, None)
    operator: Operator = PLUS_TIMES
    operator_slots: tuple[int, ...] = ()  # the slots of the operator's numbers
    swapped: bool = False  # a is what the operator calls b
    batch_invariant: bool = False  # nothing that changes an element's bits may depend on M, N or the strides
    max_sms: int | None = None  # the most blocks that any launch may have

    @property
    def accumulators(self) -> int:
        """The number of accumulators for each output element."""
        return len(self.bs) * len(self.operator.zeros)

    @property
    def b(self) -> Matrix:
        """The first right operand, which is usually the only one."""
        return self.bs[0]

    @property
    def has_several_bs(self) -> bool:
        return len(self.bs) > 1

    @property
    def is_plain(self) -> bool:
        """True if it needs only the main loop and the tiles of a plain `a @ b`."""
        return self.operator is PLUS_TIMES and not (
            self.has_several_bs or self.reads_through or self.result.tile
        )

    @property
    def reads_through(self) -> bool:
        """True if an operand has a transform or a user's layout."""
        return any(self.transforms) or any(x.indexing for x in (self.a, *self.bs))

    @property
    def format_family(self) -> str | None:
        """The planner's family of kernels that an operand's format names, if one does."""
        for x in (self.a, self.b):
            if x.storage and x.storage.format.family:
                return x.storage.format.family
        return None

    @property
    def m(self) -> int:
        return self.a.shape[-2]

    @property
    def n(self) -> int:
        return self.bs[0].shape[-1]

    @property
    def k(self) -> int:
        return self.a.shape[-1]

    def with_matrices(self, a: Matrix, bs: Sequence[Matrix], result: Result | None = None) -> Problem:
        """Return the same product of other operands, and by default with the same result."""
        return Problem(
            a, tuple(bs), result or self.result, self.value_count, self.sum_dtype, self.precision,
            self.scales, self.transforms, self.operator, self.operator_slots, self.swapped,
            self.batch_invariant, self.max_sms,
        )  # fmt: skip

    def with_right_operands(self, which: slice, result: Result | None = None) -> Problem:
        """Return the product by only some of the right operands, each with its own scales."""
        other = self.with_matrices(self.a, self.bs[which], result)
        if of_b := self.scales[1]:
            first, *more = of_b.matrices[which]
            other.scales = self.scales[0], Scales(first, of_b.rows, tuple(more))
        return other

    def transposed(self) -> Problem:
        assert not self.has_several_bs
        other = self.with_matrices(self.b.transposed(), (self.a.transposed(),), self.result.transposed())
        of_a, of_b = self.transforms
        other.scales, other.transforms = (
            self.scales[::-1],
            (of_b and of_b.transposed(), of_a and of_a.transposed()),
        )
        other.swapped = self.operator is not PLUS_TIMES and not self.swapped
        return other

    def map_operands(self, change: Callable[[Matrix], Matrix]) -> Problem:
        """Change a and the right operands, with their scales and their transforms' arrays."""
        other = self.with_matrices(change(self.a), [change(x) for x in self.bs])
        a_scales, b_scales = [x and x.map(change) for x in self.scales]
        of_a, of_b = self.transforms
        other.scales, other.transforms = (
            (a_scales, b_scales),
            (of_a and of_a.map(change), of_b and of_b.map(change)),
        )
        return other
