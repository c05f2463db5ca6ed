"""Finding GPUs, and finding that there are none."""

from dataclasses import replace

import numpy as np
import pytest
from support.processes import run_python

import gemmsmith as gs
from gemmsmith.backends import cuda
from gemmsmith.backends.device import MODELS
from gemmsmith.cli import main


def test_no_gpu_is_an_error_of_its_own():
    script = """
        from gemmsmith.backends import cuda
        for ask in (cuda.gpus, lambda: cuda.gpu(0), cuda.gpus):
            try:
                ask()
            except cuda.NoGpuError:
                print("none")
    """
    assert run_python(script, CUDA_VISIBLE_DEVICES="").split() == ["none"] * 3


def output_of(capsys, *arguments):
    with pytest.raises(SystemExit) as end:
        main(arguments)
    return end.value.code, " ".join("".join(capsys.readouterr()).split())


def test_info_opens_no_context(fake, capsys):
    fake.busy = {0, 1}
    status, text = output_of(capsys, "info")
    assert (status, text.count("NVIDIA H200"), fake.primaries) == (0, 2, {})


def test_run_says_that_its_gpu_is_busy_and_opens_no_other(fake, capsys):
    fake.busy = {0}
    status, text = output_of(capsys, "run", "--shape", "64x64x64")
    assert (status, fake.primaries) == (1, {})
    assert "GPU 0 can't be opened" in text
    assert "CUDA_VISIBLE_DEVICES" in text


def test_a_busy_gpu_keeps_no_other_from_use(fake):
    fake.busy = {1}
    assert len(cuda.gpus()) == 2
    assert cuda.gpu(0).device.clusters == MODELS["sm_90"].clusters


@pytest.mark.parametrize(
    ("bindings", "version", "remedy"),
    [
        ("13.0.1", 12080, r"up to 12.8.*Install gemmsmith\[cu12\], or NVIDIA's driver 580 or later"),
        ("12.9.0", 11080, "up to 11.8.*Install NVIDIA's driver 525 or later"),
    ],
)
def test_a_driver_older_than_the_toolchain_names_the_remedy(fake, monkeypatch, bindings, version, remedy):
    monkeypatch.setattr("cuda.bindings.__version__", bindings)
    fake.version = version
    with pytest.raises(cuda.NoGpuError, match=remedy):
        cuda.gpu(0)
    fake.version = int(bindings[:2]) * 1000  # any driver of the same major version will do
    assert cuda.gpus()


@pytest.mark.parametrize(
    ("version", "architecture", "remedy"),
    [
        ((13, 0), "sm_70", r"gemmsmith\[cu12\]"),
        ((12, 8), "sm_121", r"gemmsmith\[cu13\]"),
        ((13, 0), "sm_140", "upgrade nvidia-cuda-nvrtc"),
    ],
)
def test_a_gpu_that_the_compiler_lacks_names_the_remedy(monkeypatch, version, architecture, remedy):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    from gemmsmith.backends.cuda.compiler import compile_source

    monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (0, *version))
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [75, 90, 120]))
    with pytest.raises(cuda.NoGpuError, match=f"{architecture}.*{remedy}"):
        compile_source("", architecture)


def test_a_gpu_that_reports_no_memory_clock_gets_a_plan(fake, capsys):
    fake.gpus, fake.memory_clock_khz = [replace(MODELS["sm_100"], architecture="sm_110")], 0
    a = np.empty((512, 1001), np.float16)
    assert gs.explain(a, a.T, device=cuda.gpu(0).device).params.kernel == "mma"
    status, text = output_of(capsys, "info")
    assert (status, "sm_110" in text, "TB/s" in text) == (0, True, False)


@pytest.mark.gpu
def test_the_facts_of_a_gpu_agree_with_pytorchs():
    theirs, ours = pytest.importorskip("torch").cuda.get_device_properties(0), cuda.gpu(0).device
    assert (ours.name, ours.multiprocessors) == (theirs.name, theirs.multi_processor_count)
    assert (ours.l2_bytes, ours.shared_bytes) == (theirs.L2_cache_size, 232_448)
    assert 1e12 < ours.memory_bytes_per_s < 1e13
    assert len(ours.clusters) == 8
    for size, count in enumerate(ours.clusters, start=1):
        assert ours.multiprocessors / 2 < size * count <= ours.multiprocessors
