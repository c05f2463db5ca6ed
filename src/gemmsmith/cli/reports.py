"""How `bench` and `ladder` save a report, read saved ones, and show them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from gemmsmith.bench import page, step_tables, tables
from gemmsmith.bench.report import Report, read_report
from gemmsmith.bench.step_rows import COUNTED_K, SHARED_OUT_K
from gemmsmith.cli.files import first_bytes, require_writable, write_bytes
from gemmsmith.cli.output import json_text, print_json, print_tables

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_PLOT_SIGNATURES = (b"\x89PNG", b"<?xml", b"<svg", b"%PDF")

_SIMULATION_LEGEND = f"""\
Each step was checked at a ragged size with alpha and beta.
It was counted on whole tiles at K = {COUNTED_K}, or {SHARED_OUT_K:,} in the family weights.
Sectors: those that one request touches. Used: the bytes that threads ask for, over those of the sectors.
Bytes/FLOP: from and to global memory, in whole sectors or by TMA. KiB: a block's shared memory.
Per MFLOP, for warps: Global, Texture and Shared requests; Conflicts, which are extra passes over the banks;
and Syncs of the whole block."""


def require_outputs(
    command: str,
    inputs: Sequence[Path | None],
    output: Path | None,
    plot: Path | None,
    docs: Path | None,
    density_plot: Path | None = None,
) -> None:
    for option, path in ("--plot", plot), ("--density-plot", density_plot):
        if path and path.suffix.lower() not in PLOT_SUFFIXES:
            raise ValueError(f"{option} is {path}. End its name with one of {', '.join(PLOT_SUFFIXES)}.")
    if docs:
        page.prose_of(docs, command)
    paths = [path for path in (output, plot, docs, density_plot) if path]
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError("--output, each plot and --docs need a file of their own.")
    sources = [path for path in inputs if path]
    if output:
        require_writable(output, sources, "a report of `bench` or `ladder`", _is_report)
    for path in filter(None, (plot, density_plot)):
        require_writable(path, sources, "a picture", lambda x: first_bytes(x).startswith(_PLOT_SIGNATURES))
    if docs:
        require_writable(docs, sources, "a page", lambda _: True)  # it has the markers, and keeps its prose


def _is_report(path: Path) -> bool:
    try:
        is_object = first_bytes(path).lstrip().startswith(b"{")  # avoids reading a whole checkpoint
        return is_object and {"format", "card"} <= json.loads(path.read_bytes()).keys()
    except (ValueError, RecursionError):
        return False


def save_report(report: Report, output: Path | None) -> None:
    if output and not report.is_empty:
        write_bytes(output, json_text(report.as_dict()).encode())


def read_reports(paths: Sequence[Path]) -> list[Report]:
    """Return the reports oldest first, so that a row's newest figure is the one shown."""
    reports = []
    for path in paths:
        files = sorted(path.glob("*.json")) if path.is_dir() else [path]
        if not files:
            raise ValueError(f"{path} holds no .json files.")
        reports += [read_report(file) for file in files]
    return sorted(reports, key=lambda report: report.date)


def show_reports(
    command: str,
    reports: Sequence[Report],
    as_json: object | None,
    plot: Path | None,
    docs: Path | None,
    density_plot: Path | None = None,
) -> None:
    """Write the plots and the page, and print the tables or `as_json`. Then raise if a row has a problem."""
    if plot:
        from gemmsmith.bench.plot import plot as draw

        write_bytes(plot, draw(reports, plot.suffix.lower()[1:]))
    if density_plot:
        from gemmsmith.bench.density import plot_densities

        write_bytes(density_plot, plot_densities(reports, density_plot.suffix.lower()[1:]))
    if docs:
        write_bytes(docs, page.updated_page(docs, command, reports, plot).encode())
    if as_json is None:
        _print_reports(reports)
    else:
        print_json(as_json)
    for table in tables.problem_tables(reports):
        count = f"{len(table.rows)} rows are wrong or failed. The first is " * (len(table.rows) > 1)
        name, run, problem = table.rows[0]
        raise RuntimeError(f"{count}{name} ({run}): {problem}")


def _print_reports(reports: Sequence[Report]) -> None:
    print_tables(
        [
            *tables.shape_tables(reports, side_by_side=False),
            *tables.kind_tables(reports),
            *tables.case_tables(reports),
            *tables.model_tables(reports),
            *tables.overhead_tables(reports),
            *(table for report in reports for table in step_tables.terminal_tables(report)),
            *tables.summary_tables(reports),
            *tables.triton_problem_tables(reports),
            *tables.problem_tables(reports),
        ]
    )
    if any(report.rows or report.cases or report.models for report in reports):
        print("A ratio is the peer's time over gemmsmith's: above 1 is a win.")
    if any(row.tuned or row.floor_us for report in reports for row in report.rows):
        print("A column called 'over' has gemmsmith's time over that one: 1 leaves nothing to gain.")
    if any(p.operations != row.operations for r in reports for row in r.cases for p in row.peers):
        print("Against a peer that does other work, it is gemmsmith's T op/s over the peer's.")
    timed = [report for report in reports if report.peer or not report.steps]
    if len(timed) < len(reports):
        print(_SIMULATION_LEGEND)
    for line in tables.provenance(timed):
        print(tables.printable(line))
