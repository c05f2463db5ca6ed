"""A complex product on tensor cores: four real MMAs from one pair of fragments, into two accumulators."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith.kernels.sm80.accumulators import Accumulators
from gemmsmith.lang import Value


class ComplexProducts:
    def __init__(self, acc: Accumulators, conjugates: tuple[bool, bool]) -> None:
        self.acc, self.conjugates = acc, conjugates

    def add_product(self, a: Sequence[Value], b: Sequence[Value], k: int) -> None:
        """In both fragments, each real part is followed by its imaginary part."""
        of_a, of_b = self.conjugates
        a, b = ([x.to(self.acc.dtype) for x in values] for values in (a, b))
        a_real, a_imag, b_real, b_imag = a[::2], a[1::2], b[::2], b[1::2]

        def signed(values: Sequence[Value], is_negative: bool) -> Sequence[Value]:
            return [-x for x in values] if is_negative else values

        self.acc.add_product(a_real, b_real, 0)
        self.acc.add_product(a_real, signed(b_imag, of_b), 1)
        self.acc.add_product(a_imag, signed(b_imag, of_a == of_b), 0)
        self.acc.add_product(a_imag, signed(b_real, of_a), 1)
