"""A run of the ladder as tables: long ones for a terminal, and short ones for a page."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from gemmsmith.bench.report import Report
from gemmsmith.bench.step_rows import Result, Timing, grouped, sizes_of
from gemmsmith.bench.tables import Column, Link, Table, figure, verdict

SOURCE = "../src/gemmsmith/ladder/{0.family}/{0.name}.py"  # from docs/
COUNTERS = [
    "Check",
    "Sectors",
    "Used",
    "Bytes/FLOP",
    "Global",
    "Texture",
    "Shared",
    "Conflicts",
    "Syncs",
    "KiB",
]


def terminal_tables(report: Report) -> Iterator[Table]:
    for group, results in grouped(report.steps).items():
        if report.peer is None:
            rows = [[x.name, *counter_cells(x)] for x in results]
            yield _table(f"{group}, simulated on {report.architecture}", COUNTERS, rows)
        for size in sizes_of(results):
            yield _speeds(group, results, size)
        if any(x.footprint for x in results):
            titles = ["Registers", "Spilled bytes", "Shared bytes", "Blocks", "Warps"]
            rows = [[x.name, *_footprint(x)] for x in results]
            yield _table(f"{group}, on an SM of {report.architecture}", titles, rows)


def page_tables(report: Report) -> Iterator[Table]:
    for group, results in grouped(report.steps).items():
        sizes, headline = sizes_of(results), results[0].headline_size
        if not sizes:
            continue
        size = headline if headline in sizes else sizes[-1]
        speeds = _speeds(group, results, size)
        rows = [
            [Link(_name(x, size), SOURCE.format(x)), x.title.replace("`", ""), *_footprint(x)]
            for x in results
        ]
        rows.append([str(report.peer), *[""] * 6])
        yield Table(
            speeds.title,
            [
                Column("Step"),
                Column("Idea"),
                *speeds.columns[3:],
                *_numeric(["Registers", "Blocks", "Warps"]),
            ],
            [[*row[:2], *speed[3:], row[2], *row[5:]] for row, speed in zip(rows, speeds.rows, strict=False)],
        )
        if others := [other for other in sizes if other != size]:
            rows = [[x.name, *(_brief(x, other) for other in others)] for x in results]
            title = f"{group}, at other sizes: TFLOP/s, and percent of {report.peer}"
            yield _table(title, [str(other) for other in others], rows)


def _numeric(titles: list[str]) -> list[Column]:
    return [Column(title, numeric=True) for title in titles]


def _table(title: str, titles: list[str], rows: list[list[str]]) -> Table:
    return Table(title, [Column("Step", wraps=False), *_numeric(titles)], rows)


def _speeds(group: str, results: list[Result], size: int) -> Table:
    """The peer is the last row."""
    shared = next(x for result in results for x in result.timings if x.shape.n == size)
    peer = replace(shared, us=shared.peer_us, relative_error=shared.peer_relative_error)
    rows = [[_name(x, size), *_speed(x.timing(size), x.problem)] for x in results]
    rows.append([peer.peer, *_speed(peer, None)])
    titles = ["us", "GB/s", "TFLOP/s", f"Of {peer.peer}", "Error"]
    return _table(f"{group}, {peer.shape.size}", titles, rows)


def _name(result: Result, size: int) -> str:
    timing = result.timing(size)
    return f"{result.name} (tuned)" if timing and timing.is_tuned else result.name


def _speed(timing: Timing | None, problem: str | None) -> list[str]:
    if timing is None or (speed := timing.speed) is None:
        return ["", "", "", verdict(problem), ""]
    error = _cell(timing.relative_error, "{:.1e}".format)
    return [*map(figure, (speed.us, speed.gb_per_s, speed.tflops)), f"{speed.ratio:.1%}", error]


def _brief(result: Result, size: int) -> str:
    speed = result.speed(size)
    return f"{figure(speed.tflops)} ({speed.ratio:.0%})" if speed else verdict(result.problem)


def _cell(value: float | None, text: Callable[[float], str]) -> str:
    return "" if value is None else text(value)


def _footprint(result: Result) -> list[str]:
    values = vars(result.footprint).values() if result.footprint else [None] * 5
    return [_cell(value, "{:,}".format) for value in values]


def counter_cells(result: Result) -> list[str]:
    if (x := result.traffic) is None:
        return [verdict(result.problem), *[""] * (len(COUNTERS) - 1)]
    rates = x.global_requests_per_mflop, x.texture_requests_per_mflop, x.shared_requests_per_mflop
    return [
        "passed",
        _cell(x.sectors_per_request, "{:.1f}".format),
        _cell(x.sector_use, "{:.0%}".format),
        f"{x.bytes_per_flop:#.3g}",
        *(_cell(y, figure) for y in (*rates, x.bank_conflicts_per_mflop, x.block_syncs_per_mflop)),
        _cell(x.shared_bytes, lambda size: f"{size / 1024:.1f}"),
    ]
