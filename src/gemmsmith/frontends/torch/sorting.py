"""`torch.ops.gemmsmith.sort_by_expert`, which is how whatever traces a program sees the sort in `gs.moe`."""

from __future__ import annotations

from typing import Any

import torch

from gemmsmith.frontends.torch.guards import mode_count
from gemmsmith.frontends.torch.operator import LIBRARY
from gemmsmith.runtime import sorting
from gemmsmith.runtime.sorting import Sorted


def sort_by_expert(ids: Any, groups: int, max_sms: int | None) -> Sorted:
    is_watched = mode_count() or torch._C._is_tracing() or torch._C._are_functorch_transforms_active()
    if is_watched or type(ids) is not torch.Tensor or ids.is_meta:
        return Sorted(*torch.ops.gemmsmith.sort_by_expert(ids, groups, max_sms))
    return sorting.sort_by_expert(ids, groups, max_sms)


def _on_shapes(ids: Any, groups: int, max_sms: int | None) -> tuple[Any, ...]:
    return tuple([ids.new_empty(shape, dtype=torch.int32) for shape in sorting.shapes_of(ids, groups)])


LIBRARY.define(
    "sort_by_expert(Tensor ids, SymInt groups, int? max_sms) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
LIBRARY.impl(
    "sort_by_expert", lambda *given: tuple(sorting.sort_by_expert(*given)), "CompositeExplicitAutograd"
)
torch.library.register_fake("gemmsmith::sort_by_expert", _on_shapes, lib=LIBRARY)
