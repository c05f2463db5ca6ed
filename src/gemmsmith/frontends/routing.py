"""Choose the front end for a call, by the kinds of its arrays."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from gemmsmith.arrays import is_foreign
from gemmsmith.core.call import Call, Spec
from gemmsmith.runtime.context import Signature
from gemmsmith.runtime.expert_layer import ExpertLayer

# Each module has `run(spec, arrays, numbers)` and `signature_of(spec, arrays)`. A framework's is imported
# only when one of its arrays comes, since the frameworks are optional.
_RUNTIME = "gemmsmith.runtime.dispatch"
_PYTORCH, _JAX, _FOREIGN = (f"gemmsmith.frontends.{x}" for x in ("torch.entry", "jax.dispatch", "foreign"))


def _find_module(kind: type) -> str:
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if "torch" in packages and issubclass(kind, sys.modules["torch"].Tensor):
        return _PYTORCH
    if packages & {"jax", "jaxlib"}:
        return _JAX
    return _FOREIGN if is_foreign(kind) else _RUNTIME


_module_for: Callable[[type], str] = cache(_find_module)


@cache
def _frontend_for(*kinds: type) -> Any:
    """Return the front end's module. Among NumPy's arrays, one of JAX or another library decides it."""
    modules = list(map(_module_for, kinds))
    name = _PYTORCH if modules[:1] == [_PYTORCH] else _JAX if _JAX in modules else _RUNTIME
    return importlib.import_module(_FOREIGN if name == _RUNTIME and _FOREIGN in modules else name)


def _run_any(spec: Spec, arrays: list[Any], numbers: Sequence[Any]) -> Any:
    return _frontend_for(*map(type, arrays)).run(spec, arrays, numbers)


class _Runners(dict[type, Callable[[Spec, list[Any], Sequence[Any]], Any]]):
    """This maps the class of a call's first array to the function that runs the call."""

    def __missing__(self, kind: type) -> Callable[[Spec, list[Any], Sequence[Any]], Any]:
        is_tensor = _module_for(kind) == _PYTORCH
        self[kind] = importlib.import_module(_PYTORCH).run if is_tensor else _run_any
        return self[kind]


RUNNERS = _Runners()


def dispatch(call: Call) -> Any:
    """Run a call. Return its result or its tuple of results, or None if it has outs."""
    spec, arrays, numbers = call.flatten()
    return RUNNERS[type(arrays[0]) if arrays else object](spec, arrays, numbers)


def dispatch_layer(first: Call, rest: Call, checked_groups: Callable[[], int], activate: Any) -> Any:
    """Run the ExpertLayer of these two Calls. `checked_groups` checks it, and counts its experts.

    `activate` is as in `ExpertLayer.run`.
    """
    (first_spec, arrays, numbers), (rest_spec, more, _) = first.flatten(), rest.flatten()
    layer = ExpertLayer(first_spec, rest_spec, len(arrays), len(arrays) + len(more))
    arrays += more
    steps = expert_steps_for(type(rest.a))
    if _module_for(type(rest.a)) == _PYTORCH and not activate:
        return steps.run_layer(layer, arrays, numbers, checked_groups)
    sorted_choices = steps.sort_by_expert(rest.a, checked_groups(), first.options.max_sms)
    return layer.run(arrays, numbers, sorted_choices, _run_any, activate)


def _find_expert_steps(kind: type) -> Any:
    """Return the module that has `route` and `sort_by_expert` for such arrays. Those aren't Calls."""
    name = _module_for(kind)
    if name == _FOREIGN:
        raise TypeError(
            f"a layer of experts takes NumPy's, PyTorch's, CuPy's or JAX's arrays, not a {kind.__name__}"
        )
    importlib.import_module(name)  # which registers the operators of the layer's products
    return importlib.import_module(f"{name.rpartition('.')[0]}.experts")


expert_steps_for: Callable[[type], Any] = cache(_find_expert_steps)


def signature_of(call: Call) -> Signature | None:
    """Return what the runtime would be given, or None if that is not one product, as with DTensors."""
    spec, arrays, _ = call.flatten()
    signature: Signature | None = _frontend_for(*map(type, arrays)).signature_of(spec, arrays)
    return signature
