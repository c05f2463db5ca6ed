"""The work of one step of K in a thread's tile, which the thin and the small kernels share."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.backends.device import Device
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.simt.thread_tile import Reading, ThreadTile
from gemmsmith.lang import F64


class Loads(NamedTuple):
    """One operand's, in one step."""

    number: int
    size: int  # of each, in bytes

    @classmethod
    def of(cls, x: Reading, rows: int, step_k: int) -> Loads:
        return cls(rows * step_k // (x.along * x.down), x.along * x.down * x.dtype.itemsize)

    @property
    def registers(self) -> int:
        return self.number * ceil_div(self.size, 4)


def loads_of(tile: ThreadTile) -> tuple[Loads, Loads]:
    return Loads.of(tile.a, tile.height, tile.step_k), Loads.of(tile.b, tile.width, tile.step_k)


def sum_registers(tile: ThreadTile) -> int:
    return tile.height * tile.width * len(tile.operator.zeros) * tile.dtype.itemsize // 4


def arithmetic_instructions(tile: ThreadTile, device: Device) -> float:
    """Count one step's multiply-adds and conversions, each by its time beside a float32 multiply-add."""
    wide = (
        device.rates.sm.f64_factor
        if tile.dtype == F64
        else 1
        if tile.dtype.kind == "f"
        else tile.dtype.itemsize / 2
    )
    sides = (tile.a, tile.height), (tile.b, tile.width)
    converted = sum(rows for x, rows in sides if x.real_dtype.itemsize != tile.dtype.itemsize or tile.to_tf32)
    return float(wide * tile.step_k * (tile.height * tile.width * tile.a.planes**2 + converted))
