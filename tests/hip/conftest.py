"""GEMMSMITH_REQUIRE_HIP=1 makes missing bindings or a missing ROCm an error."""

import os

import pytest
from hip import fake_runtime

from gemmsmith.backends import NoGpuError, hip
from gemmsmith.backends.hip import compiler, runtime


def _stop(reason):
    (pytest.fail if os.environ.get("GEMMSMITH_REQUIRE_HIP") == "1" else pytest.skip)(str(reason))


@pytest.fixture
def real_bindings():
    """They can be imported without ROCm."""
    try:
        from rocm.bindings import hip
    except ImportError as reason:
        _stop(reason)
    return hip


@pytest.fixture
def rocm():
    try:
        return runtime.bindings()
    except NoGpuError as reason:
        _stop(reason)


@pytest.fixture
def fake(monkeypatch, tmp_path):
    """GPU 0 is a gfx942, and GPU 1 a gfx1100."""
    library = fake_runtime.FakeHip()
    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(runtime, "bindings", lambda: runtime.Bindings(library, None))
    monkeypatch.setattr(compiler, "compile_source", fake_runtime.compile_source)
    hip.gpu.cache_clear()
    yield library
    hip.gpu.cache_clear()
