"""`gemmsmith bench --suite whole-models`, with tiny models on the CPU."""

import json
import pickle
from concurrent.futures import BrokenExecutor, Executor, Future
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

from gemmsmith.backends import workers  # noqa: E402
from gemmsmith.backends.device import H200  # noqa: E402
from gemmsmith.bench import recovery  # noqa: E402
from gemmsmith.bench.models import runner, workloads  # noqa: E402
from gemmsmith.cli import measurement  # noqa: E402
from gemmsmith.timing import timer, torch_clocks  # noqa: E402

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
TINY = workloads.Setup(
    device="cpu",
    compilers=("aot_eager", "aot_eager"),
    llama=workloads.FULL_SIZE.llama | SIZES | HEADS,
    small_llama=workloads.FULL_SIZE.small_llama | SIZES | HEADS,
    experts=workloads.FULL_SIZE.experts | SIZES | HEADS | EXPERTS,
    encoder=workloads.FULL_SIZE.encoder | SIZES | {"num_attention_heads": 2},
    layer_width=32,
    context=4,
    long_prompt=8,
    prompts=3,
    decoding_batch=2,
    training_batch=2,
    encoder_batch=2,
    most_repeats=2,
)
ROWS = {"host": 10, "prompts": 2, "inference": 15, "experts": 10, "compiled": 4, "training": 3, "encoder": 4}
HOST = "bench", "--suite", "whole-models/host", "-o", "r.json"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class InThisProcess(Executor):
    def __init__(self, count):
        pass

    def submit(self, *task):
        function, *arguments = pickle.loads(pickle.dumps(task))
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


@pytest.fixture
def tiny(monkeypatch, tmp_path):
    monkeypatch.setattr(measurement, "_gpu_with_peer", lambda: H200)
    monkeypatch.setattr(timer, "LONGEST_WARM_UP_S", 0)
    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path))  # so that it is restored after `prompts`
    monkeypatch.setattr(workloads, "FULL_SIZE", TINY)
    monkeypatch.setattr(recovery, "workers", InThisProcess)
    monkeypatch.setattr(runner, "_workloads", {})
    monkeypatch.setattr(runner, "peak_bytes", lambda call: sum(x.nbytes for x in call()))
    monkeypatch.setattr(workloads, "GRAPH", torch_clocks.WALL)


def problems():
    rows = json.loads(Path("r.json").read_text())["models"]
    assert len(rows) == ROWS["host"]
    assert all((row["us"] is None) == (row["ratio"] is None) == bool(row["problem"]) for row in rows)
    return {row["name"]: row["problem"] for row in rows if row["problem"]}


@pytest.mark.parametrize(
    "section",
    [pytest.param(x, marks=[pytest.mark.exhaustive] * (x in ("compiled", "training"))) for x in ROWS],
)
def test_a_section_is_checked_timed_saved_and_shown(tiny, command, section):
    if section != "host":
        pytest.importorskip("transformers")
    report = command("bench", "--suite", f"whole-models/{section}", "--json", "-o", "r.json").json
    assert (len(report["models"]), "PyTorch" in report["versions"]) == (ROWS[section], True)
    for row in report["models"]:
        assert row["ratio"] == row["peer_us"] / row["us"] > 0
        assert (row["relative_error"] > 0.02) == (row["variant"] == "4-bit")
        assert bool(row["peak_bytes"]) == (section == "training")
    assert command("bench", "--from", "r.json", "--json").json == [report]

    Path("page.md").write_text("<!-- gemmsmith bench: begin -->\n<!-- gemmsmith bench: end -->\n")
    shown = command("bench", "--from", "r.json", "--from", "r.json", "--docs", "page.md").out
    assert report["models"][0]["name"] in shown
    assert Path("page.md").read_text().count(f"\n| {section} |") == ROWS[section] * (
        1 + (section == "training")
    )


@pytest.mark.parametrize(
    ("right_calls", "spoil", "problem"),
    [
        (0, lambda y: y * 0, "wrong result: it differs"),
        (0, lambda y: y * torch.nan, "wrong result: it differs"),
        (3, lambda y: y * 0, "wrong result while it was timed"),
        (0, lambda y: 1 / 0, "failed: ZeroDivisionError"),
        (3, lambda y: 1 / 0, "failed: ZeroDivisionError"),
    ],
)
def test_a_row_fails_alone(tiny, command, monkeypatch, right_calls, spoil, problem):
    calls = []

    def matmul(a, b):
        calls.append(a)
        return spoil(a @ b) if len(calls) > right_calls else a @ b

    monkeypatch.setattr(gs, "matmul", matmul)
    assert command(*HOST).status == 1
    assert [(name, text.startswith(problem)) for name, text in problems().items()] == [("gs.matmul", True)]


def test_after_a_process_dies_the_rows_go_on_in_a_new_one(tiny, command, monkeypatch):
    started = []

    class Dying(InThisProcess):
        def __init__(self, count):
            started.append(self)
            self.tasks = 0

        def submit(self, *task):
            self.tasks += 1
            if self is started[0] and self.tasks > 2:
                raise BrokenExecutor("it was killed")
            return super().submit(*task)

    monkeypatch.setattr(recovery, "workers", Dying)
    assert command(*HOST).status == 1
    assert (problems(), len(started)) == (
        {"a layer under autocast": "failed: BrokenExecutor: it was killed"},
        2,
    )


def test_a_warm_up_waits_for_a_compile_in_the_background(monkeypatch):
    monkeypatch.setattr(timer, "LONGEST_WARM_UP_S", 60)
    compiles = []
    timer.warm_up([lambda: compiles.append(workers.submit(partial(abs, -2)))])
    assert [x.result(timeout=0) for x in compiles] == [2]


def test_sections_are_listed_with_no_gpu(command):
    assert [x["name"] for x in command("bench", "--suite", "whole-models", "--list", "--json").json] == [
        *ROWS
    ]
    assert "BERT" in command("bench", "--suite", "whole-models/encoder", "--list").out
    assert "whole-models/host" in command("bench", "--suite", "whole-models/guest").error


@pytest.mark.exhaustive
def test_in_processes_of_its_own():
    rows = list(runner.measure_models(["host"], TINY, lambda text: None))
    assert [row.problem for row in rows] == [None] * ROWS["host"]


@pytest.mark.gpu
@pytest.mark.timeout(180)
def test_on_the_gpu():
    pytest.importorskip("transformers")
    rows = list(runner.measure_models(["inference"], replace(TINY, device="cuda"), lambda text: None))
    assert [row.problem for row in rows] == [None] * ROWS["inference"]
