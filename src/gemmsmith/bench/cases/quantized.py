"""A layer whose weight is a Codebook, against cuBLAS on the same weight in bf16."""

from __future__ import annotations

from gemmsmith.bench.cases.case import Case
from gemmsmith.bench.cases.formats import Layer, cases_for

WEIGHT = 14336, 4096  # N and K
_EVERY = 1, 16, 32, 64, 100, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096
ROWS = {8: _EVERY, 4: _EVERY, 2: (1, 16)}  # the values of M for each number of bits


def cases() -> list[Case]:
    return cases_for("quantized", [Layer(bits, *WEIGHT, m) for bits, rows in ROWS.items() for m in rows])
