"""Suites of cases. A case times any gemmsmith call against named peers, and each suite is one module."""

from __future__ import annotations

import importlib
from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gemmsmith.bench.cases.case import Case

DRAWN = "extremes", "libraries", "weights"  # the suites that take a seed
GROUPS = {
    "framework": ("epilogues", "transforms", "complex", "semirings", "diagonal", "einsum"),
    "structured": ("quantized", "formats", "weights", "block_scales", "grouped", "moe", "sparse"),
    "kernels": ("widths", "mma_sync"),
    "reducing": ("reductions",),
    "emulation": ("residues",),
    "pytorch": ("training", "cross_entropy", "decoding", "invariant"),
    "science": ("corners", "wide_types", "extremes", "libraries", "symmetric"),
}
NAMES = [name for group, suites in GROUPS.items() for name in (*suites, group)]


def suites_of(names: Collection[str]) -> list[str]:
    """Return the named suites, and those of the named groups."""
    return [suite for group, members in GROUPS.items() for suite in members if {suite, group} & {*names}]


def cases_of(names: Collection[str], seed: int = 0) -> list[Case]:
    """Return the cases of the named suites and groups. This imports PyTorch."""
    found = []
    for suite in suites_of(names):
        module = importlib.import_module(f"{__name__}.{suite}")
        found += module.cases(seed) if suite in DRAWN else module.cases()
    return found
