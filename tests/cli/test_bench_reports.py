"""`gemmsmith bench` with no GPU: its refusals, and what it makes of saved reports."""

import json
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from gemmsmith.bench.ladder.published import PUBLISHED
from gemmsmith.bench.page import markers
from gemmsmith.bench.report import Report
from gemmsmith.bench.rows import Overhead, Row
from gemmsmith.bench.shapes import Shape

DOCS, DATA = Path(__file__).parents[2] / "docs", Path(__file__).parent / "data"
BEGIN, END = markers("bench")
PAGE = f"# Speed\n\nBefore.\n\n{BEGIN}\nstale\n{END}\n\nAfter.\n"


def save(path, ratios, dtype="bf16", card="NVIDIA H200", date="2026-01-02T00:00:00+00:00"):
    rows = [
        Row(
            shape=Shape(suite="mine", name=name, m=1000, n=1000, k=1000),
            dtype=dtype,
            mode="burst",
            kernel="persistent",
            params={"block_m": 128, "block_n": 256},
            input_sets=2,
            **({"us": 10.0, "peer_us": 10.0 * ratio} if ratio else {"problem": "wrong result: zeros"}),
        )
        for name, ratio in ratios.items()
    ]
    overheads = [Overhead(key="import", title="import gemmsmith", dtype=dtype, value=0.125, unit="s")]
    report = Report(card=card, date=date, versions={"NVRTC": "13.0"}, rows=rows, overheads=overheads)
    Path(path).write_text(json.dumps(report.as_dict()))


def test_tables_give_each_figure_and_the_suites_mean(command):
    save("r.json", {"slow": 0.5, "fast": 8})
    outcome = command("bench", "--from", "r.json")
    lines = [" ".join(line.split()) for line in outcome.out.splitlines()]
    assert outcome.status == 0
    assert "slow 1000x1000x1000 NN persistent 128x256 10.0 5.00 200 600 0.500" in lines
    assert "mine 2 2.000 0.500 slow 1000x1000x1000 NN" in lines
    assert "import gemmsmith 0.125 s" in lines
    assert "Measured on NVIDIA H200, 2026-01-02, with NVRTC 13.0." in lines


def test_the_page_keeps_its_prose_and_shows_the_newest_figures_side_by_side(command):
    Path("saved").mkdir()
    save("saved/a-new.json", {"row": 1.25})
    save("saved/b-old.json", {"row": 0.5}, date="2025-01-01T00:00:00+00:00")
    save("saved/fp16.json", {"row": 1.5}, dtype="fp16")
    Path("page.md").write_text(PAGE)
    assert command("bench", "--from", "saved", "--docs", "page.md").status == 0
    text = Path("page.md").read_text()
    assert re.sub(f"(?s){BEGIN}.*{END}", f"{BEGIN}\nstale\n{END}", text) == PAGE
    assert "| 10.0 | 12.5 | 200 | 600 | 1.250 | 10.0 | 15.0 | 200 | 600 | 1.500 |" in text
    assert "stale" not in text
    command("bench", "--from", "saved", "--docs", "page.md")
    assert Path("page.md").read_text() == text


def test_the_manuals_reports_and_those_of_earlier_releases_open_whole(command):
    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        if isinstance(old, list):
            return len(new) == len(old) and all(map(holds, new, old))
        return new == old or new == pytest.approx(old)

    published, kept = [*DOCS.glob("*/*.json"), *PUBLISHED.glob("*.json")], [*DATA.glob("*.json")]
    assert len(kept) == 4
    for path in [*published, *kept]:
        assert holds(command("bench", "--from", path, "--json").json, [json.loads(path.read_text())]), path


def test_either_command_shows_a_ladders_report(command):
    for name in ("ladder-0.3.0.json", "ladder-simulated-0.3.0.json"):
        shown = command("ladder", "--from", DATA / name)
        assert (shown.status, "naive" in shown.out) == (0, True)
        assert command("bench", "--from", DATA / name).out == shown.out


def test_two_cards_are_never_mixed(command):
    save("a.json", {"row": 1.25})
    save("b.json", {"row": 0.5}, card="NVIDIA H100")
    out = command("bench", "--from", "a.json", "--from", "b.json").out
    assert "mine, NVIDIA H100 bf16, burst" in out
    assert "mine, NVIDIA H200 bf16, burst" in out


def test_names_stay_text_and_a_wrong_row_stays_wrong(command):
    name = r"[red]$\bad$ <b>|*x* [a](b) :smile:"
    save("r.json", {name: 1.5, f"\x1b[2J\n{END}": 1.5, "broken": None})
    Path("page.md").write_text(PAGE)
    outcome = command("bench", "--from", "r.json", "--docs", "page.md", "--plot", "plot.svg")
    assert outcome.status == 1
    assert name in outcome.out
    assert "\x1b" not in outcome.out
    assert name.replace("<", "&lt;").replace(">", "&gt;") in Path("plot.svg").read_text()
    assert "wrong or failed" in Path("plot.svg").read_text()
    page = Path("page.md").read_text()
    assert page.count(END) == 1
    assert f"<td>{name.replace('<', '&lt;').replace('>', '&gt;')}</td>" in MarkdownIt("js-default").render(
        page
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{", "", "not a report"),
        ('"format": 1', '"format": 2', "format 2"),
        ('"card"', '"cart"', "it has no 'card'"),
        ('"us": 10.0', '"us": "10"', "us is '10'"),
        ('"us": 10.0', '"us": 0', "not a positive number"),
    ],
)
def test_a_damaged_report_is_refused(command, old, new, message):
    save("r.json", {"row": 1})
    Path("r.json").write_text(Path("r.json").read_text().replace(old, new))
    assert message in command("bench", "--from", "r.json").error


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ("", 76),
        ("--suite square,decode", 29),
        ("--suite square --suite narrow", 20),
        ("--suite overheads", 0),
        ("--suite all,fresh --seed 0", 176),
    ],
)
def test_choosing_suites(command, arguments, count):
    assert len(command("bench", "--list", "--json", *arguments.split()).json) == count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Measuring needs a GPU: no driver"),
        ("--suite squares", "no suite 'squares'. Choose from square, models"),
        ("--dtype fp32", "Choose from bf16, fp16"),
        ("--mode fast", "Choose from burst"),
        ("--shapes absent.csv", "absent.csv: No such file"),
        ("-o absent/r.json", "Can't write absent/r.json"),
        ("--plot plot.bmp", ".png"),
        ("--docs prose.md", BEGIN),
        ("--from r.json --suite square", "--from"),
        ("--from r.json --triton", "--from"),
        ("--seed 0", "to --suite"),
        ("--budget 8", "goes with --tuned"),
        ("--tuned --budget 1", "at least 2"),
        ("--suite fp8 --triton", "suites of shapes"),
        ("--from .", "no .json files"),
    ],
)
def test_refusals(command, arguments, message):
    Path("prose.md").write_text("# No markers\n")
    assert message in command("bench", *arguments.split()).error
    assert [path.name for path in Path().iterdir()] == ["prose.md"]
