"""The manual's examples run as they stand, and its links lead somewhere."""

import doctest
import importlib
import inspect
import pydoc
import re
from pathlib import Path

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.api.keywords import Keywords

ROOT = Path(__file__).parents[2]
PAGES = [
    *(ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING")),
    *sorted(ROOT.glob("docs/**/*.md")),
]
GPU = "# Needs a GPU"  # An example's first line says what it needs. Those that need anything else don't run.


def examples_of(page, *, on_gpu):
    """A page's examples are one program, since each may continue the one before it."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return "\n".join(
        x for x in blocks if not x.startswith("# Needs") or (on_gpu and x.startswith(f"{GPU}\n"))
    )


def libraries_of(program):
    return re.findall(r"^(?:import|from) (torch|jax|transformers|cupy)\b", program, re.MULTILINE)


def programs():
    for page in PAGES:
        if program := examples_of(page, on_gpu=False):
            marks = [pytest.mark.exhaustive] if libraries_of(program) else []
            yield pytest.param(program, id=page.stem, marks=marks)
        if GPU in (program := examples_of(page, on_gpu=True)):
            yield pytest.param(
                program, id=f"{page.stem}-gpu", marks=[pytest.mark.gpu, pytest.mark.exhaustive]
            )


@pytest.mark.parametrize("program", list(programs()))
def test_a_pages_examples_run(program, tmp_path, monkeypatch):
    for name in libraries_of(program):
        pytest.importorskip(name)
    module = f"examples_{abs(hash(program))}"  # Dynamo needs a real module
    (tmp_path / f"{module}.py").write_text(program, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert importlib.import_module(module).__file__ == str(tmp_path / f"{module}.py")


@pytest.mark.parametrize("name", [x for x in gs.__all__ if ">>>" in (getattr(gs, x).__doc__ or "")])
def test_a_docstrings_example_is_right(name):
    example = doctest.DocTestParser().get_doctest(
        getattr(gs, name).__doc__, {"gs": gs, "np": np}, name, None, 0
    )
    assert doctest.DocTestRunner().run(example).failed == 0


@pytest.mark.parametrize("function", [gs.matmul, gs.gemm, gs.linear, gs.plan, gs.explain])
def test_help_shows_and_describes_every_keyword(function):
    shown = pydoc.plain(pydoc.render_doc(function))
    assert "**" not in shown
    for name in ("out", "epilogue", *Keywords.__annotations__):
        assert name in inspect.signature(function).parameters
        assert f" {name}: " in function.__doc__


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"(?:(?:function|class):: gemmsmith|`gs)\.(\w+)", page)) == set(gs.__all__)


def test_the_index_reaches_every_page():
    index = (ROOT / "docs/index.md").read_text(encoding="utf-8")
    pages = [x.relative_to(ROOT / "docs") for x in (*ROOT.glob("docs/*.md"), *ROOT.glob("docs/course/*.md"))]
    assert [x for x in pages if f"({x.as_posix()})" not in index] == [Path("index.md")]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}


def test_every_link_has_a_target():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []
