"""Make the code that Inductor generates call a product directly, and not through PyTorch's dispatcher.

The dispatcher would convert every argument to C++ and back, which takes longer than the launch. The call
stays Inductor's usual one for an operator that it doesn't know, apart from the name that it is written with.
A call whose shapes never change gets a key of its own, by which it finds its plan with no guard.
"""

from __future__ import annotations

import uuid
from typing import Any

import torch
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
    return results
