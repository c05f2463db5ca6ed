"""How long the passes around a product take: copies of its operands, and adding up the parts of K."""

from __future__ import annotations

from typing import Any

from gemmsmith.backends.device import Device
from gemmsmith.core.problem import Problem

_DECODING = 1.25  # the bytes that move for each byte of a dense copy of codes
_DENSE_COPY_MARGIN = 1.03  # by which a codebook's copy must win, since it takes memory too


def moving_us(size: Any, device: Device) -> Any:
    """Return the time for that many bytes to cross the memory bus."""
    return size * 1e6 / (device.rates.memory.efficiency_factor * device.memory_bytes_per_s)


def copy_us(moved_bytes: Any, device: Device) -> Any:
    """Return the time of a pass that reads and writes that many bytes in all."""
    return device.rates.memory.pass_launch + moving_us(moved_bytes, device)


def partial_bytes(problem: Problem, parts: Any, m: Any) -> Any:
    """Return the scratch memory that the parts' sums take, if the problem has `m` rows."""
    sums = problem.a.batches * m * problem.n * problem.accumulators
    return parts * sums * problem.result.acc_dtype.itemsize


def adding_us(problem: Problem, parts: Any, m: Any, device: Device) -> Any:
    """Return what it costs for the parts' sums to meet in scratch memory."""
    r, moving = device.rates.memory, moving_us(2 * partial_bytes(problem, parts, m), device)
    return (r.adding_launch + r.part * parts + moving) * (parts > 1)


def passes_us(copies: list[tuple[int, bool]], products_us: list[float], device: Device) -> float:
    """Return the time of some copies and then some products. A copy is its bytes, and whether it decodes."""
    copying: float = sum(copy_us((_DECODING if decodes else 2) * size, device) for size, decodes in copies)
    margin = _DENSE_COPY_MARGIN if any(decodes for _, decodes in copies) else 1
    launching: float = device.rates.memory.pass_launch * (len(products_us) - 1)
    return margin * (copying + sum(products_us) + launching)
