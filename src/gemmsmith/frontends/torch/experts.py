"""The steps of `runtime/experts.py` on tensors. Tracers and dispatch modes see them as two operators."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from gemmsmith.arrays.torch_tensors import native_dtype
from gemmsmith.frontends.torch.guards import mode_count
from gemmsmith.frontends.torch.operator import LIBRARY
from gemmsmith.runtime import experts


def _is_watched(x: Any) -> bool:
    is_traced = mode_count() or torch._C._is_tracing() or torch._C._are_functorch_transforms_active()
    return bool(is_traced or type(x) is not torch.Tensor or x.is_meta)


def sort_by_expert(ids: Any, groups: int, max_sms: int | None) -> Any:
    run = torch.ops.gemmsmith.sort_by_expert if _is_watched(ids) else experts.sort_by_expert
    return run(ids, groups, max_sms)


def route(logits: Any, top: int, renormalize: bool, max_sms: int | None) -> Any:
    """Return the experts and their weights. PyTorch computes the weights if they may be differentiated."""
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    run = torch.ops.gemmsmith.route if _is_watched(logits) else experts.route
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


for _name, _step, _schema in (
    (
        "sort_by_expert",
        experts.SORT,
        "(Tensor ids, SymInt groups, int? max_sms) -> (Tensor, Tensor, Tensor, Tensor)",
    ),
    ("route", experts.ROUTE, "(Tensor logits, int top, bool renormalize, int? max_sms) -> (Tensor, Tensor)"),
):
    LIBRARY.define(_name + _schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(_name, getattr(experts, _name), "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmsmith::{_name}", partial(_on_shapes, _step), lib=LIBRARY)
    torch.library.register_vmap(f"gemmsmith::{_name}", partial(_mapped, _name), lib=LIBRARY)
