"""The front end for arrays that gemmsmith knows only by DLPack or `__cuda_array_interface__`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from gemmsmith.arrays import foreign_arrays, is_foreign
from gemmsmith.core.call import Spec
from gemmsmith.core.view import View
from gemmsmith.lowering.entry import lower
from gemmsmith.runtime import dispatch
from gemmsmith.runtime.context import Signature


def run(spec: Spec, arrays: list[Any], numbers: Sequence[Any]) -> Any:
    """Run the call. The results have the first foreign array's type, if its library has the array API."""
    first = next(x for x in arrays if is_foreign(type(x)))
    namespace: Any = getattr(first, "__array_namespace__", lambda: None)()
    with _imported(arrays) as views:
        if not spec.outs and (outs := _new_outs(namespace, first, dispatch.signature_of(spec, views))):
            with _imported(outs) as targets:
                if all(map(_is_writable, targets)):
                    dispatch.run(spec.with_outs(len(views), len(outs)), views + targets, numbers)
                    return tuple(outs) if spec.epilogue.expression.returns_tuple else outs[0]
        result = dispatch.run(spec, views, numbers)
    if result is None or not hasattr(namespace, "from_dlpack"):
        return result

    def exported(x: Any) -> Any:
        if hasattr(x, "map"):  # a pair of arrays
            return x.map(exported)
        return namespace.from_dlpack(np.asarray(x) if isinstance(x, np.generic) else x)

    return tuple(map(exported, result)) if type(result) is tuple else exported(result)


def signature_of(spec: Spec, arrays: list[Any]) -> Signature:
    with _imported(arrays) as views:
        return dispatch.signature_of(spec, views)


@contextmanager
def _imported(arrays: Sequence[Any]) -> Iterator[list[Any]]:
    views: list[Any] = []
    try:
        for x in arrays:
            views.append(foreign_arrays.imported(x) if is_foreign(type(x)) else x)
        yield views
    finally:
        foreign_arrays.hand_back(views)


def _lowered_results(signature: Signature) -> tuple[Any, ...]:
    return lower(signature.spec, signature.views, None).results


_results: Any = lru_cache(1024)(_lowered_results)


def _new_outs(namespace: Any, like: Any, signature: Signature) -> list[Any]:
    """Return arrays for the results from the library's own pool, or nothing if it can't make them."""
    results = _results(signature) if hasattr(namespace, "empty") else ()
    if not all(type(x) is View and hasattr(namespace, x.dtype.name) for x in results):
        return []
    place = {"device": like.device} if hasattr(like, "device") else {}
    return [namespace.empty(x.shape, dtype=getattr(namespace, x.dtype.name), **place) for x in results]


def _is_writable(x: Any) -> bool:
    return bool(x.flags.writeable if type(x) is np.ndarray else not x.memory.is_read_only)
