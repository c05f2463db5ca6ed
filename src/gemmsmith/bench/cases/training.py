"""An MLP block's forward and backward passes, against PyTorch's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from gemmsmith.bench.accuracy import Accuracy
from gemmsmith.bench.cases import mlp
from gemmsmith.bench.cases.case import Case, Peer

TOKENS = 4096


def cases() -> list[Case]:
    return [
        Case(
            suite="training",
            name="MLP forward and backward",
            size=mlp.size_text(TOKENS),
            dtype="bf16",
            operations=3 * mlp.operations(TOKENS),
            make=lambda: (mlp.activations(TOKENS), *mlp.weights(), mlp.activations(TOKENS)),
            ours=functools.partial(step, mlp.ours),
            check=_check,
            most_relative_error=mlp.MOST_RELATIVE_ERROR,
            peers=[
                Peer("eager PyTorch", functools.partial(step, mlp.eager)),
                Peer("torch.compile", lambda *inputs: step(_compiled(), *inputs), slow=True),
            ],
            measures_memory=True,
        )
    ]


def step(block: Callable[..., Any], *inputs: Any) -> tuple[Any, ...]:
    """Return the result and the gradients of x and the weights. The last input is the result's gradient."""
    leaves = [x.detach().requires_grad_() for x in inputs[:-1]]  # new leaves are tied to no earlier stream
    with torch.enable_grad():
        y = block(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, inputs[-1])


@functools.cache
def _compiled() -> Any:
    return torch.compile(mlp.eager, dynamic=False, fullgraph=True)


def _check(results: tuple[Any, ...], *inputs: Any) -> Accuracy:
    return mlp.accuracy(results, step(mlp.eager, *(x.double() for x in inputs)))
