"""A job describes one product in XLA's program. This binds the plan that runs it on XLA's buffers."""

from __future__ import annotations

import json
import math
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gemmsmith.arrays import CPU, Allocator, Description, Library, library_of, numpy_dtype
from gemmsmith.backends.interface import Backend
from gemmsmith.core.call import Spec
from gemmsmith.frontends import serial
from gemmsmith.frontends.jax import format_1
from gemmsmith.kernels import round_up
from gemmsmith.lang import DType
from gemmsmith.lowering.entry import lower, lower_symmetric
from gemmsmith.runtime.binding import bind
from gemmsmith.runtime.context import Signature
from gemmsmith.runtime.symmetry import unless_symmetric

_ALIGNMENT = 256  # bytes, of each buffer in scratch memory


class Buffer(NamedTuple):
    """One of XLA's buffers, which is row-major, and the order of axes in which the product sees it."""

    dtype: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @classmethod
    def of(cls, x: Any, axes: Sequence[int] | None = None) -> Buffer:
        return cls(x.dtype.name, tuple(x.shape), tuple(range(len(x.shape)) if axes is None else axes))

    def description(self, device: int) -> Description:
        shape = tuple([self.shape[axis] for axis in self.axes])
        strides = tuple([math.prod(self.shape[axis + 1 :]) for axis in self.axes])
        return numpy_dtype(self.dtype), shape, strides, device, 0


class Job(NamedTuple):
    """Everything that the handler knows of a call. XLA's buffers are `inputs`, `outs`, and then scratch."""

    spec: Spec
    numbers: tuple[Any, ...]
    order: tuple[int, ...]  # for each of the spec's arrays, its place among `inputs`
    inputs: tuple[Buffer, ...]
    outs: tuple[Buffer, ...]
    simulation: str | None


def attribute_of(call: str, inputs: Sequence[Buffer], outs: Sequence[Buffer], simulation: str | None) -> str:
    fields = {"call": call, "inputs": inputs, "outs": outs, "simulation": simulation}
    return json.dumps({"format": serial.FORMAT, **fields})


@lru_cache(maxsize=4096)
def job_of(attribute: bytes) -> Job:
    fields = json.loads(attribute)
    if fields.get("format") not in (1, serial.FORMAT):
        raise ValueError("this call wasn't made by this version of gemmsmith. Export it again.")
    inputs, outs = (
        tuple([Buffer(dtype, tuple(shape), tuple(axes)) for dtype, shape, axes in fields[name]])
        for name in ("inputs", "outs")
    )
    if fields["format"] == 1:
        spec, order, numbers = format_1.call_of(fields["product"]).flatten()
        return Job(spec, tuple(numbers), tuple(order), inputs, outs, fields["simulation"])
    return Job(*serial.parsed(fields["call"]), tuple(range(len(inputs))), inputs, outs, fields["simulation"])


class _Running(threading.local):
    """The scratch memory and the stream that XLA gave to the call that this thread is running."""

    scratch, scratch_bytes, stream = 0, 0, 0


_running = _Running()


class Workspace(Library):
    """XLA as an array library.

    XLA allocates the results itself, and lends one buffer for all the scratch memory.
    """

    name = "JAX"
    strides_count_bytes = False

    def __init__(self) -> None:
        self.scratch_bytes = 0
        self._has_buffers = False  # true once there is memory that lives from one step to another

    def step_allocators(self, sizes: Sequence[int], device: int) -> list[Allocator]:
        """Return allocators for one step's scratch memory.

        Steps are bound before the buffers between them, so all steps share the start of the scratch memory.
        """
        if self._has_buffers:
            return super().step_allocators(sizes, device)
        used, self.scratch_bytes = self.scratch_bytes, 0
        allocators = [self._next_allocator(size, device) for size in sizes]
        self.scratch_bytes = max(used, self.scratch_bytes)
        return allocators

    def scratch_allocator(self, size: int, device: int) -> Allocator:
        self._has_buffers = True
        return self._next_allocator(size, device)

    def _next_allocator(self, size: int, device: int) -> Allocator:
        if device == CPU:
            return library_of(np.ndarray).scratch_allocator(size, device)
        from gemmsmith.backends.cuda.memory import StreamMemory

        start = self.scratch_bytes
        self.scratch_bytes += round_up(size, _ALIGNMENT)

        def allocate() -> tuple[Any, int]:
            if start + size <= _running.scratch_bytes:
                return None, _running.scratch + start
            # XLA's buffer is too small if the function was exported for another GPU, or with none.
            memory = StreamMemory(size, device, _running.stream)
            return memory, memory.address

        return allocate

    def stream(self, device: int) -> int:
        return _running.stream

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Allocator:
        return self._has_no_arrays

    def _has_no_arrays(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("a product of JAX's arrays is planned before their values are known")

    inspect = view = to_host = from_host = _has_no_arrays


class BoundJob(NamedTuple):
    run: Callable[[Sequence[int], int, int], None]  # takes the addresses, the scratch's size and the stream
    shapes: list[list[int]]  # of the inputs and the outs
    scratch_bytes: int
    has_fixed_launches: bool  # false if the addresses decide whether the product is symmetric


def bound_job(job: Job, backend: Backend | None, device: int) -> BoundJob:
    """Compile and load the job's kernels."""
    order = [*job.order, *range(len(job.inputs), len(job.inputs) + len(job.outs))]
    spec, buffers, library = (
        job.spec.with_outs(len(job.order), len(job.outs)),
        job.inputs + job.outs,
        Workspace(),
    )
    views = Signature(spec, library, tuple([buffers[i].description(device) for i in order])).views
    gpu = backend.device if backend else None
    general = bind(lower(spec, views, gpu), spec, library, backend, waits=True)
    # XLA lends no scratch memory for a plan that is bound later, so a symmetric product allocates its own.
    plan = unless_symmetric(
        general,
        lambda: bind(lower_symmetric(spec, views, gpu), spec, library, backend, waits=True),
        spec,
        views,
    )

    def run(addresses: Sequence[int], scratch_bytes: int, stream: int) -> None:
        _running.scratch, _running.scratch_bytes, _running.stream = addresses[-1], scratch_bytes, stream
        plan(None, [addresses[i] for i in order], job.numbers)

    return BoundJob(run, [list(x.shape) for x in buffers], library.scratch_bytes, plan is general)
