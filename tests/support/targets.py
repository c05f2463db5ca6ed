"""The places where a test's arrays can be, behind one interface."""

import contextlib

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.planner import families
from support.layouts import ROWS
from support.numbers import BF16, assert_equal, integers, product

MARGIN = 256  # elements before and after each array
GUARD = -12288.0  # exact in every float type, and no test's answer


def _guard(dtype):
    return 80 if dtype.itemsize == 1 else GUARD


def _reach(shape, strides):
    """The lowest and the highest offset of an element."""
    ends = [max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(x for x in ends if x < 0), sum(x for x in ends if x > 0)


def _view(buffer, shape, strides, start):
    size = buffer.itemsize
    return np.ndarray(shape, buffer.dtype, buffer, start * size, [stride * size for stride in strides])


class Target(contextlib.ExitStack):
    """NumPy's arrays. Other libraries replace `upload`, `view`, `read` and `kind`."""

    kind = np.ndarray
    on_gpu = False
    has_negative_strides = True
    simulator = None

    def __init__(self):
        super().__init__()
        self.guarded = []

    def upload(self, buffer):
        """From a flat NumPy array."""
        return buffer

    def view(self, buffer, shape, strides, start):
        """Any strided view of what `upload` gave, counted in elements."""
        return _view(buffer, shape, strides, start)

    def read(self, x):
        return np.array(x)

    def simulate(self, multiprocessors=8):
        """Send CPU arrays through the kernels from now on."""
        if not self.on_gpu:
            self.simulator = self.enter_context(gs.simulate("sm_90", multiprocessors=multiprocessors))
        return self

    def without_specialists(self):
        """Plan a tiny product on the kernel that a large one gets. A test can still pin any kernel."""
        patch = self.enter_context(pytest.MonkeyPatch.context())
        for family in families._SPECIALISTS:
            patch.setattr(family, "may_win", lambda problem, device: False)
        return self

    def input(self, values, layout=ROWS):
        """`values`, among NaNs if their type has any."""
        return self._place(values, layout, 99 if values.dtype.kind in "biu" else np.nan)[0]

    def output(self, shape, dtype=BF16, layout=ROWS):
        return self.updated(np.full(shape, np.nan, dtype), layout)

    def updated(self, values, layout=ROWS):
        """`values`, among guards that `check` looks at."""
        x, buffer, geometry = self._place(values, layout, _guard(values.dtype))
        self.guarded.append((buffer, geometry))
        return x

    def _place(self, values, layout, filler):
        strides = layout.strides(values.shape)
        if min(strides, default=0) < 0 and not self.has_negative_strides:
            pytest.skip("this library has no negative strides")
        low, high = _reach(values.shape, strides)
        start = MARGIN - low + low % 16 + layout.offset
        host = np.full(start + high + 1 + MARGIN, filler, values.dtype)
        geometry = values.shape, strides, start
        _view(host, *geometry)[...] = values
        buffer = self.upload(host)
        return self.view(buffer, *geometry), buffer, geometry

    def result(self, x):
        """The values of what a call returned, if it is our kind of array and wrote over no guard."""
        assert isinstance(x, self.kind | np.generic)
        values = self.read(x)
        if self.simulator is not None and values.size:
            assert self.simulator.launches, "no kernel ran"
        for buffer, geometry in self.guarded:
            host = self.read(buffer)
            guard = np.array(_guard(host.dtype), host.dtype)
            _view(host, *geometry)[...] = guard
            bits = f"u{host.itemsize}"
            written = np.flatnonzero(host.view(bits) != guard.view(bits)) - geometry[2]
            assert not written.size, f"written outside out, at these offsets from it: {written}"
        return values

    def check(self, x, expected, dtype=None):
        got = self.result(x)
        assert dtype is None or got.dtype == dtype
        assert_equal(got, expected)

    def check_product(self, a, b, layouts=(ROWS, ROWS), out_layout=ROWS, out_dtype=None, params=None):
        """`a` and `b` are NumPy arrays of small integers, or their shapes."""
        a, b = (integers(x, seed=i) if isinstance(x, tuple) else x for i, x in enumerate((a, b)))
        expected = product(a, b)
        out = self.output(expected.shape, a.dtype if out_dtype is None else out_dtype, out_layout)
        assert gs.matmul(self.input(a, layouts[0]), self.input(b, layouts[1]), out=out, params=params) is out
        self.check(out, expected)
        self.guarded.pop()


class Torch(Target):
    has_negative_strides = False

    def __init__(self, device):
        super().__init__()
        self.torch = pytest.importorskip("torch")
        self.kind, self.device, self.on_gpu = self.torch.Tensor, device, device != "cpu"

    def upload(self, buffer):
        raw = self.torch.from_numpy(buffer.view(np.uint8)).to(self.device, copy=True)
        return raw.view(getattr(self.torch, buffer.dtype.name))

    def view(self, buffer, shape, strides, start):
        return buffer.as_strided(shape, strides, start)

    def read(self, x):
        assert x.is_cuda == self.on_gpu
        carrier = getattr(self.torch, f"int{8 * x.element_size()}", x.dtype)  # none is as wide as complex128
        return x.detach().view(carrier).to("cpu", copy=True).numpy().view(str(x.dtype).removeprefix("torch."))


class CuPy(Target):
    """It moves only bytes, so that CuPy has no kernel of its own to compile."""

    on_gpu = True

    def __init__(self):
        super().__init__()
        self.cupy = pytest.importorskip("cupy")
        self.kind = self.cupy.ndarray

    def upload(self, buffer):
        return self.cupy.ndarray(buffer.shape, buffer.dtype, self.cupy.asarray(buffer.view(np.uint8)).data)

    def view(self, buffer, shape, strides, start):
        size, (low, _) = buffer.itemsize, _reach(shape, strides)
        memory = buffer.data + (start + low) * size
        x = self.cupy.ndarray(shape, buffer.dtype, memory, tuple(abs(stride) * size for stride in strides))
        if min(strides, default=0) < 0:
            return x[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in strides)]
        return x

    def read(self, x):
        if not x.size:
            return np.empty(x.shape, x.dtype)
        low, high = _reach(x.shape, x.strides)
        raw = self.cupy.ndarray((high - low + x.itemsize,), np.uint8, x.data + low).get()
        return np.ndarray(x.shape, x.dtype, raw, -low, x.strides)


TARGETS = {
    "simulator": lambda: Target().simulate().without_specialists(),
    "torch_simulator": lambda: Torch("cpu").simulate().without_specialists(),
    "default_simulator": lambda: Target().simulate(),
    "numpy": Target,
    "torch_cpu": lambda: Torch("cpu"),
    "torch_gpu": lambda: Torch("cuda"),
    "cupy_gpu": CuPy,
}


def parameters(*names):
    return [pytest.param(name, marks=[pytest.mark.gpu] if name.endswith("gpu") else []) for name in names]


def on(*names):
    """Run a test with `target` set to each of these."""
    return pytest.mark.parametrize("target", parameters(*names), indirect=True)


everywhere = on("simulator", "default_simulator", "numpy", "torch_cpu", "torch_gpu", "cupy_gpu")
with_specialists_too = on("simulator", "default_simulator", "torch_gpu")
on_gpu = on("torch_gpu")


def cases(names, table):
    """Parametrise by a dictionary, whose keys name the cases."""
    return pytest.mark.parametrize(names, table.values(), ids=table.keys())
