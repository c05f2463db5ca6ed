"""The products of float32 in halves, for `mma.sync`. `copies/halves.py` says how they lie."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith import lang
from gemmsmith.kernels.sm80.accumulators import Accumulators
from gemmsmith.lang import F16, F32, Registers, Value, Var


class HalfProducts:
    """Tensor cores truncate, so they sum only 16 of K at a time, and the threads add those up."""

    def __init__(self, acc: Accumulators) -> None:
        self.acc = acc

    def add_product(self, a: Sequence[Value], b: Sequence[Value], k: int) -> None:
        """The fragments that start `k` into the K tile are low halves and high halves by turns."""
        if k % 32 == 0:
            self.lows = [Var(x) for x in a], [Var(x) for x in b]  # the caller reuses its registers
            return
        (low_a, low_b), (parts,) = self.lows, self.acc.parts
        for (y, x), acc in parts.items():
            part = Registers.filled(len(acc), 0.0, F32)
            for left, right in ((low_a, b), (a, low_b), (a, b)):
                lang.mma(part, left[y // 4 :][:4], right[x // 4 :][:2], F16)
            for i, value in enumerate(part):
                acc[i] = acc[i] + value
