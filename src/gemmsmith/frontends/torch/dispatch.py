"""Dispatch every call on PyTorch's tensors.

A call on tensors like those of an earlier one goes straight to that call's plan, whether the plan only
launches kernels, casts for autocast first, or records a node for autograd.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith.arrays import library_of
from gemmsmith.autodiff.batching import has_vectors, runner_as_matrices
from gemmsmith.autodiff.derivative import refusal
from gemmsmith.core.branches import has_different_widths
from gemmsmith.core.call import Operand, Part, Spec
from gemmsmith.formats.structures import Conjugates
from gemmsmith.frontends.torch import autograd, branches, operator, transforms
from gemmsmith.frontends.torch.autocast import casts_for
from gemmsmith.frontends.torch.autograd import Node, Product, wants_gradient
from gemmsmith.frontends.torch.flops import report_flops
from gemmsmith.frontends.torch.guards import Recognizer, is_autocasting, mode_count, recognizer
from gemmsmith.frontends.torch.mixed_types import promoted, promotion_for
from gemmsmith.frontends.torch.outs import into_outs
from gemmsmith.frontends.torch.subclasses import through_torch_function
from gemmsmith.runtime import dispatch
from gemmsmith.runtime.binding import BoundPlan
from gemmsmith.runtime.context import MOST_PLANS, Signature, current
from gemmsmith.runtime.overlaps import written_slots

_MOST_PER_KEY = 16  # shortcuts, which are tried from the newest to the oldest
_is_grad_enabled, _current_context = torch.is_grad_enabled, current.get


def with_shortcuts(first_call: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that runs a call by its shortcut, or else by `first_call`, which may add one.

    That gets the key for `add_shortcut` before the call's arguments. The key is None if there can be none.
    """

    def run(spec: Any, tensors: list[Any], numbers: Sequence[Any], more: Any = None) -> Any:
        try:
            key = spec, tensors[0].shape, tensors[-1].shape, _is_grad_enabled()
            known = _current_context().shortcuts.get(key, ())
        except (AttributeError, RuntimeError, TypeError):  # no tensor, a nested one, or symbolic sizes
            key, known = None, ()
        for recognize, plan in known:
            if addresses := recognize(tensors):
                return plan(tensors, addresses, numbers)
        return first_call(key, spec, tensors, numbers, more)

    return run


@with_shortcuts
def run(key: Any, spec: Spec, tensors: list[Any], numbers: Sequence[Any], otherwise: Any) -> Any:
    """Return the result or the tuple of results, or None if the call has outs."""
    shortcuts, recognize = _current_context().shortcuts, key and recognizer(tensors, written_slots(spec))
    if not recognize:
        return (otherwise or _run_unusual)(spec, tensors, numbers)
    recognize, plan = _shortcut(spec, tensors, recognize)
    add_shortcut(shortcuts, key, recognize, plan)
    return plan(tensors, recognize(tensors), numbers)


def add_shortcut(
    shortcuts: dict[Any, Any], key: Any, recognize: Callable[..., Any], plan: BoundPlan | None
) -> None:
    remember(shortcuts, key, ((recognize, plan), *shortcuts.get(key, ())[: _MOST_PER_KEY - 1]))


def remember(shortcuts: dict[Any, Any], key: Any, value: Any) -> None:
    if len(shortcuts) >= MOST_PLANS:
        shortcuts.clear()
    shortcuts[key] = value


PYTORCH = autograd.framework_with(run)


def signature_of(spec: Spec, tensors: list[Any]) -> Signature | None:
    if _has_dtensor(tensors):
        return None
    with torch.no_grad():
        if all(map(torch.is_tensor, tensors)) and (casts := casts_for(spec, tensors)):
            spec, tensors = casts.spec, casts.applied(tensors)
        if all(map(torch.is_tensor, tensors)):
            spec, tensors = promoted(spec, tensors)
        return dispatch.signature_of(*without_conjugates(spec, tensors))


def _shortcut(spec: Spec, tensors: list[Any], recognize: Recognizer) -> tuple[Any, BoundPlan]:
    """Return a guard that recognizes calls like this one, and the plan for them. The tensors are plain."""
    if not (is_autocasting() and (casts := casts_for(spec, tensors))):
        return recognize, plan_for(spec, tensors)
    device, get_dtype = tensors[0].device.type, torch.get_autocast_dtype

    def recognize_in_autocast(given: Sequence[Any]) -> list[int] | None:
        return recognize(given) if get_dtype(device) is casts.dtype else None

    if casts.slots:
        return recognize_in_autocast, lambda given, _, numbers: run(casts.spec, casts.applied(given), numbers)
    return recognize_in_autocast, plan_for(casts.spec, tensors)


def plan_for(spec: Spec, tensors: list[Any]) -> BoundPlan:
    def bind(own: Spec) -> BoundPlan:
        with torch.no_grad():
            plan: BoundPlan = current.get().bound_plan(
                *dispatch.signature_of(*without_conjugates(own, tensors))
            )
        return plan

    if promotion := promotion_for(spec, tensors):
        if promotion.copies:
            return lambda given, _, numbers: run(*promoted(spec, list(given)), numbers)
        spec = promotion.spec
    if not wants_gradient(tensors):
        return bind(spec)
    return _differentiable(spec, tensors, bind, autograd.apply_to_plain_tensors)


def _differentiable(
    spec: Spec, tensors: list[Any], bind: Callable[[Spec], BoundPlan], apply: Callable[..., Any]
) -> BoundPlan:
    if not spec.outs and has_vectors(spec.bind(tensors)):
        bind(spec)  # so that errors name the shapes that the caller gave
        autograd.derivative_for(spec, tensors, [x.requires_grad for x in tensors])
        as_matrices = runner_as_matrices(PYTORCH, spec, [x.detach() for x in tensors])
        return lambda given, _, numbers: as_matrices(given, numbers)
    if not spec.outs and has_different_widths(spec.bind(tensors)):
        return branches.with_gradients(PYTORCH, spec, tensors, bind, apply)
    node = Node(PYTORCH, spec, tensors, bind)
    return lambda given, addresses, numbers: apply((node, addresses, numbers), *given)


def _run_unusual(spec: Spec, tensors: list[Any], numbers: Sequence[Any]) -> Any:
    """Run a call that PyTorch traces, transforms or shards, or whose tensors must first be resolved."""
    if not all(map(torch.is_tensor, tensors)):
        with torch.no_grad():  # or the error would blame a gradient
            return dispatch.run(spec, tensors, numbers)
    if any(x.is_nested for x in tensors):
        raise TypeError(
            "gemmsmith's functions take no nested tensor. Use `gemmsmith.torch.Linear`, or pass `x.values()`."
        )
    is_rewritten = _has_dtensor(tensors) or transforms.is_transformed(tensors)
    if is_rewritten and has_different_widths(spec.bind(tensors)):
        return branches.one_by_one(PYTORCH, spec, tensors, numbers)
    if _has_dtensor(tensors):
        from gemmsmith.frontends.torch import sharding

        return sharding.run(PYTORCH, spec.bind(tensors, numbers))
    if casts := casts_for(spec, tensors):
        spec, tensors = casts.spec, casts.applied(tensors)
    spec, tensors = promoted(spec, tensors)
    if transforms.is_transformed(tensors):
        return transforms.run(PYTORCH, spec, tensors, numbers)
    if is_watched(tensors):
        if operator.fits_operator(spec, tensors):
            return _through_operator(spec, tensors, numbers)
        for x in tensors:
            library_of(type(x)).inspect(x.detach())  # refuses a tracer that would miss the product
        return through_torch_function(
            lambda given: run_with_gradient(spec, given, numbers, _counted), tensors
        )
    return run_with_gradient(spec, tensors, numbers, run_on_values)


def run_with_gradient(
    spec: Spec, tensors: list[Any], numbers: Sequence[Any], compute: Callable[..., Any]
) -> Any:
    """Run a call, with an autograd node if needed. `compute(spec, tensors, numbers)` runs it without one."""
    if not wants_gradient(tensors) or torch._C._is_tracing():
        return compute(spec, tensors, numbers)

    def bind(own: Spec) -> BoundPlan:
        return lambda given, _, numbers: compute(own, list(given), numbers)

    return _differentiable(spec, tensors, bind, Product.apply)(tensors, [], numbers)


def run_on_values(spec: Spec, tensors: list[Any], numbers: Sequence[Any]) -> Any:
    return dispatch.run(*without_conjugates(spec, tensors), numbers)


def _counted(spec: Spec, tensors: list[Any], numbers: Sequence[Any]) -> Any:
    results = run_on_values(spec, tensors, numbers)
    report_flops(spec.bind(tensors))
    return results


def _has_dtensor(tensors: Sequence[Any]) -> bool:
    distributed = sys.modules.get("torch.distributed.tensor")
    return distributed is not None and any(isinstance(x, distributed.DTensor) for x in tensors)


def is_watched(tensors: Sequence[Any]) -> bool:
    """Return whether a mode or a subclass must see the call, or the tensors have no values."""
    return bool(mode_count()) or any(
        x.is_meta or (type(x) is not torch.Tensor and _overrides_operators(type(x))) for x in tensors
    )


def _overrides_operators(kind: Any) -> bool:
    has_function = kind.__torch_function__ is not torch.nn.Parameter.__torch_function__
    return has_function or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def without_conjugates(spec: Spec, tensors: list[Any]) -> tuple[Spec, list[Any]]:
    """Move each lazy conjugation into the spec, which saves a copy."""
    written = written_slots(spec)
    slots = [i for i, x in enumerate(tensors) if torch.is_tensor(x) and x.is_conj() and i not in written]
    if not slots:
        return spec, tensors
    marked = [
        Operand(x.conj(), encoding=Part(Conjugates())) if i in slots else x for i, x in enumerate(tensors)
    ]
    return spec.bind(marked).flatten()[:2]


def _through_operator(spec: Spec, tensors: list[Any], numbers: Sequence[Any]) -> Any:
    if not spec.outs:
        return operator.call_operator(spec, tensors, numbers)
    if wants_gradient(tensors):
        raise autograd.with_remedy(refusal("a product with `out=`"))
    return into_outs(operator.call_operator, spec, tensors, numbers)
