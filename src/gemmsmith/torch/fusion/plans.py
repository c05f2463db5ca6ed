"""Decide on which devices fusion applies, and cache each module's fused plans."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gemmsmith.torch.fusion.guards import Guards
from gemmsmith.torch.precision import simulated_architecture

PLANS = "_fused_plans"  # the attribute of a module that has them. A copy of the module makes its own.
_MOST_MISSES = 8  # calls in a row whose guards fail. Planning at every call would cost more than it saves.


def place_of(x: Any) -> Any:
    """Return a cache key for a plain tensor's real or simulated GPU, or None if fusion doesn't apply."""
    if type(x) is not torch.Tensor:
        return None
    if x.is_cuda:
        return x.get_device()
    return simulated_architecture() if x.is_cpu else None


def plan_for(module: Any, key: Any, make: Callable[[Any, Any, Guards], Any], given: Any) -> Any:
    """Return `make(module, given, guards)`, from an earlier call if its guards still hold."""
    own = module.__dict__
    if "_is_replica" in own:  # DataParallel makes new ones for each call
        return None
    plans = own.get(PLANS) or own.setdefault(PLANS, {})
    holds, plan, misses = entry = plans.get(key) or [None, None, 0]
    if misses == _MOST_MISSES:
        return None
    if holds is not None and holds(own):
        entry[2] = 0
        return plan
    plan = make(module, given, guards := Guards(module))
    plans[key] = [guards.checker(), plan, misses + 1]
    return plan
