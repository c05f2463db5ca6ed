"""Define `torch.ops.gemmsmith.product`, the operator that tracers and dispatch modes see for any product.

Its arguments are the call's tensors, its integers, and its serialized spec. `operator_kernels.py` implements
it.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import torch

from gemmsmith.arrays.torch_tensors import native_dtype
from gemmsmith.core import subscripts
from gemmsmith.core.call import PLAIN, Spec, formats_of
from gemmsmith.core.dtypes import types_for
from gemmsmith.core.reductions import output_shapes
from gemmsmith.core.semirings import RecordedSemiring
from gemmsmith.core.term_sums import TermSum
from gemmsmith.frontends import serial
from gemmsmith.frontends.torch import format_1
from gemmsmith.frontends.torch.flops import count_flops_of
from gemmsmith.frontends.torch.guards import mode_count
from gemmsmith.lowering.entry import is_real_and_dense
from gemmsmith.planner.launches import Recipe

LIBRARY = torch.library.Library("gemmsmith", "DEF")
# DTensor's cache of sharding rules ignores whatever comes before the first int, so the text comes after one.
_SCHEMA = "(Tensor[] tensors, int outputs, SymInt[] sizes, str description) -> Tensor[]"
LIBRARY.define(f"product{_SCHEMA}", tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
# A CUDA graph would freeze a number that is read from a CPU tensor, so Inductor must leave such a call out.
LIBRARY.define(
    f"product.host_numbers{_SCHEMA}", tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
)
OVERLOADS = "product", "product.host_numbers"


def overload_for(tensors: Sequence[Any]) -> Any:
    product = torch.ops.gemmsmith.product
    has_host_numbers = not tensors[0].is_cpu and any(x.is_cpu for x in tensors)
    return product.host_numbers if has_host_numbers else product.default


def fits_operator(spec: Spec, tensors: Sequence[Any]) -> bool:
    return (
        not (spec.tile_epilogue or isinstance(spec.options.params, Recipe))
        and (not spec.operator or isinstance(spec.operator.kind, RecordedSemiring | TermSum))
        and not any(form for out in spec.outs for form in formats_of(out))
        and is_real_and_dense(spec, tensors)
    )


def call_operator(spec: Spec, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
    """Run a call through the operator. The call must have no outs."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import, and only tracers need it
    from torch.fx.experimental.symbolic_shapes import has_static_value

    tensors, sizes, placed = list(tensors), list[Any](), list[Any]()
    for x in numbers:
        if isinstance(x, torch.SymFloat) and not has_static_value(x):
            # A float that changes causes a recompilation each time, unless it is only used with tensors.
            x = torch.ones((), dtype=torch.float64, device="cpu") * x
        if isinstance(x, torch.Tensor):
            placed.append(["tensor", len(tensors)])
            tensors.append(x)
        elif isinstance(x, torch.SymInt) or (type(x) is int and abs(x) < 2**62):
            placed.append(["size", len(sizes)])
            sizes.append(x)
        else:
            placed.append(
                float(x) if isinstance(x, torch.SymFloat) else bool(x) if isinstance(x, torch.SymBool) else x
            )
    if torch._C._current_graph_task_id() >= 0 and (mode := get_proxy_mode()) is not None:
        # The compiler merges equal calls that return lists even if their results are two parameters'
        # gradients, which would then share their memory. So each call in a backward graph gets a size that
        # nothing reads.
        sizes.append(len(mode.tracer.graph.nodes))
    count_flops_of(torch.ops.gemmsmith.product, rebuilt)
    expression = spec.epilogue.expression
    results = overload_for(tensors)(tensors, expression.outputs, sizes, serial.serialized(spec, placed))
    return tuple(results) if expression.returns_tuple else results[0]


def rebuilt(
    tensors: Sequence[Any], sizes: Sequence[Any], description: str
) -> tuple[Spec, list[Any], list[Any]]:
    """Return the spec, the tensors and the numbers that `call_operator` was given."""
    if description[0] != "{":
        spec, arrays, numbers = format_1.call_of(tensors, sizes, description).flatten()
        return spec, arrays, list(map(_value, numbers))
    spec, placed = serial.parsed(description)
    arrays, numbers = list(tensors), []
    for x in placed:
        if type(x) is tuple and x[0] == "tensor":
            arrays.pop()
            x = _value(tensors[x[1]])
        numbers.append(sizes[x[1]] if type(x) is tuple else x)
    return spec, arrays, numbers


def _value(number: Any) -> Any:
    """Return the value of a number that was passed in a tensor, or the tensor itself while tracing."""
    return number.item() if type(number) is torch.Tensor and not mode_count() else number


def empty_results(spec: Spec, tensors: Sequence[Any]) -> list[Any]:
    """Return new row-major results, for tensors that may have no values. Symbolic sizes are checked later."""
    if len(devices := {str(x.device) for x in tensors}) > 1:
        raise ValueError(f"all the arrays must be on one device, not on {' and '.join(sorted(devices))}")
    call = spec.bind(tensors)
    is_known = all(type(size) is int for x in tensors for size in x.shape)
    shapes = output_shapes(call, checked=is_known)
    dtypes = list(map(native_dtype, types_for(spec, tensors).results))
    if not call.bs and call.epilogue == PLAIN and call.options.out_dtype is None:
        (term,), output = subscripts.of_call(call)
        dtypes = [call.a.dtype] if set(term) == set(output) else dtypes  # a copy widens nothing
    return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


def _on_shapes(tensors: Sequence[Any], outputs: int, sizes: Sequence[Any], description: str) -> list[Any]:
    if "torch._inductor.lowering" in sys.modules:  # Inductor finds a graph's shapes before it lowers it
        importlib.import_module("gemmsmith.frontends.torch.inductor")
    return empty_results(*rebuilt(tensors, sizes, description)[:2])


for _name in OVERLOADS:
    torch.library.register_fake(f"gemmsmith::{_name}", _on_shapes, lib=LIBRARY)
count_flops_of(torch.ops.gemmsmith.product, rebuilt)
