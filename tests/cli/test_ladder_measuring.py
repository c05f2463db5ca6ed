"""`gemmsmith ladder` on a GPU, and on CPU tensors with a model of CUDA's graphs and clock."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest

from gemmsmith import backends
from gemmsmith.backends.device import MODELS
from gemmsmith.bench.page import markers
from gemmsmith.core.call import Call
from gemmsmith.expression import Recording
from gemmsmith.ladder import FAMILIES, STEPS, Step
from gemmsmith.ladder.step import SCALED
from gemmsmith.ladder.weight_formats import SPARSE
from gemmsmith.lowering.batch_axes import problem_of
from gemmsmith.planner import winners
from gemmsmith.runtime.dispatch import with_views

torch = pytest.importorskip("torch")

STEP_US, PEER_US = 1000, 500
SETTINGS = torch.backends.cuda.matmul
real_call = Step.__call__


def _exact(step, a, b, c, *, alpha=1, beta=0, params=None):
    return c.copy_(alpha * a.double() @ b.double() + (beta * c.double() if beta else 0))


@pytest.fixture
def gpu(model_gpu, monkeypatch, tmp_path):
    """Its `product` stands in for the steps, and `us` has the times of those that are unlike the rest."""
    model, matmul = model_gpu, torch.matmul
    model.product, model.us, model.compiled, model.peer_calls = _exact, {}, [], set()

    def call(step, a, b, c, **keywords):
        if not isinstance(a, torch.Tensor):
            return real_call(step, a, b, c, **keywords) if model.product is real_call else c
        if model.capturing:
            model.capturing.calls.append((model.us.get(step.name, STEP_US), a.data_ptr()))
        if step.format:
            return model.product(
                step, a, b.to_dense() if step.format is SPARSE else b.dequantize(), c, **keywords
            )
        assert b.mT.is_contiguous() if step.family.tensor_cores else b.is_contiguous()
        return model.product(step, a, b, c, **keywords)

    def peer(a, b, out):
        is_uniform = bool(a.min() >= 0 and b.max() <= 0.1)
        model.peer_calls.add((a.dtype, SETTINGS.allow_tf32, SETTINGS.allow_fp16_accumulation, is_uniform))
        return matmul(a, b, out=out)

    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Step, "__call__", call)
    monkeypatch.setattr(torch, "matmul", model.costing(PEER_US, peer))
    monkeypatch.setattr(backends, "machine_code", lambda program, _: model.compiled.append(program))
    monkeypatch.setattr(backends, "resources_of", lambda program, _: backends.Resources(64, 0, 0))
    for family in FAMILIES.values():
        monkeypatch.setitem(vars(family), "headline_size", 64)
    monkeypatch.setattr("gemmsmith.bench.ladder.runner.SMALLEST_SIZE", 32)
    monkeypatch.setattr("gemmsmith.bench.ladder.runner.RAGGED_TILES", 0)
    return model


def test_steps_with_formats_are_timed_with_16_rows_and_checked_against_their_own_weights(gpu, command):
    steps = command("ladder", "weights", "--json").json
    assert [(x["correct"], x["ratio"]) for x in steps] == [(True, 0.5)] * 3
    assert [(x["shape"]["m"], x["shape"]["k"]) for x in steps[-1]["timings"]] == [(16, 32), (16, 64)]


def test_a_family_is_timed_saved_drawn_and_written_into_a_page(gpu, command):
    begin, end = markers("ladder")
    Path("page.md").write_text(f"Above\n{begin}\nstale\n{end}\nBelow\n")
    steps = command("ladder", "ampere", "--json", "-o", "r.json").json
    assert [(x["name"], x["correct"], x["ratio"]) for x in steps] == [
        (name, True, 0.5) for name in FAMILIES["ampere"].parents
    ]
    assert [timing["shape"]["m"] for timing in steps[0]["timings"]] == [32, 64]
    assert steps[0]["tflops"] == pytest.approx(2 * 64**3 / STEP_US / 1e6)
    assert steps[0]["timings"][0]["params"] == steps[0]["params"]
    assert command("ladder", "--from", "r.json", "--json").json == steps

    shown = command("ladder", "--from", "r.json", "--plot", "the plot.svg", "--docs", "page.md")
    assert "ampere, fp16, 64x64x64 NT" in shown.out
    assert "Measured on NVIDIA H200" in shown.out
    assert "async_copies" in Path("the plot.svg").read_text()
    page = Path("page.md").read_text()
    assert page.startswith(f"Above\n{begin}")
    assert page.endswith(f"(the%20plot.svg)\n\n{end}\nBelow\n")
    assert "stale" not in page
    assert "| [mma](../src/gemmsmith/ladder/ampere/mma.py) | Tensor cores" in page
    assert "| 50.0% |" in page


def test_the_kernels_that_run_are_those_compiled_ahead(gpu, command, monkeypatch):
    from gemmsmith.backends.simulator import Simulator

    bound, bind = set(), Simulator.bind
    monkeypatch.setattr(
        Simulator, "bind", lambda self, xs, *_: bound.update(x.program for x in xs) or bind(self, xs)
    )
    gpu.product, gpu.us = real_call, {"coalesced": 3000}
    (step,) = command("ladder", "coalesced", "--sizes", "40", "--json").json
    assert step["correct"]
    assert "ratio" not in step  # 40 isn't the headline size
    assert set(gpu.compiled) == bound
    assert len(bound) == 2


def test_a_slow_step_takes_its_turns_after_the_others(gpu, command):
    gpu.us = {"mma": 300_000}
    steps = command("ladder", "ampere", "--sizes", "64", "--json").json
    assert steps[0]["ratio"] == PEER_US / 300_000
    turns = [graph.calls[0][0] == 300_000 for graph in gpu.replays[-5 * 7 :]]
    assert turns == [False] * 4 * 7 + [True] * 7


def test_the_peer_does_the_same_arithmetic_and_its_settings_come_back(gpu, command, request):
    SETTINGS.allow_tf32 = True
    request.addfinalizer(lambda: setattr(SETTINGS, "allow_tf32", False))
    assert command("ladder", "naive").status == 0
    (step,) = command("ladder", "multicast", "--fp16-sums", "--json").json
    assert gpu.peer_calls == {
        (torch.float32, False, False, False),
        (torch.float16, False, False, False),
        (torch.float16, True, True, True),
    }
    assert (SETTINGS.allow_tf32, SETTINGS.allow_fp16_accumulation) == (True, False)
    assert step["ratio"] == step["fp16_sums"]["ratio"] == 0.5


@pytest.mark.parametrize(
    "spoil", [torch.Tensor.zero_, lambda c: c.fill_(math.nan), lambda c: c[-1, -1].add_(1)]
)
@pytest.mark.parametrize("only_in_graph", [False, True])
def test_a_wrong_step_has_no_speed_and_fails_the_command(gpu, command, spoil, only_in_graph):
    def faulty(step, a, b, c, **keywords):
        _exact(step, a, b, c, **keywords)
        if len(c) == 64 and (gpu.capturing or not only_in_graph):
            spoil(c)

    gpu.product = faulty
    outcome = command("ladder", "naive", "-o", "r.json")
    assert outcome.status == 1
    assert "WRONG" in outcome.out
    assert "50.0%" not in outcome.out
    (step,) = json.loads(Path("r.json").read_text())["steps"]
    assert (step["correct"], step["timings"], step.get("ratio")) == (False, [], None)


def test_tf32_does_not_pass_for_fp32(gpu, command):
    def rounding(step, a, b, c, **keywords):
        return _exact(step, a.half() if len(a) == 1024 else a, b, c, **keywords)

    gpu.product, gpu.us = rounding, {"naive": 3000}
    assert "wrong result at 1024x1024x1024" in command("ladder", "naive", "--sizes", "1024").err


def test_a_saved_winner_runs_at_its_size_and_is_marked(gpu, command):
    a, b, c = (torch.empty(64, 64) for _ in range(3))
    problem = problem_of(with_views(Call(a, (b,), Recording(SCALED, (), (1.0,)), outs=(c,))))
    key = winners.key_of(winners.gpu_label(MODELS["sm_90"]), "fma.naive", problem, {})
    tuned = vars(STEPS["fma.naive"].params(block_m=8))
    winners.save(winners.Winner(key, tuned, 1.0, 2.0))
    assert command("ladder", "naive", "-o", "r.json").out.count("naive (tuned)") == 1
    (step,) = command("ladder", "--from", "r.json", "--json").json
    assert [timing["params"]["block_m"] for timing in step["timings"]] == [32, 8]
    assert step["params"] == tuned


def test_a_step_that_raises_fails_alone(gpu, command):
    def faulty(step, *arrays, **keywords):
        if step.name == "mma":
            raise RuntimeError("no such luck")
        return _exact(step, *arrays, **keywords)

    gpu.product = faulty
    outcome = command("ladder", "ampere", "--json")
    assert "mma (ampere, fp32 sums): failed: RuntimeError: no such luck" in outcome.err
    assert [step.get("ratio") for step in json.loads(outcome.out)] == [None] + [0.5] * 5


def test_on_amd_the_peer_is_hipblas(gpu, command, monkeypatch):
    monkeypatch.setattr(backends, "gpus", lambda: [replace(MODELS["gfx942"], l2_bytes=10_000)])
    assert "Of hipBLAS" in command("ladder", "naive").out


def test_without_pytorch_for_the_gpu_the_simulator_checks(gpu, command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    gpu.product = real_call
    outcome = command("ladder", "naive")
    assert "Install a CUDA build" in outcome.err
    assert "simulated on sm_90" in outcome.out


@pytest.mark.parametrize("damage", [{"format": 2}, {"steps": [{}]}, {"steps": 3}, {"card": None}])
def test_a_damaged_report_is_refused(gpu, command, damage):
    command("ladder", "naive", "-o", "r.json")
    Path("r.json").write_text(json.dumps(json.loads(Path("r.json").read_text()) | damage))
    assert "not a report from `gemmsmith bench` or `ladder`" in command("ladder", "--from", "r.json").error


@pytest.mark.gpu
def test_on_the_gpu(command):
    (step,) = command("ladder", "multicast", "--sizes", "512", "--fp16-sums", "--json").json
    for result in (step, step["fp16_sums"]):
        assert result["correct"]
        assert 0 < result["timings"][0]["tflops"] < 1000
        assert result["footprint"]["blocks"] == 1
