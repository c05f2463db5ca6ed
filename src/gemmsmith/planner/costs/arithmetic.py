"""Arithmetic that the cost models do on arrays. Counts are floats, which divide several times faster."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmsmith.core.problem import Triangle
from gemmsmith.kernels.schedulers.tile_order import Tiles


def ceil_div(x: Any, y: Any) -> Any:
    return np.ceil(x / y)


def round_up(x: Any, step: Any) -> Any:
    return np.ceil(x / step) * step


def norm(order: Any, first: Any, *more: Any) -> Any:
    """Add up limits that partly hide each other. With an infinite order this would be their maximum."""
    return sum((x**order for x in more), first**order) ** (1 / order)


def triangle_tiles(m: Any, n: Any, height: Any, width: Any, triangle: Triangle) -> Any:
    """Return how many tiles a kernel computes for one triangle of a result."""
    down, across = Tiles(m, n, height, width, triangle).shape
    return down * across
