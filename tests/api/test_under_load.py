"""The tests that take gigabytes of a GPU, or that need one kernel to run beside another."""

import numpy as np
import pytest
from support.designs import PERSISTENT, SPLIT_K, both_kernels
from support.layouts import DENSE, ODD_PITCH, ROWS
from support.numbers import F16, F32, assert_within_bound, integers, normal, operands, product
from support.targets import cases, on, on_gpu

import gemmsmith as gs

PAUSE_CYCLES = 100_000_000  # about 50 ms, in which the host can queue all that follows
TALL = 524_289  # rows of 4,096 elements, of which the last starts at 2 ** 31


@pytest.fixture
def torch(target):
    yield target.torch
    target.torch.cuda.synchronize()
    target.torch.cuda.empty_cache()


def full(torch, shape, value):
    return torch.full(shape, value, dtype=torch.bfloat16, device="cuda")


def assert_all(x, value):
    """With no temporary array as large as `x`."""
    assert (x.amin().item(), x.amax().item()) == (value, value)


def keep_half_the_gpu_busy(torch):
    """One kernel of about half a second, on a stream of its own: 64 tiles with a very long K."""
    with torch.cuda.stream(torch.cuda.Stream()):
        a = full(torch, (2**27,), 0).as_strided((1024, 2**26), (4160, 1))
        params = gs.Params(kernel="persistent", block_m=128, block_n=128, cluster_m=1, cluster_n=1)
        gs.matmul(a, a.T, params=params)


@on_gpu
@pytest.mark.parametrize("offset", [0, 1], ids=["in_place", "packed"])
def test_32_bit_offsets_in_an_operand(torch, offset):
    a = full(torch, (TALL * 4096 + offset,), 0)[offset:].view(TALL, 4096)
    a[-1] = 1
    b = full(torch, (4096, 8), 1)
    for params in (PERSISTENT, SPLIT_K):
        for result in (gs.matmul(a, b, params=params), gs.matmul(b.T, a.T, params=params).T):
            assert_all(result[:-1], 0)
            assert_all(result[-1], 4096)


@on_gpu
@pytest.mark.parametrize("offset", [0, 1], ids=["by_copy_engine", "by_threads"])
def test_32_bit_offsets_in_the_result_and_the_epilogue(torch, offset):
    c = full(torch, (TALL * 4096 + offset,), 1)[offset:].view(TALL, 4096)
    c[-1] = 2
    gs.gemm(full(torch, (TALL, 8), 1), full(torch, (8, 4096), 1), c, out=c)
    assert_all(c[:-1], 9)
    assert_all(c[-1], 10)


@on_gpu
@pytest.mark.parametrize("stride", [2**30, 2**30 + 1])
def test_32_bit_offsets_from_a_huge_stride(torch, stride):
    a, out = (
        full(torch, (2 * stride + 64,), float("nan")).as_strided((3, 64), (stride, 1)) for _ in range(2)
    )
    a.fill_(1)
    b = full(torch, (64, 64), 1)
    for params in (PERSISTENT, SPLIT_K):
        assert_all(gs.matmul(a, b, params=params), 64)
        out.fill_(float("nan"))
        gs.matmul(full(torch, (3, 64), 1), b, out=out, epilogue=lambda acc: acc + a, params=params)
        assert_all(out, 65)


@on_gpu
@both_kernels
@cases("layout", {"dense": DENSE, "packed": ODD_PITCH})
def test_grid_limits(target, params, layout):
    target.check_product((65537, 8, 8), (65537, 8, 8), (layout, DENSE), layout, params=params)


@on_gpu
def test_repeatability(target, torch):
    values = operands(16, 16, 65536, values=normal)
    a, b = map(target.input, values)
    first = gs.matmul(a, b, out_dtype=F32)
    keep_half_the_gpu_busy(torch)
    results = torch.stack([gs.matmul(a, b, out_dtype=F32) for _ in range(200)])
    assert (results.view(torch.int32) == first.view(torch.int32)).all().item()
    assert_within_bound(target.read(first), *values)


@cases("params", {"as_planned": None, "persistent": PERSISTENT, "split_k": SPLIT_K})
@pytest.mark.parametrize("ragged", [0, 1], ids=["in_place", "packed"])
def test_dependent_launch(target, params, ragged):
    size, links = (512 + ragged, 100) if target.on_gpu else (16 + ragged, 4)
    order, expected = np.random.default_rng(0).permutation(size), integers((size, size))
    permutation = target.input(np.identity(size, expected.dtype)[:, order])
    x = target.input(expected, DENSE)
    gs.matmul(x, permutation, params=params)  # compiles now, so that the chain is queued during the pause
    if target.on_gpu:
        target.torch.cuda._sleep(PAUSE_CYCLES)
    for _ in range(links):  # each result takes the memory that the previous product is reading
        x = gs.matmul(x, permutation, params=params)
    for _ in range(links):
        expected = expected[:, order]
    target.check(x, expected)


@on_gpu
@pytest.mark.parametrize("busy", [False, True], ids=["idle", "half_busy"])
def test_shared_workspace(target, torch, busy):
    values = [(integers((16, 2048), seed=i), integers((2048, 16), seed=i)) for i in range(2)]
    placed = [tuple(map(target.input, pair)) for pair in values]
    results = torch.full((5000, 2, 16, 16), float("nan"), device="cuda")
    params, streams = gs.Params(split=8), [torch.cuda.Stream(), torch.cuda.Stream()]
    gs.matmul(*placed[0], out=results[0, 0], params=params)
    torch.cuda.synchronize()
    if busy:
        keep_half_the_gpu_busy(torch)
    for outs in results:
        for stream, (a, b), out in zip(streams, placed, outs, strict=True):
            with torch.cuda.stream(stream):
                gs.matmul(a, b, out=out, params=params)
    torch.cuda.synchronize()
    target.check(results, np.broadcast_to([product(*pair) for pair in values], (5000, 2, 16, 16)))


@on_gpu
@cases("layout", {"in_place": ROWS, "packed": ODD_PITCH})
def test_wrong_stream_in_pytorch(target, torch, layout):
    a, b = (target.input(np.ones((64, 64), F16), layout) for _ in "ab")
    gs.matmul(a.fill_(0), b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(PAUSE_CYCLES)
        a.fill_(1)
        target.check(gs.matmul(a, b), np.full((64, 64), 64))


@on("cupy_gpu")
def test_wrong_stream_in_cupy(target):
    cupy = target.cupy
    source = f"long long end = clock64() + {PAUSE_CYCLES}; while (clock64() < end) {{}}"
    pause = cupy.RawKernel(f'extern "C" __global__ void idle() {{ {source} }}', "idle")
    a, b = (target.input(np.full((64, 64), value, F16), DENSE) for value in (0, 1))
    gs.matmul(a, b)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        pause((1,), (1,), ())
        a.data.copy_from_device_async(b.data, b.nbytes, stream)
        target.check(gs.matmul(a, b), np.full((64, 64), 64))
