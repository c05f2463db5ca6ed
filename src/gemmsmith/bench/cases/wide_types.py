"""The shapes of real models in float32, float64 and complex64, against `torch.matmul`."""

from __future__ import annotations

from gemmsmith.bench.cases.case import Case
from gemmsmith.bench.cases.corners import case_of
from gemmsmith.bench.corners import Corner
from gemmsmith.bench.shapes import SHIPPED, read_shapes

_MOST_TERMS = 7 * 10**10  # Larger products would take minutes, and are as fast as the large squares.
SHAPES = [
    x for x in read_shapes(SHIPPED) if x.suite in ("models", "decode") and x.m * x.n * x.k < _MOST_TERMS
]


def cases() -> list[Case]:
    return [
        case_of("wide_types", x.name, Corner(dtype, x.m, x.n, x.k, layout="NT"[x.trans_a] + "NT"[x.trans_b]))
        for dtype in ("fp32", "fp64", "complex64")
        for x in SHAPES
    ]
