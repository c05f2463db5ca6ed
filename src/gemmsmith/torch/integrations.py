"""What the layers need from accelerate and transformers, without importing either."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGISTRY = "transformers.quantizers.auto"  # every model of transformers imports it
_SUPPORT = "gemmsmith.transformers"


def is_offloaded(module: Any) -> bool:
    """Return whether accelerate keeps some of the module's tensors elsewhere between calls."""
    hook = getattr(module, "_hf_hook", None)
    return any(
        getattr(x, "offload", False) and (x.offload_buffers or bool(list(module.parameters())))
        for x in getattr(hook, "hooks", [hook])
    )


def transformers_support() -> ModuleType | None:
    """Return `gemmsmith.transformers`, which is loaded in any process that can have such a model."""
    return sys.modules.get(_SUPPORT)


def register_with_transformers() -> None:
    """Register our quantizer now, or else when transformers is imported, which takes seconds."""
    if _REGISTRY in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _ImportHook())


def _register() -> None:
    if int(sys.modules["transformers"].__version__.partition(".")[0]) >= 5:  # an older one must still import
        importlib.import_module(_SUPPORT)


class _ImportHook:
    """A finder that leaves the search to the others, and registers after the registry's module has run."""

    _is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _REGISTRY or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            self._loader: Any = spec.loader
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register()
