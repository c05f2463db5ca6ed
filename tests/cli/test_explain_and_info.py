import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.backends import cuda
from gemmsmith.backends.device import H200


@pytest.mark.parametrize(("m", "n", "k"), [(512, 256, 128), (3, 1001, 77)])
def test_explain_agrees_with_the_library_on_real_arrays(command, m, n, k):
    a, w = np.zeros((2, m, k), np.float16), np.zeros((2, n, k), np.float16)
    expected = gs.explain(a, w.mT, device=H200)
    arguments = ["explain", "--shape", f"{m}x{n}x{k}", "--dtype", "fp16", "--transpose-b", "--batch", 2]
    report = command(*arguments, "--json").json
    assert (report["kernel"], report["steps"]) == (expected.kernel, list(expected.steps))
    assert command(*arguments, "--source").out == expected.source + "\n"


def test_explain_needs_no_memory_and_says_which_gpu_it_assumes(command):
    outcome = command("explain", "--shape", "500000x500000x65536")
    assert outcome.status == 0
    assert "plan for an NVIDIA H200" in outcome.err
    assert "__global__" not in outcome.out


def test_the_params_that_explain_prints_can_be_pinned(command):
    chosen = command("explain", "--shape", "16x4096x4096").out
    (line,) = (line for line in chosen.splitlines() if line.startswith("Params"))
    assert line in command("explain", "--shape", "16x4096x4096", "--params", line.split()[1]).out


@pytest.mark.parametrize(
    ("arguments", "kernel"),
    [
        ("--arch sm_75", "portable"),
        ("--arch sm_80 --dtype int8", "mma"),
        ("--arch sm_80 --dtype fp32", "portable"),
        ("--arch sm_80 --dtype fp32 --precision tf32", "mma"),
        ("--arch gfx942 --dtype fp64", "portable"),
    ],
)
def test_explain_plans_for_any_gpu_and_type(command, arguments, kernel):
    outcome = command("explain", "--shape", "2048x2048x64", *arguments.split(), "--json")
    assert (outcome.json["kernel"], outcome.err) == (kernel, "")


def test_explain_keeps_pinned_params(command):
    params = command("explain", "--params", "block_n=128,stages=3", "--json").json["params"]
    assert (params["block_n"], params["stages"]) == (128, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--params colour=3", "with a name from kernel, "),
        ("--params stages=many", "stages must be int"),
        ("--params block_m=128,block_n=256,stages=9", "stages"),
        ("--batch 0", "at least 1"),
        ("--dtype fp4", "Choose from bf16, fp16"),
        ("--arch sm_12", "Choose from sm_90"),
        ("--shape 99999999999x1x99999999999", "larger than any memory"),
    ],
)
def test_explain_refusals(command, arguments, message):
    assert message in command("explain", *arguments.split()).error


def test_info_says_why_there_is_no_gpu(command):
    report = command("info", "--json").json
    assert (report["gpus"], report["why_no_gpu"]) == ([], "no driver was found.")
    assert report["versions"]["numpy"] == np.__version__
    assert report["cache_folder"] in command("info").out


def test_info_describes_the_gpu(command, monkeypatch):
    monkeypatch.setattr(cuda, "gpus", lambda: [H200])
    assert "NVIDIA H200, sm_90, 132 multiprocessors, 60 MiB of L2, 4.80 TB/s" in command("info").out


def test_the_module_runs_as_the_command():
    environment = os.environ | {"PYTHONPATH": str(Path(gs.__file__).parents[1])}
    out = subprocess.check_output(
        [sys.executable, "-m", "gemmsmith", "--version"], env=environment, text=True
    )
    assert out == f"gemmsmith {gs.__version__}\n"
