"""What a fused forward method assumes about its module, which is checked at every call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.nn.modules import module as modules

from gemmsmith.torch.layers import Layer
from gemmsmith.torch.stored import Stored

MISSING = object()
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


class Guards:
    """Checks that certain dictionary entries, and the lengths of collections such as hooks, are unchanged.

    The module owns its guards, so they hold no reference to its `__dict__`. That cycle would keep its weights
    alive.
    """

    def __init__(self, module: Any) -> None:
        self._own_id, self._own_entries = id(vars(module)), list[tuple[str, Any]]()
        self._entries: list[tuple[Mapping[str, Any], str, Any]] = []
        self._tensors: list[tuple[Any, ...]] = []
        self._counted: list[Any] = []
        self._counts: list[int] = []
        self._seen: set[Any] = set()  # what is checked already
        self._has_global_hooks = self.count(*[getattr(modules, f"_global{name}") for name in _HOOKS])

    def hold(self, own: Mapping[str, Any]) -> bool:
        """Return whether every guard still holds. `own` is the module's `__dict__`."""
        for key, value in self._own_entries:
            if own.get(key, MISSING) is not value:
                return False
        for entries, key, value in self._entries:
            if entries.get(key, MISSING) is not value:
                return False
        for entries, key, kind, dtype, shape in self._tensors:
            if type(x := entries.get(key)) is not kind or x.dtype is not dtype or x.shape != shape:
                return False
        return list(map(len, self._counted)) == self._counts

    def read(self, entries: Mapping[str, Any], key: str) -> Any:
        """Return an entry, or MISSING, and add a guard that it stays the same."""
        value = entries.get(key, MISSING)
        if not self._is_new(id(entries), key):  # the lists keep it alive, so its id stays its own
            return value
        if id(entries) == self._own_id:
            self._own_entries.append((key, value))
        else:
            self._entries.append((entries, key, value))
        return value

    def read_method(self, owner: Any, name: str) -> Any:
        """Return an attribute of the object's original, unfused class, and guard it against change."""
        for kind in getattr(type(owner), "_fused_from", type(owner)).__mro__:
            if (found := self.read(vars(kind), name)) is not MISSING:
                return found
        return MISSING

    def read_tensor(self, entries: Mapping[str, Any], key: str) -> Any:
        """Return a tensor, and add a guard on the entry's class, dtype and shape."""
        x = entries[key]
        self._tensors.append((entries, key, type(x), x.dtype, x.shape))
        return x

    def count(self, *collections: Any) -> bool:
        """Return whether any of the collections has an item, and add guards on their lengths."""
        new = [x for x in collections if self._is_new(id(x))]
        self._counted += new
        self._counts += map(len, new)
        return any(collections)

    def _is_new(self, *key: Any) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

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
