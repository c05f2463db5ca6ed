"""tools/calibrate.py, which times kernels and fits the cost models' rates."""

import copy
import importlib
import json
import random
import shutil
import subprocess
import sys
import tomllib
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from support.targets import on_gpu

from gemmsmith.backends import rates
from gemmsmith.backends.device import H200
from gemmsmith.bench.corners import Corner

pytest.importorskip("torch")
TOOLS = Path(__file__).parents[2] / "tools"
CORNERS = {
    "hopper": [Corner("bf16", 300, 1024, 2048)],
    "coded": [
        ("int4", False, 300, 1024, 2048),
        ("nvfp4", True, 9, 512, 512),
        ("8_bits", False, 40, 512, 512),
    ],
    "general": [
        Corner("fp32", 3, 900, 500),
        Corner("fp32", 9, 5, 7, 4000),
        Corner("complex64", 200, 300, 90),
        Corner("bf16", 1856, 3, 10176, layout="TT"),  # which Hopper's kernel takes too
    ],
    "grouped": [
        ("bf16", False, 8, 900, 1024, 512, 0.5),
        ("mxfp4", True, 40, 64, 512, 1024, 0.1),
        ("4_bits", False, 9, 5, 512, 512, 0.9),
        ("fp8", True, 4, 2000, 512, 512, 0.3),
    ],
}


@pytest.fixture
def calibrate(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(TOOLS)
    module = importlib.import_module("calibrate")
    monkeypatch.setattr(module.fitting, "STEPS", 25)
    monkeypatch.setattr(rates, "FOLDER", Path(shutil.copy(rates.FOLDER / "H200.toml", tmp_path)).parent)
    return module


@pytest.mark.parametrize(
    ("model", "table"),
    [("hopper", "hopper"), ("coded", "coded"), ("general", "thin"), ("grouped", "grouped")],
)
def test_a_card_that_is_slower_to_launch_gets_a_file_that_says_so(calibrate, tmp_path, model, table):
    device, slower = replace(H200, name="NVIDIA H999"), copy.deepcopy(H200.rates)
    before, lines, tool = copy.deepcopy(H200.rates), [], calibrate.MODELS[model]
    for name in tool.TABLES:
        getattr(slower, name).launch += 4
    for corner in map(calibrate.KINDS[model].Product._make, CORNERS[model]):
        tried, _ = tool.worth_timing(corner, device, random.Random(0))
        times = calibrate.fitting.pricing([tool.counted(corner, device, x) for x in tried])(slower).tolist()
        timed = [(x.pinned(), [us, us]) for x, us in zip(tried, times, strict=True)]
        lines.append(
            json.dumps(
                {
                    "model": model,
                    "device": asdict(device),
                    "corner": corner,
                    "peer": timed[0][1],
                    "timed": timed,
                }
            )
        )
    (timings := tmp_path / "timings.jsonl").write_text("\n".join(lines))

    calibrate.fit(timings, "H999")
    found = tomllib.loads((tmp_path / "H999.toml").read_text())
    assert found[table]["launch"] > 1.2 * getattr(before, table).launch
    assert found["memory"] == vars(before.memory)
    assert H200.rates == before


def test_a_card_must_be_named_after_the_gpu(calibrate, tmp_path):
    (timings := tmp_path / "timings.jsonl").write_text(json.dumps({"device": asdict(H200)}))
    with pytest.raises(calibrate.typer.BadParameter, match="'NVIDIA H200'"):
        calibrate.fit(timings, "A100")


@on_gpu
def test_it_measures(target, tmp_path):
    timings = tmp_path / "timings.jsonl"
    command = ["measure", timings, "--model", "general", "--seconds", "15", "--processes", "1"]
    subprocess.run([sys.executable, TOOLS / "calibrate.py", *command], check=True)
    line = json.loads(timings.read_text().splitlines()[0])
    assert all(sum(us) > 0 for _, us in line["timed"])
