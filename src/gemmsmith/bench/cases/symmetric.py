"""A matrix times its own transpose, against `torch.matmul`, which computes both triangles."""

from __future__ import annotations

from dataclasses import replace

from gemmsmith.bench.cases.case import Case, Inputs
from gemmsmith.bench.cases.corners import case_of
from gemmsmith.bench.corners import Corner

PRODUCTS = [
    *(Corner("bf16", n, n, n, layout=layout) for n in (8192, 4096) for layout in ("NT", "TN")),
    Corner("bf16", 1024, 1024, 65_536, layout="TN"),
    Corner("bf16", 2048, 2048, 8192, batch=8, layout="NT"),
    *(Corner(dtype, 4096, 4096, 4096, layout="NT") for dtype in ("fp32", "fp64")),
    Corner("complex64", 2048, 2048, 2048, layout="NT"),
]


def cases() -> list[Case]:
    return list(map(_case, PRODUCTS))


def _case(corner: Corner) -> Case:
    general = case_of("symmetric", "x @ x.T" if corner.layout == "NT" else "x.T @ x", corner)

    def make() -> Inputs:
        a, _ = general.make()
        return a, a.mT

    return replace(general, make=make)
