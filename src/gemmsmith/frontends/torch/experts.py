"""A layer of experts on tensors.

A layer like an earlier one passes one guard, and then runs that layer's four plans. Tracers and dispatch
modes see its three products, and the steps of `runtime/experts.py` as two more operators.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch.autograd import forward_ad

from gemmsmith.arrays import library_of
from gemmsmith.arrays.torch_tensors import native_dtype
from gemmsmith.core.call import Spec
from gemmsmith.frontends.torch import dispatch
from gemmsmith.frontends.torch.guards import is_autocasting, is_traced, recognizer
from gemmsmith.frontends.torch.operator import LIBRARY
from gemmsmith.runtime import experts
from gemmsmith.runtime.binding import BoundPlan
from gemmsmith.runtime.context import current
from gemmsmith.runtime.expert_layer import ExpertLayer, products_of
from gemmsmith.runtime.overlaps import written_slots


@dispatch.with_shortcuts
def run_layer(
    key: Any, layer: ExpertLayer, tensors: list[Any], numbers: Sequence[Any], count_experts: Callable[[], int]
) -> Any:
    shortcuts, ids = current.get().shortcuts, tensors[layer.ids_slot]
    groups, max_sms = count_experts(), layer.first.options.max_sms
    recognize = key and recognizer(tensors, [layer.ids_slot + i for i in written_slots(layer.rest)])
    if not recognize:
        return layer.run(tensors, numbers, sort_by_expert(ids, groups, max_sms), dispatch.run)
    library, plans = library_of(type(ids)), []
    sort = experts.plan_of(experts.SORT, library, library.describe(ids), (groups,), max_sms)

    def plan_and_run(spec: Spec, given: list[Any], numbers: Sequence[Any]) -> Any:
        result = dispatch.run(spec, given, numbers)
        plans.append(partial(_in_autocast, spec) if is_autocasting() else dispatch.plan_for(spec, given))
        return result

    result = layer.run(tensors, numbers, sort(ids.data_ptr())[0], plan_and_run)
    dispatch.add_shortcut(shortcuts, key, recognize, _chain(layer, sort, plans))
    return result


def _in_autocast(spec: Spec, tensors: Sequence[Any], _: list[int], numbers: Sequence[Any]) -> Any:
    """The layer's guard doesn't know autocast's dtype, so each product is looked up again."""
    return dispatch.run(spec, list(tensors), numbers)


def _chain(layer: ExpertLayer, sort: experts.StepPlan, plans: Sequence[BoundPlan]) -> BoundPlan:
    """Return a plan that runs the others. What they allocate is alike every time, so it needs no guard."""
    (first, down, combine), ids_slot = plans, layer.ids_slot
    of_first, of_down, of_combine = (itemgetter(*x.slots) for x in products_of(layer))

    def run(tensors: list[Any], addresses: list[int], numbers: Sequence[Any]) -> Any:
        sorted_choices, their_addresses = sort(addresses[ids_slot])
        tensors += sorted_choices
        addresses += their_addresses
        for plan, pick, own in ((first, of_first, numbers), (down, of_down, ())):
            tensors.append(result := plan(pick(tensors), [*pick(addresses)], own))
            addresses.append(result.data_ptr())
        return combine(of_combine(tensors), [*of_combine(addresses)], ())

    return run


def is_watched(x: Any) -> bool:
    return bool(is_traced() or type(x) is not torch.Tensor or x.is_meta)


def sort_by_expert(ids: Any, groups: int, max_sms: int | None) -> Any:
    run = torch.ops.gemmsmith.sort_by_expert if is_watched(ids) else experts.sort_by_expert
    return run(ids, groups, max_sms)


def route(logits: Any, top: int, renormalize: bool, max_sms: int | None) -> Any:
    """Return the experts and their weights. PyTorch computes the weights if they may be differentiated."""
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    run = torch.ops.gemmsmith.route if is_watched(logits) else experts.route
    if not (is_transformed or (logits.requires_grad and torch.is_grad_enabled())):
        return run(logits, top, renormalize, max_sms)
    ids, _ = run(logits.detach(), top, renormalize, max_sms)
    if renormalize:
        return ids, logits.gather(1, ids.long()).float().softmax(1)
    return ids, logits.float().softmax(1).gather(1, ids.long())


def _on_shapes(step: experts.Step, x: Any, *settings: Any) -> tuple[Any, ...]:
    outlines = step.results(x, *settings[:-1])
    return tuple([x.new_empty(shape, dtype=native_dtype(dtype)) for shape, dtype in outlines])


def _mapped(name: str, _: Any, axes: Any, x: Any, *settings: Any) -> tuple[Any, int]:
    """The rule for `vmap`. Tokens are routed all at once, but each layer needs a sort of its own."""
    run, x = getattr(torch.ops.gemmsmith, name), x.movedim(axes[0], 0)
    if name == "route":
        return tuple([y.unflatten(0, x.shape[:2]) for y in run(x.flatten(0, 1), *settings)]), 0
    return tuple(map(torch.stack, zip(*[run(y, *settings) for y in x], strict=True))), 0


_SCHEMAS = {
    "sort_by_expert": "(Tensor ids, SymInt groups, int? max_sms) -> (Tensor, Tensor, Tensor, Tensor)",
    "route": "(Tensor logits, int top, bool renormalize, int? max_sms) -> (Tensor, Tensor)",
}
for _name, _step in (("sort_by_expert", experts.SORT), ("route", experts.ROUTE)):
    LIBRARY.define(_name + _SCHEMAS[_name], tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(_name, getattr(experts, _name), "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmsmith::{_name}", partial(_on_shapes, _step), lib=LIBRARY)
    torch.library.register_vmap(f"gemmsmith::{_name}", partial(_mapped, _name), lib=LIBRARY)
