"""Whether the mma and portable kernels should read through transforms and users' layouts, or from copies."""

from __future__ import annotations

from gemmsmith.backends.device import Device
from gemmsmith.core.problem import Indexing, Matrix, Problem, Result
from gemmsmith.expression import Expression, costs
from gemmsmith.kernels import ceil_div
from gemmsmith.planner.costs.copies import copy_us

_SMALLER_TILE = 0.07  # the share of time that a product loses without the largest tile
_FEW_ROWS = 64
_ROUND_TRIP = 3  # instructions, to widen an element and round it again


def keeps_codes(problem: Problem) -> bool:
    """Whether a Codebook meets so few rows that a dense copy of it must not be made."""
    sides = (problem.a, problem.n), *((b, problem.m) for b in problem.bs)
    return any(x.storage and rows * problem.a.batches <= _FEW_ROWS for x, rows in sides)


def copy_saves_us(x: Matrix, transform: Result | None, repeats: int, device: Device) -> float:
    """A fused function is repeated for each tile that reads an element. A copy is one pass over memory."""
    instructions = x.batches * x.rows * x.cols * repeats * _instructions(x, transform)
    return _instructions_us(instructions, device) - float(copy_us(2 * x.distinct_bytes, device))


def is_faster(problem: Problem, device: Device) -> bool:
    """Return whether the portable kernel, which fuses both operands or neither, gains by copies."""
    if keeps_codes(problem):
        return False
    (of_a, of_b), count = problem.transforms, len(problem.bs)
    sides = [(problem.a, of_a, ceil_div(problem.n, 128) * count)]
    sides += [(b, of_b, ceil_div(problem.m, 64)) for b in problem.bs]
    saved = sum(copy_saves_us(x, f, repeats, device) for x, f, repeats in sides if f or x.indexing)
    products = problem.a.batches * problem.m * problem.n * problem.k * count
    return saved + _instructions_us(_SMALLER_TILE * products, device) > 0


def _instructions_us(count: float, device: Device) -> float:
    return float(count / (device.multiprocessors * device.rates.sm.instructions_per_us))


def _instructions(x: Matrix, transform: Result | None) -> int:
    """Return the instructions that one element takes."""

    def of(expression: Expression, arrays: int) -> int:
        return costs.of_expression(expression) + 4 * arrays

    # An index has 64 bits, and is checked.
    finding = (
        2 * of(x.indexing.expression, len(x.indexing.tables) + 1) if isinstance(x.indexing, Indexing) else 0
    )
    finding += 8 if x.storage else 0
    return finding + (_ROUND_TRIP + of(transform.expression, len(transform.operands)) if transform else 0)
