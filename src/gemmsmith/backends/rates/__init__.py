"""Each card's rates are a TOML file in this folder, which is named after the card."""

from __future__ import annotations

import tomllib
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias

Rates: TypeAlias = SimpleNamespace  # has an attribute for each table or key of a file

FOLDER = Path(__file__).parent
_COMPLETE = "H200"  # its file has every rate


@cache
def _files() -> dict[str, dict[str, Any]]:
    return {x.stem: tomllib.loads(x.read_text("utf-8")) for x in sorted(FOLDER.glob("*.toml"))}


@cache
def rates_of(card: str, architecture: str) -> Rates:
    """Return the card's own rates, or else those of another card with its architecture."""
    files = _files()
    alike = [name for name, x in files.items() if x["architecture"] == architecture]
    own = files[max(alike, key=lambda name: (name in card, name == _COMPLETE), default="other")]
    tables = {name: x for name, x in files[_COMPLETE].items() if isinstance(x, dict)}
    return Rates(**{name: Rates(**(x | own.get(name, {}))) for name, x in tables.items()})
