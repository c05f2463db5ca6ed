"""Finding GPUs, and finding that there are none."""

import pytest
from support.processes import run_python

from gemmsmith.backends import cuda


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


@pytest.mark.gpu
def test_the_facts_of_a_gpu_agree_with_pytorchs():
    theirs, ours = pytest.importorskip("torch").cuda.get_device_properties(0), cuda.gpus()[0]
    assert (ours.name, ours.multiprocessors) == (theirs.name, theirs.multi_processor_count)
    assert (ours.l2_bytes, ours.shared_bytes) == (theirs.L2_cache_size, 232_448)
    assert 1e12 < ours.memory_bytes_per_s < 1e13
    assert len(ours.clusters) == 8
    for size, count in enumerate(ours.clusters, start=1):
        assert ours.multiprocessors / 2 < size * count <= ours.multiprocessors
