"""Record NumPy's functions of a stand-in as they were called.

Dynamo would replace each by an imitation, whose result lacks a tensor's methods. It has no imitation of a
ufunc's methods, such as `np.add.reduce`, and no hook to add one. Calls with no stand-in are left to it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partialmethod
from typing import Any

import numpy as np
from torch._dynamo import variables

from gemmsmith.frontends.torch.dynamo.functions import is_stand_in, stand_in


def install() -> None:
    variables.NumpyVariable.call_method = partialmethod(_call_method, variables.NumpyVariable.call_method)
    # PyTorch 2.11 takes a method that was bound beforehand for a function to skip.
    for kind in variables.NumpyVariable, variables.SkipFunctionVariable:
        kind.call_function = partialmethod(_call_function, kind.call_function)


def _call_function(self: Any, original: Callable[..., Any], tx: Any, args: Any, kwargs: Any) -> Any:
    return _recorded(self.value, tx, args, kwargs) or original(self, tx, args, kwargs)


def _call_method(self: Any, original: Callable[..., Any], tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    return _recorded(getattr(self.value, name, None), tx, args, kwargs) or original(
        self, tx, name, args, kwargs
    )


def _recorded(function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Return the result's variable, or None unless the function is NumPy's and is given a stand-in."""
    tensors = (x for x in (*args, *kwargs.values()) if isinstance(x, variables.TensorVariable))
    if not ((name := _name_in_numpy(function)) and any(is_stand_in(x.as_proxy().node) for x in tensors)):
        return None
    names = map(variables.ConstantVariable.create, ("numpy", name))
    return variables.VariableTracker.build(tx, stand_in).call_function(tx, [*names, *args], kwargs)


def _name_in_numpy(function: Any) -> str | None:
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        return (name := _name_in_numpy(owner)) and f"{name}.{function.__name__}"
    name = getattr(function, "__name__", "")
    return name if vars(np).get(name) is function else None
