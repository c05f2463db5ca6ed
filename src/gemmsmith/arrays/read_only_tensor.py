"""A tensor that refuses writes, as a NumPy array does when its `writeable` flag is off."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.overrides import get_default_nowrap_functions
from torch.utils._pytree import tree_leaves, tree_map

_OPERATORS = "add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor"
_WRITING_METHODS = {"__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS)}


class ReadOnlyTensor(torch.Tensor):  # type: ignore[misc]
    """A read-only tensor. Its views are read-only too, and every other result is a plain tensor."""

    @classmethod
    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__.partition(".")[0]
        in_place = name in _WRITING_METHODS or (name[-1] == "_" and name[-2] != "_") or kwargs.get("inplace")
        written = (args[:1] or kwargs.get("tensor")) if in_place else kwargs.get("out")
        if any(isinstance(x, cls) for x in tree_leaves(written)):
            raise ValueError(
                "this tensor is read-only, since it is a copy and a change wouldn't reach its matrix. "
                "Change the matrix that was transposed, or a `clone()` of this tensor."
            )
        with torch._C.DisableTorchFunctionSubclass():
            sources = [x for x in tree_leaves((args, kwargs)) if isinstance(x, cls)]

            def protected(x: Any) -> Any:
                if isinstance(x, np.ndarray):
                    x.flags.writeable = False
                is_view = type(x) is torch.Tensor and any(torch._C._is_alias_of(x, y) for y in sources)
                return x.as_subclass(cls) if is_view else x

            result = function(*args, **kwargs)
            is_kept = isinstance(result, torch.Size) or function in get_default_nowrap_functions()
            return result if is_kept else tree_map(protected, result)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)
