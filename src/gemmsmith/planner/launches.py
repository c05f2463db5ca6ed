"""The kernels of one call, and the scratch memory that passes between them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Argument, Launch, Region, TensorMapSpec
from gemmsmith.core.problem import VECTOR_BYTES, Matrix, Problem, Result
from gemmsmith.kernels import round_up
from gemmsmith.kernels.batches import fits_tma
from gemmsmith.kernels.copies import column_order, dequantization, table_sort, transpose
from gemmsmith.kernels.epilogue import elementwise
from gemmsmith.kernels.operands.lookup import places_of
from gemmsmith.lang import F32, I32, U8, DType, Program
from gemmsmith.lang.turns import conditional, in_turns, side_by_side

# What `out` shares with the inputs: nothing, exactly the elements of an epilogue's array, or anything else.
Overlap: TypeAlias = Literal["none", "in place", "any"]

# Padding would swell a copy of rows with fewer elements, so it is made of columns.
# Such a copy is several times slower for longer rows.
_SHORT_ROW = 16
_MOST_JOINED = 2**14  # blocks. Beside more, the pause is nothing.
_LINE_BYTES = 128  # of the L2. A box's row that straddles two costs two requests.


class Fusion(NamedTuple):
    """What a family's kernel will do for itself."""

    a: bool = False  # read it through its transform and its layout
    b: bool = False
    b_count: int = 1  # that it multiplies by at once


NO_FUSION = Fusion()


def within(launch: Launch, most: int) -> Launch:
    """Return the launch with at most that many blocks. Only then are some SMs sure to stay free."""
    launch = replace(launch, may_start_early=False)  # or two kernels' blocks would be there at once
    if launch.blocks <= most:
        return launch
    assert not any(isinstance(x, TensorMapSpec) for x in launch.arguments.values()), (
        "these are planned to fit"
    )
    return Launch(in_turns(launch.program), most, {**launch.arguments, "all_blocks": launch.blocks}, 1, False)


def guarded_by(flag: Region, wanted: int, launch: Launch) -> Launch:
    """Return a launch that does nothing unless `flag`, on the GPU, has that value."""
    arguments = {**launch.arguments, "condition": flag, "wanted": wanted}
    return replace(launch, program=conditional(launch.program, flag.dtype), arguments=arguments)


def can_join(launches: Sequence[Launch]) -> bool:
    kinds = {(x.program.threads, x.program.blocks_per_multiprocessor, x.cluster) for x in launches}
    return len(launches) > 1 and len(kinds) == 1 and sum(x.blocks for x in launches) < 2**31


def joined(launches: Sequence[Launch]) -> Launch:
    """Return one launch that has the blocks of all these independent ones, in their order."""
    arguments: dict[str, Argument] = {}
    for i, launch in enumerate(launches):
        arguments |= {f"p{i}_{name}": x for name, x in launch.arguments.items()}
        arguments[f"blocks_{i}"] = launch.blocks
    program = side_by_side(*[x.program for x in launches])
    starts_early = all(x.may_start_early for x in launches)
    return Launch(program, sum(x.blocks for x in launches), arguments, launches[0].cluster, starts_early)


def in_words(x: Launch, purpose: str) -> str:
    return (
        f"{x.program.name}: {purpose} ({x.blocks:,} block{'s' * (x.blocks != 1)} of "
        f"{x.program.threads} threads, {x.program.shared_bytes:,} bytes of shared memory)"
    )


class Launches:
    """A list of launches that is being built. Its scratch buffers' slots follow the call's own values."""

    def __init__(self, problem: Problem) -> None:
        self.first_scratch_slot = problem.value_count
        self.max_sms = problem.max_sms
        self.scratch_bytes: list[int] = []
        self.result_scratch_bytes = 0  # the part of those that `scratch_like` made
        self.launches: list[Launch] = []
        self.purposes: list[str] = []
        self.stand_ins: dict[int, Callable[[], Launch | None]] = {}  # by the place of the launch
        # Each function stands for one choice that depends on M. Where it gives equal values for two Ms, so
        # do the stand-ins. Its key says which choice it is.
        self.kinds: dict[Hashable, Callable[[int], Hashable]] = {}
        self.copies: list[tuple[int, bool]] = []  # the bytes of each copied matrix, and whether it is decoded
        self.is_pinned = True  # the caller asked for these very kernels, so nothing may stand in
        self.layer: Hashable = None  # the product without its M, if M is likely to change

    @property
    def steps(self) -> list[str]:
        """A description of each launch."""
        return list(map(in_words, self.launches, self.purposes))

    def add(self, launch: Launch, purpose: str, stand_in: Callable[[], Launch | None] | None = None) -> None:
        if stand_in:
            self.stand_ins[len(self.launches)] = stand_in
        self.launches.append(launch if self.max_sms is None else within(launch, self.max_sms))
        self.purposes.append(purpose)

    def stand_in(self, place: int) -> Launch | None:
        """Return a launch with the same bits as the one at that place, whose kernel many Ms share."""
        launch = self.stand_ins[place]() if place in self.stand_ins else None
        return within(launch, self.max_sms) if launch and self.max_sms else launch

    @contextmanager
    def only_if(self, flag: Region, wanted: int) -> Iterator[None]:
        """The launches that are added inside do nothing unless `flag`, an integer on the GPU, is `wanted`."""

        def wrapped_stand_in(make: Callable[[], Launch | None]) -> Launch | None:
            return (x := make()) and guarded_by(flag, wanted, x)

        start = len(self.launches)
        yield
        self.launches[start:] = [guarded_by(flag, wanted, x) for x in self.launches[start:]]
        for place in [x for x in self.stand_ins if x >= start]:
            self.stand_ins[place] = partial(wrapped_stand_in, self.stand_ins[place])

    def scratch_vector(self, count: int, dtype: DType) -> Region:
        self.scratch_bytes.append(count * dtype.itemsize)
        return Region(self.first_scratch_slot + len(self.scratch_bytes) - 1, dtype, (count,), (1,))

    def scratch_flag(self) -> Region:
        """Return a new int32, for `only_if`."""
        return self.scratch_vector(1, I32)

    def programs_for_other_rows(self) -> list[Program]:
        """Return the programs that let this product run at any other M."""
        return []

    def join_pair(self, start: int) -> None:
        """If there are just two launches from `start` on, make them one, which saves the pause between them.

        They must be independent, and have no stand-ins.
        """
        if len(self.launches) != start + 2 or self.max_sms:
            return
        if can_join(pair := self.launches[start:]) and sum(x.blocks for x in pair) < _MOST_JOINED:
            self.launches[start:] = [joined(pair)]
            self.purposes[start:] = [", and ".join(self.purposes[start:])]

    def copy(self, source: Matrix, target: Matrix, purpose: str) -> None:
        self.copies.append((target.distinct_bytes, source.storage is not None))
        if dequantization.can_copy(source, target):
            self.add(dequantization.launch(source, target), purpose)
            return
        if (
            source.dtype == target.dtype
            and source.dtype.itemsize == 1
            and not (source.indexing or target.indexing)
        ):  # fp8 is copied faster as bytes
            source, target = replace(source, dtype=U8), replace(target, dtype=U8)
        exact = source.dtype if source.dtype.kind in "iu" else F32
        copy = Result(target, elementwise.COPY, (source,), acc_dtype=exact, saturates=False)
        self.add(elementwise.launch(copy), purpose)

    def readable(self, x: Matrix, name: str, *, dtype: DType | None = None, by_rows: bool = False) -> Matrix:
        """Return `x` or a copy, whose rows or columns start at multiples of 16 bytes, as TMA needs.

        With `by_rows`, it must be the rows that are contiguous.
        """
        dtype = x.dtype if dtype is None else dtype
        if dtype == x.dtype and (fits_tma(x) or (not by_rows and fits_tma(x.transposed()))):
            return x
        purpose = f"copy {name} into a layout that the kernel can read"
        if by_rows and dtype == x.dtype and not x.indexing and transpose.can_read(x):
            packed = self.scratch_rows(x.distinct_matrices())
            self.copies.append((packed.distinct_bytes, False))
            self.add(transpose.launch(x.distinct_matrices(), packed), purpose)
            return replace(packed, shape=x.shape)
        # Copy each distinct matrix and row once. TMA can repeat them, but not a row's elements.
        is_transposed = x.is_column_major or (x.strides[-1] == 0 and x.strides[-2] != 0)
        length, count = (x.rows, x.cols) if is_transposed else (x.cols, x.rows)
        if length < min(count, _SHORT_ROW) and 0 not in x.strides[-2:]:
            is_transposed = not is_transposed
        is_transposed &= not by_rows
        source = x.transposed() if is_transposed else x
        outer = (
            size if stride else 1 for size, stride in zip(source.shape[:-1], source.strides, strict=False)
        )
        distinct = replace(source, shape=(*outer, source.cols))
        packed = self.scratch_rows(replace(distinct, dtype=dtype))
        self.copy(distinct, packed, purpose)
        packed = replace(packed, shape=source.shape)
        return packed.transposed() if is_transposed else packed

    def in_stored_order(self, problem: Problem) -> Problem:
        """If a QuantizedWeight stores K in an order of its own, copy the other operand into that order."""

        def reordered(x: Matrix, places: Matrix) -> Matrix:
            source = x.distinct_matrices()
            packed = self.scratch_rows(source)
            self.add(column_order.launch(source, places, packed), "put K in the order of the weight's groups")
            return replace(packed, shape=x.shape)

        if places := places_of(problem.a):
            return problem.with_matrices(
                problem.a, [reordered(x.transposed(), places).transposed() for x in problem.bs]
            )
        if places := places_of(problem.b):
            return problem.with_matrices(reordered(problem.a, places), problem.bs)
        return problem

    def transformed(self, x: Matrix, transform: Result, name: str) -> Matrix:
        """Return a copy of `x` as it is multiplied, with its lines running the same way."""
        result = replace(transform, stored=(x,))
        is_transposed = x.is_column_major
        result = result.transposed() if is_transposed else result
        shape = result.out.shape
        varies = [any(y.strides[axis] for y in result.inputs) for axis in range(len(shape) - 2)]
        once = (*(size if v else 1 for size, v in zip(shape, varies, strict=False)), *shape[-2:])
        result = result.map(lambda y: replace(y, shape=once))
        packed = self.scratch_rows(result.out)
        self.copies.append((packed.distinct_bytes, False))
        self.add(elementwise.launch(result.into(packed), zeros=0), f"copy {name} through its transform")
        packed = replace(packed, shape=shape)
        return packed.transposed() if is_transposed else packed

    def packed(self, problem: Problem, packs_a: bool, packs_b: bool) -> Problem:
        """Return the problem with no transform and no user's layout on those sides."""

        def plain(x: Matrix, transform: Result | None, name: str) -> Matrix:
            if transform:
                return self.transformed(x, transform, name)
            return self.readable(x, name) if x.indexing else x

        (of_a, of_b), start = problem.transforms, len(self.launches)
        a = plain(problem.a, of_a, "a") if packs_a else problem.a
        bs = [plain(x, of_b, "b") for x in problem.bs] if packs_b else problem.bs
        if len(self.launches) > start:
            problem = problem.with_matrices(a, bs)
            problem.transforms = None if packs_a else of_a, None if packs_b else of_b
        return problem

    def writable(self, result: Result) -> Result:
        """Add a sorted copy of each coded out's table. Only the GPU knows its order as the call runs."""

        def with_sorted_table(out: Matrix) -> Matrix:
            if not out.storage:
                return out
            codes, table, scales = out.storage.arrays
            copy = self.scratch_rows(replace(table, shape=(2 * table_sort.ENTRIES,)))
            self.add(table_sort.launch(table, copy), "sort the table of out")
            return replace(out, indexing=out.storage._replace(arrays=(codes, copy, scales)))

        is_coded = result.out.storage or (result.more_outs and any(x.storage for x in result.more_outs))
        return result.into(*map(with_sorted_table, result.outs)) if is_coded else result

    def scratch_like(self, x: Matrix, dtype: DType | None = None) -> Matrix:
        """Return a new buffer for something that grows with the result, in the orientation of `x`."""
        x = x if dtype is None else replace(x, dtype=dtype)
        found = self.scratch_rows(x.transposed()).transposed() if x.is_column_major else self.scratch_rows(x)
        self.result_scratch_bytes += self.scratch_bytes[-1]
        return found

    def scratch_rows(self, x: Matrix) -> Matrix:
        """Return a new row-major buffer of `x`'s shape, with rows that TMA can read."""
        itemsize = x.dtype.itemsize
        grain = _LINE_BYTES if x.cols * itemsize >= 16 * _LINE_BYTES else VECTOR_BYTES
        strides = [1, round_up(x.cols, grain // itemsize)]
        for size in reversed(x.shape[:-1]):
            strides.append(strides[-1] * size)
        self.scratch_bytes.append(strides.pop() * itemsize)
        slot = self.first_scratch_slot + len(self.scratch_bytes) - 1
        return Matrix(slot, x.dtype, x.shape, tuple(reversed(strides)))


class Recipe(ABC):
    """A recipe replaces a call's params, to run kernels other than the planner's. It must be hashable."""

    @abstractmethod
    def launches(
        self, problem: Problem, device: Device, overlap: Overlap, gpu: str | None = None
    ) -> Launches:
        """`gpu` is the label under which the tuner saves this device's winners."""
