"""The results of one run of `bench` or `ladder`, and their JSON form."""

from __future__ import annotations

import json
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from gemmsmith.bench.cases.rows import CaseRow, means
from gemmsmith.bench.models.rows import ModelRow
from gemmsmith.bench.rows import Overhead, Row, summarise
from gemmsmith.bench.step_rows import Result

FORMAT = 1  # A new field with a default needs no new format: older files get the default.


@dataclass(frozen=True, kw_only=True)
class Report:
    card: str
    date: str
    versions: dict[str, str]
    architecture: str | None = None
    # The vendor's library that the ladder's steps race, or None if they were simulated.
    peer: str | None = None
    seed: int | None = None  # the seed that drew the random suites, such as `fresh`
    peaks: dict[str, float] = field(default_factory=dict)  # the peak rates behind each row's `floor_us`
    rows: list[Row] = field(default_factory=list)
    cases: list[CaseRow] = field(default_factory=list)
    models: list[ModelRow] = field(default_factory=list)
    overheads: list[Overhead] = field(default_factory=list)
    steps: list[Result] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.rows or self.cases or self.models or self.overheads or self.steps)

    def as_dict(self) -> dict[str, Any]:
        groups: dict[tuple[str, str, str], list[Row]] = {}
        for row in self.rows:
            groups.setdefault((row.shape.suite, row.dtype, row.mode), []).append(row)
        return {
            "format": FORMAT,
            **asdict(self),
            "rows": [row.as_dict() for row in self.rows],
            "summary": [
                {"suite": suite, "dtype": dtype, "mode": mode, **asdict(summarise(rows))}
                for (suite, dtype, mode), rows in groups.items()
            ],
            "cases": [row.as_dict() for row in self.cases],
            "case_summary": [asdict(mean) for mean in means(self.cases)],
            "models": [row.as_dict() for row in self.models],
            "steps": [step.as_dict() for step in self.steps],
        }


def read_report(path: Path) -> Report:
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != FORMAT:
            raise ValueError(f"it has format {data['format']!r}, and this version reads format {FORMAT}")
        report: Report = _parsed(Report, data, "the report")
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a report from `gemmsmith bench` or `ladder`: {cause}") from None
    return report


@cache
def _fields_of(kind: Any) -> list[tuple[str, Any, bool]]:
    """Return each field's name and type, and whether a file must have it."""
    hints = get_type_hints(kind)
    return [(x.name, hints[x.name], x.default is x.default_factory is MISSING) for x in fields(kind)]


def _parsed(hint: Any, value: Any, name: str) -> Any:
    """Convert JSON to the type `hint`. Keys that aren't fields hold derived figures, and are ignored."""
    kind = get_origin(hint) or hint
    if kind is UnionType:  # every union in a report is `X | None`
        return None if value is None else _parsed(get_args(hint)[0], value, name)
    if kind is float and type(value) is int:
        return float(value)
    if not isinstance(value, dict if is_dataclass(kind) else kind):
        raise TypeError(f"{name} is {value!r:.60}")
    if kind is list:
        return [_parsed(get_args(hint)[0], item, f"one of {name}") for item in value]
    if is_dataclass(kind):
        present = [(key, inner) for key, inner, is_needed in _fields_of(hint) if is_needed or key in value]
        return hint(**{key: _parsed(inner, value[key], key) for key, inner in present})
    return value
