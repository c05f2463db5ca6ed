"""The library's kernels: one file for each main loop, and the parts that they share.

A frozen dataclass holds what a kernel or a part is compiled for. Sizes and strides are arguments.
"""

from __future__ import annotations


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, step: int) -> int:
    return ceil_div(x, step) * step
