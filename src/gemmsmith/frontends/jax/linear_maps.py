"""A primitive for a linear map that has a transpose of its own.

JAX gets a gradient by transposing the steps of `jvp`, and keeps whatever those steps multiply by. For a
reduction that would be the whole product. As one step, its tangent keeps only its inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


class LinearMap(NamedTuple):
    """Both functions take a list of the known arrays, and then a list of tangents or cotangents."""

    forward: Callable[[Sequence[Any], Sequence[Any]], list[Any]]
    transpose: Callable[[Sequence[Any], Sequence[Any]], list[Any]]  # None stands for zeros, in and out
    known: int
    results: tuple[Any, ...]  # their abstract values


_linear_p = Primitive("gemmsmith_linear_map")
_linear_p.multiple_results = True


def applied(linear_map: LinearMap, known: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    return list(_linear_p.bind(*known, *tangents, linear_map=linear_map))


def _forward(*arrays: Any, linear_map: LinearMap) -> list[Any]:
    given = list(map(jnp.asarray, arrays))
    return linear_map.forward(given[: linear_map.known], given[linear_map.known :])


def _transpose(cotangents: Sequence[Any], *given: Any, linear_map: LinearMap) -> list[Any]:
    known, tangents = list(map(jnp.asarray, given[: linear_map.known])), given[linear_map.known :]
    found = linear_map.transpose(known, [None if type(x) is ad.Zero else x for x in cotangents])
    pairs = zip(found, tangents, strict=True)
    return [None] * len(known) + [x if ad.is_undefined_primal(y) else None for x, y in pairs]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, linear_map: LinearMap) -> Any:
    given = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(partial(_forward, linear_map=linear_map), tuple(primals), given)


def _batched(given: Sequence[Any], axes: Sequence[int | None], *, linear_map: LinearMap) -> Any:
    results = jax.vmap(partial(_forward, linear_map=linear_map), tuple(axes))(*given)
    return results, [0] * len(results)


_linear_p.def_impl(_forward)
_linear_p.def_abstract_eval(lambda *avals, linear_map: linear_map.results)
mlir.register_lowering(_linear_p, mlir.lower_fun(_forward))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batched
