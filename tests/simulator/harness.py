"""Run a kernel in the simulator on NumPy arrays."""

import linecache
import re
from typing import NamedTuple

import numpy as np
import pytest

from gemmsmith import lang
from gemmsmith.backends import cuda
from gemmsmith.backends.device import H200
from gemmsmith.backends.interface import Launch, Number, Region, TensorMapSpec
from gemmsmith.backends.simulator import SimulationError, Simulator


class Mapped(NamedTuple):
    array: np.ndarray
    box: tuple
    swizzle: int = 0
    tf32: bool = False


class Textured(NamedTuple):
    array: np.ndarray


def region_of(slot, array):
    return Region(slot, array.dtype, array.shape, tuple(x // array.itemsize for x in array.strides))


def _launch(kernel, threads, blocks, cluster, given):
    """A launch with an argument for each array or NumPy scalar, and what is in each slot."""
    arguments, values, declarations = {}, [], {}
    for slot, (name, x) in enumerate(given.items()):
        if isinstance(x, Mapped):
            arguments[name] = TensorMapSpec(region_of(slot, x.array), x.box, x.swizzle, x.tf32)
            declarations[name], value = (lang.Arguments.tensor_map, x.array.dtype), x.array
        elif isinstance(x, Textured):
            arguments[name] = region_of(slot, x.array)
            declarations[name], value = (lang.Arguments.texture, x.array.dtype), x.array
        elif isinstance(x, np.ndarray):
            arguments[name] = region_of(slot, x)
            declarations[name], value = (lang.Arguments.pointer, x.dtype), x
        else:
            arguments[name] = Number(slot)
            declarations[name], value = (lang.Arguments.scalar, x.dtype), x.item()
        values.append(value)

    def declared(args):
        kernel(**{name: declare(args, name, dtype) for name, (declare, dtype) in declarations.items()})

    program = lang.trace(declared, getattr(kernel, "__name__", "kernel"), threads=threads)
    return Launch(program, blocks, arguments, cluster), values


def program_of(kernel, *, threads=32, **given):
    return _launch(kernel, threads, 1, 1, given)[0].program


def run(kernel, *, threads=32, blocks=1, cluster=1, device=H200, **given):
    """Simulate `kernel` with these arguments. Returns the record."""
    launch, values = _launch(kernel, threads, blocks, cluster, given)
    simulator = Simulator(device)
    simulator.bind([launch])([x.ctypes.data if isinstance(x, np.ndarray) else x for x in values], 0)
    (record,) = simulator.launches
    return record


def run_on_gpu(kernel, *, threads=32, blocks=1, cluster=1, **given):
    """`run` on copies of contiguous arrays, as aligned as the originals, which are then updated."""
    torch = pytest.importorskip("torch")
    launch, values = _launch(kernel, threads, blocks, cluster, given)
    pairs = []
    for slot, x in enumerate(values):
        if isinstance(x, np.ndarray):
            host = torch.from_numpy(x.reshape(-1).view(np.uint8))
            copy = torch.full((x.nbytes + 1024,), 255, dtype=torch.uint8, device="cuda")
            copy = copy[x.ctypes.data % 512 :][: x.nbytes].copy_(host)
            pairs.append((host, copy))
            values[slot] = copy.data_ptr()
    cuda.gpu(0).bind([launch])(values, 0)
    for host, copy in pairs:
        host.copy_(copy)


def compile_and_run(kernel, *, threads=32, blocks=1, cluster=1, **given):
    """`run`, once NVRTC has accepted the kernel for sm_90 and for the oldest GPU that can run it."""
    compiler = pytest.importorskip("gemmsmith.backends.cuda.compiler")
    program = _launch(kernel, threads, blocks, cluster, given)[0].program
    for architecture in dict.fromkeys((f"sm_{max(program.needs, 75)}", "sm_90")):
        assert "warning" not in compiler.compile_source(lang.to_cuda(program), architecture).log
    run(kernel, threads=threads, blocks=blocks, cluster=cluster, **given)


def run_fallbacks_on_gpu(kernel, **given):
    """`run_on_gpu`, with each `#if` taking the branch that is meant for older GPUs."""
    compiler = pytest.importorskip("gemmsmith.backends.cuda.compiler")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "to_cuda", lambda x: lang.to_cuda(x).replace("__CUDA_ARCH__", "750"))
        run_on_gpu(kernel, **given)


_TWINS = [
    pytest.param(compile_and_run, id="simulator"),
    pytest.param(run_on_gpu, id="gpu", marks=pytest.mark.gpu),
]
twins = pytest.mark.parametrize("run", _TWINS)
triplets = pytest.mark.parametrize(
    "run", [*_TWINS, pytest.param(run_fallbacks_on_gpu, id="gpu_fallbacks", marks=pytest.mark.gpu)]
)


def assert_fault(call, cause, *sources):
    """`call` fails for `cause`, and the lines that the message names hold `sources`, in order."""
    with pytest.raises(SimulationError, match=cause) as caught:
        call()
    places = re.findall(r"(\S+\.py):(\d+)", str(caught.value))
    lines = [linecache.getline(file, int(number)) for file, number in places]
    assert len(lines) >= len(sources), caught.value
    for source, line in zip(sources, lines, strict=False):
        assert source in line, caught.value
    return str(caught.value)
