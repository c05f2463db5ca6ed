"""How the Hopper kernel keeps a tile's scales in shared memory."""

from __future__ import annotations

import math
from typing import NamedTuple

from gemmsmith.core.problem import VECTOR_BYTES
from gemmsmith.kernels.sm90.pipeline import BARRIER_BYTES
from gemmsmith.lang import F32

TABLES = 2  # one is filled while the other is read


class TileScales(NamedTuple):
    """The scales that a tile has for A's rows, or for B's columns."""

    sharing: int  # rows that share a scale in the operand
    run: int  # rows of the tile that share an entry of the table
    entries: int  # for each operand on this side
    operands: int

    @classmethod
    def of(cls, sharing: int, size: int, operands: int, grain: int) -> TileScales | None:
        """A tile has `size` rows, and starts at a multiple of `grain`."""
        run = math.gcd(sharing, grain)
        return cls(sharing, run, size // run, operands) if sharing else None


class ScaleTable(NamedTuple):
    """A table has A's entries, then B's, and then a flag. An entry holds the scales of several K tiles."""

    a: TileScales | None
    b: TileScales | None

    @property
    def b_start(self) -> int:
        return self.a.entries * self.a.operands if self.a else 0

    @property
    def entries(self) -> int:
        return self.b_start + (self.b.entries * self.b.operands if self.b else 0)

    @property
    def k_tiles(self) -> int:
        """The K tiles in a table. It must last longer than a trip to memory, and small tiles are quick."""
        if self.b and self.b.entries > 32:  # a thread reads many of them, and this has no bank conflicts
            return 12
        return 16 if self.entries <= 72 else 8

    @property
    def has_flag(self) -> bool:
        """Only the product of two scales can leave float32's range."""
        return bool(self.a and self.b)

    @property
    def table_bytes(self) -> int:
        return self.entries * self.k_tiles * F32.itemsize + VECTOR_BYTES

    @property
    def shared_bytes(self) -> int:
        return TABLES * (self.table_bytes + BARRIER_BYTES)

    def registers(self, columns: int) -> int:
        """Return the registers that hold a K tile's scales while its MMAs run."""
        return columns // 4 if self.b and self.b.run == 1 else 0
