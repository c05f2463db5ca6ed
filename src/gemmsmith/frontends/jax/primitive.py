"""JAX's primitive for a product: its results' types, and its call through XLA's FFI."""

from __future__ import annotations

import atexit
import contextlib
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla

from gemmsmith.arrays import CPU
from gemmsmith.backends.interface import Backend
from gemmsmith.core.call import Spec
from gemmsmith.core.view import View
from gemmsmith.frontends import serial
from gemmsmith.frontends.jax import ffi, handler
from gemmsmith.frontends.jax.jobs import Buffer, Workspace, attribute_of, bound_job, job_of
from gemmsmith.lowering.entry import lower
from gemmsmith.runtime.context import Signature

TARGET = "gemmsmith_product"
# XLA captures calls to this one in its CUDA graphs, whose replays don't run Python.
CAPTURED_TARGET = "gemmsmith_product_in_graph"

# Its parameters are a call's serial form and the simulator, if any, in which the call was traced.
product_p = Primitive(TARGET)
product_p.multiple_results = True

_HANDLERS = {  # XLA doesn't own them
    (TARGET, "cpu"): ffi.handler(handler.on_cpu),
    (TARGET, "CUDA"): ffi.handler(handler.on_gpu),
    (CAPTURED_TARGET, "CUDA"): ffi.handler(handler.on_gpu, ffi.CAPTURABLE),
}
_used: set[str] = set()  # platforms


@lru_cache(maxsize=4096)
def results_of(spec: Spec, inputs: tuple[Buffer, ...]) -> tuple[View, ...]:
    """Make every check, and return the shape and type of each result."""
    if not all(isinstance(size, int) for x in inputs for size in x.shape):
        raise TypeError("gemmsmith plans a product for its sizes, so they can't be symbolic")
    views = Signature(spec, Workspace(), tuple([x.description(CPU) for x in inputs])).views
    return lower(spec, views, None).results


def _result_types(*avals: Any, call: str, simulator: Backend | None) -> list[Any]:
    like = avals[0]  # for its mesh, and the axes along which it varies in a shard_map
    whole = like.sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        like.update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=whole)
        for x in results_of(serial.parsed(call)[0], tuple(map(Buffer.of, avals)))
    ]


def _before_transposes(value: Any, aval: Any) -> tuple[Any, Any, list[int]]:
    """Return the value before any transposes that produced it, its type, and the order of its axes."""
    axes = list(range(aval.ndim))
    while getattr(value.owner, "name", None) == "stablehlo.transpose":
        order = list(value.owner.attributes["permutation"])
        value, axes = value.owner.operands[0], [order[axis] for axis in axes]
    return value, jax.core.ShapedArray(tuple(value.type.shape), aval.dtype), axes


def _gpus() -> list[int]:
    """Return the ids of the local GPUs. A machine that only exports a function may have none."""
    with contextlib.suppress(RuntimeError):
        return [x.local_hardware_id for x in jax.local_devices(backend="cuda")]
    return []


def _lowered(context: Any, *values: Any, call: str, simulator: Backend | None) -> Any:
    platforms = set(context.platforms or context.module_context.platforms)  # several, for an export
    if others := platforms - {"cpu", "cuda"}:
        raise NotImplementedError(
            f"gemmsmith takes JAX's arrays on a CPU or a CUDA GPU, not on {min(others)}"
        )
    operands, avals, orders = zip(*map(_before_transposes, values, context.avals_in), strict=True)
    inputs, outs = tuple(map(Buffer.of, avals, orders)), tuple(map(Buffer.of, context.avals_out))
    simulator = simulator if platforms == {"cpu"} else None
    attribute = attribute_of(call, inputs, outs, handler.label_of(simulator) if simulator else None)
    job, jobs = job_of(attribute.encode()), []
    is_symmetric = job.is_symmetric([*operands, *outs])  # one value has one address
    if simulator:
        context.module_context.add_keepalive(simulator)
        bound_job(job, simulator, CPU, is_symmetric)  # so that the planner's errors come now
    elif "cuda" in platforms:
        jobs = [handler.bound_on(attribute.encode(), device, is_symmetric) for device in _gpus()]
    _used.update(platforms)
    # XLA's graphs don't allow more scratch to be allocated. An exported call may need it on another GPU, and
    # so may a call whose operands turn out to be one array.
    is_exported = context.module_context.lowering_parameters.for_export
    is_captured = jobs and not is_exported and (is_symmetric or not job.twins)
    size = max([x.scratch_bytes for x in jobs], default=0)
    scratch = [jax.core.ShapedArray((size,), np.uint8)] if size else []
    context = context.replace(avals_in=avals, avals_out=[*context.avals_out, *scratch])
    lowering = jax.ffi.ffi_lowering(CAPTURED_TARGET if is_captured else TARGET)
    return lowering(context, *operands, job=attribute)[: len(outs)]


@atexit.register
def _finish() -> None:
    """Wait for XLA at exit. It runs ahead of Python, and must not call the handler during shutdown."""
    for platform in _used:
        with contextlib.suppress(RuntimeError):
            for device in jax.local_devices(backend=platform):  # each runs its programs in order
                jax.block_until_ready(-jax.device_put(np.ones(4096, np.float32), device))
            jax.block_until_ready(jax.live_arrays(platform))


product_p.def_impl(partial(xla.apply_primitive, product_p))
product_p.def_abstract_eval(_result_types)
for (_target, _platform), _handler in _HANDLERS.items():
    jax.ffi.register_ffi_target(_target, jax.ffi.pycapsule(_handler), platform=_platform)
# A cached rule would be lowered in a function of its own, and not see the transposes.
mlir.register_lowering(product_p, _lowered, cacheable=False)
