"""Reductions of short vectors. NumPy's own reductions spend several times longer on setup alone."""

from __future__ import annotations

import numpy as np

from gemmsmith.lang.types import Array


def some(x: Array) -> bool:
    return bool(np.count_nonzero(x))


def every(x: Array) -> bool:
    return bool(np.count_nonzero(x) == x.size)


def least(x: Array) -> int:
    return int(x.item(x.argmin()))


def greatest(x: Array) -> int:
    return int(x.item(x.argmax()))


def is_uniform(x: Array) -> bool:
    data = x.tobytes()
    return data == data[: x.itemsize] * x.size
