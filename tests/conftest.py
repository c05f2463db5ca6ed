"""One suite for the simulator and the GPU. GEMMSMITH_REQUIRE_GPU=1 makes a missing GPU an error."""

import functools
import os
import shutil
import tempfile

import pytest

pytest.register_assert_rewrite("support")

from support.targets import TARGETS, parameters  # noqa: E402

GPU_TIMEOUT_S = 60


def pytest_configure(config):
    # Workers start after this, and inherit the environment.
    if not os.environ.get("GEMMSMITH_CACHE"):
        folder = os.environ["GEMMSMITH_CACHE"] = tempfile.mkdtemp(prefix="gemmsmith-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    if workers := getattr(config.option, "numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", str(min(2, max(1, os.cpu_count() // workers))))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            own = item.get_closest_marker("timeout")
            seconds = own.args[0] if own and own.args else GPU_TIMEOUT_S
            # No signal handler runs while the driver waits for a kernel that hangs.
            item.add_marker(pytest.mark.timeout(seconds, method="thread"), append=False)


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


@pytest.fixture(params=parameters("simulator", "torch_gpu"))
def target(request):
    """Where the arrays are. `support.targets.on` chooses others than these two."""
    with TARGETS[request.param]() as place:
        yield place
