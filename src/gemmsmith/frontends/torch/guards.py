"""Recognize tensors like those of an earlier call, more quickly than describing them would."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.autograd import forward_ad

# A recognizer returns the tensors' addresses, and increments the version of those that the call writes. It
# returns None if the tensors or the thread's modes differ from the earlier call's.
Recognizer: TypeAlias = Callable[[Sequence[Any]], list[int] | None]

mode_count, is_autocasting = torch._C._len_torch_dispatch_stack, torch._C._is_any_autocast_enabled
_increment_version = torch._C._increment_version
# Inside a dispatch mode's handler, the guard can't see a lazy negation or conjugation.
_hides_lazy_views = partial(torch._C._dispatch_tls_is_dispatch_key_excluded, torch._C.DispatchKey.Negative)
_PLAIN_KINDS = frozenset((torch.Tensor, torch.nn.Parameter))
_BEYOND_ANY_OFFSET = 2**44  # in bytes. A higher address can't be that of a view of freed memory.


def is_traced() -> bool:
    """Return whether a dispatch mode, `torch.jit.trace` or `torch.func` is watching this thread's calls."""
    return bool(mode_count() or torch._C._is_tracing() or torch._C._are_functorch_transforms_active())


def recognizer(tensors: Sequence[Any], written: Sequence[int]) -> Recognizer | None:
    """Return a recognizer for tensors like these. It holds no reference to them.

    Return None if the tensors or the thread's modes need more than a kernel launch.
    """
    if (
        is_traced()
        or _hides_lazy_views()
        or forward_ad._current_level >= 0
        or not all(map(_is_plain, tensors))
    ):
        return None
    are_alike, alignments = guard_for(tensors), [x.data_ptr() & 15 for x in tensors]
    is_aligned = not any(alignments)

    def recognize(tensors: Sequence[Any]) -> list[int] | None:
        if mode_count() or _hides_lazy_views() or forward_ad._current_level >= 0:
            return None
        addresses, is_usual = [], is_aligned
        for x in tensors:  # before the guard, in which a tensor with no strides would end the process
            if type(x) not in _PLAIN_KINDS or x.is_nested:
                return None
            try:
                address = x.data_ptr()
            except RuntimeError:
                return None
            addresses.append(address)
            if address & 15 or address < _BEYOND_ANY_OFFSET:
                if _is_freed(x, address):
                    return None
                is_usual = False
        if not are_alike(*tensors) or not (is_usual or [x & 15 for x in addresses] == alignments):
            return None
        if written:
            _increment_version([tensors[slot] for slot in written])
        return addresses

    return recognize


def guard_for(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Return the check that `torch.compile` uses, of class, dtype, device, shape, strides and dispatch keys.

    The keys are those in force in the thread, so it fails under tracing, `torch.func` and a new autocast.
    """
    if len(set(map(id, tensors))) < len(tensors):  # one guard refuses a tensor that comes twice
        guards = [guard_for([x]) for x in tensors]
        return lambda *given: all(map(operator.call, guards, given))
    # An axis of one element may have any stride, as a prompt's last token has at each length.
    strides = [
        [None if n == 1 else step for n, step in zip(x.shape, x.stride(), strict=True)] for x in tensors
    ]
    guard = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=strides
    )
    check: Callable[..., bool] = guard.check
    return check


def _is_freed(x: Any, address: int) -> bool:
    return bool(x.numel() and address == x.storage_offset() * x.itemsize)  # its storage is at address 0


def _is_plain(x: Any) -> bool:
    """Return whether it has memory that holds its values, or their conjugates."""
    if type(x) not in _PLAIN_KINDS or x.is_nested or x.is_neg() or x.is_meta:
        return False
    try:
        return not _is_freed(x, x.data_ptr())
    except RuntimeError:
        return False
