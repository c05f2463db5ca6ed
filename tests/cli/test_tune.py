"""`gemmsmith tune`, through the simulator with a made-up clock."""

import pytest
from support.rigs import Card
from support.targets import cases

from gemmsmith import backends

STEP = "tune", "--step", "fma.naive"


@pytest.fixture
def card(monkeypatch, tmp_path):
    card = Card(monkeypatch, tmp_path / "cache")
    card.microseconds = lambda launch: 3000.0 + launch.program.threads
    return card


def test_the_table_shows_the_best_and_the_default(card, command):
    outcome = command(*STEP, "--shape", "8x8x4", "--top", 1)
    rows = [line for line in outcome.out.splitlines() if "block_m=" in line]
    assert [row.split()[-1] for row in rows] == ["winner", "default"]
    assert "times as fast as the default" in outcome.out
    assert "8x8x4 NN: compiling" in outcome.err
    assert "saved earlier" in command(*STEP, "--shape", "8x8x4").out
    assert "saved earlier" not in command(*STEP, "--shape", "8x8x4", "--again", "--budget", 1).out


def test_json_has_every_trial_of_every_shape(card, command, tmp_path):
    (tmp_path / "shapes.csv").write_text("name,m,n,k,trans_b,batch\nlayer,16,32,64,1,2\n")
    options = (
        "--dtype",
        "fp16",
        "--params",
        "stages=2,swap=false,group=1,cluster_m=1",
        "--budget",
        2,
        "--json",
    )
    reports = command("tune", "--shape", "8x16x64", "--shapes", "shapes.csv", *options).json
    assert [(x["name"], x["m"], x["transpose_b"], x["batch"]) for x in reports] == [
        ("", 8, False, 1),
        ("layer", 16, True, 2),
    ]
    assert [[x["params"]["stages"] for x in report["trials"]] for report in reports] == [[2, 2]] * 2
    assert "2 of 16x32x64 NT" in command("tune", "--list").out


def test_list_and_forget(card, command):
    command(*STEP, "--shape", "8x8x4", "--shape", "8x16x4", "--budget", 1)
    assert len(command("tune", "--list", "--json").json) == 2
    assert command("tune", "--list", "--step", "fma.coalesced", "--json").json == []
    assert "forgotten: 1" in command("tune", "--forget", "--shape", "8x8x4").err
    assert [x["key"]["b"]["shape"] for x in command("tune", "--list", "--json").json] == [[1, 4, 16]]
    assert "forgotten: 1" in command("tune", "--forget").err
    assert command("tune", "--list").out == "No winners are saved.\n"


@pytest.mark.filterwarnings("always")
def test_a_wrong_candidate_fails_the_command(card, command):
    card.alter = lambda launch: None if launch.program.threads == 64 else launch
    outcome = command(*STEP, "--shape", "8x8x4", "--params", "block_m=8,blocks_per_multiprocessor=2")
    assert outcome.status == 1
    assert "WRONG: block_m=8,block_n=8" in outcome.out
    assert "gave a wrong result: 1" in outcome.err


def test_it_needs_a_gpu(command, monkeypatch):
    def gpus():
        raise backends.NoGpuError("No driver.")

    monkeypatch.setattr(backends, "gpus", gpus)
    assert "tuning needs a GPU" in command(*STEP).error


MISTAKES = {
    "nothing": ([], "Say what to tune"),
    "step": (["--step", "fma"], "no step 'fma'"),
    "top": (["--shape", "8x8x8", "--top", 0], "--top is 0"),
    "pins": (["--shape", "8x8x8", "--params", "stages"], "NAME=VALUE"),
    "list_and_forget": (["--list", "--forget"], "goes only with"),
    "layout_of_a_file": (["--shapes", "shapes.csv", "--transpose-a"], "has columns"),
}


@cases("arguments, cause", MISTAKES)
def test_mistakes(card, command, arguments, cause):
    assert cause in command("tune", *arguments).error
