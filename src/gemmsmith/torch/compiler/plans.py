"""Plan a call on a graph's fake tensors, at the sizes that the graph was traced with."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, has_free_symbols

from gemmsmith.arrays import library_of
from gemmsmith.backends import workers
from gemmsmith.backends.cuda import binaries
from gemmsmith.core.call import Call
from gemmsmith.core.problem import VECTOR_BYTES
from gemmsmith.lang import Program
from gemmsmith.planner.launches import Launches
from gemmsmith.runtime.context import Signature, plans_of
from gemmsmith.torch.choice import is_on_hopper
from gemmsmith.torch.compiler.nodes import call_of, hints, value_of


def traced_plans(call: Call) -> list[Launches]:
    """The call's arrays are nodes. There are no plans off Hopper, or if some size depends on data."""
    spec, nodes, _ = call.flatten()
    values = list(map(value_of, nodes))
    if not is_on_hopper(values[0]) or free_unbacked_symbols(values):
        return []
    return plans_of(Signature(spec, library_of(torch.Tensor), tuple(map(_description, values))))[1]


def _description(x: Any) -> Any:
    (offset,) = hints([x.storage_offset()])
    return x.dtype, hints(x.shape), hints(x.stride()), x.get_device(), offset * x.itemsize % VECTOR_BYTES


def programs_of(nodes: Sequence[Node]) -> Iterator[Program]:
    """Yield the kernels of these nodes of our operator. Those whose sizes vary need stand-ins too."""
    calls = {(x.args[-1], str([value_of(y) for y in x.args[0]])): x for x in nodes}  # layers are alike
    for node in calls.values():
        for plan in traced_plans(call) if (call := call_of(node)) else ():
            yield from (x.program for x in plan.launches)
            if has_free_symbols([value_of(x) for x in node.args[0]]) and not plan.is_pinned:
                yield from plan.programs_for_other_rows()


def compile_kernels(nodes: Sequence[Node]) -> None:
    """Compile them side by side. The first call would compile one after the other."""
    if limit := workers.limit():
        programs = programs_of([x for x in nodes if value_of(x)[0].is_cuda])
        binaries.compile_together(programs, "sm_90", 2 * limit)
