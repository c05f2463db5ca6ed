"""The handlers that XLA calls, on any thread, to run a product. They never call back into JAX or wait."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from gemmsmith.arrays import CPU
from gemmsmith.backends import cuda
from gemmsmith.backends.interface import Backend
from gemmsmith.frontends.jax import ffi
from gemmsmith.frontends.jax.jobs import Job, bound_job, job_of

_ALIGNMENT = 16

_simulators: weakref.WeakValueDictionary[str, Backend] = weakref.WeakValueDictionary()


def label_of(simulator: Backend) -> str:
    """Return a name by which the handler finds the simulator, and which no other process has."""
    label = next((label for label, x in list(_simulators.items()) if x is simulator), uuid.uuid4().hex)
    _simulators[label] = simulator
    return label


@lru_cache(maxsize=8192)
def bound_on(attribute: bytes, device: int) -> tuple[Callable[..., None], int]:
    return bound_job(job_of(attribute), None if device == CPU else cuda.gpu(device), device)


def _unpacked(frame: Any) -> tuple[bytes, Job, list[int], int]:
    """Return the attribute, its job, each buffer's address, and the size of the scratch buffer."""
    attribute, buffers = ffi.attribute(frame), ffi.buffers(frame)
    job, shapes = job_of(attribute), [tuple(x.dims[: x.rank]) for x in buffers]
    if shapes[:-1] != [x.shape for x in (*job.inputs, *job.outs)]:
        raise ValueError(f"the product was planned for other shapes than {shapes[:-1]}")
    return attribute, job, [x.data or 0 for x in buffers], shapes[-1][0]


def _check_alignment(job: Job, addresses: Sequence[int]) -> None:
    for x, address in zip((*job.inputs, *job.outs), addresses, strict=False):
        if address % _ALIGNMENT and 0 not in x.shape:
            raise ValueError(
                f"an array of shape {x.shape} doesn't start at a multiple of {_ALIGNMENT} bytes, as XLA's "
                "own do. Pass a copy."
            )


def on_cpu(frame: Any) -> None:
    attribute, job, addresses, _ = _unpacked(frame)
    if job.simulation is None:
        run, _ = bound_on(attribute, CPU)
    elif simulator := _simulators.get(job.simulation):
        _check_alignment(job, addresses)
        run, _ = bound_job(job, simulator, CPU)
    else:
        raise RuntimeError("this function was traced in another `gs.simulate`. Trace it again.")
    run(addresses, 0, 0)


def on_gpu(frame: Any) -> None:
    from gemmsmith.backends.cuda.memory import device_of

    attribute, job, addresses, scratch_bytes = _unpacked(frame)
    _check_alignment(job, addresses)
    run, _ = bound_on(attribute, device_of(addresses[-1]))
    run(addresses, scratch_bytes, ffi.stream(frame))
