"""transformers' fused experts through `gs.moe`.

Such a module keeps all its experts in 3-D parameters, and `use_experts_implementation` in transformers gives
it the attributes that describe them. This file reads those, and doesn't import transformers.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from gemmsmith.api.experts import moe
from gemmsmith.expression import record
from gemmsmith.frontends.compiling import under_dynamo
from gemmsmith.frontends.torch.autograd import wants_gradient
from gemmsmith.torch.choice import leads_on
from gemmsmith.torch.stored import Stored, stored_parameter
from gemmsmith.torch.weights.arrangement import Arrangement


def is_experts(module: Any) -> bool:
    """Return whether the module is ours, or its forward method uses transformers' experts interface."""
    if isinstance(module, Experts):
        return True
    forward = type(module).forward
    is_decorated = inspect.isfunction(forward) and "experts_interface" in forward.__code__.co_freevars
    return is_decorated and hasattr(module, "is_concatenated")


def arrangements_of(experts: Any) -> dict[str, Arrangement]:
    down = Arrangement(("down_matrix",), transposed := experts.is_transposed)
    if not experts.has_gate:
        return {"up_proj": Arrangement(("up_matrix",), transposed), "down_proj": down}
    gate_up = Arrangement(("gate_matrix", "up_matrix"), transposed, not experts.is_concatenated)
    return {"gate_up_proj": gate_up, "down_proj": down}


def why_no_kernel(experts: Any) -> str | None:
    """Return why `gs.moe` can't compute these experts, or None if it can."""
    if getattr(experts, "has_post_expert_norm", False):
        return "a norm follows each expert"
    if any(x._forward_hooks or x._forward_pre_hooks for x in experts.children()):
        return "the experts' activation has a hook"
    try:
        record(_activation(experts), accumulators=2 if experts.has_gate else 1)
    except (AttributeError, TypeError) as error:
        return f"the experts' activation can't be an epilogue ({str(error).partition('. ')[0]})"
    return None


def run_experts(self: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """Run experts on `gs.moe`. This is also transformers' `experts_implementation="gemmsmith"`."""
    if getattr(self, "has_post_expert_norm", False):
        raise ValueError(f"gemmsmith can't run {type(self).__name__}, since a norm follows each expert")
    batch_invariant = getattr(self, "batch_invariant", False)
    keywords: dict[str, Any] = {"epilogue": _activation(self), "batch_invariant": batch_invariant}
    stacks = []
    for (name, arrangement), bias in zip(arrangements_of(self).items(), ("bias", "down_bias"), strict=True):
        if isinstance(self, Stored):
            pieces = tuple([self._modules[x].placed(hidden_states) for x in arrangement.names])
        else:
            parameter, is_gate_and_up = getattr(self, name), len(arrangement.names) > 1
            # With `split`, two views' gradients needn't be copied into one. But it rounds gate and up, so its
            # bits differ from those of inference.
            if is_gate_and_up and not batch_invariant and wants_gradient((hidden_states, parameter)):
                keywords["split"] = "alternate" if arrangement.interleaved else "halves"
                arrangement = arrangement._replace(names=(name,))
            pieces = arrangement.split(parameter)
        stacks.append(_alone_or_tuple(pieces))
        if self.has_bias:
            keywords[bias] = _alone_or_tuple(arrangement.split_rows(getattr(self, f"{name}_bias"), -1))
    return moe(hidden_states, stacks[0], stacks[1], top_k_index, top_k_weights, **keywords)


def _alone_or_tuple(pieces: tuple[Any, ...]) -> Any:
    return pieces if len(pieces) > 1 else pieces[0]


class Experts(nn.Module):  # type: ignore[misc]
    """What `convert` adds to the class of dense experts."""

    def forward(self, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        needs_ours = isinstance(self, Stored) or self.batch_invariant or under_dynamo()
        forward = run_experts if needs_ours or leads_on(hidden_states) else self._converted_from.forward
        return forward(self, hidden_states, top_k_index, top_k_weights)


class QuantizedExperts(Stored, Experts):
    """Experts whose projections are in the submodules `gate_matrix`, `up_matrix` and `down_matrix`."""

    gate_up_proj, up_proj, down_proj = map(stored_parameter, ("gate_up_proj", "up_proj", "down_proj"))

    @property
    def arrangements(self) -> dict[str, Arrangement]:  # type: ignore[override]
        return arrangements_of(self)


def _activation(experts: Any) -> Callable[..., Any]:
    plain = _WithoutHooks(experts)
    if not experts.has_gate:
        return lambda up: plain.act_fn(up)
    apply_gate = experts._apply_gate.__func__
    return lambda gate, up: apply_gate(plain, _GateAndUp(gate, up, not experts.is_concatenated))


class _WithoutHooks:
    """The experts' attributes without their hooks, which couldn't take an epilogue's traced values."""

    def __init__(self, experts: Any) -> None:
        self.experts = experts

    def __getattr__(self, name: str) -> Any:
        x = getattr(self.experts, name)
        return type(x).forward.__get__(x) if isinstance(x, nn.Module) else x


class _GateAndUp:
    """Stands in for the tensor that `_apply_gate` splits, since our kernel keeps gate and up separate."""

    def __init__(self, gate: Any, up: Any, interleaved: bool) -> None:
        self.halves, self.interleaved = (gate, up), interleaved

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Any, Any]:
        if self.interleaved or (chunks, dim) != (2, -1):
            self._refuse()
        return self.halves

    def __getitem__(self, index: Any) -> Any:
        is_alternate = isinstance(index, tuple) and len(index) == 2 and index[0] is Ellipsis
        if not (self.interleaved and is_alternate and index[1] in _ALTERNATE):
            self._refuse()
        return self.halves[index[1].start or 0]

    def _refuse(self) -> NoReturn:
        raise TypeError("`_apply_gate` must cut its argument into gate and up as `is_concatenated` says")


_ALTERNATE = slice(None, None, 2), slice(0, None, 2), slice(1, None, 2)
