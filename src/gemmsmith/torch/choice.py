"""Decide whether a drop-in replacement runs a dense product on our kernels, or leaves it to PyTorch."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from gemmsmith.torch.precision import allows_tf32, simulated_architecture

_HOPPER = "sm_90"
_NARROW_FLOATS = torch.bfloat16, torch.float16
FLOATS = *_NARROW_FLOATS, torch.float32, torch.float64


def is_ours_faster(a: Any, b: Any) -> bool:
    """Return whether our kernels should compute `a @ b`. It reads no size, so the tensors may be fake.

    They beat cuBLAS on Hopper's tensor cores, and are only about level with it elsewhere. Inside a simulation
    of Hopper, every product of real floats is ours, so that a test can count its launches.
    """
    if a.dtype != b.dtype or a.dtype not in FLOATS or not is_on_hopper(a):
        return False
    return bool(a.is_cpu or a.dtype in _NARROW_FLOATS or (a.dtype == torch.float32 and allows_tf32(a)))


def are_narrow_on_hopper(x: Any, weight: Any) -> bool:
    """Return whether both have one 16-bit type, and the input is on a real Hopper GPU."""
    return weight.dtype is x.dtype in _NARROW_FLOATS and x.is_cuda and is_hopper(x.get_device())


def leads_on_layer(x: Any) -> bool:
    """Return whether our kernels should compute a dense layer of this input.

    In TF32, its backward products would copy both operands, which costs memory and gains no time.
    """
    if not x.is_cuda:
        return leads_on(x)
    if x.dtype is torch.float32:
        is_narrow = torch.is_autocast_enabled("cuda") or (not torch.is_grad_enabled() and allows_tf32(x))
        return is_narrow and is_hopper(x.get_device())
    return x.dtype in _NARROW_FLOATS and is_hopper(x.get_device())


def leads_on(x: Any) -> bool:
    """Return whether our kernels should multiply this input, which autocast may narrow."""
    is_narrowed = x.dtype == torch.float32 and torch.is_autocast_enabled("cuda")
    return is_on_hopper(x) if is_narrowed else is_ours_faster(x, x)


def is_on_hopper(x: Any) -> bool:
    return is_hopper(x.get_device()) if x.is_cuda else x.is_cpu and simulated_architecture() == _HOPPER


@cache
def is_hopper(device: int) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)
