"""`gemmsmith ladder mine.py` runs a student's own copy of a step."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gemmsmith.bench.ladder.published import PUBLISHED

SMALL = "--simulate", "sm_90", "--params", "block_m=8,block_n=16,block_k=16"


@pytest.fixture
def edit(command):
    assert command("ladder", "shared_tiles", "--copy", "mine.py").status == 0

    def edit(old, new):
        text = Path("mine.py").read_text()
        assert old in text
        Path("mine.py").write_text(text.replace(old, new))

    return edit


def test_a_copy_is_checked_counted_and_compared_with_its_parent(command, edit):
    edit("block_m: int = choice(32,", "block_m: int = choice(16,")
    parent, mine = command("ladder", "mine.py", "--simulate", "sm_90", "--json").json
    assert (parent["name"], mine["name"], mine["parent"]) == ("shared_tiles", "mine.py", "shared_tiles")
    assert mine["correct"]
    assert mine["traffic"]["bytes_per_flop"] == 4 * (48 * 256 + 16 * 32) / (2 * 16 * 32 * 256)
    diff = command("ladder", "mine.py", "--diff").out
    assert diff.startswith("--- fma/shared_tiles.py\n+++ mine.py\n")
    assert "\n+    block_m: int = choice(16," in diff
    assert "PARENT" not in diff
    assert diff in command("ladder", "mine.py", *SMALL).out
    assert "gemmsmith_mine_py" in command("ladder", "mine.py", "--source", "--arch", "sm_90").out


def test_a_wrong_result_shows_its_first_wrong_element(command, edit):
    edit("[acc])", "[acc + ((row == 2) & (col == 5)).to(F32)])")
    outcome = command("ladder", "mine.py", *SMALL)
    assert outcome.status == 1
    got, right = re.search(r"C\[2, 5\], which is (\S+) and should be (\S+)", outcome.err).groups()
    assert float(got) - float(right) == pytest.approx(1.5, abs=1e-4)  # alpha


def test_a_kernel_that_is_wrong_only_without_beta_and_past_one_tile_fails(command, edit):
    edit("[acc])", "[acc if g.reads_c else acc + (top > 0).to(F32)])")
    outcome = command("ladder", "mine.py", *SMALL)
    assert outcome.status == 1
    assert "The first is C[8, 0]" in outcome.err


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("sync_block()  # or a fast", "# or a fast", r"mine.py:\d+: .* race on `a_shared`\[\d+\]"),
        ("Var(0.0)", "Vra(0.0)", r"mine.py:\d+: NameError: name 'Vra'"),
        ("Var(0.0)", "Var(0.0", r"mine.py:\d+: SyntaxError"),
        ("Var(0.0)", "Var(0.0 if row else 1.0)", r"mine.py:\d+: this value is known only on the GPU"),
        ("PARENT =", "OTHER =", "must name the step that it changes"),
        ("sor: int = choice(2, 1)", "sor = 2", "Write `blocks_per_multiprocessor: int = 2`"),
        ("def kernel", "def other", "must define `Params`"),
    ],
)
def test_a_mistake_is_named_with_its_line(command, edit, old, new, cause):
    edit(old, new)
    outcome = command("ladder", "mine.py", *SMALL)
    assert outcome.status == 1
    assert re.search(cause, outcome.err)


def test_defaults_that_make_no_kernel_are_refused_and_not_replaced(command, edit):
    edit("block_m: int = choice(32,", "block_m: int = choice(64,")
    assert "at most 1,024 threads, not 2048" in command("ladder", "mine.py", "--simulate", "sm_90").error


def test_a_copy_replaces_no_file(command, edit):
    assert "already exists" in command("ladder", "naive", "--copy", "mine.py").error
    assert "copies one step" in command("ladder", "fma", "--copy", "other.py").error
    assert "End its name with .py" in command("ladder", "naive", "--copy", "other").error
    assert "missing.py" in command("ladder", "missing.py", "--diff").error
    assert [x.name for x in Path().iterdir()] == ["mine.py"]
    assert "shared_tiles" in Path("mine.py").read_text()


def test_a_simulation_shows_the_published_speed_of_the_parent_alone(command, edit):
    out = " ".join(command("ladder", "mine.py", *SMALL).out.split())
    table = out[out.index("published, not measured here") : out.index("simulated on")]
    (parent,) = (
        x for x in json.loads((PUBLISHED / "fma.json").read_text())["steps"] if x["name"] == "shared_tiles"
    )
    assert f"{parent['ratio']:.1%}" in table
    assert "mine.py" not in table


@pytest.mark.gpu
def test_a_copy_is_timed_beside_its_parent(edit):
    pytest.importorskip("torch")
    arguments = [sys.executable, "-m", "gemmsmith", "ladder", "mine.py", "--sizes", "512", "--json"]
    steps = json.loads(subprocess.run(arguments, capture_output=True, check=True).stdout)
    assert [(x["name"], len(x["timings"])) for x in steps] == [("shared_tiles", 1), ("mine.py", 1)]
