"""What the driver is given at each launch, and that repeated calls on a GPU follow their arrays."""

import contextlib
import ctypes
import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support.numbers import integers, product
from support.targets import on_gpu

import gemmsmith as gs
from gemmsmith.backends.interface import Boxes, Launch, Number, Region
from gemmsmith.lang import F32

driver = pytest.importorskip("cuda.bindings.driver")
HIGH, FUNCTION, CONTEXT = 2**47, 2**46 + 8, 2**45  # none fits 32 bits


@pytest.fixture
def fake(monkeypatch, request):
    """A kernel of a tensor map, a pointer and a number, on a driver whose maps hold only an address."""
    from gemmsmith.backends.cuda import launching

    state = SimpleNamespace(launches=[], error=0, context=CONTEXT)

    def replace(tensor_map, address):
        if not state.error:
            ctypes.c_uint64.from_address(tensor_map.getPtr()).value = address
        return driver.CUresult(state.error), tensor_map

    def launch(config, function, table, extra):
        cells = zip(
            (ctypes.c_uint64, ctypes.c_uint64, ctypes.c_float),
            (ctypes.c_void_p * 3).from_address(table),
            strict=True,
        )
        config = driver.CUlaunchConfig(_ptr=config)
        assert (function, extra, config.gridDimX, state.context) == (FUNCTION, None, 7, CONTEXT)
        state.launches.append(([kind.from_address(x).value for kind, x in cells], int(config.hStream)))
        return state.error

    def get_current(cell):
        ctypes.c_uint64.from_address(cell).value = state.context
        return 0

    @contextlib.contextmanager
    def entering():
        before, state.context = state.context, CONTEXT
        yield
        state.context = before

    state.callbacks = {
        b"cuLaunchKernelEx": ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(launch),
        b"cuCtxGetCurrent": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(get_current),
    }
    addresses = {name: ctypes.cast(x, ctypes.c_void_p).value for name, x in state.callbacks.items()}
    monkeypatch.setattr(driver, "cuGetProcAddress", lambda name, *_: (0, addresses[name], 0))
    monkeypatch.setattr(driver, "cuTensorMapReplaceAddress", replace)
    monkeypatch.setattr(driver, "cuTensorMapEncodeTiled", lambda *x: replace(driver.CUtensorMap(), x[2]))
    monkeypatch.setattr(launching, "_entry_point", launching._entry_point.__wrapped__)
    a, out = (Region(slot, F32, (8, 8), (8, 1)) for slot in range(2))
    arguments = {"a": Boxes(a, (8, 8), 0), "out": out, "alpha": getattr(request, "param", Number(2))}
    parameters = [SimpleNamespace(name=name, kind="", dtype=F32) for name in arguments]
    program = SimpleNamespace(threads=32, shared_bytes=0, parameters=parameters)
    function = driver.CUfunction(FUNCTION)
    kernel = launching.BoundKernel(function, Launch(program, 7, arguments), None, can_start_early=False)
    state.start = launching.launcher([kernel], CONTEXT, entering)
    return state


with_any_alpha = pytest.mark.parametrize("fake", [Number(2), 1.0], ids=["given", "fixed"], indirect=True)


def test_each_launch_has_its_own_addresses_numbers_and_stream(fake):
    values, expected = [], []
    for a, out, alpha, stream in [
        (0, 16, 1, 0),
        (0, 16, 2, 0),
        (32, 16, 2, HIGH),
        (32, 48, 2, 0),
        (0, 16, 1, 2),
    ]:
        values[:] = HIGH + a, HIGH + out, alpha
        fake.start(values, stream)
        expected.append((values[:], stream))
    assert fake.launches == expected


@with_any_alpha
def test_a_repeated_launch_follows_addresses_streams_and_contexts(fake):
    values, expected = [], []
    for a, stream, fake.context in [
        *[(0, 0, CONTEXT)] * 2,
        (0, 0, 0),
        (16, 0, CONTEXT),
        (16, 2, CONTEXT),
        (0, 2, CONTEXT + 8),
        (0, 0, CONTEXT),
    ]:
        values[:] = HIGH + a, HIGH, 1
        fake.start(values, stream)
        expected.append((values[:], stream))
    assert fake.launches == expected


def test_a_zero_keeps_its_sign(fake):
    for zero in (0.0, -0.0):
        fake.start([HIGH, HIGH, zero], 0)
    assert [math.copysign(1, values[2]) for values, _ in fake.launches] == [1, -1]


@with_any_alpha
def test_a_launch_after_an_error(fake):
    fake.start([HIGH, HIGH, 1], 0)
    fake.error = 1
    for address in (HIGH, HIGH + 16):  # the launch fails, then the map
        with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
            fake.start([address, address, 1], 0)
    fake.error = 0
    fake.start([HIGH, HIGH, 1], 0)
    assert fake.launches[-1] == fake.launches[0]


@on_gpu
def test_a_repeated_call_from_a_thread_with_no_context(target):
    values = integers((256, 256))
    a, out = target.input(values), target.output((256, 256))
    multiply = gs.plan(a, a, out=out)
    for _ in range(3):
        multiply(a, a, out=out)
    out.zero_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(multiply, a, a, out=out).result()
    target.check(out, product(values, values))


@on_gpu
@pytest.mark.parametrize("planned", [False, True])
def test_repeated_calls_follow_arrays_streams_and_captures(target, planned):
    torch, values = target.torch, [integers((256, 256), seed=i) for i in range(3)]
    b, *lefts = map(target.input, values)
    multiply = gs.plan(lefts[0], b) if planned else gs.matmul
    outs = [torch.empty_like(b) for _ in lefts]
    for i in (0, 0, 1, 0, 1, 1):
        target.check(multiply(lefts[i], b), product(values[1 + i], values[0]))
        target.check(multiply(lefts[i], b, out=outs[i].zero_()), product(values[1 + i], values[0]))

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # on another stream
        results = multiply(lefts[1], b), multiply(lefts[1], b, out=outs[1])
    multiply(lefts[0], b, out=outs[0])
    lefts[1].copy_(b)
    graph.replay()
    for result in results:
        target.check(result, product(values[0], values[0]))
