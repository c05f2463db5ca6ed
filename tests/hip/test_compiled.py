"""What hipRTC really makes of the kernels. It needs ROCm, but no GPU."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from lang.test_debugging import kernel as printing_kernel
from lang.test_number_types import portable

import gemmsmith as gs
from gemmsmith import backends, ladder, lang
from gemmsmith.backends.device import MODELS
from gemmsmith.backends.hip import compiler
from gemmsmith.backends.hip.bound_kernel import BoundKernel
from gemmsmith.backends.hip.code_objects import kernels
from gemmsmith.backends.simulator.backend import Simulator
from gemmsmith.lang import F32
from gemmsmith.lang.printer import entry_name, to_hip

pytestmark = [pytest.mark.exhaustive, pytest.mark.usefixtures("rocm")]
both_architectures = pytest.mark.parametrize("architecture", ["gfx1100", "gfx942"])
every_step = pytest.mark.parametrize("name", [name for name in ladder.STEPS if name.startswith("fma.")])


def metadata(code):
    (kernel,) = kernels(code)
    return kernel


def arithmetic(function, name="arithmetic"):
    def kernel(args):
        x, t = args.pointer("x", F32), lang.thread_index()
        x[t] = function(x[t], x[t + 64], x[t + 128])

    return lang.trace(kernel, name, threads=64)


def instructions(program, architecture):
    """The code object's .text section."""
    code = compiler.compile_source(to_hip(program), architecture)
    start, count = int.from_bytes(code[40:48], "little"), int.from_bytes(code[60:62], "little")
    sections = np.frombuffer(code, "<u8", 8 * count, start).reshape(count, 8)
    ((offset, size),) = sections[sections[:, 1] & 4 != 0, 3:5]  # the one that is executable
    return code[offset : offset + size]


@pytest.fixture
def launches(monkeypatch):
    """Collect the launches that the simulator is given, and run none."""
    launches = []
    monkeypatch.setattr(
        Simulator, "bind", lambda self, given, *more: launches.extend(given) or (lambda *_: None)
    )
    return launches


@both_architectures
@every_step
@pytest.mark.parametrize("reads_c", [False, True])
def test_every_fma_step_compiles_with_no_spill(name, architecture, reads_c):
    device = MODELS[architecture]
    program = ladder.STEPS[name].program(device, reads_c=reads_c, ragged=reads_c)
    registers, spill_bytes, shared_bytes = backends.resources_of(program, architecture)
    assert (spill_bytes, shared_bytes) == (0, program.shared_bytes)
    assert 0 < registers <= 512
    kernel = metadata(backends.machine_code(program, architecture))
    assert (kernel[".name"], kernel[".max_flat_workgroup_size"]) == (entry_name(program), program.threads)
    assert kernel[".wavefront_size"] == device.warp_size


@both_architectures
@every_step
def test_all_that_a_ragged_strided_call_launches_compiles_and_takes_our_arguments(
    name, architecture, launches
):
    a, b, c = np.ones((7, 5), F32).T, np.ones((7, 9), F32), np.ones((9, 5), F32).T
    with gs.simulate(architecture):
        ladder.STEPS[name](a, b, c, beta=2)
        ladder.STEPS[name](a, b, c, alpha=0, beta=2)
    assert {launch.program.name for launch in launches} >= {"pack", name}
    for launch in launches:
        kernel = metadata(backends.machine_code(launch.program, architecture))
        sizes = [x[".size"] for x in kernel[".args"] if not x[".value_kind"].startswith("hidden")]
        assert sizes == [ctypes.sizeof(cell) for cell in BoundKernel(None, launch).cells]
        assert kernel[".private_segment_fixed_size"] == 0


@pytest.mark.parametrize(
    ("architecture", "width"), [("gfx1100", 32), ("gfx1030", 32), ("gfx942", 64), ("gfx90a", 64)]
)
def test_warp_size_is_the_wavefront_of_the_code_object(architecture, width):
    source = to_hip(arithmetic(lambda x, y, z: x)) + f"static_assert(WARP_SIZE == {width});"
    assert metadata(compiler.compile_source(source, architecture))[".wavefront_size"] == width


@both_architectures
def test_only_a_written_fma_is_fused(architecture, monkeypatch):
    apart, fused = arithmetic(lambda x, y, z: x * y + z), arithmetic(lang.fma)
    assert instructions(apart, architecture) != instructions(fused, architecture)
    options = compiler._options(architecture)
    monkeypatch.setattr(compiler, "_options", lambda _: [*options, "-ffp-contract=fast"])
    assert instructions(apart, architecture) == instructions(fused, architecture)


@both_architectures
def test_the_blocks_that_must_fit_cap_the_registers_and_a_spill_is_seen(architecture):
    def kernel(args):
        x, t = args.pointer("x", F32), lang.thread_index()
        values = [x[t + 512 * i] for i in range(120)]
        lang.sync_block()
        for i, value in enumerate(values):
            x[t + 512 * i + 1] = value

    roomy, cramped = (
        backends.resources_of(
            lang.trace(kernel, "held", threads=512, blocks_per_multiprocessor=n), architecture
        )
        for n in (1, 4)
    )
    assert cramped.registers < 120 < roomy.registers
    assert roomy.spill_bytes == 0 < cramped.spill_bytes


def test_compiling_in_written_order_leaves_later_compiles_as_they_were():
    program = ladder.STEPS["fma.padding"].program(MODELS["gfx1100"])
    before = instructions(program, "gfx1100")
    assert before not in compiler._compile(to_hip(program), "gfx1100", compiler._IN_WRITTEN_ORDER)
    assert instructions(program, "gfx1100") == before


@both_architectures
@pytest.mark.parametrize("dtype", [lang.BOOL, lang.U16, lang.I32, lang.U64, F32, lang.F64], ids=str)
def test_the_warps_instructions_compile(architecture, dtype):
    def kernel(args):
        x, t = args.pointer("x", dtype), lang.thread_index()
        x[t] = lang.shuffle(x[t], lang.warp_index())
        lang.sync_warp()

    assert backends.resources_of(lang.trace(kernel, "warp", threads=128), architecture).spill_bytes == 0


def test_threads_compile_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path))
    programs = [arithmetic(lang.fma, f"kernel{i}") for i in range(4)] * 2
    with ThreadPoolExecutor(8) as pool:
        codes = list(pool.map(lambda program: backends.machine_code(program, "gfx942"), programs))
    assert [metadata(code)[".name"] for code in codes] == list(map(entry_name, programs))
    assert len(list(tmp_path.iterdir())) == 4


def test_a_failed_compile_shows_the_compilers_log():
    with pytest.raises(RuntimeError, match=r"(?s)couldn't compile a kernel for gfx942.*no_such_name"):
        compiler.compile_source("__global__ void broken() { no_such_name(); }", "gfx942")


@pytest.mark.parametrize("architecture", ["gfx", "gfx9999"])
def test_an_unknown_architecture_is_refused(architecture):
    with pytest.raises(ValueError, match=f"can't compile for '{architecture}'.*gfx942"):
        backends.machine_code(arithmetic(lang.fma), architecture)


@both_architectures
def test_every_number_type_compiles(architecture):
    program = lang.trace(portable, "portable", threads=64)
    assert backends.resources_of(program, architecture).spill_bytes == 0


@both_architectures
@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "int8", "int64"]
)
def test_the_librarys_kernels_compile_with_no_spill(dtype, architecture, launches):
    x = np.empty((2048, 2048), dtype)
    with gs.simulate(architecture):
        gs.matmul(x, np.empty_like(x).T, params=gs.Params(split=1))
        gs.linear(x[:16], x, x[0], params=gs.Params(split=4))
    assert [launch.program.name.split("_")[0] for launch in launches] == ["portable", "portable", "add"]
    for launch in launches:
        assert backends.resources_of(launch.program, architecture).spill_bytes == 0


def zeros(*shape):
    return np.zeros(shape, np.float32)


SPECIAL = {
    "mirror": lambda: gs.matmul(x := zeros(2048, 2048), x.T),
    "thin": lambda: gs.matmul(zeros(1, 512), zeros(512, 512), params=gs.Params(kernel="thin")),
    "small": lambda: gs.matmul(zeros(999, 3, 3), zeros(999, 3, 3), params=gs.Params(kernel="small")),
    "short_k": lambda: gs.matmul(zeros(512, 3), zeros(3, 99), epilogue=lambda acc: acc.argmax(-1)),
    "reduce": lambda: gs.matmul(zeros(512, 64), zeros(64, 4096), epilogue=lambda acc: acc.argmax(-1)),
    "portable": lambda: gs.linear(gs.gather(zeros(99, 256), np.arange(512)), zeros(256, 256)),
}


@both_architectures
@pytest.mark.parametrize("kernel", SPECIAL)
def test_the_special_kernels_compile(kernel, architecture, launches):
    with gs.simulate(architecture):
        SPECIAL[kernel]()
    assert any(f"{launch.program.name}_".startswith(f"{kernel}_") for launch in launches)
    for launch in launches:
        assert backends.resources_of(launch.program, architecture).spill_bytes == 0


@both_architectures
def test_print_and_assert_compile(architecture):
    code = backends.machine_code(lang.trace(printing_kernel, "printing", threads=64), architecture)
    assert b"assertion failed" in code
