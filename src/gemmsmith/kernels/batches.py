"""Find a batch's place in each array from its number, for any number of batch axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gemmsmith.backends.interface import Argument, Region, TensorMapSpec
from gemmsmith.core.problem import VECTOR_BYTES, Matrix
from gemmsmith.kernels.division import Divisor
from gemmsmith.lang import I32, Arguments, DType, Value, lift


class Batches:
    def __init__(self, args: Arguments, axes: int) -> None:
        self.args, self.axes = args, axes
        self.sizes = [Divisor.declare(args, f"batch_size_{axis}") for axis in range(1, axes)]

    def indices(self, batch: Value) -> list[Value]:
        """Return the index along each batch axis."""
        indices = []
        for size in reversed(self.sizes):
            batch, index = size.divide(batch)
            indices.append(index)
        return [batch, *reversed(indices)]

    def number(self, indices: Sequence[Value]) -> Value:
        """Return the batch that has these indices."""
        batch = indices[0]
        for size, index in zip(self.sizes, indices[1:], strict=True):
            batch = batch * size.value + index
        return batch

    def strides(self, name: str, dtype: DType = I32) -> list[Value]:
        return [self.args.scalar(f"{name}_batch_stride_{axis}", dtype) for axis in range(self.axes)]


def offset(indices: Sequence[Value], strides: Sequence[Value]) -> Value:
    dtype = strides[0].dtype
    return sum((i.to(dtype) * stride for i, stride in zip(indices, strides, strict=True)), lift(0, dtype))


def size_arguments(x: Matrix) -> dict[str, Argument]:
    arguments: dict[str, Argument] = {}
    for axis in range(1, len(x.shape) - 2):
        arguments |= Divisor.arguments(f"batch_size_{axis}", x.shape[axis])
    return arguments


def stride_arguments(name: str, x: Matrix, unit: int = 1) -> dict[str, Argument]:
    if len(x.strides) == 3:
        return {f"{name}_batch_stride_0": x.strides[0] // unit}
    return {f"{name}_batch_stride_{axis}": stride // unit for axis, stride in enumerate(x.strides[:-2])}


def _layers(x: Matrix) -> tuple[int, int]:
    """Return the size and stride of one batch axis on which every matrix of `x` has a place."""
    if len(x.strides) == 3 and not x.strides[0]:
        return 1, 0
    unit = math.gcd(*x.strides[:-2])
    reach = sum((size - 1) * stride for size, stride in zip(x.shape[:-2], x.strides, strict=False))
    return reach // (unit or 1) + 1, unit


def fits_tma(x: Matrix) -> bool:
    """Return whether a tensor map can describe `x`, with its rows as the contiguous axis."""
    if (x.strides[-1] != 1 and x.shape[-1] != 1) or x.indexing or x.alignment != VECTOR_BYTES:
        return False
    for stride in x.strides[:-1]:
        step = stride * x.dtype.itemsize
        if not 0 <= step < 2**40 or step % VECTOR_BYTES:
            return False
    return _layers(x)[0] < 2**31


def tensor_map_arguments(
    name: str,
    x: Matrix,
    box: tuple[int, int],
    *,
    tf32: bool = False,
    swizzled: bool = True,
    fetched_bytes: int = 128,
) -> dict[str, Argument]:
    """Return a tensor map of three axes, swizzled by the box's width, and its first axis's strides."""
    layers, unit = _layers(x)
    region = Region(x.slot, x.dtype, (layers, x.shape[-2], x.shape[-1]), (unit, x.strides[-2], 1))
    arguments = stride_arguments(name, x, unit or 1)
    arguments[name] = TensorMapSpec(
        region, (1, *box), box[1] * x.dtype.itemsize * swizzled, tf32, fetched_bytes
    )
    return arguments
