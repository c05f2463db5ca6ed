"""The handlers that XLA calls, on any thread, to run a product. They never call back into JAX or wait."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from gemmsmith.arrays import CPU
from gemmsmith.backends import cuda
from gemmsmith.backends.interface import Backend
from gemmsmith.frontends.jax import ffi
from gemmsmith.frontends.jax.jobs import BoundJob, bound_job, job_of

_ALIGNMENT = 16

_simulators: weakref.WeakValueDictionary[str, Backend] = weakref.WeakValueDictionary()


def label_of(simulator: Backend) -> str:
    """Return a name by which the handler finds the simulator, and which no other process has."""
    label = next((label for label, x in list(_simulators.items()) if x is simulator), uuid.uuid4().hex)
    _simulators[label] = simulator
    return label


@lru_cache(maxsize=8192)
def bound_on(attribute: bytes, device: int) -> BoundJob:
    return bound_job(job_of(attribute), None if device == CPU else cuda.gpu(device), device)


def _run(job: BoundJob, buffers: Sequence[Any], stream: int, alignment: int) -> None:
    *shapes, (scratch_bytes,) = [x.dims[: x.rank] for x in buffers]
    if shapes != job.shapes:
        raise ValueError(f"the product was planned for other shapes than {list(map(tuple, shapes))}")
    addresses = [x.data or 0 for x in buffers]
    for shape, address in zip(shapes, addresses, strict=False):
        if address % alignment and 0 not in shape:
            raise ValueError(
                f"an array of shape {tuple(shape)} doesn't start at a multiple of {alignment} bytes, as "
                "XLA's own do. Pass a copy."
            )
    job.run(addresses, scratch_bytes, stream)


def on_cpu(frame: Any) -> None:
    attribute, buffers = ffi.attribute(frame), ffi.buffers(frame)
    job = job_of(attribute)
    if job.simulation is None:
        _run(bound_on(attribute, CPU), buffers, 0, 1)
    elif simulator := _simulators.get(job.simulation):
        _run(bound_job(job, simulator, CPU), buffers, 0, _ALIGNMENT)
    else:
        raise RuntimeError("this function was traced in another `gs.simulate`. Trace it again.")


def on_gpu(frame: Any) -> None:
    from gemmsmith.backends.cuda.memory import device_of

    attribute, buffers = ffi.attribute(frame), ffi.buffers(frame)
    _run(bound_on(attribute, device_of(buffers[-1].data)), buffers, ffi.stream(frame), _ALIGNMENT)
