"""Suites of cases. A case times any gemmsmith call against named peers, and each suite is one module."""

from __future__ import annotations

import importlib
from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gemmsmith.bench.cases.case import Case

GROUPS = {
    "framework": ("epilogues", "transforms", "complex", "semirings", "diagonal", "einsum"),
    "structured": ("quantized", "formats", "block_scales", "grouped", "sparse"),
    "kernels": ("widths", "mma_sync"),
    "reducing": ("reductions",),
    "emulation": ("residues",),
    "pytorch": ("training", "cross_entropy", "decoding", "invariant"),
}
NAMES = [name for group, suites in GROUPS.items() for name in (*suites, group)]


def cases_of(names: Collection[str]) -> list[Case]:
    """Return the cases of the named suites and groups. This imports PyTorch."""
    suites = [suite for group, members in GROUPS.items() for suite in members if {suite, group} & {*names}]
    return [case for suite in suites for case in importlib.import_module(f"{__name__}.{suite}").cases()]
