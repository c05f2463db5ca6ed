"""A norm in one kernel. Ours has no gradient, so PyTorch's takes the calls that need one."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import rms_norm

from gemmsmith.arrays import library_of
from gemmsmith.core.problem import VECTOR_BYTES
from gemmsmith.core.view import View
from gemmsmith.frontends.torch.autograd import wants_gradient
from gemmsmith.frontends.torch.dispatch import add_shortcut, with_shortcuts
from gemmsmith.frontends.torch.guards import recognizer
from gemmsmith.kernels.copies import norm as kernel
from gemmsmith.runtime.binding import BoundPlan, one_step
from gemmsmith.runtime.context import backend_for, current
from gemmsmith.torch.choice import is_on_hopper

_MOST_ROWS = 2**31 - 2**10


def norm(x: Any, weight: Any, epsilon: float, offset: float) -> Any:
    """Return `x * rsqrt(mean(x * x) + epsilon) * (offset + weight)`, where the offset is 0 or 1."""
    if x.is_cuda and (y := by_our_kernel(x, weight, epsilon, offset)) is not None:
        return y
    if x.shape[-1:] != weight.shape:  # they broadcast, or they are an error
        return (rms_norm(x, x.shape[-1:], None, epsilon) * (offset + weight)).to(x.dtype)
    if not offset:
        return rms_norm(x, weight.shape, weight, epsilon).to(x.dtype)
    y = rms_norm(x, weight.shape, None, epsilon)  # adding 1 to a 16-bit weight would lose its digits
    return torch.addcmul(y, y, weight).to(x.dtype)


def layer_norm(module: Any, x: Any) -> Any:
    """Call an `nn.LayerNorm` that has no hook. Our kernel takes the host half as long as PyTorch's."""
    weight, bias = module._parameters["weight"], module._parameters["bias"]
    y = by_our_kernel(x, weight, module.eps, 0.0, bias) if x.is_cuda else None
    return module(x) if y is None else y


def by_our_kernel(x: Any, weight: Any, epsilon: float, offset: float, bias: Any = None) -> Any:
    """Return the norm from our kernel, or None if the kernel can't take these tensors."""
    tensors = [x, weight] if bias is None else [x, weight, bias]
    return _run((kernel, epsilon, offset, len(tensors)), tensors, ())


@with_shortcuts
def _run(key: Any, settings: Any, tensors: list[Any], *_: Any) -> Any:
    if not (recognize := key and recognizer(tensors, ())):
        return None
    plan = None if wants_gradient(tensors) else _bound(tensors, *settings[1:3])
    add_shortcut(current.get().shortcuts, key, recognize, plan or (lambda *_: None))
    return plan and plan(tensors, [x.data_ptr() for x in tensors], ())


def _bound(tensors: list[Any], epsilon: float, offset: float) -> BoundPlan | None:
    x, weight, *_ = tensors
    row_bytes = weight.numel() * weight.itemsize
    if any((y.shape, y.dtype, y.device) != (x.shape[-1:], x.dtype, x.device) for y in tensors[1:]):
        return None
    if not (x.numel() and all(y.is_contiguous() for y in tensors) and is_on_hopper(x)):
        return None
    if (rows := x.numel() // len(weight)) > _MOST_ROWS or row_bytes > kernel.MOST_ROW_BYTES:
        return None
    if row_bytes % VECTOR_BYTES or any(y.data_ptr() % VECTOR_BYTES for y in tensors):
        return None
    library = library_of(type(x))
    view = View.of(library, library.describe(x))
    shapes = (rows, len(weight)), *[(len(weight),) for _ in tensors[1:]], (rows, len(weight))
    regions = [View.row_major(shape, view.dtype, view.device, i).region for i, shape in enumerate(shapes)]
    backend = backend_for(view.device, current.get().simulator)
    assert backend is not None
    bias = regions[2] if len(tensors) > 2 else None
    start = backend.bind([kernel.launch(regions[0], regions[1], bias, regions[-1], epsilon, offset)])
    allocator = library.allocator(view.shape, view.dtype, view.device)
    return one_step(start, [allocator], library.stream_getter(view.device), returns_tuple=False)
