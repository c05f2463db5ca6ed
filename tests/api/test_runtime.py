"""Graphs, threads, devices, forks and memory."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.designs import PERSISTENT, SPLIT_K, both_kernels
from support.layouts import DENSE, ODD_PITCH, ROWS, TRANSPOSES
from support.numbers import F32, integers, operands, product
from support.processes import run_python
from support.targets import cases, on, on_gpu

import gemmsmith as gs


@on_gpu
@both_kernels
@cases("layout", {"in_place": ROWS, "packed": ODD_PITCH})
def test_graph_capture(target, params, layout):
    torch, (old, values) = target.torch, operands(23, 136, 328)
    a, b = target.input(old, layout), target.input(values)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # no other test has this epilogue, so its kernel is loaded here
        result = gs.matmul(a, b, epilogue=lambda acc: +acc / 2, params=params)
    other = gs.matmul(target.input(old, layout), b, epilogue=lambda acc: +acc / 4, params=params)
    target.check_product((64, 4100), (4100, 520), (layout, ROWS), params=gs.Params(split=4))
    bystanders = [torch.full((size,), 7.0, device="cuda") for size in (2**8, 2**12, 2**16, 2**20)]
    for seed in (3, 4):
        new = integers(old.shape, seed=seed)
        a.copy_(target.input(new))
        graph.replay()
        target.check(result, product(new, values) / 2)
    target.check(other, product(old, values) / 4)
    assert all((x == 7).all().item() for x in bystanders)


def test_threads_on_a_cold_cache(target, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path))
    values = [(integers((24, 72), seed=i), integers((72, 16), seed=i)) for i in range(8)]
    placed, start = [tuple(map(target.input, pair)) for pair in values], threading.Barrier(8, timeout=30)

    def work(i):  # no other test has this epilogue, so no kernel for it is in memory either
        start.wait()
        calls = range(50 if target.on_gpu else 2)
        return [gs.matmul(*placed[i], epilogue=lambda acc: i - +acc, params=SPLIT_K) for _ in calls]

    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(contextvars.copy_context().run, work, i) for i in range(8)]
    for i, future in enumerate(futures):
        for result in future.result():
            target.check(result, i - product(*values[i]))


@on("torch_gpu", "cupy_gpu")
def test_threads_whose_first_cuda_call_is_ours(target):
    values = operands(31, 48, 56)
    a, b = map(target.input, values)
    for _ in ("unseen", "seen"):
        out = target.output((31, 48))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(gs.matmul, a, b, out=out, params=PERSISTENT).result()
        target.check(out, product(*values))


@on_gpu
def test_devices_when_there_are_two(target):
    cuda = target.torch.cuda
    if cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    values = operands(24, 32, 40)
    a, b = map(target.input, values)
    with pytest.raises(ValueError, match="GPU 0 and GPU 1"):
        gs.matmul(a, b.to("cuda:1"))
    result = gs.matmul(a.to("cuda:1"), b.to("cuda:1"))
    assert (result.device.index, cuda.current_device()) == (1, 0)
    target.check(result, product(*values))


FORKING = """
    import os, signal
    import numpy as np
    import gemmsmith as gs
    from gemmsmith.arrays.device_array import DeviceArray

    def ones():
        return DeviceArray.from_host(np.ones((64, 64), np.float16))

    def report(multiply):
        try:
            print(np.unique(multiply().to_host()), flush=True)
        except RuntimeError as error:
            print(error, flush=True)

    def in_a_child(multiply):
        if os.fork() == 0:
            signal.alarm(30)
            report(multiply)
            os._exit(0)
        assert os.wait()[1] == 0
"""


@pytest.mark.gpu
def test_fork_before_the_first_product():
    assert run_python(FORKING, "in_a_child(lambda: gs.matmul(ones(), ones()))") == "[64.]"


@pytest.mark.gpu
def test_fork_after_a_product():
    script = """
        a, out = ones(), ones()
        report(lambda: gs.matmul(a, a, out=out))
        in_a_child(lambda: gs.matmul(a, a, out=out))
        in_a_child(lambda: gs.matmul(a, a.T, out=out))
        report(lambda: gs.matmul(a, a))
    """
    before, *children, after = run_python(FORKING, script).splitlines()
    assert before == after == "[64.]"
    assert ["forked" in line and "spawn" in line for line in children] == [True, True], children


def extra_bytes(target, a, b, params=None):
    """The most that a product into a given `out` takes from PyTorch's allocator. It gives it all back."""
    cuda, out = target.torch.cuda, target.output((a.shape[0], b.shape[1]), F32)
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()
    gs.matmul(a, b, out=out, params=params)
    assert cuda.memory_allocated() <= before
    return cuda.max_memory_allocated() - before


@on_gpu
@both_kernels
@cases("layouts", TRANSPOSES)
def test_aligned_operands_take_no_extra_memory(target, params, layouts):
    assert extra_bytes(target, *map(target.input, operands(201, 203, 205), layouts), params) == 0


@on_gpu
def test_unaligned_operands_take_one_padded_copy_each(target):
    values = np.ones((511, 511), np.float16)
    a, b = target.input(values, DENSE), target.input(values, DENSE)
    assert extra_bytes(target, a, b, PERSISTENT) <= 2 * values.nbytes * 17 / 16


@on("cupy_gpu")
def test_graph_capture_keeps_its_scratch_from_other_arrays(target):
    import cupy

    old, values = operands(23, 136, 328)
    a, b, out = target.input(old, ODD_PITCH), target.input(values), target.output((23, 136))
    packing = gs.Params(kernel="persistent")
    size = gs.explain(a, b, out=out, params=packing).scratch_bytes
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        gs.matmul(a, b, out=out, params=packing)
        graph = stream.end_capture()
        bystanders = [cupy.full(size, 7, "uint8") for _ in range(4)]
        graph.launch()
        graph.launch()
        stream.synchronize()
    assert size > 0
    assert all((x == 7).all() for x in bystanders)
    target.check(out, product(old, values))
