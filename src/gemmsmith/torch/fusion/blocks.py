"""Small modules, such as MLPs and norms, whose whole forward method is traced and rewritten."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from gemmsmith.frontends.torch.guards import is_autocasting
from gemmsmith.torch.fusion.guards import Guards
from gemmsmith.torch.fusion.patterns import fold_epilogues, fold_layer_norms, fold_norm
from gemmsmith.torch.fusion.plans import place_of, plan_for
from gemmsmith.torch.fusion.tracing import Node, trace

_HAS_FUSED_NORM = hasattr(torch.ops.aten, "_fused_rms_norm_backward")


class _Rewritten(NamedTuple):
    function: Callable[..., Any]  # takes the method's tensors
    widths: list[tuple[int, int]]  # the position and the width of each tensor that an epilogue reads
    fuses: bool  # Even if not, the function is quicker than the method, since it calls fewer modules.


def recognizes(module: Any, forward: Callable[..., Any]) -> bool:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    count = sum(x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD for x in parameters)
    tensors = itertools.chain(module.parameters(), module.buffers())
    dtype = next((x.dtype for x in tensors if x.is_floating_point()), None)
    found = count and _rewritten(module, forward, [dtype] * count, Guards(module), lambda layer: True)
    return bool(found and found.fuses)


def wrap(forward: Callable[..., Any]) -> Callable[..., Any]:
    def make(module: Any, tensors: Sequence[Any], guards: Guards) -> _Rewritten | None:
        first, saved_dtype = tensors[0], None
        if torch.is_grad_enabled() and first.is_cuda:  # a simulation always fuses
            saved_dtype = torch.get_autocast_dtype("cuda") if is_autocasting() else first.dtype
        dtypes = [x.dtype for x in tensors]
        return _rewritten(
            module, forward, dtypes, guards, lambda x: not x.is_left_to_pytorch(first), saved_dtype
        )

    def fused(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not args or (place := place_of(args[0])) is None:
            return forward(self, *args, **kwargs)
        key: tuple[Any, ...] = place, is_autocasting(), torch.is_grad_enabled()
        for x in args:
            if type(x) is not torch.Tensor or x.is_nested:
                return forward(self, *args)
            key += (x.dtype,)
        if (plan := plan_for(self, key, make, args)) is None:
            return forward(self, *args)
        for position, width in plan.widths:
            *rows, last = args[position].shape or (None,)
            if last != width:
                return forward(self, *args)
            for x in args:
                if x is not args[position] and [*x.shape][:-1] != rows:
                    return forward(self, *args)
        return plan.function(*args)

    return fused


def _rewritten(
    module: Any,
    forward: Callable[..., Any],
    dtypes: list[Any],
    guards: Guards,
    takes: Callable[[Any], bool],
    saved_dtype: Any = None,
) -> _Rewritten | None:
    if any(x not in (torch.float16, torch.bfloat16, torch.float32) for x in dtypes):
        return None
    if (traced := trace(module, forward, dtypes, guards, takes, is_autocasting())) is None:
        return None
    nodes, result = traced
    if _HAS_FUSED_NORM:
        fold_norm(nodes, result)
    widths = [(nodes.index(x), width) for x, width in fold_epilogues(nodes, result, saved_dtype)]
    fuses = any(x.kind in ("product", "norm") for x in nodes)
    if not (torch.is_grad_enabled() or is_autocasting()):
        fold_layer_norms(nodes, guards)
    return _Rewritten(_compiled(nodes, result), widths, fuses)


def _compiled(nodes: list[Node], result: Node) -> Callable[..., Any]:
    """Return a function with a line for each node. It drops each value after its last use."""
    names, namespace = {x: f"v{i}" for i, x in enumerate(nodes)}, dict[str, Any]()
    last_users = {x: node for node in nodes for x in node.inputs}

    def text(x: Any) -> str:
        if isinstance(x, Node):
            return names[x]
        namespace[name := f"c{len(namespace)}"] = x
        return name

    lines = [f"def fused({', '.join(names[x] for x in nodes if x.kind == 'input')}):"]
    for node in nodes:
        if node.kind in ("input", "weight") or (
            node.kind == "parameter" and node not in (*last_users, result)
        ):
            continue
        arguments = [*map(text, node.args), *(f"{key}={text(x)}" for key, x in node.kwargs.items())]
        lines.append(f"{names[node]} = {text(node.function)}({', '.join(arguments)})")
        lines += [f"del {names[x]}" for x, user in last_users.items() if user is node and x is not result]
    exec("\n    ".join([*lines, f"return {names[result]}"]), namespace)
    return namespace.pop("fused")  # type: ignore[no-any-return]
