"""The operator's formula for `torch.utils.flop_counter.FlopCounterMode`."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from gemmsmith.core import subscripts
from gemmsmith.core.call import Call, formats_of
from gemmsmith.core.shapes import result_shape
from gemmsmith.formats.blocks import BlockPattern
from gemmsmith.formats.groups import SpreadGroups
from gemmsmith.formats.row_sums import RowSums
from gemmsmith.formats.structures import AllZeros, DualParts, OnlyDiagonal
from gemmsmith.lowering.einsum_order import steps_for

# This operator computes nothing. It shows a counter the FLOPs of a call that `gemmsmith.product` can't take.
_LIBRARY = torch.library.Library("gemmsmith", "FRAGMENT")
_LIBRARY.define("other_product(int flops) -> ()")
_LIBRARY.impl("other_product", lambda flops: None, "CompositeExplicitAutograd")


def count_flops_of(operator: Any, rebuilt: Callable[..., Any]) -> None:
    def formula(tensors: Any, outputs: int, sizes: Any, description: str, **_: Any) -> int:
        spec, arrays, _ = rebuilt(tensors, sizes, description)
        return _flops(spec.bind(arrays))

    register_formula(operator, formula)


def report_flops(call: Call) -> None:
    """Report to any active FLOP counter a call that ran outside the operator."""
    if any(hasattr(mode, "counter") for mode in _get_current_dispatch_mode_stack()):
        register_formula(torch.ops.gemmsmith.other_product, lambda flops, **_: flops)
        torch.ops.gemmsmith.other_product(_flops(call))


def register_formula(operator: Any, formula: Callable[..., int]) -> None:
    """Register the formula once the program has imported the counter, whose import is slow."""
    counter = sys.modules.get("torch.utils.flop_counter")
    if counter is None or operator in counter.flop_registry:
        return
    counter.register_flop_formula(operator, get_raw=True)(formula)
    for mode in _get_current_dispatch_mode_stack():  # a counter copies the registry when it is made
        if isinstance(active := getattr(mode, "counter", None), counter.FlopCounterMode):
            active.flop_registry.setdefault(operator, formula)


def _flops(call: Call) -> int:
    """Count a multiplication and an addition for each term, as PyTorch does. Epilogues count as nothing."""
    if call.options.subscripts is not None:
        (terms, output), shapes = subscripts.of_call(call), tuple([tuple(x.shape) for x in call.operands])
        sizes, steps = subscripts.extents(terms, shapes), steps_for(terms, output, shapes, True)
        products = [set("".join(step.terms)) for step in steps if step.b is not None and step.sums]
        return sum(2 * math.prod(sizes[i] for i in indices) for indices in products)
    total = 0
    for b in call.bs if call.options.reads_operands else ():
        flops = 2 * math.prod(result_shape(call._replace(bs=(b,)))) * call.a.shape[-1]
        for form in (*formats_of(call.a), *formats_of(b)):
            if type(form) is BlockPattern:
                blocks = form.by_rows
                flops = flops * blocks.count * math.prod(blocks.block) // max(1, math.prod(blocks.shape))
            elif type(form) is SpreadGroups:  # each token belongs to one group
                flops = 2 * math.prod(call.a.data.shape) * b.shape[-1]
            elif type(form) is OnlyDiagonal:
                flops //= max(1, call.a.shape[-1])
            elif type(form) is AllZeros or isinstance(form, RowSums):  # PyTorch counts no such sums
                flops = 0
        tangents = sum(DualParts in map(type, formats_of(x)) for x in (call.a, b))  # each is another product
        total += flops * (1 + tangents)
    return total
