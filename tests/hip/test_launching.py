"""The back end's side of a launch, against a fake runtime."""

import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from hip.fake_runtime import CARDS, Error, FakeHip, Started

from gemmsmith import lang
from gemmsmith.backends import hip
from gemmsmith.backends.hip import compiler
from gemmsmith.backends.hip.bound_kernel import BoundKernel
from gemmsmith.backends.interface import Launch, Number, Region, TensorMapSpec
from gemmsmith.lang import BOOL, F32, F64, I32, I64

OUT = Region(0, F32, (64,), (1,))
ARGUMENTS = {"flag": True, "out": OUT, "n": -7, "pitch": 2**40, "alpha": Number(1), "wide": 0.1}


def program(name="fill", shared_bytes=1024):
    def kernel(args):
        lang.shared(shared_bytes)
        args.scalar("flag", BOOL)
        out = args.pointer("out", F32)
        args.scalar("n", I32)
        args.scalar("pitch", I64)
        out[lang.thread_index()] = args.scalar("alpha", F32)
        args.scalar("wide", F64)

    return lang.trace(kernel, name, threads=64)


def launch(blocks=3, **changes):
    return Launch(program(**changes), blocks, ARGUMENTS)


def test_the_fake_has_the_names_and_the_parameters_of_the_real_bindings(real_bindings):
    faked = {name: function for name, function in vars(FakeHip).items() if name.startswith("hip")}
    source = "".join(path.read_text() for path in Path(hip.__file__).parent.glob("*.py"))
    assert set(faked) == set(re.findall(r"\bhip\.(hip[A-Z]\w+)", source))
    for name, function in faked.items():
        _, *parameters = inspect.signature(function).parameters
        assert parameters == list(inspect.signature(getattr(real_bindings, name)).parameters)
    assert set(vars(CARDS[0])) <= set(real_bindings.hipDeviceProp_t.PROPERTIES())
    assert all(real_bindings.hipError_t[error.name] == error for error in Error)


def test_the_real_runtime_takes_a_launchs_arguments_and_refuses_a_null_kernel(rocm):
    with pytest.raises(RuntimeError, match="HIP reported hipError"):
        BoundKernel(None, launch()).start([2**47, 0.5], 0)


def test_each_launch_has_its_own_values_and_stream(fake):
    start = hip.gpu(0).bind([launch()])
    start([2**47, 0.5], 0)
    start([4096, -2], 2**46)
    fixed = {"flag": True, "n": -7, "pitch": 2**40, "wide": 0.1}
    head = "gemmsmith_fill", 0, (3, 1, 1), (64, 1, 1), 1024
    assert fake.started == [
        Started(*head, 0, {**fixed, "out": 2**47, "alpha": 0.5}),
        Started(*head, 2**46, {**fixed, "out": 4096, "alpha": -2}),
    ]


def test_kernels_start_in_order_and_an_empty_grid_is_left_out(fake):
    hip.gpu(0).bind([launch(name="first"), launch(0, name="empty"), launch(name="last")])([0, 1], 0)
    assert [x.name for x in fake.started] == ["gemmsmith_first", "gemmsmith_last"]


def test_a_texture_is_passed_as_a_pointer(fake):
    def kernel(args):
        args.pointer("out", F32)[0] = args.texture("source", F32)[0]

    arguments = {"out": OUT, "source": OUT._replace(slot=1)}
    hip.gpu(0).bind([Launch(lang.trace(kernel, "copy", threads=64), 1, arguments)])([256, 2**47], 0)
    assert fake.started[0].arguments == {"out": 256, "source": 2**47}


def test_another_gpu_stays_current_even_if_the_launch_fails(fake):
    start = hip.gpu(1).bind([launch()])
    start([0, 1], 0)
    assert (fake.started[0].device, fake.current) == (1, 0)
    fake.launch_error = Error.hipErrorOutOfMemory
    with pytest.raises(RuntimeError, match="hipErrorOutOfMemory"):
        start([0, 1], 0)
    assert fake.current == 0


def test_threads_that_share_a_launcher_keep_their_arguments_apart(fake):
    start = hip.gpu(1).bind([launch()])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: start([i, i], i), range(400)))
    seen = sorted((x.stream, x.arguments["out"], x.arguments["alpha"]) for x in fake.started)
    assert seen == [(i, i, i) for i in range(400)]


def test_a_program_is_loaded_once_on_each_gpu(fake):
    launches, gpus = [launch()], [hip.gpu(0), hip.gpu(1)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda gpu: gpu.bind(launches), gpus * 8))
    assert sorted(device for device, _ in fake.modules) == [0, 1]


def test_the_disk_cache_serves_only_the_same_rocm(fake, monkeypatch):
    first = compiler.code_object_of(program(), "gfx942")
    monkeypatch.setattr(compiler, "compile_source", lambda *_: b"again")
    assert compiler.code_object_of(program(), "gfx942") == first
    fake.hipRuntimeGetVersion = lambda: (Error.hipSuccess, 70051831)
    assert compiler.code_object_of(program(), "gfx942") == b"again"


def test_the_largest_launch_that_hip_allows(fake):
    hip.gpu(0).bind([launch(2**26 - 1, shared_bytes=65_536)])([0, 1], 0)
    assert (fake.started[0].grid, fake.started[0].shared_bytes) == ((2**26 - 1, 1, 1), 65_536)


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (launch(2**26), "67,108,864 blocks of 64 threads, and HIP allows 4,294,967,295"),
        (launch(shared_bytes=65_537), "65,537 bytes of shared memory, and AMD Instinct MI300X has 65,536"),
        (Launch(program(), 2, ARGUMENTS, cluster=2), "needs a Hopper GPU"),
        (Launch(program(), 2, {**ARGUMENTS, "out": TensorMapSpec(OUT, (8,), 0)}), "needs a Hopper GPU"),
    ],
)
def test_a_launch_that_cannot_run_is_refused_before_anything_is_loaded(fake, refused, message):
    with pytest.raises(ValueError, match=message):
        hip.gpu(0).bind([launch(), refused])
    assert fake.modules == []


def test_two_runtimes_in_one_process_are_refused(fake, monkeypatch):
    maps = [SimpleNamespace(path=x) for x in ("/torch/lib/libamdhip64.so", "/rocm/lib/libamdhip64.so.6")]
    monkeypatch.setattr(psutil.Process, "memory_maps", lambda self: maps)
    with pytest.raises(RuntimeError, match=r"more than one HIP runtime \(/rocm.*/torch.*Set ROCM_PATH"):
        hip.gpu(0).bind([launch()])
