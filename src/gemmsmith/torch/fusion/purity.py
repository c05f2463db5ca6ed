"""Decide whether a function is pure, so that one trace shows all that any later call would do."""

from __future__ import annotations

import dis
import inspect
import itertools
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch

from gemmsmith.torch.fusion.guards import MISSING, Guards

CONSTANTS = bool, int, float, str, type(None), torch.dtype
_BUILTINS = "isinstance", "float", "int"
_TRUSTED_MODULES = "torch.nn.modules.", "torch.nn.functional.", "torch._C._nn.", "math."
_EFFECTS = "STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "DELETE_", "IMPORT", "PUSH_EXC"


def is_pure(x: Any, guards: Guards) -> bool:
    """Return whether all that a value can reach is constant, or is arithmetic that a trace sees."""
    if isinstance(x, CONSTANTS) or _is_trusted(x):
        return True
    if isinstance(x, partial):
        return all(is_pure(y, guards) for y in (x.func, *x.args, *x.keywords.values()))
    if not isinstance(x, FunctionType) or x.__closure__ or any(map(inspect.iscode, x.__code__.co_consts)):
        return False
    steps = [step for step in dis.get_instructions(x) if step.opname != "EXTENDED_ARG"]
    for before, step in itertools.pairwise(steps):
        # Two placeholders are never the same object, even if what they stand for is.
        if step.opname.startswith(_EFFECTS) or (step.opname == "IS_OP" and before.opname != "LOAD_CONST"):
            return False
    reached = [*(x.__defaults__ or ()), *(x.__kwdefaults__ or {}).values()]
    for i, step in enumerate(steps):
        if step.opname == "LOAD_GLOBAL":
            value = guards.read(x.__globals__, step.argval)
            if value is not MISSING or step.argval not in _BUILTINS:
                reached.append(_through_modules(value, steps[i + 1 :]))
    return all(y is not x and is_pure(y, guards) for y in reached)


def _is_trusted(x: Any) -> bool:
    """Return whether a trace sees everything that this PyTorch or `math` function does.

    It doesn't see PyTorch's other functions, such as those that read a setting or set a seed.
    """
    if x is torch.Tensor or x is torch.finfo:
        return True
    is_operator = getattr(torch._C._VariableFunctions, getattr(x, "__name__", ""), None) is x
    return callable(x) and (is_operator or f"{getattr(x, '__module__', '')}.".startswith(_TRUSTED_MODULES))


def _through_modules(x: Any, steps: list[dis.Instruction]) -> Any:
    """Follow a name such as `torch.nn.functional.gelu` to its end, but not into a user's module."""
    for step in steps:
        is_fixed = isinstance(x, ModuleType) and x.__name__.partition(".")[0] in ("torch", "math")
        if not is_fixed or step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            break
        x = getattr(x, step.argval, MISSING)
    return x
