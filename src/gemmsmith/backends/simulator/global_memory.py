"""Global memory is the host's own, seen through each argument's address and bounded by its Region."""

from __future__ import annotations

import ctypes
import math
from functools import cached_property

import numpy as np

from gemmsmith.backends.interface import Region, TensorMapSpec
from gemmsmith.backends.simulator.reports import HazardError
from gemmsmith.backends.simulator.vectors import every, greatest, least, some
from gemmsmith.lang.machine import CHUNK_BYTES, MappedArray
from gemmsmith.lang.types import BOOL, F32, I64, U8, Array, DType

# Opaque items by their bytes, which NumPy moves with no conversion.
PIECES: dict[int, DType] = {2**n: np.dtype(f"u{2**n}" if n < 4 else f"V{2**n}") for n in range(7)}
_SECTOR_BYTES = 32


class Pointer:
    def __init__(self, name: str, itemsize: int, region: Region, address: int) -> None:
        self.name, self.itemsize, self.region, self.address = name, itemsize, region, address
        low, high = region.extent
        # The window is whole sectors, so an offset in it is as aligned as its address. Its ends go unread.
        start = (address + low) // _SECTOR_BYTES * _SECTOR_BYTES
        size = -(-(address + high - start) // _SECTOR_BYTES) * _SECTOR_BYTES
        self.window = np.frombuffer(
            memoryview((ctypes.c_char * size).from_address(start)) if high else b"", U8
        )
        self.origin = address - start
        self.low, self.high = self.origin + low, self.origin + high

    def overlaps(self, other: Pointer) -> bool:
        (low, high), (other_low, other_high) = self.region.extent, other.region.extent
        return (
            self.address + low < other.address + other_high
            and other.address + other_low < self.address + high
        )

    def address_of(self, offsets: Array) -> Array:
        return offsets + (self.address - self.origin)

    def strided(self, window: Array) -> Array:
        """Return the region's elements, in the window or in anything of its size."""
        itemsize = self.region.dtype.itemsize
        strides = [stride * itemsize for stride in self.region.strides]
        return np.ndarray(self.region.shape, PIECES[itemsize], window, self.origin, strides)

    @cached_property
    def elements(self) -> Array | None:
        """A mask of the window's bytes that belong to an element, or None if the region has no gaps."""
        axes = zip(self.region.shape, self.region.strides, strict=True)
        span = 1
        for stride, size in sorted((abs(stride), size) for size, stride in axes if size > 1):
            if stride > span:
                belongs = np.zeros(len(self.window), BOOL)
                self.strided(belongs)[...] = int.from_bytes(b"\1" * self.region.dtype.itemsize)
                return belongs
            span += (size - 1) * stride
        return None

    def locate(self, verb: str, threads: Array, index: Array, width: int, used: Array | None = None) -> Array:
        """Return offsets in the window.

        A thread touches `width` aligned bytes, or only the first `used` of them.
        """
        offsets: Array = index.astype(I64) * self.itemsize + self.origin
        if least(offsets) < self.low or greatest(offsets) + width > self.high:
            sizes = np.full(len(offsets), width) if used is None else used
            if some(outside := (offsets < self.low) | (offsets + sizes > self.high)):
                raise self._hazard("out of bounds", verb, outside, threads, index, int(sizes[outside][0]))
        if some(offsets & width - 1):
            raise self._hazard("misaligned access", verb, offsets % width != 0, threads, index, width)
        if verb == "writes" and self.elements is not None:
            belongs = self.elements.reshape(-1, width).take(offsets // width, axis=0)
            if not every(belongs):
                gaps = np.asarray(~belongs.all(axis=1))
                raise self._hazard("out of bounds, between elements", verb, gaps, threads, index, width)
        return offsets

    def load(self, offsets: Array, width: int) -> Array:
        return self.window.reshape(-1, width).take(offsets // width, axis=0)

    def load_part(self, offsets: Array, used: Array, size: int) -> Array:
        """Return chunks, with zeros after their first `used` bytes."""
        rows = self.load(offsets, size)
        if least(used) < size:
            rows[np.arange(size) >= used[:, None]] = 0
        return rows

    def store(self, offsets: Array, data: Array, width: int) -> None:
        self.window.view(PIECES[width])[offsets // width] = data.view(PIECES[width]).ravel()

    def _hazard(
        self, cause: str, verb: str, bad: Array, threads: Array, index: Array, width: int
    ) -> HazardError:
        at = np.argmax(bad)
        return HazardError(
            f"{cause}: this {verb} {width} bytes at `{self.name}`[{index[at]:,}], and `{self.name}` has "
            f"shape {self.region.shape} and strides {self.region.strides}",
            int(threads[at]),
        )


def count_sectors(warps: Array, offsets: Array) -> int:
    """Return the number of distinct sectors that each warp touches, added over the warps."""
    keys = warps << 48 | offsets // _SECTOR_BYTES
    keys.sort()
    return 1 + int(np.count_nonzero(keys[1:] != keys[:-1]))


def tensor_map_problem(spec: TensorMapSpec) -> str | None:
    """Return why the driver would refuse this tensor map."""
    region, box, swizzle, tf32, _ = spec
    itemsize = region.dtype.itemsize
    if tf32 and region.dtype != F32:
        return f"it can round only float32 to tf32, not {region.dtype}"
    if not 1 <= len(region.shape) <= 5 or len(box) != len(region.shape):
        return f"it needs 1 to 5 axes and a box with as many, not shape {region.shape} and box {box}"
    if not all(1 <= size <= 2**32 for size in region.shape):
        return f"its sizes must be 1 to 2**32, not {region.shape}"
    if region.strides[-1] != 1:
        return f"its last stride must be 1, not {region.strides[-1]}"
    outer_bytes = tuple(stride * itemsize for stride in region.strides[:-1])
    if any(step % CHUNK_BYTES or not 0 <= step < 2**40 for step in outer_bytes):
        return f"its outer strides must be multiples of 16 bytes from 0 to 2**40, not {outer_bytes} bytes"
    if not all(1 <= side <= 256 for side in box):
        return f"its box's sides must be 1 to 256, not {box}"
    if swizzle not in (0, 32, 64, 128):
        return f"its swizzle must be 0, 32, 64 or 128 bytes, not {swizzle}"
    if (row_bytes := box[-1] * itemsize) % CHUNK_BYTES or row_bytes > (swizzle or math.inf):
        return (
            f"its box's rows must be a multiple of 16 bytes and fit the swizzle of {swizzle}, not {row_bytes}"
        )
    return None


def addresses_of(part: Array) -> tuple[Array, int]:
    """Return the addresses of the equal pieces that make up a view with contiguous rows, and their width."""
    row_bytes = part.shape[-1] * part.itemsize
    width = math.gcd(row_bytes, CHUNK_BYTES)
    addresses = np.arange(0, row_bytes, width) + part.ctypes.data
    for size, stride in zip(part.shape[-2::-1], part.strides[-2::-1], strict=True):
        addresses = np.add.outer(np.arange(size) * stride, addresses)
    return addresses.ravel(), width


def mapped_array(pointer: Pointer, spec: TensorMapSpec) -> MappedArray:
    return MappedArray(
        pointer.name, pointer.strided(pointer.window), tuple(spec.box), spec.swizzle, spec.tf32
    )
