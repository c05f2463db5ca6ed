"""Turn a call on JAX's arrays into the primitive, and define its rules for derivatives and `vmap`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching

from gemmsmith.arrays import CPU, numpy_dtype
from gemmsmith.autodiff.batching import can_batch, has_vectors, run_as_matrices, run_batched
from gemmsmith.autodiff.derivative import Derivative, is_inexact
from gemmsmith.autodiff.operations import Framework, Operations
from gemmsmith.autodiff.reverse import Outline
from gemmsmith.autodiff.rules import AnyDerivative, derivative_of, jvp, vjp
from gemmsmith.backends.interface import Backend
from gemmsmith.core.branches import flat_branches, has_different_widths
from gemmsmith.core.call import PLAIN, Spec, formats_of, leaves
from gemmsmith.core.dtypes import asked_dtypes
from gemmsmith.core.formats import BlockScales
from gemmsmith.core.gathers import GatheredRows
from gemmsmith.core.mixed_types import promotion_of
from gemmsmith.core.operators import Operator
from gemmsmith.core.semirings import has_indices
from gemmsmith.expression import integer_outputs, with_weak_arrays
from gemmsmith.formats.groups import GroupRows, Groups, SpreadGroups
from gemmsmith.formats.row_sums import Routing, Selection
from gemmsmith.formats.structures import OnlyDiagonal
from gemmsmith.frontends import serial
from gemmsmith.frontends.jax import linear_maps
from gemmsmith.frontends.jax.jobs import Buffer, Workspace
from gemmsmith.frontends.jax.primitive import product_p, results_of
from gemmsmith.lang import F32, I32, DType
from gemmsmith.runtime.context import Signature, current

_FORMATS = BlockScales, GatheredRows, GroupRows, Groups, OnlyDiagonal, Routing, Selection, SpreadGroups


def run(spec: Spec, arrays: list[Any], numbers: Sequence[Any]) -> Any:
    simulator: Any = current.get().simulator
    _check_spec(spec)
    if not all(map(_is_concrete, map(type, arrays))):
        arrays = _as_jax_arrays(arrays)
        if any(isinstance(x, jax.core.Tracer) for x in arrays):
            return _run_promoted(simulator, spec, numbers, *arrays)
    return _jitted(simulator, serial.serialized(spec, numbers))(*arrays)


@cache
def _is_concrete(kind: type) -> bool:
    return issubclass(kind, jax.Array) and not issubclass(kind, jax.core.Tracer)


@lru_cache(maxsize=4096)
def _jitted(simulator: Backend | None, call: str) -> Any:
    """An eager call goes through `jit`, so that only the first one on such arrays is checked in Python."""
    return jax.jit(partial(_run_promoted, simulator, *serial.parsed(call)))


def _run_promoted(simulator: Backend | None, spec: Spec, numbers: Sequence[Any], *arrays: Any) -> Any:
    spec, promoted = _promoted(spec, list(arrays))
    return _run(simulator, _with_jax_types(spec, promoted), promoted, numbers)


def signature_of(spec: Spec, arrays: list[Any]) -> Signature:
    _check_spec(spec)
    spec, arrays = _promoted(spec, _as_jax_arrays(arrays))
    place = (
        jax.local_devices()[0] if isinstance(arrays[0], jax.core.Tracer) else next(iter(arrays[0].devices()))
    )
    device = CPU if place.platform == "cpu" else int(place.local_hardware_id)
    descriptions = tuple([Buffer.of(x).description(device) for x in arrays])
    return Signature(_with_jax_types(spec, arrays), Workspace(), descriptions)


@lru_cache(maxsize=4096)
def _check_spec(spec: Spec) -> None:
    if spec.outs:
        raise TypeError("JAX's arrays can't be written, so leave `out` out, and use what the call returns")
    if spec.tile_epilogue or (spec.operator and isinstance(spec.operator.kind, Operator)):
        raise TypeError(
            "a product of JAX's arrays takes no tile_epilogue or gs.Operator, whose code can't travel in "
            "XLA's program. Use an epilogue or a gs.Semiring."
        )
    for form in (form for x in spec.matrices for form in formats_of(x)):
        if type(form) not in _FORMATS:
            raise _foreign(form.name)


def _as_jax_arrays(arrays: Sequence[Any]) -> list[Any]:
    """Convert NumPy's arrays, as JAX's own functions do."""
    for x in arrays:
        if not isinstance(x, jax.Array | np.ndarray) or hasattr(type(x), "mask"):
            raise _foreign(type(x).__name__)
    return [jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in arrays]


def _foreign(name: str) -> TypeError:
    return TypeError(
        f"JAX's arrays go with JAX's and NumPy's, not with a {name}. Convert it to a dense JAX array."
    )


def _promoted(spec: Spec, arrays: list[Any]) -> tuple[Spec, list[Any]]:
    has_64_bits = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
    found = promotion_of(
        spec, tuple([x.dtype for x in arrays]), _common_dtype if has_64_bits else _common_32_bit_dtype
    )
    return (found.spec, found.applied(arrays, jnp.astype)) if found else (spec, arrays)


def _common_dtype(x: DType, y: DType) -> DType:
    try:
        return numpy_dtype(jnp.promote_types(x, y))
    except ValueError as error:  # as for fp8
        raise TypeError(error) from None


def _common_32_bit_dtype(x: DType, y: DType) -> DType:
    return numpy_dtype(jax.dtypes.canonicalize_dtype(_common_dtype(x, y)))


def _with_jax_types(spec: Spec, arrays: Sequence[Any]) -> Spec:
    spec = _with_weak_scalars(spec, arrays)
    if spec.epilogue is PLAIN or jax.dtypes.canonicalize_dtype(np.int64) == np.int64:
        return spec
    return _with_32_bit_integers(spec, tuple(map(Buffer.of, arrays)))


@lru_cache(maxsize=4096)
def _with_32_bit_integers(spec: Spec, inputs: tuple[Buffer, ...]) -> Spec:
    """Narrow the integer outputs to 32 bits.

    They are computed in 64 bits, and JAX has no such arrays without `jax_enable_x64`.
    """
    results, asked = results_of(spec, inputs), asked_dtypes(spec)
    if all(x.dtype.itemsize < 8 for x in results):
        return spec
    expression, arrays, _ = spec.epilogue
    operand, *dtypes = [numpy_dtype(inputs[next(leaves(x))].dtype) for x in (spec.a, *arrays)]
    acc = operand if operand.kind in "iuc" else F32
    integers = integer_outputs(expression, acc, dtypes)
    narrowed = [y.dtype_32 if y and x is None else x for x, y in zip(asked, integers, strict=True)]
    if has_indices(spec.operator):
        narrowed[-len(spec.bs) :] = [I32 if x is None else x for x in asked[-len(spec.bs) :]]
    return spec.with_options(out_dtype=tuple(narrowed))


def _with_weak_scalars(spec: Spec, arrays: Sequence[Any]) -> Spec:
    """Mark weakly typed scalars in the spec's expressions.

    `jit` turns a Python number into such an array, which must still promote as the number does.
    """
    weak = [slot for slot, x in enumerate(arrays) if not x.shape and getattr(x, "weak_type", False)]
    if not weak:
        return spec
    return spec.with_expressions(
        lambda x: with_weak_arrays(x.expression, tuple([y in weak for y in x.arrays]))
    )


def _framework(simulator: Backend | None) -> Framework:
    return Framework(
        run=partial(_run, simulator),
        empty=lambda shape, dtype, like: jnp.zeros(shape, dtype),
        arange=lambda count, like: jnp.arange(count),
        broadcast_to=jnp.broadcast_to,
        concatenate=jnp.concatenate,
        sum=lambda x, axes, dtype: x.astype(jnp.promote_types(dtype, "float32")).sum(axes).astype(dtype),
        conjugate=None,
    )


def _run(simulator: Backend | None, spec: Spec, arrays: list[Any], numbers: Sequence[Any]) -> Any:
    for x in results_of(spec, tuple(map(Buffer.of, arrays))):
        if jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
            raise TypeError(
                f"the result is {x.dtype}, which JAX has only with `jax_enable_x64`. Pass `out_dtype`."
            )
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        arrays = _with_same_sharding(arrays)
        if has_vectors(call := spec.bind(arrays, numbers)):
            return run_as_matrices(_framework(simulator), call)
    results = product_p.bind(*arrays, call=serial.serialized(spec, numbers), simulator=simulator)
    return tuple(results) if spec.epilogue.expression.returns_tuple else results[0]


def _with_same_sharding(arrays: Sequence[Any]) -> list[Any]:
    """Give the arrays the same sharding, by operations whose transposes restore it for each gradient."""
    every = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))
    alike = []
    for x in arrays:
        own = jax.typeof(x)
        if any(own.sharding.spec):  # along explicit mesh axes. The product needs the whole array.
            x = jax.sharding.reshard(x, own.sharding.update(spec=jax.sharding.PartitionSpec()))
        if lacking := every - own.manual_axis_type.varying:  # in a shard_map, its gradient is then summed
            x = jax.lax.pcast(x, tuple(lacking), to="varying")
        alike.append(x)
    return alike


def _derivative(spec: Spec, arrays: Sequence[Any], wanted: Sequence[bool]) -> AnyDerivative:
    try:
        return derivative_of(spec, tuple([x.dtype for x in arrays]), tuple(wanted))
    except NotImplementedError as error:
        raise NotImplementedError(
            f"{error} If you need no derivative, use `jax.lax.stop_gradient`."
        ) from None


def _nonzero(x: Any) -> Any:
    return None if type(x) is ad.Zero or x.dtype == jax.float0 else x


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: str, simulator: Backend | None) -> Any:
    (spec, numbers), framework = serial.parsed(call), _framework(simulator)
    arrays = list(map(jnp.asarray, primals))  # what was a 0-d tracer may be a Python number here
    tangents = [x if type(x) is ad.Zero else jnp.asarray(x) if np.isscalar(x) else x for x in tangents]
    tangents = list(map(_nonzero, tangents))
    if has_different_widths(spec.bind(arrays)):
        return _jvp_of_branches(arrays, tangents, call, simulator)
    derivative = _derivative(spec, arrays, [x is not None for x in tangents])
    results = product_p.bind(
        *arrays, call=serial.serialized(derivative.saving_spec, numbers), simulator=simulator
    )
    results, saved = results[: spec.epilogue.expression.outputs], results[spec.epilogue.expression.outputs :]
    if isinstance(derivative, Derivative):
        found = jvp(derivative, Operations(framework), arrays, numbers, saved, tangents)
    else:
        found = _as_one_step(derivative, Operations(framework), [*arrays, *saved], numbers, tangents, results)
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    return results, [zero if x is None else x for x, zero in zip(found, zeros, strict=True)]


def _as_one_step(
    derivative: AnyDerivative,
    ops: Operations,
    known: Sequence[Any],
    numbers: Sequence[Any],
    tangents: Sequence[Any],
    results: Sequence[Any],
) -> list[Any]:
    """Return the tangents by one linear map, whose transpose is `vjp`. `known` ends in the saved values."""
    count, slots = len(tangents), [slot for slot, x in enumerate(tangents) if x is not None]
    types = {
        i: jax.typeof(x).to_tangent_aval() for i, x in enumerate(results) if is_inexact(numpy_dtype(x.dtype))
    }
    outputs = range(len(results))

    def forward(known: Sequence[Any], given: Sequence[Any]) -> list[Any]:
        each = list(map(dict(zip(slots, given, strict=True)).get, range(count)))
        found = jvp(derivative, ops, known[:count], numbers, known[count:], each)
        return [ad.instantiate_zeros(ad.Zero(x)) if found[i] is None else found[i] for i, x in types.items()]

    def transpose(known: Sequence[Any], given: Sequence[Any]) -> list[Any]:
        each = list(map(dict(zip(types, given, strict=True)).get, outputs))
        found = vjp(derivative, ops, known[:count], numbers, list(known[count:]), each)
        return [None if found[i] is None else found[i].astype(known[i].dtype) for i in slots]

    linear_map = linear_maps.LinearMap(forward, transpose, len(known), tuple(types.values()))
    found = linear_maps.applied(linear_map, known, [tangents[i] for i in slots]) if types and slots else []
    return list(map(dict(zip(types, found, strict=False)).get, outputs))


def _branches(call: str) -> Iterator[tuple[str, list[int]]]:
    """Yield the serialized call for each right operand, and the slots of that call's arrays."""
    spec, numbers = serial.parsed(call)
    for branch, slots, places in flat_branches(spec):
        yield serial.serialized(branch, [numbers[i] for i in places]), slots


def _jvp_of_branches(arrays: list[Any], tangents: list[Any], call: str, simulator: Backend | None) -> Any:
    """The branches' results have different shapes, so each is differentiated as a product of its own."""
    results, found = [], []
    for own, slots in _branches(call):
        given = [ad.Zero(jax.typeof(arrays[i])) if tangents[i] is None else tangents[i] for i in slots]
        [result], [tangent] = _jvp([arrays[i] for i in slots], given, call=own, simulator=simulator)
        results.append(result)
        found.append(tangent)
    return results, found


def _transpose_of_branches(
    cotangents: Sequence[Any], given: Sequence[Any], call: str, simulator: Backend | None
) -> list[Any]:
    totals: list[Any] = [None] * len(given)
    for cotangent, (own, slots) in zip(cotangents, _branches(call), strict=True):
        found = _transpose([cotangent], *[given[i] for i in slots], call=own, simulator=simulator)
        for slot, x in zip(slots, found, strict=True):
            if x is not None:
                totals[slot] = x if totals[slot] is None else totals[slot] + x
    return totals


def _transpose(cotangents: Sequence[Any], *given: Any, call: str, simulator: Backend | None) -> list[Any]:
    spec, numbers = serial.parsed(call)
    wanted = list(map(ad.is_undefined_primal, given))
    arrays = [
        Outline(x.aval.shape, x.aval.dtype) if flag else jnp.asarray(x)
        for x, flag in zip(given, wanted, strict=True)
    ]
    if has_different_widths(spec.bind(arrays)):
        return _transpose_of_branches(cotangents, given, call, simulator)
    derivative = _derivative(spec, arrays, wanted)
    if not (isinstance(derivative, Derivative) and derivative.is_linear()):
        raise TypeError("this product isn't linear in the arrays that it is transposed for")
    ops, saved = Operations(_framework(simulator)), list[Any]()
    if count := derivative.saved:
        # The saved values don't depend on the arrays being transposed for, so zeros can replace those.
        known = [jnp.zeros(*x) if type(x) is Outline else x for x in arrays]
        saved += _run(simulator, derivative.saving_spec, known, numbers)[-count:]
    found = vjp(derivative, ops, arrays, numbers, saved, list(map(_nonzero, cotangents)))
    return [None if x is None else x.astype(array.dtype) for x, array in zip(found, arrays, strict=True)]


def _batched(
    given: Sequence[Any], axes: Sequence[int | None], *, call: str, simulator: Backend | None
) -> Any:
    (spec, numbers), framework = serial.parsed(call), _framework(simulator)
    moved = {slot: jnp.moveaxis(given[slot], axis, 0) for slot, axis in enumerate(axes) if axis is not None}

    def arrays_with(own: dict[int, Any]) -> list[Any]:
        return [own[slot] if slot in own else jnp.asarray(x) for slot, x in enumerate(given)]

    if can_batch(spec, moved.keys()):
        results = run_batched(framework, spec, arrays_with(moved), numbers, moved.keys())
    else:
        results = jax.lax.map(lambda own: framework.run(spec, arrays_with(own), numbers), moved)
    results = results if type(results) is tuple else (results,)
    return results, [0] * len(results)


ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
batching.primitive_batchers[product_p] = _batched
