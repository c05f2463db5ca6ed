"""The course covers every step, and its generated parts are up to date."""

import importlib
from pathlib import Path

import pytest

from gemmsmith.ladder import STEPS


@pytest.fixture
def course(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    return importlib.import_module("course")


def test_each_step_has_one_lesson(course):
    text = "".join(page.read_text(encoding="utf-8") for page in course.PAGES)
    parts = [(kind, name) for _, kind, name, _ in course.PART.findall(text) if kind != "origin"]
    assert parts == [(kind, name) for name in STEPS for kind in ("code", "speed", "solution", "outcome")]


@pytest.mark.parametrize(
    "kinds",
    [
        pytest.param({"code", "speed", "origin", "solution"}, id="source-and-report"),
        pytest.param({"outcome"}, id="simulator", marks=pytest.mark.exhaustive),
    ],
)
def test_the_pages_are_up_to_date(course, kinds):
    for page in course.PAGES:
        text = page.read_text(encoding="utf-8")
        assert course.rewritten(text, kinds) == text, f"Run tools/course.py, and read {page.name} again."


def test_a_stale_figure_is_rewritten(course):
    stale = "Before\n<!-- speed fma.naive -->\n999 TFLOP/s\n<!-- end -->\nAfter"
    fresh = course.rewritten(stale)
    assert "999 TFLOP/s" not in fresh
    assert course.published_report("fma").card in fresh
    assert fresh.startswith("Before\n")
    assert fresh.endswith("\nAfter")
