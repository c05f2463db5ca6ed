"""An RMS norm in one kernel. Ours has no gradient, so PyTorch's takes the calls that need one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import rms_norm

from gemmsmith.arrays import library_of
from gemmsmith.core.problem import VECTOR_BYTES
from gemmsmith.core.view import View
from gemmsmith.frontends.torch.autograd import wants_gradient
from gemmsmith.frontends.torch.guards import Recognizer, recognizer
from gemmsmith.kernels.copies import rms_norm as kernel
from gemmsmith.runtime.context import MOST_PLANS, backend_for, current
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


def by_our_kernel(x: Any, weight: Any, epsilon: float, offset: float) -> Any:
    """Return the norm from our kernel, or None if the kernel can't take these tensors."""
    tensors, shortcuts = [x, weight], current.get().shortcuts
    if wants_gradient(tensors):
        return None
    known = shortcuts.get(key := (kernel, x.shape, x.dtype, x.get_device(), epsilon, offset))
    if known is None or not (addresses := known[0](tensors)):
        if (known := _bound(x, weight, epsilon, offset)) is None:
            return None
        if len(shortcuts) >= MOST_PLANS:
            shortcuts.clear()
        shortcuts[key], addresses = known, known[0](tensors)
    return known[1](addresses)


def _bound(
    x: Any, weight: Any, epsilon: float, offset: float
) -> tuple[Recognizer, Callable[..., Any]] | None:
    row_bytes = weight.numel() * weight.itemsize
    if x.shape[-1:] != weight.shape or (x.dtype, x.device) != (weight.dtype, weight.device):
        return None
    if not (x.numel() and x.is_contiguous() and weight.is_contiguous() and is_on_hopper(x)):
        return None
    if (rows := x.numel() // len(weight)) > _MOST_ROWS or row_bytes > kernel.MOST_ROW_BYTES:
        return None
    recognize = recognizer([x, weight], ())
    if not recognize or any(y % VECTOR_BYTES for y in (x.data_ptr(), weight.data_ptr(), row_bytes)):
        return None
    library = library_of(type(x))
    view = View.of(library, library.describe(x))
    shapes = (rows, len(weight)), (len(weight),), (rows, len(weight))
    regions = [View.row_major(shape, view.dtype, view.device, i).region for i, shape in enumerate(shapes)]
    backend = backend_for(view.device, current.get().simulator)
    assert backend is not None
    start = backend.bind([kernel.launch(regions[0], regions[1], regions[2], epsilon, offset)])
    allocate, stream = (
        library.allocator(view.shape, view.dtype, view.device),
        library.stream_getter(view.device),
    )

    def run(addresses: list[int]) -> Any:
        y, address = allocate()
        start([*addresses, address], stream())
        return y

    return recognize, run
