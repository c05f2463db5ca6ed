"""Writes reports into a Markdown page, between two marker comments."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from gemmsmith.bench import tables
from gemmsmith.bench.report import Report

BEGIN = "<!-- gemmsmith bench: begin -->"
END = "<!-- gemmsmith bench: end -->"


def prose_of(path: Path) -> tuple[str, str]:
    """The page's text before and after its generated part."""
    try:
        text = path.read_bytes().decode()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text.") from None
    if text.count(BEGIN) != 1 or text.count(END) != 1 or text.index(END) < text.index(BEGIN):
        raise ValueError(f"{path} needs one line {BEGIN} and, below it, one line {END}.")
    return text.partition(BEGIN)[0], text.partition(END)[2]


def updated_page(path: Path, reports: Sequence[Report]) -> str:
    before, after = prose_of(path)
    parts = [_escaped(line) for line in tables.provenance(reports)]
    for table in (
        *tables.problem_tables(reports),
        *tables.summary_tables(reports),
        *tables.overhead_tables(reports),
        *tables.shape_tables(reports, side_by_side=True),
    ):
        parts += [f"### {_escaped(table.title)}", _markdown(table)]
    return before + "\n\n".join([BEGIN, *parts, END]) + after


def _markdown(table: tables.Table) -> str:
    lines = [
        [_escaped(column.title) for column in table.columns],
        ["---:" if column.numeric else "---" for column in table.columns],
        *([_escaped(cell) for cell in row] for row in table.rows),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#$!@]|:(?=\S)|(?<=www)\.", r"\\\g<0>", tables.printable(text))
