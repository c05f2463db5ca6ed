"""Programs that are traced only when something reads their statements.

A kernel that is in the disk cache is found by its spec, and a worker process can trace one from that.
"""

from __future__ import annotations

import dataclasses
import io
import pickle
from collections.abc import Callable, Hashable
from functools import cache, partial
from types import FunctionType
from typing import Any

from gemmsmith.lang.program import Program
from gemmsmith.lang.trace import Arguments, trace

_TRACED_FIELDS = "parameters", "body", "shared_bytes", "shared_arrays"
_PACKAGES = "gemmsmith", "builtins", "functools", "numpy", "ml_dtypes"  # the cache's key has their versions


class DeferredProgram(Program):
    spec: bytes  # a pickle of all that the trace depends on, apart from the package's own source

    def __init__(self, spec: bytes, name: str, threads: int, blocks_per_multiprocessor: int) -> None:
        vars(self).update(
            spec=spec, name=name, threads=threads, blocks_per_multiprocessor=blocks_per_multiprocessor
        )

    def __getattr__(self, name: str) -> Any:
        if name not in _TRACED_FIELDS:
            raise AttributeError(name)
        kernel, title, threads, blocks = pickle.loads(self.spec)
        traced = trace(kernel, title, threads=threads, blocks_per_multiprocessor=blocks)
        # The fields refer to each other, so threads that race must all keep the same trace.
        traced = vars(self).setdefault("traced", traced)
        vars(self).update({x: getattr(traced, x) for x in _TRACED_FIELDS})
        return getattr(traced, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return DeferredProgram, (self.spec, self.name, self.threads, self.blocks_per_multiprocessor)


class _SpecPickler(pickle.Pickler):
    """This pickler gives equal bytes for equal specs, and refuses code from outside the package."""

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, type | FunctionType):
            if x.__module__.partition(".")[0] not in _PACKAGES:
                raise pickle.PicklingError(f"{x!r} is a user's code")
        elif dataclasses.is_dataclass(x) and type(x).__reduce__ is object.__reduce__:
            fields = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
            return _rebuilt, (type(x), fields)  # without the values of its cached properties
        return NotImplemented


def _rebuilt(kind: type, fields: dict[str, Any]) -> Any:
    return kind(**fields)


def spec_of(value: object) -> bytes | None:
    """Return a pickle that is the same in every process, or None if the value holds a user's code."""
    pickler = _SpecPickler(spec := io.BytesIO(), protocol=5)
    pickler.fast = True  # or the bytes would depend on which equal objects are the same object
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError):
        return None
    return spec.getvalue()


def defer(
    kernel: Callable[[Arguments], None], name: str, *, threads: int, blocks_per_multiprocessor: int = 1
) -> Program:
    """Do what `trace` does, but lazily, for a `functools.partial` of one of the library's kernels.

    A kernel that holds a user's function is traced at once, since no spec can say what that function does.
    """
    if spec := spec_of((kernel, name, threads, blocks_per_multiprocessor)):
        return DeferredProgram(spec, name, threads, blocks_per_multiprocessor)
    return trace(kernel, name, threads=threads, blocks_per_multiprocessor=blocks_per_multiprocessor)


@cache
def program_of(
    kernel: Callable[..., None], *settings: Hashable, name: str, threads: int, blocks_per_sm: int = 1
) -> Program:
    """Defer `kernel(*settings, args)`. Equal calls give the same Program, so it is loaded only once."""
    return defer(partial(kernel, *settings), name, threads=threads, blocks_per_multiprocessor=blocks_per_sm)
