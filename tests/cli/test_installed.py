import json
import os
import shutil
import subprocess
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_a_wheel_runs_outside_the_checkout_with_only_its_own_dependencies(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *arguments):
        command = [tmp_path / "venv" / "bin" / program, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    tree = tmp_path / "tree"
    shutil.copytree(ROOT / "src", tree / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tree)
    venv.create(tmp_path / "venv", with_pip=True)
    run("pip", "wheel", "--no-deps", "--wheel-dir", "wheels", tree)
    shutil.rmtree(tree)
    run("pip", "install", "--no-compile", *(tmp_path / "wheels").glob("gemmsmith-*.whl"))

    report = json.loads(run("gemmsmith", "run", "--json"))
    assert (report["ran_on"], report["passed"]) == ("simulator", True)
    assert len(json.loads(run("gemmsmith", "bench", "--list", "--json"))) == 76
    assert "__global__" in run("gemmsmith", "explain", "--source")
    assert "cu13" in json.loads(run("gemmsmith", "info", "--json"))["why_no_gpu"]
