from dataclasses import replace

import numpy as np
import pytest
from support.fake_cuda import fake_cuda

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.backends import cuda
from gemmsmith.backends.device import MODELS
from gemmsmith.planner import schedule
from gemmsmith.planner.families import mma, thin

pytest.importorskip("cuda.bindings.driver")

from gemmsmith.backends.cuda import compiler


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The sources that reach NVRTC, with an empty cache."""
    sources = []

    def compile_source(source, architecture):
        sources.append(source)
        return compiler.Compiled(b"machine code", "")

    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "compile_source", compile_source)
    return sources


def test_calls_on_any_card_of_the_architecture_compile_nothing(command, compiled, monkeypatch):
    monkeypatch.setattr(mma, "_TILES", [mma.Tile(32, 32, 16, 32)])  # tracing them all takes a while
    monkeypatch.setattr(mma, "_NARROW_TILES", [mma.Tile(16, 64, 16, 16)])
    monkeypatch.setattr(mma, "_EIGHT_WARP_TILES", [])
    monkeypatch.setattr(thin, "TILES", [(1, 2), (4, 4)])
    outcome = command("compile", "--arch", "sm_80", "--dtype", "fp16", "--transpose-b", "--json")
    count = outcome.json["kernels"]
    assert count == len(compiled) > 0
    assert f"compiling, {count} of {count}" in outcome.err

    add = schedule.Plan.add

    def add_and_compile(self, launch, *more):
        add(self, launch, *more)
        backends.machine_code(launch.program, "sm_80")

    monkeypatch.setattr(schedule.Plan, "add", add_and_compile)
    for m, n, k, multiprocessors in [
        (1, 4096, 4096, 108),
        (17, 48, 14336, 56),
        (3000, 1008, 80, 124),
        (4096, 128, 16, 108),
    ]:
        x, w, bias = (np.empty(size, np.float16) for size in ((m, k), (n, k), n))
        device = replace(MODELS["sm_80"], multiprocessors=multiprocessors)
        gs.explain(x, w.T, device=device)
        gs.explain(x, w.T, device=device, epilogue=lambda acc, bias=bias: acc + bias)
    assert len(compiled) == count


def test_opening_a_hopper_card_compiles_nothing(compiled):
    from gemmsmith.tuning.precompilation import fill_cache

    assert fill_cache([], "sm_90", lambda _: None) == 1
    with fake_cuda() as fake:
        assert cuda.gpu(0).device.clusters == MODELS["sm_90"].clusters
    ((probe, _),) = fake.functions.values()
    compiler.cubin_of(probe, "sm_90")
    assert len(compiled) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--arch sm_12", "Choose from sm_90"),
        ("--arch sm_80 --precision split", "is for fp32"),
        ("--arch sm_80 --out-dtype e4m3", "Choose from bf16"),
        ("--arch sm_80 --suite types", "suites of shapes"),
        ("--arch sm_80 --suite decode --transpose-a", "go with --shape"),
        ("--arch sm_80 --shape 4x4", "Write MxNxK"),
    ],
)
def test_refusals_write_nothing(command, compiled, tmp_path, arguments, message):
    assert message in command("compile", *arguments.split()).error
    assert list(tmp_path.iterdir()) == []


def test_a_cache_that_cannot_be_written_is_an_error(command, compiled, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert "cache: File exists" in command("compile", "--arch", "sm_80").error
