"""The way of every call: look at the arrays, find the runner for arrays like them, and run it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol, cast

from gemmsmith.arrays import CPU, Description, HostLibrary, Library, library_of
from gemmsmith.backends import cuda, hip
from gemmsmith.backends.interface import Backend
from gemmsmith.components.expression import Expression
from gemmsmith.components.params import Params
from gemmsmith.engine.arithmetic import Options
from gemmsmith.engine.checks import Call, View, check_call
from gemmsmith.engine.launches import Recipe
from gemmsmith.engine.problems import problem_of
from gemmsmith.engine.runners import OnKernels, OnNumPy, Runner

_REMEMBERED_RUNNERS = 8192


class Signature(NamedTuple):
    """All that decides how a call runs. The hot path makes it as a plain tuple."""

    library: Library
    inputs: tuple[Description, ...]  # a, b and the epilogue's arrays
    out: Description | None
    out_dtype: Any
    expression_text: str
    params: Params | Recipe | None
    reads_a_and_b: bool
    options: Options | None

    def checked(self) -> Call:
        a, b, *operands = (View.of(self.library, x) for x in self.inputs)
        out = self.out and View.of(self.library, self.out)
        call = check_call(a, b, operands, out, self.out_dtype, Expression(self.expression_text), self.options)
        if self.reads_a_and_b:
            return call
        b_shape = (*b.shape[:-2], 0, b.shape[-1]) if len(b.shape) > 1 else (0,)
        return replace(call, a=a._replace(shape=(*a.shape[:-1], 0)), b=b._replace(shape=b_shape))


class _Runners(Protocol):
    def __call__(self, *signature: Any) -> Runner: ...

    def cache_clear(self) -> None: ...


class Site:
    """Runs calls, with CPU arrays going through `simulator` if there is one."""

    def __init__(self, simulator: Backend | None = None) -> None:
        self.simulator = simulator
        # Not a bound method, whose cycle would keep a finished simulation's memory until the next collection.
        self.runner: _Runners = lru_cache(_REMEMBERED_RUNNERS)(partial(_runner, simulator))
        _sites.add(self)


_sites: weakref.WeakSet[Site] = weakref.WeakSet()


def forget_runners() -> None:
    """Make every thread's next calls choose their kernels again."""
    for each in list(_sites):
        each.runner.cache_clear()


def backend_for(call: Call, simulator: Backend | None) -> Backend | None:
    if call.a.device == CPU:
        return simulator
    return hip.gpu(call.a.device) if hip.serves_pytorch() else cuda.gpu(call.a.device)


def _runner(simulator: Backend | None, *fields: Any) -> Runner:
    signature = Signature(*fields)
    call = signature.checked()
    backend = backend_for(call, simulator)
    if backend is None:
        return OnNumPy(call, cast(HostLibrary, signature.library))
    return OnKernels(call, problem_of(call), signature.library, backend, signature.params or Params())


site: ContextVar[Site] = ContextVar("site", default=Site())  # noqa: B039 (one cache, shared on purpose)


def inspect(
    inputs: Sequence[Any], out: Any
) -> tuple[Library, list[Any], list[int], tuple[Description, ...], Any]:
    """The library, the inputs with their values in memory, every address, and the descriptions."""
    kind = type(inputs[0])
    library = library_of(kind)
    arrays, addresses, descriptions, out_description = [], [], [], None
    for x in inputs:
        if type(x) is not kind:
            _check_library(x, library)
        array, address, description = library.inspect(x)
        arrays.append(array)
        addresses.append(address)
        descriptions.append(description)
    if out is not None:
        if type(out) is not kind:
            _check_library(out, library)
        address, out_description = library.inspect_output(out)
        addresses.append(address)
    return library, arrays, addresses, tuple(descriptions), out_description


def _check_library(x: Any, library: Library) -> None:
    other = library_of(type(x))
    if other is not library:
        raise TypeError(
            f"all the arrays must come from one library, and these are {library.name}'s and {other.name}'s"
        )


def _check_params(params: object) -> None:
    if not isinstance(params, Params | Recipe | None):
        raise TypeError(f"params must be a gs.Params, not {type(params).__name__}")


def run(
    inputs: Sequence[Any],
    expression: Expression,
    numbers: Sequence[float],
    out: Any,
    out_dtype: Any,
    params: Params | Recipe | None,
    reads_a_and_b: bool = True,
    options: Options | None = None,
) -> Any:
    """`inputs` are a, b and the expression's arrays."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():  # it must not follow the call to a launch
        return torch.compiler.disable(run)(
            inputs, expression, numbers, out, out_dtype, params, reads_a_and_b, options
        )
    if params is not None:
        _check_params(params)
    library, arrays, addresses, described, out_described = inspect(inputs, out)
    runner = site.get().runner(
        library, described, out_described, out_dtype, expression.text, params, reads_a_and_b, options
    )
    if out is not None:
        library.note_write(out)
    return runner(arrays, addresses, numbers, out)


def signature_of(
    inputs: Sequence[Any],
    expression: Expression,
    out: Any,
    out_dtype: Any,
    params: Params | Recipe | None,
    options: Options | None = None,
) -> Signature:
    _check_params(params)
    library, _, _, described, out_described = inspect(inputs, out)
    return Signature(library, described, out_described, out_dtype, expression.text, params, True, options)
