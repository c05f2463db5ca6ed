"""A job describes one product in XLA's program. This binds the plan that runs it on XLA's buffers."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gemmsmith.arrays import CPU, Allocator, Description, Library, library_of, numpy_dtype
from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Backend, Launch, Launcher, Number, Region, TensorMapSpec
from gemmsmith.core.call import Spec
from gemmsmith.core.view import View
from gemmsmith.frontends import serial
from gemmsmith.frontends.jax import format_1
from gemmsmith.kernels import round_up
from gemmsmith.lang import DType
from gemmsmith.lowering.entry import lower, lower_symmetric
from gemmsmith.lowering.symmetry import Twins, twins_of
from gemmsmith.runtime.binding import bind
from gemmsmith.runtime.context import Signature

_ALIGNMENT = 256  # bytes, of each buffer in scratch memory
_SPACING = 2**48  # bytes between the pretended addresses of XLA's buffers, while launches are listed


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
    """Everything that the handler knows of a call."""

    spec: Spec  # with outs
    numbers: Sequence[Any]
    buffers: list[Buffer]  # the inputs and the outs. Any scratch memory follows them.
    slots: list[int]  # for each of the spec's arrays, its place among the buffers
    simulation: str | None
    twins: Twins | None = None

    def views(self, device: int) -> list[View]:
        descriptions = tuple([self.buffers[i].description(device) for i in self.slots])
        return Signature(self.spec, Workspace(), descriptions).views

    def is_symmetric(self, addresses: Sequence[Any]) -> bool:
        return self.twins is not None and self.twins.hold([addresses[i] for i in self.slots], self.numbers)


def attribute_of(call: str, inputs: Sequence[Buffer], outs: Sequence[Buffer], simulation: str | None) -> str:
    fields = {"call": call, "inputs": inputs, "outs": outs, "simulation": simulation}
    return json.dumps({"format": serial.FORMAT, **fields})


@lru_cache(maxsize=4096)
def job_of(attribute: bytes) -> Job:
    fields = json.loads(attribute)
    if fields.get("format") not in (1, serial.FORMAT):
        raise ValueError("this call wasn't made by this version of gemmsmith. Export it again.")
    buffers = [Buffer(x, tuple(shape), tuple(axes)) for x, shape, axes in fields["inputs"] + fields["outs"]]
    slots, count = list(range(len(buffers))), len(fields["inputs"])
    numbers: Sequence[Any]
    if fields["format"] == 1:
        spec, slots[:count], numbers = format_1.call_of(fields["product"]).flatten()
    else:
        spec, numbers = serial.parsed(fields["call"])
    outs = len(fields["outs"])
    job = Job(spec.with_outs(len(slots) - outs, outs), numbers, buffers, slots, fields["simulation"])
    return job._replace(twins=twins_of(job.spec, job.views(CPU)))


class Workspace(Library):
    """XLA as an array library.

    XLA allocates the results itself, and lends one buffer for all the scratch memory.
    """

    name = "JAX"
    strides_count_bytes = False

    def __init__(self, scratch_address: int = 0) -> None:
        self.scratch_address, self.scratch_bytes = scratch_address, 0
        self._has_buffers = False  # true once there is memory that lives from one step to another

    def step_allocator(self, size: int, device: int) -> Allocator:
        """Steps are bound before the buffers between them, so they all share the start of the scratch."""
        if self._has_buffers:
            return self.scratch_allocator(size, device)
        self.scratch_bytes = max(self.scratch_bytes, size)
        return lambda: (None, self.scratch_address)

    def scratch_allocator(self, size: int, device: int) -> Allocator:
        address, self._has_buffers = self.scratch_address + self.scratch_bytes, True
        self.scratch_bytes += round_up(size or 1, _ALIGNMENT)
        return lambda: (None, address)

    def stream(self, device: int) -> int:
        return 0

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Allocator:
        return self._has_no_arrays

    def _has_no_arrays(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("a product of JAX's arrays is planned before their values are known")

    inspect = view = to_host = from_host = _has_no_arrays


class _Recorder:
    """A back end that lists the launches of one run, in which buffer i starts at `i * _SPACING`.

    In that list, each number is a constant, and each array's slot is its place in `sources`.
    """

    def __init__(self, device: Device) -> None:
        self.device, self.launches = device, list[Launch]()
        self.sources: list[tuple[int, int]] = []  # the index of a buffer, and an offset in bytes

    def bind(self, launches: Sequence[Launch], *unused: Any, **unused_too: Any) -> Launcher:
        def record(values: Sequence[Any], stream: int) -> None:
            for launch in launches:
                arguments = {name: self._resolved(x, values) for name, x in launch.arguments.items()}
                self.launches.append(replace(launch, arguments=arguments))

        return record

    def _resolved(self, x: Any, values: Sequence[Any]) -> Any:
        if type(x) is TensorMapSpec:
            return x._replace(region=self._resolved(x.region, values))
        if type(x) is Region:
            buffer = round(values[x.slot] / _SPACING)
            self.sources.append((buffer, values[x.slot] - buffer * _SPACING))
            return x._replace(slot=len(self.sources) - 1)
        return values[x.slot] if type(x) is Number else x


class BoundJob(NamedTuple):
    run: Callable[[list[int], int], None]  # takes the addresses of XLA's buffers, and the stream
    scratch_bytes: int


def bound_job(job: Job, backend: Backend | None, device: int, is_symmetric: bool) -> BoundJob:
    """Compile and load the job's kernels.

    XLA's outs never overlap its inputs, so a job always makes the same launches. They are listed here, so
    that a run only has to find their addresses.
    """
    spec, views, slots = job.spec, job.views(device), job.slots
    program = (lower_symmetric if is_symmetric else lower)(spec, views, backend.device if backend else None)
    if backend is None:
        plan = bind(program, spec, library_of(np.ndarray), None)
        return BoundJob(lambda addresses, stream: plan(None, [addresses[i] for i in slots], job.numbers), 0)
    recorder, workspace = _Recorder(backend.device), Workspace(len(job.buffers) * _SPACING)
    bind(program, spec, workspace, recorder, waits=True)(None, [i * _SPACING for i in slots], job.numbers)
    launch, sources = backend.bind(recorder.launches), recorder.sources

    def run(addresses: list[int], stream: int) -> None:
        launch([addresses[buffer] + offset for buffer, offset in sources], stream)

    return BoundJob(run, workspace.scratch_bytes)
