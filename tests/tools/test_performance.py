"""The pages of figures show the reports beside them."""

import importlib
from pathlib import Path


def test_the_tables_are_up_to_date(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    tool = importlib.import_module("performance")
    for page in tool.PAGES:
        assert tool.updated(page) == (tool.FOLDER / f"{page}.md").read_text(encoding="utf-8")
    shown = [name for names in tool.PAGES.values() for name in names]
    assert sorted(shown) == sorted(path.stem for path in tool.FOLDER.glob("*.json"))
