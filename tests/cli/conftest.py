import json
from dataclasses import dataclass

import pytest

from gemmsmith.backends import cuda
from gemmsmith.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The one line that a refusal ends with."""
        assert self.status != 0
        assert self.out == ""
        line = self.err.splitlines()[-1]
        assert line.startswith("Error: ")
        return line


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `gemmsmith ...` in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return Outcome(exit_info.value.code, *capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def _no_gpu_unless_marked(request, monkeypatch):
    def gpus():
        raise cuda.NoGpuError("no driver was found")

    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(cuda, "gpus", gpus)
