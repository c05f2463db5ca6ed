"""Tiles whose width is known only when the kernel runs.

A wgmma's width is part of the instruction, so the kernel holds a main loop for each width that it may meet.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gemmsmith.kernels.sm90.parts import Mainloop, Overlap, Work
from gemmsmith.lang import Index, Registers, otherwise, when


def narrowest(widths: Sequence[int], columns: Index) -> Iterator[int]:
    """Yield each width, inside the branch where it is the narrowest that holds that many columns."""
    if len(widths) == 1:
        yield widths[0]
        return
    half = len(widths) // 2
    with when(columns <= widths[half - 1]):
        yield from narrowest(widths[:half], columns)
    with otherwise():
        yield from narrowest(widths[half:], columns)


def multiply_narrowest(
    mainloop: Mainloop, widths: Sequence[int], acc: Sequence[Registers], work: Work, overlap: Overlap
) -> None:
    """Run the narrowest main loop that covers `work.columns`. The accumulators past it keep their values."""
    assert work.columns is not None
    for width in narrowest(widths, work.columns):
        narrow = mainloop.accumulators(width)
        _move(acc, narrow)  # these are the same registers, so it is free
        mainloop.multiply(narrow, work, overlap)
        _move(narrow, acc)


def _move(sources: Sequence[Registers], targets: Sequence[Registers]) -> None:
    for source, target in zip(sources, targets, strict=True):
        for i in range(min(len(source), len(target))):
            target[i] = source[i]
