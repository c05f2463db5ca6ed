"""Gives each module that can be fused a subclass of its class, whose forward method wraps the old one."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from gemmsmith.torch.classes import rebind_forward
from gemmsmith.torch.eligibility import is_ours
from gemmsmith.torch.fusion import blocks, losses, projections, routers
from gemmsmith.torch.fusion.plans import PLANS

# Each has `recognizes(module, forward)` and `wrap(forward)`. A module gets the first that recognizes it.
_KINDS: dict[str, Any] = {"loss": losses, "block": blocks, "projections": projections, "router": routers}


def fuse(module: Any) -> None:
    """Fuse what this module's own forward method does, if that is recognized."""
    own: Any = type(module)
    if is_ours(module) or fused_as(module) or parametrize.is_parametrized(module) or not _is_ordinary(module):
        return
    if kind := next((name for name, x in _KINDS.items() if x.recognizes(module, own.forward)), None):
        rebind_forward(module, _fused_class(own, kind, own.forward))


def fused_as(module: Any) -> str | None:
    return getattr(type(module), "_fused_as", None)


def _is_ordinary(module: Any) -> bool:
    """Return whether a subclass can take over the module's calls, and pickle can still find the class."""
    own = type(module)
    forward = vars(module).get("_old_forward", module.forward)
    is_plain = inspect.isfunction(own.forward) and getattr(forward, "__func__", None) is own.forward
    return is_plain and own.__new__ is nn.Module.__new__ and own.__reduce_ex__ is nn.Module.__reduce_ex__


@functools.cache
def _fused_class(own: Any, kind: str, original: Any) -> type:
    fused = _KINDS[kind].wrap(original)

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if own.forward is original and not torch.compiler.is_compiling():  # a program may patch the class
            return fused(self, *args, **kwargs)
        return own.forward(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> Any:  # pickle would find `own` by this class's name
        return _blank, (own, kind), {key: x for key, x in self.__getstate__().items() if key != PLANS}

    members = {
        "__module__": own.__module__,  # transformers reads the source of a model's module
        "__qualname__": own.__qualname__,
        "__doc__": own.__doc__,
        "__reduce_ex__": reduce,
        "_fused_from": own,
        "_fused_as": kind,
        "forward": forward,
    }
    return type(own)(own.__name__, (own,), members)  # type: ignore[no-any-return]


def _blank(own: Any, kind: str) -> Any:
    return object.__new__(_fused_class(own, kind, own.forward))
