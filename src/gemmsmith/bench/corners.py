"""Products far from the usual shapes: a fixed list of them, and a seeded draw across types and layouts."""

from __future__ import annotations

import math
import random
from typing import NamedTuple

ITEM_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "fp64": 8, "complex64": 8, "complex128": 16}
# The first two limits apply to each array.
MOST_ELEMENTS, MOST_BYTES, MOST_TERMS = 10**8, 2**29, 2**33

_WEIGHTED_DTYPES = "bf16", "bf16", "fp16", "fp32", "fp32", "fp32", "fp64", "fp64", "complex64", "complex128"


class Corner(NamedTuple):
    dtype: str
    m: int
    n: int
    k: int
    batch: int = 1
    layout: str = "NN"  # "T" marks an operand that is stored transposed
    shares_b: bool = False  # the whole batch has one B

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the operands' shapes. Outside a batch, a single row or column is a vector."""
        a, b = (self.m, self.k), (self.k, self.n)
        if self.batch > 1:
            return (self.batch, *a), b if self.shares_b else (self.batch, *b)
        return a[self.m == 1 :], b[: 1 if self.n == 1 else 2]

    @property
    def terms(self) -> int:
        return self.batch * self.m * self.n * self.k

    @property
    def elements(self) -> tuple[int, int, int]:
        """The number of elements in A, in B and in the result."""
        a, b = map(math.prod, self.shapes)
        return a, b, self.batch * self.m * self.n

    def __str__(self) -> str:
        batch = f"{self.batch} of " * (self.batch > 1)
        return f"{batch}{self.m}x{self.n}x{self.k} {self.layout}{', one B' * self.shares_b}"


# Each is M, N, K and the batch.
LISTED = {
    "a dot product": (1, 1, 30_000_000, 1),
    "4x4 times a vector": (4, 1, 4, 10**6),
    "3x3": (3, 3, 3, 10**6),
    "8x8": (8, 8, 8, 10**5),
    "16x16": (16, 16, 16, 50_000),
    "50x50": (50, 50, 50, 2_000),
    "points times 3x3": (10**7, 3, 3, 1),
    "rows times 32x32": (10**6, 32, 32, 1),
    "a long K": (16, 16, 2 * 10**6, 1),
    "an outer product": (8192, 8192, 1, 1),
    "a vector times a matrix": (1, 8192, 8192, 1),
    "attention's values": (197, 64, 197, 768),
}


def drawn(seed: int, count: int) -> list[Corner]:
    """Draw distinct products. The logarithm of the work is shared at random among the sizes."""
    draw = random.Random(seed).random  # Python keeps only this method's values the same across versions
    found: dict[Corner, None] = {}
    while len(found) < count:
        dtype = _WEIGHTED_DTYPES[int(draw() * len(_WEIGHTED_DTYPES))]
        shares = [-math.log(1 - draw()) * (draw() < chance) for chance in (0.85, 0.85, 0.92, 0.45)]
        # Most products are large, since every small one takes only the time of a launch.
        work = MOST_TERMS ** (draw() ** 0.4)
        sizes = [round(work ** (x / (sum(shares) or 1))) for x in shares]
        if draw() < 0.5:
            sizes = [x + -x % 8 if x > 8 else x for x in sizes]
        m, n, k, batch = sizes
        layout = "NT"[draw() < 0.3] + "NT"[draw() < 0.5]
        corner = Corner(dtype, m, n, k, batch, layout, draw() < 0.2 and batch > 1)
        if max(corner.elements) <= min(MOST_ELEMENTS, MOST_BYTES // ITEM_BYTES[dtype]):
            found[corner] = None
    return list(found)
