"""Layers that a seed draws, in each format in turn. Every fourth case is a layer's gradient."""

from __future__ import annotations

import random

from gemmsmith.bench.cases.case import Case
from gemmsmith.bench.cases.formats import Layer, cases_for

COUNT = 36
FORMATS = "int4", "fp8", "nf4", "mxfp4", "int8", "nvfp4", 4, "int4", 8
ROWS, BLOCKS = (8, 4096), (4, 96)  # the ranges of M, and of N and K in blocks of 128


def cases(seed: int) -> list[Case]:
    draw = random.Random(seed).random

    def layer(i: int) -> Layer:
        m, n, k = (round(least * (most / least) ** draw()) for least, most in (ROWS, BLOCKS, BLOCKS))
        return Layer(FORMATS[i % len(FORMATS)], 128 * n, 128 * k, m, is_gradient=i % 4 == 3)

    return cases_for("weights", map(layer, range(COUNT)))
