"""What `torch.compile(backend="gemmsmith")` did with each product."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

_LOG = logging.getLogger("gemmsmith.compile")


class Fusion(NamedTuple):
    """One call in a compiled graph."""

    products: int  # of the program, which this call computes. A norm or a rewritten attention has none.
    shape: str  # as in "64x(128, 32, 32)x256 bfloat16", which is M, N and K
    folded: tuple[str, ...] = ()  # the operations that became its epilogue
    is_ours: bool = True  # false if it was left to PyTorch

    def __str__(self) -> str:
        notes = [f"{self.products} products in one call"] * (self.products > 1)
        notes += ["then " + ", ".join(self.folded)] * bool(self.folded)
        return ", ".join([self.shape, *(notes if self.is_ours else ["left to PyTorch"])])


class FusionReport(list[Fusion]):
    """The list that `fusions` fills. Printing it counts the equal entries."""

    def __str__(self) -> str:
        return "\n".join(f"{count} x {x}" for x, count in Counter(self).items()) or "Nothing was compiled."


active: list[FusionReport] = []  # of every thread, since autograd's own thread compiles a backward graph


@contextmanager
def fusions() -> Iterator[FusionReport]:
    """Collect the calls of every graph that is compiled inside the block, which skips Inductor's caches."""
    active.append(report := FusionReport())
    try:
        yield report
    finally:
        active[:] = [x for x in active if x is not report]


def described(sizes: Iterable[object], dtype: object) -> str:
    return f"{'x'.join(map(str, sizes))} {str(dtype).removeprefix('torch.')}"


def note(fusion: Fusion) -> None:
    _LOG.info("%s", fusion)
    for report in active:
        report.append(fusion)
