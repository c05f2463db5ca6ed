"""What runs when PyTorch's dispatcher, or Inductor's code, calls `torch.ops.gemmsmith.product`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from gemmsmith.core.call import Spec
from gemmsmith.frontends.torch import operator, transforms
from gemmsmith.frontends.torch.autograd import wants_gradient
from gemmsmith.frontends.torch.dispatch import (
    PYTORCH,
    is_watched,
    plan_for,
    remember,
    run,
    run_on_values,
    run_with_gradient,
    signature_of,
)
from gemmsmith.frontends.torch.guards import is_autocasting, recognizer
from gemmsmith.frontends.torch.outs import listed
from gemmsmith.runtime.context import current

_is_grad_enabled, _current_context = torch.is_grad_enabled, current.get


def _run_rebuilt(tensors: Sequence[Any], sizes: Sequence[Any], description: str, otherwise: Any) -> list[Any]:
    if is_autocasting():
        with torch._C._DisableAutocast():  # the casts were made before the operator was called
            return _run_rebuilt(tensors, sizes, description, otherwise)
    spec, arrays, numbers = operator.rebuilt(tensors, sizes, description)
    if spec.options.subscripts is None or wants_gradient(arrays) or is_watched(arrays):
        return listed(run(spec, arrays, numbers, otherwise))
    outs = operator.empty_results(spec, arrays)  # an einsum would otherwise choose its results' strides
    run(spec.with_outs(len(arrays), len(outs)), arrays + outs, numbers, run_on_values)
    return outs


def _backend_kernel(
    tensors: Sequence[Any], outputs: int, sizes: Sequence[Any], description: str
) -> list[Any]:
    if _is_grad_enabled():
        with torch.no_grad():
            return _run_rebuilt(tensors, sizes, description, run_on_values)
    return _run_rebuilt(tensors, sizes, description, run_on_values)


def _autograd_kernel(
    tensors: Sequence[Any], outputs: int, sizes: Sequence[Any], description: str
) -> list[Any]:
    """The operator's Autograd kernel. Plain tensors run their plan from here, with no second dispatch."""

    def unusual(spec: Spec, arrays: list[Any], numbers: Sequence[Any]) -> Any:
        if transforms.is_transformed(arrays):
            return transforms.run(PYTORCH, spec, arrays, numbers)
        if wants_gradient(arrays):
            return run_with_gradient(spec, arrays, numbers, operator.call_operator)
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(operator.overload_for(tensors)(tensors, outputs, sizes, description))

    return _run_rebuilt(tensors, sizes, description, unusual)


def _kernel_for_site(site: str | None) -> Callable[..., list[Any]]:
    """Return the kernel for one line of Inductor's code, which has a `site` if its shapes never change."""
    if site is None:
        return _autograd_kernel
    return _current_context().shortcuts.get(site) or partial(_first_at_site, site)


def _first_at_site(site: str, tensors: Sequence[Any], *rest: Any) -> list[Any]:
    """Run the first call at a site, and cache a kernel for later ones.

    That kernel checks only the tensors' addresses, since the compiler's guards cover the rest.
    """
    spec, arrays, numbers = operator.rebuilt(tensors, *rest[1:])
    is_usual = spec.options.subscripts is None and len(arrays) == len(tensors) and not wants_gradient(arrays)
    if not (is_usual and recognizer(arrays, ())) or any(x.data_ptr() & 15 for x in arrays):
        return _autograd_kernel(tensors, *rest)
    shortcuts = _current_context().shortcuts
    if (signature := signature_of(spec, arrays)) and signature not in shortcuts:
        _current_context().prepare(signature)  # which compiles no stand-ins, since M is fixed
        remember(shortcuts, signature, True)
    plan = plan_for(spec, arrays)

    def kernel(tensors: Sequence[Any], outputs: int, sizes: Sequence[Any], description: str) -> list[Any]:
        addresses = []
        for x in tensors:
            if (address := x.data_ptr()) & 15 or not address:
                return _autograd_kernel(tensors, outputs, sizes, description)
            addresses.append(address)
        return listed(plan(tensors, addresses, numbers))

    remember(shortcuts, site, kernel)
    return kernel(tensors, *rest)


for _name in operator.OVERLOADS:
    operator.LIBRARY.impl(_name, _backend_kernel, "CompositeExplicitAutograd")
    operator.LIBRARY.impl(_name, _autograd_kernel, "Autograd")
torch.ops.gemmsmith.product.default.kernel_for_site = _kernel_for_site  # for `inductor.py`
