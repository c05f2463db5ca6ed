"""Reports as tables of plain text, for a terminal or a page to lay out."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gemmsmith.bench.cases import DRAWN
from gemmsmith.bench.cases.rows import CaseRow, Mean, PeerRow, means
from gemmsmith.bench.report import Report
from gemmsmith.bench.rows import MODES, Row, Summary, further_figures, summarise
from gemmsmith.bench.series import Series, case_series, label_of, model_series, series_of, suites_of
from gemmsmith.bench.shapes import Shape

_QUANTILES = {"worst": 0, "10%": 0.1, "25%": 0.25, "median": 0.5, "75%": 0.75, "best": 1}
_SLOW = 0.95


class Link(str):
    """A cell that a page shows as a link."""

    target: str

    def __new__(cls, text: str, target: str) -> Link:
        link = super().__new__(cls, text)
        link.target = target
        return link


@dataclass(frozen=True)
class Column:
    title: str
    numeric: bool = False
    wraps: bool = True  # it may wrap in a narrow terminal, unless it is numeric


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    rows: list[list[str]]


# These columns appear only if some row has the figure. The keys are fields of Speed and of Summary.
_FURTHER = {"triton_ratio": "Triton ratio", "over_tuned": "over tuned", "over_floor": "over floor"}
_FURTHER_COLUMNS = "Triton us", "Triton ratio", "tuned us", "over tuned", "over floor"


def printable(text: str) -> str:
    """Replace control characters, including line breaks, since the text may come from a user's file."""
    return "".join(character if character.isprintable() else " " for character in text)


def figure(value: float) -> str:
    """Format a number with about three significant digits, and no exponent."""
    decimals = 0 if value >= 100 or value == 0 else 1 if value >= 10 else 2 if value >= 1 else 3
    return f"{value:,.{decimals}f}"


def verdict(problem: str | None) -> str:
    return "WRONG" if (problem or "").startswith("wrong") else "FAILED"


def provenance(reports: Sequence[Report]) -> list[str]:
    lines = []
    for report in reports:
        versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
        lines.append(f"Measured on {report.card}, {report.date[:10]}, with {versions}.")
        if report.seed is not None:
            lines[-1] += f" The seed of the fresh shapes is {report.seed}."
    return list(dict.fromkeys(lines))


def summary_tables(reports: Sequence[Report]) -> Iterator[Table]:
    for mode, series in _by_mode(reports):
        columns, rows = [Column("Suite")], [[suite] for suite in suites_of(series)]
        for one in series:
            further = [name for name in _FURTHER if further_figures(list(one.rows.values()), name)]
            columns += [Column(f"{one.label} {title}", numeric=True) for title in ("rows", "mean", "worst")]
            columns.append(Column(f"{one.label} worst row"))
            columns += [Column(f"{one.label} {_FURTHER[name]}", numeric=True) for name in further]
            for cells in rows:
                suite = one.suite(cells[0])
                cells += [*_summary_cells(suite), *(_further_mean(suite, name) for name in further)]
        yield Table(f"Geometric mean of the ratio, {mode}", columns, rows)


def shape_tables(
    reports: Sequence[Report], *, side_by_side: bool, without: Collection[str] = ()
) -> Iterator[Table]:
    """Yield a table for each suite and mode, and unless `side_by_side`, for each GPU and dtype."""
    for mode, series in _by_mode(reports):
        for group in [series] if side_by_side else [[one] for one in series]:
            for suite, shapes in suites_of(group).items():
                if suite not in without:
                    title = f"{suite}, {mode}" if side_by_side else f"{suite}, {group[0].label}, {mode}"
                    yield _shape_table(title, group, shapes, labelled=side_by_side)


def _shape_table(title: str, group: Sequence[Series], shapes: Sequence[Shape], *, labelled: bool) -> Table:
    peer = next(row.peer for one in group for row in one.suite(shapes[0].suite))
    columns = [Column("Name"), Column("MxNxK", wraps=False), Column("Kernel")]
    rows = [
        [x.name, x.size, " / ".join(dict.fromkeys(_kernel(one.rows[x]) for one in group if x in one.rows))]
        for x in shapes
    ]
    for one in group:
        found = [one.rows.get(shape) for shape in shapes]
        further = [_further_cells(row) if row else {} for row in found]
        shown = [name for name in _FURTHER_COLUMNS if any(cells.get(name) for cells in further)]
        names = "us", f"{peer} us", "TFLOP/s", "GB/s", "ratio", *shown
        columns += [Column(f"{one.label} {name}" if labelled else name, numeric=True) for name in names]
        for cells, row, more in zip(rows, found, further, strict=True):
            cells += [*_speed_cells(row), *(more.get(name, "") for name in shown)]
    return Table(title, columns, rows)


def kind_tables(reports: Sequence[Report]) -> Iterator[Table]:
    """Yield a table of all the number types for each GPU and mode."""
    numbers = "us", "peer us", "TFLOP/s", "GB/s", "ratio", "error", "peer error"
    columns = [Column("Suite"), Column("MxNxK", wraps=False), Column("Kernel")]
    columns += [*(Column(title, numeric=True) for title in numbers), Column("Peer")]
    for one in series_of(reports):
        if one.of_kinds:
            rows = [
                [row.kind, shape.size, _kernel(row), *_speed_cells(row), *_error_cells(row), row.peer]
                for shape, row in one.rows.items()
            ]
            yield Table(f"{one.label}, {one.mode}", columns, rows)


def case_tables(reports: Sequence[Report]) -> Iterator[Table]:
    """Yield the tables of times, peak memory and means for each suite, GPU and mode."""
    for title, cases in case_series(reports).items():
        columns = [Column("Case"), Column("Size", wraps=False), Column("Type")]
        columns += [Column(name, numeric=True) for name in ("us", "T op/s", "error")]
        if raced := any(case.peers for case in cases):
            columns += [
                Column("Peer"),
                *(Column(x, numeric=True) for x in ("peer us", "peer error", "ratio")),
            ]
        rows = []
        for case in cases:
            speed = [figure(case.us), figure(case.tera_ops or 0)] if case.us else [verdict(case.problem), ""]
            ours = [case.name, case.size, case.dtype, *speed, _error(case.relative_error)]
            peers = [_peer_cells(case, peer) for peer in case.peers] or [[""] * 4 * raced]
            rows += [ours + peers[0], *([""] * len(ours) + cells for cells in peers[1:])]
        yield Table(title, columns, rows)

        rows = [
            [case.label, name, figure(size / 2**20)]
            for case in cases
            for name, size in [("gemmsmith", case.peak_bytes), *((x.name, x.peak_bytes) for x in case.peers)]
            if size is not None
        ]
        if rows:
            yield Table(
                f"Peak memory, {title}", [Column("Case"), Column("Run by"), Column("MiB", numeric=True)], rows
            )

        columns = [Column("Type"), Column("Peer")]
        columns += [*(Column(name, numeric=True) for name in ("rows", "mean", "worst")), Column("worst row")]
        if rows := [[mean.dtype, mean.peer, *_mean_cells(mean)] for mean in means(cases)]:
            yield Table(f"Geometric mean of the ratio, {title}", columns, rows)

        drawn: dict[str, list[float]] = {}
        for case in cases:
            for peer in case.peers:
                if case.suite in DRAWN and (ratio := case.ratio(peer)):
                    drawn.setdefault(peer.name, []).append(ratio)
        if drawn:
            names = "rows", *_QUANTILES, f"below {_SLOW}"
            columns = [Column("Peer"), *(Column(name, numeric=True) for name in names)]
            yield Table(
                f"Spread of the ratio, {title}", columns, [[x, *_spread(y)] for x, y in drawn.items()]
            )


def _spread(ratios: Sequence[float]) -> list[str]:
    cells = [f"{x:.2f}" for x in np.quantile(ratios, list(_QUANTILES.values()), method="nearest")]
    return [str(len(ratios)), *cells, str(sum(ratio < _SLOW for ratio in ratios))]


def model_tables(reports: Sequence[Report]) -> Iterator[Table]:
    """Yield the tables of times and peak memory for each GPU, with a line for each workload and variant."""
    names = [Column("Section"), Column("Workload"), Column("Variant")]
    for title, models in model_series(reports).items():
        columns = [*names, *(Column(x, numeric=True) for x in ("us", "PyTorch us", "ratio", "difference"))]
        rows = []
        for x in models:
            times = [figure(us) if us else "" for us in (x.us, x.peer_us)]
            ratio = f"{x.ratio:.2f}" if x.ratio else verdict(x.problem)
            rows.append([x.section, x.name, x.variant, *times, ratio, _error(x.relative_error)])
        yield Table(title, columns, rows)

        columns = [*names, *(Column(x, numeric=True) for x in ("MiB", "PyTorch MiB"))]
        rows = [
            [x.section, x.name, x.variant, figure(x.peak_bytes / 2**20), figure(x.peer_peak_bytes / 2**20)]
            for x in models
            if x.peak_bytes is not None and x.peer_peak_bytes is not None
        ]
        if rows:
            yield Table(f"{title}, peak memory", columns, rows)


def overhead_tables(reports: Sequence[Report]) -> Iterator[Table]:
    titles, cells = {}, {}
    for report in reports:
        for overhead in report.overheads:
            titles[overhead.key] = overhead.title
            label = label_of(overhead.dtype, report, reports)
            cells[overhead.key, label] = f"{figure(overhead.value)} {overhead.unit}"
    labels = sorted({label for _, label in cells})
    if labels:
        rows = [[title, *(cells.get((key, label), "") for label in labels)] for key, title in titles.items()]
        yield Table("Overheads", [Column("Cost"), *(Column(label, numeric=True) for label in labels)], rows)


def problem_tables(reports: Sequence[Report]) -> Iterator[Table]:
    rows = [
        [shape.label, f"{one.label}, {one.mode}", row.problem or "no times"]
        for one in series_of(reports)
        for shape, row in one.rows.items()
        if not row.speed
    ]
    rows += _rival_problems(reports, "tuned")
    for title, cases in case_series(reports).items():
        rows += [[f"{case.label} {case.dtype}", title, case.problem] for case in cases if case.problem]
    for title, models in model_series(reports).items():
        rows += [[x.label, title, x.problem] for x in models if x.problem]
    for report in reports:
        rows += [[x.name, f"{x.family}, {x.sums} sums", x.problem] for x in report.steps if x.problem]
    if rows:
        yield Table("Wrong or failed", [Column("Row"), Column("Run"), Column("Problem")], rows)


def triton_problem_tables(reports: Sequence[Report]) -> Iterator[Table]:
    """List Triton's failures separately, since they aren't gemmsmith's and don't fail the command."""
    if rows := _rival_problems(reports, "Triton"):
        yield Table("Rows without Triton", [Column("Row"), Column("Run"), Column("Problem")], rows)


def _rival_problems(reports: Sequence[Report], name: str) -> list[list[str]]:
    return [
        [shape.label, f"{one.label}, {one.mode}, {name}", rival.problem]
        for one in series_of(reports)
        for shape, row in one.rows.items()
        if (rival := row.rivals.get(name)) and rival.problem
    ]


def _by_mode(reports: Sequence[Report]) -> Iterator[tuple[str, list[Series]]]:
    series = series_of(reports)
    for mode in MODES:
        if chosen := [one for one in series if one.mode == mode and not one.of_kinds]:
            yield mode, chosen


def _summary_cells(rows: Sequence[Row]) -> list[str]:
    return _mean_cells(summarise(rows)) if rows else [""] * 4


def _further_mean(rows: Sequence[Row], name: str) -> str:
    if not (mean := getattr(summarise(rows), name)):
        return ""
    count = len(further_figures(rows, name))
    return f"{mean:.3f}" + (f" ({count} of {len(rows)})" if count < len(rows) else "")


def _further_cells(row: Row) -> dict[str, str]:
    if not (speed := row.speed):
        return {}
    cells = {title: f"{value:.3f}" for name, title in _FURTHER.items() if (value := getattr(speed, name))}
    for name, rival in row.rivals.items():
        cells[f"{name} us"] = figure(rival.us) if rival.us and not rival.problem else verdict(rival.problem)
    return cells


def _mean_cells(summary: Summary | Mean) -> list[str]:
    if summary.failed:
        return [str(summary.rows), "", "", f"{summary.failed} wrong or failed"]
    means = [f"{summary.geometric_mean:.3f}", f"{summary.worst_ratio:.3f}"]
    return [str(summary.rows), *means, summary.worst_row or ""]


def _speed_cells(row: Row | None) -> list[str]:
    if row is None:
        return [""] * 5
    if (speed := row.speed) is None:
        return [""] * 4 + [verdict(row.problem)]
    figures = [figure(x) if x else "" for x in (speed.us, speed.peer_us, speed.tflops, speed.gb_per_s)]
    return [*figures, f"{speed.ratio:.3f}" if speed.ratio else ""]


def _error_cells(row: Row) -> list[str]:
    return [_error(row.relative_error), _error(row.peer_relative_error)]


def _error(relative: float | None) -> str:
    return "" if relative is None else f"{relative:.1e}" if relative else "0"


def _peer_cells(case: CaseRow, peer: PeerRow) -> list[str]:
    if peer.us and (ratio := case.ratio(peer)):
        name = peer.name if peer.in_graph else f"{peer.name} (no graph)"
        return [name, figure(peer.us), _error(peer.relative_error), f"{ratio:.3f}"]
    return [f"{peer.name} {peer.refusal or ''}".strip(), "", "", ""]


def _kernel(row: Row) -> str:
    block_m, block_n, split = (row.params.get(name) for name in ("block_m", "block_n", "split"))
    tile = f" {block_m}x{block_n}" if block_m and block_n else ""
    return row.kernel + tile + (f" split {split}" if split not in (None, 1) else "")
