"""An array of any rank inside a kernel, which no index can overrun."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from gemmsmith.backends.interface import Argument, Region
from gemmsmith.lang import BOOL, I64, Arguments, DType, Index, Value, lift, when


class Indexed:
    """Outside its `shape`, negative indices included, a load gives zero and a store does nothing."""

    def __init__(self, args: Arguments, name: str, dtype: DType, rank: int, *, writable: bool = True) -> None:
        self.dtype, self._writable, self._data = dtype, writable, args.pointer(name, dtype)
        self.shape = tuple(args.scalar(f"{name}_size_{axis}", I64) for axis in range(rank))
        self._strides = tuple(args.scalar(f"{name}_stride_{axis}", I64) for axis in range(rank))

    @staticmethod
    def arguments(name: str, x: Region) -> dict[str, Argument]:
        arguments: dict[str, Argument] = {name: x}
        for axis, (size, stride) in enumerate(zip(x.shape, x.strides, strict=True)):
            arguments |= {f"{name}_size_{axis}": size, f"{name}_stride_{axis}": stride}
        return arguments

    def load(self, indices: Sequence[Index], mask: Value | bool = True) -> Value:
        return self._data.load(*self._find(indices, mask))

    def load_vector(self, indices: Sequence[Index], count: int, mask: Value | bool = True) -> list[Value]:
        """Load contiguous elements. They must be aligned, and all in bounds if the first one is."""
        offset, inside = self._find(indices, mask)
        return [*self._data.load_vector(offset, count, inside)]

    def store(self, indices: Sequence[Index], value: Value | float, mask: Value | bool = True) -> None:
        """`value` is rounded to the array's type."""
        if not self._writable:
            raise TypeError("this array is one of the tile epilogue's `reads`. Put it in `writes`.")
        offset, inside = self._find(indices, mask)
        with when(inside):
            self._data[offset] = value.to(self.dtype) if isinstance(value, Value) else value

    def __getitem__(self, *_: object) -> NoReturn:
        raise TypeError("write `array.load((i, j))` or `array.store((i, j), value)`, not `array[i, j]`")

    __setitem__ = __getitem__

    def _find(self, indices: Sequence[Index], mask: Value | bool) -> tuple[Value, Value]:
        if not isinstance(indices, Sequence) or len(indices) != len(self.shape):
            raise TypeError(f"this array has {len(self.shape)} axes, and needs a tuple of as many indices")
        offset, inside = lift(0, I64), lift(mask, BOOL)
        for given, size, stride in zip(indices, self.shape, self._strides, strict=True):
            index = lift(given)
            if index.dtype.kind not in "iu":
                raise TypeError(f"an index must be an integer, not {index.dtype}")
            index = index.to(I64)
            offset, inside = offset + index * stride, inside & (index >= 0) & (index < size)
        return offset, inside
