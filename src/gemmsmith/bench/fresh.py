"""The suite whose shapes are drawn at random, so that the planner can't have been fitted to them."""

from __future__ import annotations

import random

from gemmsmith.bench.shapes import Shape

FRESH = "fresh"
COUNT = 100
MOST_M = 16_384
STEP, MOST_STEPS = 64, 512  # N and K are multiples of STEP, up to MOST_STEPS of them


def new_seed() -> int:
    return random.SystemRandom().randrange(10**9)


def fresh_shapes(seed: int) -> list[Shape]:
    """Draw distinct shapes, with each size log-uniform and the four layouts equally likely."""
    draw = random.Random(seed).random  # Python keeps only this method's values the same across versions
    shapes: dict[Shape, None] = {}
    while len(shapes) < COUNT:
        m, n, k = (round(most ** draw()) for most in (MOST_M, MOST_STEPS, MOST_STEPS))
        trans_a, trans_b = draw() < 0.5, draw() < 0.5
        shapes[Shape(suite=FRESH, m=m, n=n * STEP, k=k * STEP, trans_a=trans_a, trans_b=trans_b)] = None
    return list(shapes)
