"""A drawn product as tensors, and as the Problem that the planner gets."""

import math
from functools import lru_cache, partial

import torch

import gemmsmith as gs
from gemmsmith.api.calls import call_of
from gemmsmith.bench.corners import Corner
from gemmsmith.frontends.routing import signature_of
from gemmsmith.lowering.batch_axes import for_kernels
from gemmsmith.lowering.entry import lower

Product, multiply, peer = Corner, gs.matmul, torch.matmul

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
    "complex64": torch.complex64,
    "complex128": torch.complex128,
}


def operands(corner, allocate):
    """`allocate` takes a number of elements and their `dtype`, and returns a vector."""
    found = []
    for shape, order in zip(corner.shapes, corner.layout, strict=True):
        x = allocate(math.prod(shape), dtype=DTYPES[corner.dtype])
        is_transposed = order == "T" and len(shape) > 1
        found.append(x.view(*shape[:-2], shape[-1], shape[-2]).mT if is_transposed else x.view(shape))
    return found


@lru_cache(maxsize=1)
def problem_of(corner, device):
    a, b = operands(corner, partial(torch.empty, device="cpu"))  # their memory is never touched
    return lowered(call_of(a, (b,), None, None, None, None, {}), device)


def lowered(call, device):
    signature = signature_of(call)
    (step,) = lower(signature.spec, signature.views, device).steps
    return for_kernels(step.problem)
