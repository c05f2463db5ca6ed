"""The suites of number types, on CPU tensors with a model of CUDA's graphs and clock."""

import json
import math
from pathlib import Path

import pytest

import gemmsmith as gs
from gemmsmith.bench import kinds

torch = pytest.importorskip("torch")


@pytest.fixture
def gpu(model_gpu, monkeypatch):
    int_mm = torch._int_mm

    def as_on_cuda(a, b):
        if a.shape[0] <= 16:
            raise RuntimeError("self.size(0) needs to be greater than 16, but got 16")
        return int_mm(a, b)

    monkeypatch.setattr(kinds, "SIZES", [(32, 144, 256), (16, 32, 256)])
    monkeypatch.setattr(gs, "matmul", model_gpu.costing(2000, gs.matmul))
    for name, peer in (("matmul", torch.matmul), ("_scaled_mm", torch._scaled_mm), ("_int_mm", as_on_cuda)):
        monkeypatch.setattr(torch, name, model_gpu.costing(3000, peer))
    return model_gpu


def test_every_type_is_raced_saved_and_shown(gpu, command):
    Path("page.md").write_text("<!-- gemmsmith bench: begin -->\n<!-- gemmsmith bench: end -->\n")
    report = command("bench", "--suite", "types", "--mode", "burst", "--json", "-o", "r.json").json
    rows = {(row["kind"], row["shape"]["m"]): row for row in report["rows"]}
    alone = rows.pop(("int8", 16))
    assert (alone["us"], alone["ratio"], alone["relative_error"]) == (2000, None, 0)
    assert {kind for kind, _ in rows} == set(kinds.KINDS)
    assert {row["ratio"] for row in rows.values()} == {1.5}
    assert all(row["peer_relative_error"] < 0.01 for row in rows.values())
    assert command("bench", "--from", "r.json", "--json").json == [report]
    shown = command("bench", "--from", "r.json", "--docs", "page.md", "--plot", "plot.svg")
    for text in (shown.out, Path("page.md").read_text()):
        assert "with no block scales" in text
        assert "none: self.size(0)" in text
    assert "fp8-blocks" in Path("plot.svg").read_text()


def test_only_the_tf32_peer_may_use_tf32(gpu, command, monkeypatch):
    product, seen, settings = torch.matmul, [], torch.backends.cuda.matmul
    monkeypatch.setattr(torch, "matmul", lambda a, b: seen.append(settings.allow_tf32) or product(a, b))
    for suite, allowed in (("tf32", True), ("split", False)):
        seen.clear()
        assert command("bench", "--suite", suite, "--mode", "burst").status == 0
        assert set(seen) == {allowed}
        assert not settings.allow_tf32


@pytest.mark.parametrize(
    ("suites", "spoil"),
    [
        ("types", torch.zeros_like),
        ("fp8,fp8-blocks,fp16-sums", lambda x: x * math.nan),
        ("fp32,split,tf32", lambda x: x.bfloat16().float()),
        ("fp64", lambda x: x.float().double()),
        ("int8", lambda x: x | 1),
    ],
)
def test_each_type_is_held_to_its_own_bound(gpu, command, monkeypatch, suites, spoil):
    product = gs.matmul
    monkeypatch.setattr(gs, "matmul", lambda a, b, **keywords: spoil(product(a, b, **keywords)))
    outcome = command("bench", "--suite", suites, "--mode", "burst", "--json")
    assert outcome.status == 1
    assert {row["problem"][:12] for row in json.loads(outcome.out)["rows"]} == {"wrong result"}


def test_all_leaves_the_types_out(command):
    assert not {shape["suite"] for shape in command("bench", "--list", "--json").json} & set(kinds.KINDS)
    assert len(command("bench", "--suite", "types", "--list", "--json").json) == 36
    assert "Leave out --dtype" in command("bench", "--suite", "fp8", "--dtype", "fp16").error
