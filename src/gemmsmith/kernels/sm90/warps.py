"""How a block of a Hopper kernel shares out its threads and registers."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith import lang


def _even_share(warps: int) -> int:
    """Each quarter of an SM has 512 registers a lane for its warps, given out in eights."""
    return 512 // warps // 8 * 8


class Warps(NamedTuple):
    consumers: int  # warpgroups
    registers: int  # that each consumer thread needs
    producer_registers: int = 32  # the fewest that it is left with
    loaders: int = 0  # warps after the producer's, which load for the main loop or gather an operand

    @property
    def register_limit(self) -> int:
        """The registers that a consumer thread can have once the producers have given up theirs."""
        return min(248, (self._pool - self.producer_registers) // self.consumers // 8 * 8)

    @property
    def fit(self) -> bool:
        return self.registers <= self.register_limit

    @property
    def threads(self) -> int:
        # Only a whole warpgroup can give registers away.
        return 128 * self.consumers + (128 if self._moves_registers else 32 * (1 + self.loaders))

    @property
    def two_blocks_fit(self) -> bool:
        most = max(self.registers, self.producer_registers)
        return most <= _even_share(2 * self.consumers + 1 + self.loaders // 2)

    def become_producer(self) -> None:
        if self._moves_registers:
            lang.release_registers(self._pool - self.consumers * self.register_limit)

    def become_consumer(self) -> None:
        if self._moves_registers:
            lang.claim_registers(self.register_limit)

    @property
    def _moves_registers(self) -> bool:
        # A single consumer already has all the registers that a thread can have.
        return self.consumers > 1 and self.registers > _even_share(self.consumers + 1)

    @property
    def _pool(self) -> int:
        return _even_share(self.consumers + 1) * (self.consumers + 1)
