"""Typed views of global and shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from gemmsmith.lang import recorder
from gemmsmith.lang.instructions import access, textures
from gemmsmith.lang.program import SharedArray
from gemmsmith.lang.types import BOOL, I32, I64, U8, DType
from gemmsmith.lang.values import (
    Held,
    Index,
    Registers,
    Scalar,
    SharedAddress,
    Value,
    compute,
    compute_registers,
    execute,
    lift,
)


class TensorMap(Held):
    """A kernel argument that describes an array and a box of it to TMA."""

    __slots__ = ()


class Global(Held):
    """A kernel argument that points into global memory. Indices count elements, and may be negative."""

    __slots__ = ()

    def __getitem__(self, index: Index) -> Value:
        return self.load(index)

    def __setitem__(self, index: Index, value: Scalar) -> None:
        execute(access.store_global(self.dtype, 1), self, as_index(index), lift(value, self.dtype))

    def load(self, index: Index, mask: Value | bool = True) -> Value:
        """Load one element. Where `mask` is false, nothing is read and the result is zero."""
        return compute(access.load_global(self.dtype, 1), self.dtype, self, as_index(index), lift(mask, BOOL))

    def load_vector(self, index: Index, count: int, mask: Value | bool = True) -> Registers:
        """Load `count` neighbours in one access, whose address must be a multiple of its size."""
        instruction = access.load_global(self.dtype, _vector(count, self.dtype))
        return compute_registers(instruction, self.dtype, count, self, as_index(index), lift(mask, BOOL))

    def store_vector(self, index: Index, values: Sequence[Scalar]) -> None:
        instruction = access.store_global(self.dtype, _vector(len(values), self.dtype))
        execute(instruction, self, as_index(index), *(lift(x, self.dtype) for x in values))

    def add(self, index: Index, value: Scalar) -> None:
        """Add to an element atomically. It must be an integer, since a sum of floats depends on the order."""
        if self.dtype.kind not in "iu" or self.dtype.itemsize < 4:
            raise recorder.mistake(f"an atomic sum is of 32-bit or 64-bit integers, not {self.dtype}")
        execute(access.add_global(self.dtype), self, as_index(index), lift(value, self.dtype))


class Texture(Held):
    """A kernel argument that reads global memory through the texture units. The kernel must not write it."""

    __slots__ = ()

    def __getitem__(self, index: Index) -> Value:
        return self.load(index)

    def load(self, index: Index, mask: Value | bool = True) -> Value:
        """Load one element. Where `mask` is false, nothing is read and the result is zero."""
        return compute(textures.FETCH, self.dtype, self, as_index(index), lift(mask, BOOL))


@dataclass(frozen=True, eq=False)
class Shared:
    """Elements of `dtype` in the block's shared memory, from the byte `address` on."""

    address: Index
    dtype: DType
    array: SharedArray | None = None  # every access must stay inside it

    def __add__(self, elements: Index) -> Self:
        return type(self)(self.address + elements * self.dtype.itemsize, self.dtype, self.array)

    def view(self, dtype: DType) -> Self:
        """Return the same bytes as another type."""
        return type(self)(self.address, dtype, self.array)

    @property
    def operand(self) -> Value:
        return lift(self.address, I32)

    @property
    def pointer(self) -> SharedAddress:
        """The address, as an instruction that accesses it takes it."""
        if self.array and self.array.name is None:
            self.array.name = _variable_holding(self.array)
        return SharedAddress(self.operand, self.array)

    def __getitem__(self, index: Index) -> Value:
        return compute(access.load_shared(self.dtype, 1), self.dtype, (self + index).pointer)

    def __setitem__(self, index: Index, value: Scalar) -> None:
        execute(access.store_shared(self.dtype, 1), (self + index).pointer, lift(value, self.dtype))

    def load_vector(self, index: Index, count: int) -> Registers:
        """Load `count` neighbours in one access, whose address must be a multiple of its size."""
        instruction = access.load_shared(self.dtype, _vector(count, self.dtype))
        return compute_registers(instruction, self.dtype, count, (self + index).pointer)

    def load_vector_from(self, rank: Index, index: Index, count: int) -> Registers:
        """Load a vector from the shared memory of the cluster's block `rank`."""
        instruction = access.load_cluster(self.dtype, _vector(count, self.dtype))
        return compute_registers(instruction, self.dtype, count, (self + index).pointer, lift(rank, I32))

    def store_vector(self, index: Index, values: Sequence[Scalar]) -> None:
        instruction = access.store_shared(self.dtype, _vector(len(values), self.dtype))
        execute(instruction, (self + index).pointer, *(lift(x, self.dtype) for x in values))


def shared(count: int, dtype: DType = U8, *, align: int = 16) -> Shared:
    """Reserve `count` elements of shared memory. `align` is in bytes, up to 1024."""
    if align > 1024 or align.bit_count() != 1:
        raise recorder.mistake(f"alignment must be a power of two up to 1024, not {align}")
    active = recorder.current()
    start = -(-active.shared_bytes // align) * align
    active.shared_bytes = start + count * dtype.itemsize
    active.shared_arrays.append(array := SharedArray(start, active.shared_bytes, dtype))
    return Shared(start, dtype, array)


def _variable_holding(array: SharedArray) -> str:
    """Return the name that the kernel gave the array, or else that of a part of it, or else ""."""
    parts = []
    for frame in recorder.kernel_frames():
        variables = frame.f_locals
        for name, x in (*variables.items(), *getattr(variables.get("self"), "__dict__", {}).items()):
            if isinstance(x, Shared) and x.array is array:
                if isinstance(x.address, int) and x.address == array.start:
                    return name
                parts.append(name)
    return parts[0] if parts else ""


def prefetch(pointer: Global, index: Index, mask: Value | bool = True) -> None:
    """Start to bring an element's line into the L2 cache, where `mask` is true. Under HIP it does nothing."""
    execute(access.PREFETCH, pointer, as_index(index), lift(mask, BOOL))


def as_index(index: Index) -> Value:
    value = lift(index)
    if value.dtype not in (I32, I64):
        raise recorder.mistake(f"an index must be int32 or int64, not {value.dtype}")
    return value


def _vector(count: int, dtype: DType) -> int:
    if count < 2 or count * dtype.itemsize not in (2, 4, 8, 16):
        raise recorder.mistake(
            f"a vector has two or more elements in 2, 4, 8 or 16 bytes, not {count} {dtype}"
        )
    return count
