"""How the Hopper kernel keeps a tile's scales in shared memory."""

from __future__ import annotations

import math
from typing import NamedTuple

from gemmsmith.kernels import round_up
from gemmsmith.kernels.sm90.pipeline import BARRIER_BYTES
from gemmsmith.lang import F32

MOST_LOADERS = 2  # warps that fill a table. Each has a flag of its own.
TABLES = 2  # one is filled while the other is read


class TileScales(NamedTuple):
    """The scales that a K tile has for A's rows, or for B's columns."""

    sharing: int  # rows that share a scale in the operand
    run: int  # rows of the tile that share an entry of the table
    entries: int  # for each operand on this side
    operands: int

    @classmethod
    def of(cls, sharing: int, size: int, operands: int, grain: int) -> TileScales | None:
        """A tile has `size` rows, and starts at a multiple of `grain`."""
        run = math.gcd(sharing, grain)
        return cls(sharing, run, size // run, operands) if sharing else None

    @property
    def length(self) -> int:
        return round_up(self.entries * self.operands, 2)  # neighbouring columns are read as a pair


class ScaleTable(NamedTuple):
    """A table has a row for each of several K tiles, with A's scales and then B's. Flags end it."""

    a: TileScales | None
    b: TileScales | None

    @property
    def b_start(self) -> int:
        return self.a.length if self.a else 0

    @property
    def _length(self) -> int:
        return self.b_start + (self.b.length if self.b else 0)

    @property
    def loaders(self) -> int:
        """Beside wgmmas, a warp's copies are slow, and one alone would fall behind a large tile."""
        return MOST_LOADERS if self._length > 96 else 1

    @property
    def k_tiles(self) -> int:
        """Filling a table takes a trip to memory, so it must last longer than one. Small tiles are quick."""
        return 16 if self._length <= 48 else 8

    @property
    def step(self) -> int:
        """A warp copies this many entries of every row at once, which suits scales that lie either way."""
        return 32 // self.k_tiles

    @property
    def pitch(self) -> int:
        """An odd multiple of `step` spreads those copies over all the banks."""
        return (round_up(self._length, self.step) // self.step | 1) * self.step

    @property
    def has_flags(self) -> bool:
        """Only the product of two scales can leave float32's range."""
        return bool(self.a and self.b)

    @property
    def flags(self) -> int:
        return self.k_tiles * self.pitch

    @property
    def table_bytes(self) -> int:
        return round_up((self.flags + MOST_LOADERS) * F32.itemsize, 16)

    @property
    def shared_bytes(self) -> int:
        return TABLES * (self.table_bytes + BARRIER_BYTES)

    def registers(self, columns: int) -> int:
        """Return the registers that hold a K tile's scales while its MMAs run."""
        return columns // 4 if self.b and self.b.run == 1 else 0
