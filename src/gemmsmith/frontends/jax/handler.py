"""The handlers that XLA calls, on any thread, to run a product. They never call back into JAX or wait."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from math import gcd
from typing import Any, TypeAlias

import numpy as np

from gemmsmith.arrays import CPU, library_of
from gemmsmith.backends import cuda
from gemmsmith.backends.interface import Backend
from gemmsmith.frontends.jax import ffi
from gemmsmith.frontends.jax.jobs import BoundJob, bound_job, job_of

_Runner: TypeAlias = Callable[[Sequence[Any], int], None]  # takes XLA's buffers and its stream

_ALIGNMENT, _MOST_JOBS = 16, 8192

_runners: dict[tuple[bytes, int], _Runner] = {}  # by the job's attribute and the stream
_simulators: weakref.WeakValueDictionary[str, Backend] = weakref.WeakValueDictionary()


def label_of(simulator: Backend) -> str:
    """Return a name by which the handler finds the simulator, and which no other process has."""
    label = next((label for label, x in list(_simulators.items()) if x is simulator), uuid.uuid4().hex)
    _simulators[label] = simulator
    return label


@lru_cache(maxsize=_MOST_JOBS)
def bound_on(attribute: bytes, device: int, is_symmetric: bool) -> BoundJob:
    return bound_job(job_of(attribute), None if device == CPU else cuda.gpu(device), device, is_symmetric)


def _runner(attribute: bytes, buffers: Sequence[Any], device: int) -> _Runner:
    """Check a call, and return a function that runs calls like it."""
    job = job_of(attribute)
    count, is_symmetric = len(job.inputs + job.outs), job.symmetry_test()
    shapes = [tuple(x.dims[: x.rank]) for x in buffers[:count]]
    if shapes != [x.shape for x in job.inputs + job.outs]:
        raise ValueError(f"the product was planned for other shapes than {shapes}")
    bind = partial(bound_on, attribute, device)
    if job.simulation:
        if not (simulator := _simulators.get(job.simulation)):
            raise RuntimeError("this function was traced in another `gs.simulate`. Trace it again.")
        bind = partial(bound_job, job, simulator, CPU)
    bind, alignment = cache(bind), _ALIGNMENT if job.simulation or device != CPU else 1

    def run(buffers: Sequence[Any], stream: int) -> None:
        addresses = [x.data for x in buffers]
        if gcd(alignment, *addresses) < alignment:
            _check_alignment(shapes, addresses)
        launch, scratch_bytes = bind(is_symmetric(addresses) if is_symmetric else False)
        if scratch_bytes and (len(buffers) == count or buffers[count].dims[0] < scratch_bytes):
            # XLA lends too little to a function that was exported for another GPU, and may to a product
            # that only its addresses show to be symmetric.
            _memory, address = _scratch(scratch_bytes, device, stream)
            addresses[count:] = [address]
        launch(addresses, stream)

    return run


def _check_alignment(shapes: Sequence[tuple[int, ...]], addresses: Sequence[int]) -> None:
    for shape, address in zip(shapes, addresses, strict=False):
        if address % _ALIGNMENT and 0 not in shape:
            raise ValueError(
                f"an array of shape {shape} doesn't start at a multiple of {_ALIGNMENT} bytes, as "
                "XLA's own do. Pass a copy."
            )


def _scratch(size: int, device: int, stream: int) -> tuple[Any, int]:
    if device == CPU:
        return library_of(np.ndarray).scratch_allocator(size, CPU)()
    from gemmsmith.backends.cuda.memory import StreamMemory

    memory = StreamMemory(size, device, stream)
    return memory, memory.address


def on_cpu(frame: Any) -> None:
    buffers = ffi.buffers(frame)
    _runner(ffi.attribute(frame), buffers, CPU)(buffers, 0)


def on_gpu(frame: Any) -> None:
    buffers, key = ffi.buffers(frame), (ffi.attribute(frame), stream := ffi.stream(frame))
    if not (run := _runners.get(key)):
        from gemmsmith.backends.cuda.memory import device_of

        if not (address := max(x.data for x in buffers)):  # every array is empty
            return
        if len(_runners) >= _MOST_JOBS:
            _runners.clear()
        run = _runners[key] = _runner(key[0], buffers, device_of(address))
    run(buffers, stream)
