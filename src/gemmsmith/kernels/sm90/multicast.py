"""The blocks of a cluster that have neighbouring tiles, and share their loads."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from gemmsmith.backends.interface import Argument
from gemmsmith.lang import I32, Arguments, Index, Value


class Multicast(NamedTuple):
    """Ranks count down each column of tiles. Every count of blocks here is a power of two.

    These numbers may be a kernel's arguments. The host then works them all out, so that the first load
    doesn't wait for that.
    """

    down: Index
    across: Index
    size: Index
    down_bits: Index
    size_bits: Index
    row_mask: Index  # has a bit for the rank of each block in the first row

    @classmethod
    @cache
    def of(cls, down: int, across: int) -> Multicast:
        size, row_mask = down * across, sum(1 << i * down for i in range(across))
        return cls(down, across, size, down.bit_length() - 1, size.bit_length() - 1, row_mask)

    @classmethod
    def declare(cls, args: Arguments) -> Multicast:
        return cls(*(args.scalar(f"multicast_{name}", I32) for name in cls._fields))

    def arguments(self) -> dict[str, Argument]:
        return {f"multicast_{name}": x for name, x in self._asdict().items()}

    def whole(self, blocks: Value) -> Value:
        """Return how many such groups that many blocks make."""
        return blocks // self.size if isinstance(self.size, int) else blocks >> self.size_bits

    def member(self, rank: Value) -> Value:
        """Return a block's place in its group."""
        return rank % self.size if isinstance(self.size, int) else rank & self.size - 1

    def place(self, rank: Value) -> tuple[Value, Value]:
        """Return a block's row and column."""
        if isinstance(self.size, int):
            return rank % self.down, rank // self.down % self.across
        return rank & self.down - 1, rank >> self.down_bits & self.across - 1
