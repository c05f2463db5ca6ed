"""What a small module's forward method does, as a list of operations.

The method runs on placeholders, with a stand-in for `self`. It may use only elementwise functions, a few
others, and children that map one tensor to another. Anything else ends the trace, and so does whatever could
make another call take another path: a size, a value, a setting of PyTorch's, or a side effect.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from gemmsmith.torch.fusion.guards import MISSING, Guards
from gemmsmith.torch.fusion.purity import CONSTANTS, is_pure
from gemmsmith.torch.layers import Layer
from gemmsmith.torch.stored import Stored

ELEMENTWISE = frozenset(
    """add sub rsub mul div truediv rdiv rtruediv radd rmul neg pow square sqrt rsqrt abs exp erf tanh sigmoid
    clamp clip relu relu6 leaky_relu elu gelu silu mish softplus hardswish""".split()  # noqa: SIM905
)
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}


class UntraceableError(Exception):
    """Ends a trace. It isn't an AttributeError, so `getattr` with a default doesn't swallow it."""


@dataclass(eq=False)
class Node:
    # The kind is "input", "parameter", "layer" (one that may be fused), "module" (another child), "half" (of
    # a layer's result), "cast", "mean" (of each row), "dropout", or the name of an elementwise function.
    kind: str
    function: Any = None  # called with `args` and `kwargs`, in which Nodes stand for their values
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    dtype: Any = None  # None if it isn't known
    shape: tuple[int, ...] = ()  # of a parameter

    def become(self, other: Node) -> None:
        """Take on the operation of `other`, which computes the same value in another way."""
        vars(self).update(vars(other))

    @property
    def inputs(self) -> list[Node]:
        return [x for x in (*self.args, *self.kwargs.values()) if isinstance(x, Node)]


def trace(
    module: Any,
    forward: Callable[..., Any],
    dtypes: Sequence[Any],
    guards: Guards,
    takes: Callable[[Any], bool],
    is_autocasting: bool,
    kind: type[Tracer] | None = None,
) -> tuple[list[Node], Node] | None:
    """Return the operations in order and the result, or None. `takes` says which layers may be fused."""
    with _disable_current_modes():
        tracer = (kind or Tracer)(guards, takes, is_autocasting)
        inputs = [tracer.add(Node("input", dtype=dtype)) for dtype in dtypes]
        try:
            with tracer:
                result = tracer.pure(forward)(_StandIn(module, tracer), *inputs)
            return tracer.nodes, tracer.node_of(result)
        except Exception:  # whatever stopped it, the method will run as it is
            return None


class Tracer(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, guards: Guards, takes: Callable[[Any], bool], is_autocasting: bool) -> None:
        super().__init__()
        self.guards, self.takes, self.is_autocasting = guards, takes, is_autocasting
        self.nodes: list[Node] = []
        self._placeholders: dict[int, tuple[Any, Node]] = {}

    def add(self, node: Node, placeholder: Any = None) -> Any:
        if placeholder is None:
            with torch._C.DisableTorchFunction():
                placeholder = torch.empty(0, device="cpu")
        self.nodes.append(node)
        self._placeholders[id(placeholder)] = placeholder, node
        return placeholder

    def node_of(self, x: Any) -> Node:
        return self._placeholders[id(x)][1]

    def tensor(self, kind: str, entries: dict[str, Any], name: str) -> Any:
        """Return a placeholder for a module's tensor. Another of the same type and shape may replace it."""
        with torch._C.DisableTorchFunction():
            x = self.guards.read_tensor(entries, name)
            return self.add(Node(kind, entries.__getitem__, (name,), dtype=x.dtype, shape=tuple(x.shape)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = tuple(map(self._argument, args))
        keywords = {key: self._argument(x) for key, x in (kwargs or {}).items()}
        node, name = Node("", func, given, keywords), func.__name__.strip("_")
        first = node.inputs[0]
        if name == "get" and func.__self__.__name__ == "dtype" and first.dtype is not None:
            return first.dtype
        if any(x.kind == "weight" for x in node.inputs):
            raise UntraceableError
        if name in ELEMENTWISE and "out" not in keywords:
            return self._elementwise(node, name, args[0])
        if name in (*_CASTS, "to", "type_as") and not keywords and len(given) == 1 + (name not in _CASTS):
            dtype = _CASTS.get(name) or (given[1].dtype if isinstance(given[1], Node) else given[1])
            if isinstance(dtype, torch.dtype):
                cast = Node("cast", torch.Tensor.to, (first, dtype), dtype=dtype)
                return args[0] if dtype == first.dtype else self.add(cast)
        if func is nn.functional.dropout:
            settings = settings_of(node, "p", "training", "inplace")
            if not (settings.get("p", 0.5) and settings.get("training", True)):
                return args[0]
            if not settings.get("inplace"):
                return self.add(Node("dropout", func, given, keywords, first.dtype))
        if name == "mean" and settings_of(node, "dim", "keepdim") == {"dim": -1, "keepdim": True}:
            return self.add(Node("mean", func, given, keywords, first.dtype))
        if name == "chunk" and settings_of(node, "chunks", "dim") == {"chunks": 2, "dim": -1}:
            return tuple([self.add(Node("half", _half, (first, i), dtype=first.dtype)) for i in range(2)])
        raise UntraceableError

    def _argument(self, x: Any) -> Any:
        return x if type(x) in CONSTANTS else self.node_of(x)

    def _elementwise(self, node: Node, name: str, first: Any) -> Any:
        dtypes = [x.dtype for x in node.inputs]
        node.kind = name
        if None not in dtypes and all(x.shape or x.kind != "parameter" for x in node.inputs):
            node.dtype = reduce(torch.promote_types, dtypes)
        if self.is_autocasting and node.dtype != torch.float32 and name not in ("add", "mul"):
            node.dtype = None  # autocast runs some functions in float32
        if not is_in_place(node):
            return self.add(node)
        target = node.args[0]
        is_mixed = len(dtypes) > 1 and len({node.dtype, *dtypes}) > 1
        if is_mixed or target.kind in ("input", "parameter", "half"):
            raise UntraceableError
        return self.add(node, first)

    def call(self, module: Any, x: Any) -> Any:
        """Record a call of a child on one tensor."""
        source = self.node_of(x)
        with torch._C.DisableTorchFunction():
            is_taken = self.guards.is_bare_layer(module) and self.takes(module)
        if is_taken:
            return self.add(
                Node("layer", module, (source,), dtype=None if self.is_autocasting else source.dtype)
            )
        if isinstance(getattr(module, "base_layer", module), _TENSOR_TO_TENSOR) or _is_norm(module):
            return self.add(Node("module", module, (source,)))
        if type(module).__call__ is not nn.Module.__call__ or self.guards.has_hooks(module):
            raise UntraceableError
        if not _is_class_forward(module, self.guards):
            raise UntraceableError
        return self.pure(self.guards.read_method(module, "forward"))(_StandIn(module, self), x)

    def pure(self, function: Any) -> Any:
        """Return the function, or end the trace if that could miss some of what it does."""
        if not is_pure(function, self.guards):
            raise UntraceableError
        return function


_TENSOR_TO_TENSOR = nn.Linear, nn.LayerNorm, nn.RMSNorm, Layer


class _StandIn:
    """A module or a config, as a traced method sees it. Each attribute that is read gets a guard."""

    def __init__(self, real: Any, tracer: Tracer) -> None:
        object.__setattr__(self, "_held", (real, tracer))

    def __getattribute__(self, name: str) -> Any:
        real, tracer = _held(self)
        own = vars(real)
        if name == "weight" and isinstance(real, Stored):  # T5 reads its dtype
            return tracer.tensor("weight", real.matrix._buffers, real.matrix.float_name)
        for entries in (own, own.get("_parameters", {}), own.get("_buffers", {}), own.get("_modules", {})):
            if name in entries:
                return _attribute(self, entries, name)
        tracer.guards.read(own, name)
        found = tracer.guards.read_method(real, name)
        if isinstance(found, FunctionType) and not hasattr(nn.Module, name):
            return MethodType(tracer.pure(found), self)
        raise UntraceableError  # also for `__class__`, so that `isinstance` can't get a wrong answer

    def _refuse(self, *args: Any) -> Any:
        raise UntraceableError

    __setattr__ = __bool__ = __eq__ = __hash__ = __repr__ = _refuse  # `object` would answer for the stand-in

    def __call__(self, x: Any) -> Any:
        real, tracer = _held(self)
        return tracer.call(real, x)

    def __iter__(self) -> Iterator[Any]:
        real, tracer = _held(self)
        if type(real).__iter__ not in (nn.Sequential.__iter__, nn.ModuleList.__iter__):
            raise UntraceableError
        tracer.guards.count(real._modules)
        return iter([_attribute(self, real._modules, name) for name in real._modules])


def _held(stand_in: _StandIn) -> tuple[Any, Tracer]:
    held: tuple[Any, Tracer] = object.__getattribute__(stand_in, "_held")
    return held


def _attribute(owner: _StandIn, entries: dict[str, Any], name: str) -> Any:
    real, tracer = _held(owner)
    if isinstance(entries[name], torch.Tensor):
        if entries is vars(real):  # it is neither a parameter nor a buffer
            raise UntraceableError
        return tracer.tensor("parameter", entries, name)
    x = tracer.guards.read(entries, name)
    if isinstance(x, CONSTANTS):
        return x
    if isinstance(x, MethodType) and x.__self__ is real:
        return MethodType(tracer.pure(x.__func__), owner)
    return _StandIn(x, tracer) if isinstance(x, nn.Module) or not callable(x) else tracer.pure(x)


def settings_of(node: Node, *names: str) -> dict[str, Any]:
    return dict(zip(names, node.args[1:], strict=False)) | node.kwargs


def is_in_place(node: Node) -> bool:
    name = node.function.__name__
    return bool(node.kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__")))


def _half(x: Any, index: int) -> Any:
    return x.chunk(2, -1)[index]


def _is_norm(module: Any) -> bool:
    return type(module).__name__.endswith("Norm")


def _is_class_forward(module: Any, guards: Guards) -> bool:
    """Return whether the module's own `forward`, if it has one, computes what its class's does.

    accelerate's only moves tensors, and one from the Hugging Face kernel hub is the same function.
    """
    own = guards.read(vars(module), "forward")
    is_moved = type(getattr(module, "_hf_hook", None)).__name__ == "AlignDevicesHook"
    is_same = hasattr(module, "kernel_layer_name") or getattr(own, "__func__", None) is type(module).forward
    return own is MISSING or ((is_moved or is_same) and not module._parameters)
