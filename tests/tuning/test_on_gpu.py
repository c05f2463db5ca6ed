import numpy as np
import pytest
from support.numbers import F16
from support.targets import on

import gemmsmith as gs
from gemmsmith import tuning
from gemmsmith.backends import cuda
from gemmsmith.ladder import STEPS
from gemmsmith.tuning import entry

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _own_winners(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path))
    yield
    tuning.forget()


def assert_all_timed(result):
    assert {x.status for x in result.trials} == {"timed"}
    assert all(x.registers >= 8 for x in result.trials)
    assert 0.5 < result.us <= result.default_us < 10_000


@on("torch_gpu", "cupy_gpu")
def test_a_cold_tune_leaves_out_alone_and_later_calls_use_it(target):
    a, b = target.input(np.ones((256, 64), F16)), target.input(np.ones((64, 192), F16))
    c = target.updated(np.ones((256, 192), F16))
    result = gs.tune(a, b, out=c, budget=3)
    assert_all_timed(result)
    explained = gs.explain(a, b, out=c)
    assert (explained.params, "tuner" in explained.reason) == (result.params, True)
    for expected in (65, 129):
        target.check(gs.gemm(a, b, c, beta=1, out=c), np.full((256, 192), float(expected)))


def test_a_shape_that_needs_packing():
    assert_all_timed(gs.tune((333, 257, 129), transpose_b=True, budget=2))


def test_a_step():
    result = gs.tune((512, 512, 512), step="fma.shared_tiles", budget=4)
    assert_all_timed(result)
    assert result.default_params == STEPS["fma.shared_tiles"].params()


def test_the_rig_for_amd_works_on_nvidia_too(monkeypatch):
    pytest.importorskip("torch")
    from gemmsmith.tuning.torch_rig import TorchRig

    monkeypatch.setattr(entry, "open_rig", lambda call: TorchRig(cuda.gpu(0), 0))
    assert_all_timed(gs.tune((512, 512, 512), step="fma.shared_tiles", budget=2))
