"""Python in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import gemmsmith

TIMEOUT_S = 50


def start_python(*parts, **environment):
    """`parts` are pieces of a script. It imports the same gemmsmith as the tests do."""
    paths = [str(Path(gemmsmith.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, "-c", "\n".join(map(textwrap.dedent, parts))],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    try:
        out, err = process.communicate(timeout=TIMEOUT_S)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out.strip()


def run_python(*parts, **environment):
    return output_of(start_python(*parts, **environment))
