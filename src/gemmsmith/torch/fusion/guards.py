"""What a fused forward method assumes about its module, which is checked at every call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from torch.nn.modules import module as modules

from gemmsmith.torch.layers import Layer
from gemmsmith.torch.stored import Stored

MISSING = object()
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_evaluated = lru_cache(maxsize=1024)(eval)  # A model's like modules share their code.


class Guards:
    """Checks that certain dictionary entries, and the lengths of collections such as hooks, are unchanged.

    The module owns its guards, so they hold no reference to its `__dict__`. That cycle would keep its weights
    alive.
    """

    def __init__(self, module: Any) -> None:
        self._own_id = id(vars(module))
        self._conditions: dict[str, None] = {}  # Python expressions, in the order in which they are checked
        self._values: dict[int, tuple[str, Any]] = {}  # each value that they read, with its name, by its id
        self._has_global_hooks = self.count(*[getattr(modules, f"_global{name}") for name in _HOOKS])

    def checker(self) -> Callable[[Mapping[str, Any]], bool]:
        """Return a function that says whether every guard still holds. It takes the module's `__dict__`."""
        names, values = zip(*self._values.values(), strict=True)
        bind = _evaluated(f"lambda {', '.join(names)}: lambda own: {' and '.join(self._conditions)}")
        return bind(*values)  # type: ignore[no-any-return]

    def _name(self, x: Any) -> str:
        if id(x) == self._own_id:
            return "own"
        return self._values.setdefault(id(x), (f"v{len(self._values)}", x))[0]

    def _require(self, condition: str, *values: Any) -> None:
        self._conditions[condition.format(*map(self._name, values))] = None

    def read(self, entries: Mapping[str, Any], key: str) -> Any:
        """Return an entry, or MISSING, and add a guard that it stays the same."""
        if (value := entries.get(key, MISSING)) is MISSING:
            self._require("{1} not in {0}", entries, key)
        else:
            self._require("{1} in {0} and {0}[{1}] is {2}", entries, key, value)
        return value

    def read_method(self, owner: Any, name: str) -> Any:
        """Return an attribute of the object's original, unfused class, and guard it against change."""
        for kind in getattr(type(owner), "_fused_from", type(owner)).__mro__:
            if (found := self.read(vars(kind), name)) is not MISSING:
                return found
        return MISSING

    def read_tensor(self, entries: Mapping[str, Any], key: str) -> Any:
        """Return a tensor, and add a guard on the entry's class, dtype and shape."""
        x, condition = entries[key], "type(x := {0}.get({1})) is {2} and x.dtype is {3} and x.shape == {4}"
        self._require(condition, entries, key, type(x), x.dtype, x.shape)
        return x

    def count(self, *collections: Any) -> bool:
        """Return whether any of the collections has an item, and add guards on their lengths."""
        for x in collections:
            self._require(f"len({{0}}) == {len(x)}" if x else "not {0}", x)
        return any(collections)

    def has_hooks(self, module: Any) -> bool:
        """Return whether calling the module does more than call its forward method."""
        return self.count(*[vars(module)[name] for name in _HOOKS]) or self._has_global_hooks

    def is_bare_layer(self, layer: Any) -> bool:
        """Return whether a module is one of our layers, and a call of it is only its product and its bias."""
        if not isinstance(layer, Layer) or type(layer).forward is not Layer.forward:
            return False
        own, parameters = vars(layer), layer._parameters
        if self.has_hooks(layer) or self.read(own, "epilogue") is not None:
            return False
        self.read(own, "batch_invariant")
        self.count(parameters)  # pruning, parametrizations and quantizing each take one out
        holder = layer
        if isinstance(layer, Stored):
            holder = self.read(layer._modules, "matrix")
            if holder.is_trainable:  # it is sparse
                return False
        elif "weight" not in parameters:
            return False
        is_wrapped = any(self.read(vars(x), "forward") is not MISSING for x in {layer, holder})
        return "bias" in parameters and not is_wrapped
