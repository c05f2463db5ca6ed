"""The handlers that XLA calls, on any thread, to run a product. They never call back into JAX or wait."""

from __future__ import annotations

import uuid
import weakref
from functools import lru_cache
from math import gcd
from typing import Any

import numpy as np

from gemmsmith.arrays import CPU
from gemmsmith.backends import cuda
from gemmsmith.backends.interface import Backend
from gemmsmith.frontends.jax import ffi
from gemmsmith.frontends.jax.jobs import BoundJob, Job, bound_job, job_of

_ALIGNMENT = 16

_devices: dict[int, int] = {}  # each stream's GPU
_simulators: weakref.WeakValueDictionary[str, Backend] = weakref.WeakValueDictionary()


def label_of(simulator: Backend) -> str:
    """Return a name by which the handler finds the simulator, and which no other process has."""
    label = next((label for label, x in list(_simulators.items()) if x is simulator), uuid.uuid4().hex)
    _simulators[label] = simulator
    return label


@lru_cache(maxsize=8192)
def bound_on(attribute: bytes, device: int, is_symmetric: bool) -> BoundJob:
    return bound_job(job_of(attribute), None if device == CPU else cuda.gpu(device), device, is_symmetric)


def _aligned(addresses: list[int], job: Job) -> list[int]:
    if gcd(_ALIGNMENT, *addresses) < _ALIGNMENT:
        for x, address in zip(job.buffers, addresses, strict=False):
            if address % _ALIGNMENT and 0 not in x.shape:
                raise ValueError(
                    f"an array of shape {x.shape} doesn't start at a multiple of {_ALIGNMENT} bytes, as "
                    "XLA's own do. Pass a copy."
                )
    return addresses


def on_cpu(frame: Any) -> None:
    job, addresses = job_of(attribute := ffi.attribute(frame)), [x.data for x in ffi.buffers(frame)]
    if job.simulation is None:
        bound_on(attribute, CPU, job.is_symmetric(addresses)).run(addresses, 0)
    elif simulator := _simulators.get(job.simulation):
        run, scratch_bytes = bound_job(job, simulator, CPU, job.is_symmetric(addresses))
        scratch = np.empty(scratch_bytes, np.uint8)
        run([*_aligned(addresses, job), scratch.ctypes.data], 0)
    else:
        raise RuntimeError("this function was traced in another `gs.simulate`. Trace it again.")


def on_gpu(frame: Any) -> None:
    attribute, buffers, stream = ffi.attribute(frame), ffi.buffers(frame), ffi.stream(frame)
    job = job_of(attribute)
    addresses, count = _aligned([x.data for x in buffers], job), len(job.buffers)
    if stream not in _devices:
        from gemmsmith.backends.cuda.memory import device_of

        if not any(addresses):  # every array is empty
            return
        _devices[stream] = device_of(max(addresses))
    run, scratch_bytes = bound_on(attribute, _devices[stream], job.is_symmetric(addresses))
    # XLA lends too little to a function that was exported for another GPU, and may to a product that only its
    # addresses show to be symmetric.
    if scratch_bytes and (len(buffers) == count or buffers[count].dims[0] < scratch_bytes):
        from gemmsmith.backends.cuda.memory import StreamMemory

        scratch = StreamMemory(scratch_bytes, _devices[stream], stream)
        addresses[count:] = [scratch.address]
    run(addresses, stream)
