"""Gathers the rows of several reports into series: one for each card, dtype and mode."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from gemmsmith.bench.report import MODES, Report, Row
from gemmsmith.bench.shapes import Shape


@dataclass(frozen=True)
class Series:
    label: str
    mode: str
    rows: dict[Shape, Row] = field(default_factory=dict)

    def suite(self, name: str) -> list[Row]:
        return [row for shape, row in self.rows.items() if shape.suite == name]


def label_of(dtype: str, report: Report, reports: Sequence[Report]) -> str:
    """Names the card only where the reports come from more than one."""
    return dtype if all(other.card == report.card for other in reports) else f"{report.card} {dtype}"


def series_of(reports: Sequence[Report]) -> list[Series]:
    """Where two reports have the same row, the later one in the list counts."""
    found: dict[tuple[int, str], Series] = {}
    for report in reports:
        for row in report.rows:
            label = label_of(row.dtype, report, reports)
            found.setdefault((MODES.index(row.mode), label), Series(label, row.mode)).rows[row.shape] = row
    return [found[key] for key in sorted(found)]


def suites_of(series: Sequence[Series]) -> dict[str, list[Shape]]:
    suites: dict[str, list[Shape]] = {}
    for shape in dict.fromkeys(shape for one in series for shape in one.rows):
        suites.setdefault(shape.suite, []).append(shape)
    return suites
