"""Products that a seed draws across types, layouts, batches and aspect ratios, against `torch.matmul`."""

from __future__ import annotations

from gemmsmith.bench.cases.case import Case
from gemmsmith.bench.cases.corners import case_of
from gemmsmith.bench.corners import drawn

COUNT = 60


def cases(seed: int) -> list[Case]:
    return [case_of("extremes", "drawn", x) for x in drawn(seed, COUNT)]
