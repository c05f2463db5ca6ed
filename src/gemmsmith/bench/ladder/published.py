"""The speeds that the course publishes. They come with the package, for users who have no GPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from gemmsmith.bench.report import Report, read_report
from gemmsmith.bench.step_rows import Result, grouped
from gemmsmith.bench.tables import Column, Table, figure

PUBLISHED = Path(__file__).with_name("published_speeds")  # has a report for each family


@cache
def published_report(family: str) -> Report:
    return read_report(PUBLISHED / f"{family}.json")


def published_tables(results: Sequence[Result]) -> Iterator[Table]:
    """Yield a table for each family, with the published speed of each of these steps that has one."""
    wanted = {(x.group, x.name) for x in results}
    for report in map(published_report, dict.fromkeys(x.family for x in results)):
        titles = "Published TFLOP/s", f"Of {report.peer}"
        columns = [Column("Step", wraps=False), *(Column(title, numeric=True) for title in titles)]
        origin = f"published, not measured here ({report.card}, {report.date[:10]}, default params)"
        for group, steps in grouped([x for x in report.steps if (x.group, x.name) in wanted]).items():
            size = steps[0].headline_size
            rows = [[x.name, figure(s.tflops), f"{s.ratio:.1%}"] for x in steps if (s := x.speed(size))]
            m = next(x.shape.m for x in steps[0].timings if x.shape.n == size)
            yield Table(f"{group}, {m}x{size}x{size}: {origin}", columns, rows)
