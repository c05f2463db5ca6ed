"""A language model's last layer and its loss, forward and backward."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn import functional

import gemmsmith as gs
from gemmsmith.bench.accuracy import Accuracy
from gemmsmith.bench.cases import mlp
from gemmsmith.bench.cases.case import Case, Inputs, Peer
from gemmsmith.bench.cases.tensors import normal, sample, size_text

SIZES = {"Llama 3.2 1B": (8192, 128256, 2048), "GPT-2": (4095, 50257, 768), "small": (512, 8192, 256)}

_CHECKED_TOKENS = 1024  # the check holds the float64 logits of this many tokens at once


def cases() -> list[Case]:
    peers = [
        Peer("eager PyTorch", functools.partial(_step, _eager)),
        Peer("torch.compile", lambda *inputs: _step(_compiled(), *inputs), slow=True),
    ]
    if find_spec("liger_kernel") and torch.cuda.is_available():  # it waits for the GPU to count the targets
        peers.append(Peer("Liger", functools.partial(_step, _liger), slow=True, in_graph=False))
    return [
        Case(
            suite="cross_entropy",
            name=name,
            size=size_text(m, n, k),
            dtype="bf16",
            operations=6 * m * n * k,
            make=functools.partial(_make, m, n, k),
            ours=functools.partial(_step, gs.linear_cross_entropy),
            check=_check,
            most_relative_error=mlp.MOST_RELATIVE_ERROR,
            peers=peers,
            measures_memory=True,
        )
        for name, (m, n, k) in SIZES.items()
    ]


def _make(tokens: int, classes: int, features: int) -> Inputs:
    x, weight = normal("bf16", tokens, features), normal("bf16", classes, features) * features**-0.5
    return x, weight, torch.randint(classes, (tokens,), device=x.device)


def _step(loss_of: Callable[..., Any], x: Any, weight: Any, target: Any) -> tuple[Any, ...]:
    leaves = [y.detach().requires_grad_() for y in (x, weight)]  # new leaves are tied to no earlier stream
    with torch.enable_grad():
        loss = loss_of(*leaves, target)
    return loss.detach(), *torch.autograd.grad(loss, leaves)


def _eager(x: Any, weight: Any, target: Any) -> Any:
    return functional.cross_entropy(functional.linear(x, weight).float(), target)


@functools.cache
def _compiled() -> Any:
    return torch.compile(_eager, dynamic=False, fullgraph=True)


def _liger(x: Any, weight: Any, target: Any) -> Any:
    return importlib.import_module("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss()(
        weight, x, target
    )


def _check(results: tuple[Any, ...], x: Any, weight: Any, target: Any) -> Accuracy:
    """Check the loss, and the gradients of some tokens and of their targets' and some other classes."""
    x, weight, tokens = x.double(), weight.double(), sample(len(x))
    classes = sorted({*sample(len(weight)), *target[tokens].tolist()})
    logsumexp = torch.cat([(part @ weight.T).logsumexp(1, keepdim=True) for part in x.split(_CHECKED_TOKENS)])
    loss = logsumexp.mean() - (x * weight[target]).sum(1).mean()
    of_x = (x[tokens] @ weight.T - logsumexp[tokens]).exp() @ weight - weight[target[tokens]]
    is_target = target[:, None] == target.new_tensor(classes)
    of_weight = ((x @ weight[classes].T - logsumexp).exp() - is_target.double()).T @ x
    found = results[0], results[1][tokens], results[2][classes]
    return mlp.accuracy(found, (loss, of_x / len(x), of_weight / len(x)))
