"""One suite for the simulator and the GPU. GEMMSMITH_REQUIRE_GPU=1 makes a missing GPU an error."""

import faulthandler
import functools
import os
import shutil
import tempfile

import pytest

pytest.register_assert_rewrite("support")

from support.targets import TARGETS, parameters  # noqa: E402

GPU_TIMEOUT_S = 60
_UNCAPTURED_STDERR = pytest.StashKey[int]()


def pytest_configure(config):
    config.stash[_UNCAPTURED_STDERR] = os.dup(2)
    # Workers start after this, and inherit the environment.
    if not os.environ.get("GEMMSMITH_CACHE"):
        folder = os.environ["GEMMSMITH_CACHE"] = tempfile.mkdtemp(prefix="gemmsmith-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ.setdefault("GEMMSMITH_COMPILE_WORKERS", "0")  # a test runs its own kernel, and no stand-in
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes 75% of the GPU
    if workers := getattr(config.option, "numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", str(min(2, max(1, os.cpu_count() // workers))))


@functools.cache
def _why_no_gpu():
    from gemmsmith.backends import cuda

    try:
        architectures = [device.architecture for device in cuda.gpus()]
    except cuda.NoGpuError as reason:
        return str(reason)
    return None if architectures[:1] == ["sm_90"] else f"found {architectures}"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := _why_no_gpu()):
        stop = pytest.fail if os.environ.get("GEMMSMITH_REQUIRE_GPU") == "1" else pytest.skip
        stop(f"needs a Hopper GPU: {reason}")


@pytest.fixture(autouse=True)
def _end_the_process_if_a_kernel_hangs(request):
    """The usual timeout is a signal handler, which can't run while the driver waits."""
    watched = request.node.get_closest_marker("gpu")
    if watched:
        own, stderr = request.node.get_closest_marker("timeout"), request.config.stash[_UNCAPTURED_STDERR]
        faulthandler.dump_traceback_later(own.args[0] if own else GPU_TIMEOUT_S, exit=True, file=stderr)
    yield
    if watched:
        faulthandler.cancel_dump_traceback_later()


@pytest.fixture(params=parameters("simulator", "torch_gpu"))
def target(request):
    """Where the arrays are. `support.targets.on` chooses others than these two."""
    with TARGETS[request.param]() as place:
        yield place


@pytest.fixture
def as_on_hopper(monkeypatch):
    """Converted models choose and fuse as on Hopper, and NumPy computes, which is quicker than simulating."""
    for module in ("choice", "fusion.plans"):
        monkeypatch.setattr(f"gemmsmith.torch.{module}.simulated_architecture", lambda: "sm_90")
