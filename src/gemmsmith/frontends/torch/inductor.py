"""Make the code that Inductor generates call a product directly, and not through PyTorch's dispatcher.

The dispatcher would convert every argument to C++ and back, which takes longer than the launch. The call
stays Inductor's usual one for an operator that it doesn't know, apart from the name that it is written with.
A call whose shapes never change gets a key of its own, by which it finds its plan with no guard.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.ir import MultiOutput
from torch._inductor.lowering import fallback_handler, register_lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import has_free_symbols

_PRODUCT = torch.ops.gemmsmith.product.default
# Inductor's cache on disk keeps this name, so `operator_kernels.py` must go on defining it.
_KERNEL_FOR_SITE = "torch.ops.gemmsmith.product.default.kernel_for_site"


@register_lowering(_PRODUCT, type_promotion_kind=None)  # type: ignore[untyped-decorator]
def _lower(*args: Any) -> Any:
    results = fallback_handler(_PRODUCT, add_to_fallback_set=False)(*args)
    (call,) = results[0].data.data.inputs
    is_dynamic = has_free_symbols([x.meta["val"] for x in V.graph.current_node.all_input_nodes])
    call.python_kernel_name = f"{_KERNEL_FOR_SITE}({None if is_dynamic else uuid.uuid4().hex!r})"
    for x in results:  # they are new, but Inductor would expect them to be as badly aligned as any input
        V.graph.unaligned_buffers.discard(x.get_name())
    return results


def call_directly(operator: Any, kernel: Callable[..., Any]) -> None:
    """Do the same for an operator with one result, whose `kernel` finds its own plan."""
    operator.kernel = kernel

    @register_lowering(operator, type_promotion_kind=None)  # type: ignore[untyped-decorator]
    def lower(*args: Any) -> Any:
        result = fallback_handler(operator, add_to_fallback_set=False)(*args)
        call = result.data.data
        (call.inputs[0] if isinstance(call, MultiOutput) else call).python_kernel_name += ".kernel"
        return result
