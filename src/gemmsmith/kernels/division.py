"""Division by a kernel's argument, as a product and a shift. The GPU's own takes about 100 cycles."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.backends.interface import Argument
from gemmsmith.lang import I32, U32, U64, Arguments, Value


def divide(x: Value, y: Value) -> tuple[Value, Value]:
    """Return the quotient and remainder of two I32s that aren't negative, by the GPU's own division."""
    quotient = (x.view(U32) // y.view(U32)).view(I32)
    return quotient, x - quotient * y


class Divisor(NamedTuple):
    value: Value
    multiplier: Value
    shift: Value

    @classmethod
    def declare(cls, args: Arguments, name: str) -> Divisor:
        multiplier, shift = args.scalar(f"{name}_multiplier", U32), args.scalar(f"{name}_shift", U32)
        return cls(args.scalar(name, I32), multiplier, shift)

    @staticmethod
    def arguments(name: str, value: int) -> dict[str, Argument]:
        # The multiplier is too large by less than 2 ** -31 of itself, which no quotient of an I32 shows.
        shift = 31 + (value - 1).bit_length()
        return {name: value, f"{name}_multiplier": -(-(1 << shift) // value), f"{name}_shift": shift}

    def divide(self, x: Value) -> tuple[Value, Value]:
        """Return the quotient and remainder of an I32 that isn't negative."""
        quotient = (x.to(U32).to(U64) * self.multiplier >> self.shift).to(I32)
        return quotient, x - quotient * self.value
