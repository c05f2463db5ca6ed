"""Whole layers of experts against PyTorch's own: from the router's product on, or with a backward pass."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import gemmsmith as gs
from gemmsmith.bench.accuracy import Accuracy
from gemmsmith.bench.cases import mlp, training
from gemmsmith.bench.cases.case import Case, Inputs, Peer
from gemmsmith.bench.cases.grouped import can_capture_peer
from gemmsmith.bench.cases.tensors import compare, normal


class Layer(NamedTuple):
    experts: int
    top: int
    hidden: int
    width: int
    formats: tuple[str, ...]


LAYERS = {
    "Qwen3-30B-A3B": Layer(128, 8, 2048, 768, ("bf16", "fp8", "mxfp4")),
    "Mixtral": Layer(8, 2, 4096, 14336, ("bf16",)),
    "gpt-oss-20b": Layer(32, 4, 2880, 2880, ("bf16", "mxfp4")),
    "Granite 1B": Layer(32, 8, 1024, 512, ("bf16",)),
}
TOKENS = 32, 4096
TRAINED = {"Qwen3-30B-A3B": (512, 4096), "gpt-oss-20b": (4096,), "Granite 1B": (512,)}  # the tokens of each
_CHECKED_TOKENS = 8
# As in `mlp.py`. With fp8 activations, both products' left operands are rounded to three bits of fraction.
_MOST_FP8_ERROR, _MOST_RELATIVE_FP8_ERROR = 0.5, 0.07


def cases() -> list[Case]:
    return [
        _case(name, Layer(*layer), format, tokens)
        for name, layer in LAYERS.items()
        for format in layer[-1]
        for tokens in TOKENS
    ] + [_training(name, Layer(*LAYERS[name]), tokens) for name, each in TRAINED.items() for tokens in each]


def _case(name: str, layer: Layer, format: str, tokens: int) -> Case:
    (g, top, k, n, _), is_fp8 = layer, format == "fp8"

    def make() -> Inputs:
        shapes = (g, k), (g, n, k), (g, n, k), (g, k, n)
        router, *stacks = (normal("bf16", *shape).mul_(shape[-1] ** -0.5) for shape in shapes)
        if format != "bf16":
            stacks = [gs.quantize(w, format=format, activations="fp8" if is_fp8 else None) for w in stacks]
        return normal("bf16", tokens, k), router, *stacks

    theirs = partial(_in_pytorch, top)
    # PyTorch breaks ties between logits in another way, so a few tokens go to other experts.
    peer = partial(Peer, prepare=_for_pytorch, same_result=False, in_graph=can_capture_peer())
    peers = [peer("eager PyTorch", theirs)]
    if name == next(iter(LAYERS)) and format == "bf16":
        peers.append(peer("torch.compile", torch.compile(theirs, dynamic=False), slow=True))
    return Case(
        suite="moe",
        name=f"{name}, {format}",
        size=f"{tokens}x{k}x{n}, {top} of {g}",
        dtype="bf16",
        operations=6 * tokens * top * k * n,
        make=make,
        ours=partial(_ours, top),
        check=partial(_check, top, _MOST_FP8_ERROR if is_fp8 else mlp.MOST_ERROR),
        most_relative_error=_MOST_RELATIVE_FP8_ERROR if is_fp8 else mlp.MOST_RELATIVE_ERROR,
        peers=peers,
    )


def _training(name: str, layer: Layer, tokens: int) -> Case:
    """Gate and up are the halves of one parameter, as in transformers."""
    g, top, k, n, _ = layer

    def make() -> Inputs:
        stacks = (normal("bf16", *shape).mul_(shape[-1] ** -0.5) for shape in ((g, 2 * n, k), (g, k, n)))
        # If a few tokens outweighed the rest, their roundings alone could pass the check's bound.
        logits, ids = (normal("fp32", tokens, g) / 4).topk(top)
        return (
            normal("bf16", tokens, k),
            ids,
            logits.softmax(-1).bfloat16(),
            *stacks,
            normal("bf16", tokens, k),
        )

    def ours(ids: Any, x: Any, weights: Any, gate_and_up: Any, down: Any) -> Any:
        return gs.moe(x, gate_and_up, down, ids, weights, epilogue=_swiglu, split="halves")

    def exact(ids: Any, x: Any, weights: Any, gate_and_up: Any, down: Any) -> Any:
        return _expert_by_expert(ids, x, weights, *(w.unbind() for w in (*gate_and_up.chunk(2, 1), down)))

    def step(layer: Any, x: Any, ids: Any, *rest: Any) -> tuple[Any, ...]:
        *others, gate_and_up, down = training.step(partial(layer, ids), x, *rest)
        return *others, gate_and_up[-1], down[-1]  # one expert's are enough to check

    def check(results: tuple[Any, ...], x: Any, ids: Any, *rest: Any) -> Accuracy:
        return mlp.accuracy(results, step(exact, x.float(), ids, *(y.float() for y in rest)))

    return Case(
        suite="moe",
        name=f"{name}, forward and backward",
        size=f"{tokens}x{k}x{n}, {top} of {g}",
        dtype="bf16",
        operations=18 * tokens * top * k * n,
        make=make,
        ours=partial(step, ours),
        check=check,
        most_relative_error=mlp.MOST_RELATIVE_ERROR,
        peers=[Peer("eager PyTorch", partial(step, _by_grouped_mm), in_graph=can_capture_peer())],
    )


def _expert_by_expert(ids: Any, x: Any, weights: Any, *stacks: Any) -> Any:
    """The stacks are gate, up and down."""
    y = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        results = mlp.eager(x[tokens], *(_dense(w[expert]).to(x.dtype) for w in stacks))
        y.index_add_(0, tokens, weights[tokens, choices, None] * results)
    return y


def _swiglu(gate: Any, up: Any) -> Any:
    return gs.silu(gate) * up


def _ours(top: int, x: Any, router: Any, gate: Any, up: Any, down: Any) -> Any:
    experts, weights = gs.route(gs.linear(x, router), top)
    return gs.moe(x, (gate, up), down, experts, weights, epilogue=_swiglu)


def _dense(w: Any) -> Any:
    return w if torch.is_tensor(w) else w.dequantize(torch.bfloat16)


def _for_pytorch(x: Any, router: Any, gate: Any, up: Any, down: Any) -> Inputs:
    return x, router, torch.cat([_dense(gate), _dense(up)], 1), _dense(down)


def _in_pytorch(top: int, x: Any, router: Any, gate_and_up: Any, down: Any) -> Any:
    logits, ids = functional.linear(x, router).topk(top)
    return _by_grouped_mm(ids, x, logits.softmax(-1), gate_and_up, down)


def _by_grouped_mm(ids: Any, x: Any, weights: Any, gate_and_up: Any, down: Any) -> Any:
    """Sort the tokens and call `torch._grouped_mm`, with no wait for the host, as transformers does."""
    top, (rising, order) = ids.shape[1], ids.flatten().sort()
    experts = torch.arange(len(down), device=x.device)
    offsets = torch.searchsorted(rising, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // top], gate_and_up.mT, offsets).chunk(2, -1)
    results = torch._grouped_mm(functional.silu(gate) * up, down.mT, offsets)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (results[rows].view(len(x), top, -1) * weights[..., None]).sum(1)


def _check(top: int, most_error: float, result: Any, x: Any, router: Any, *stacks: Any) -> Accuracy:
    """The experts are chosen from our own logits, since rounding those decides between close ones."""
    places = torch.linspace(0, len(x) - 1, _CHECKED_TOKENS).long().tolist()
    logits, ids = gs.linear(x, router)[places].double().sort(descending=True, stable=True)
    reference = _expert_by_expert(ids[:, :top], x[places].double(), logits[:, :top].softmax(-1), *stacks)
    return compare(result[places], "bf16", reference, most_error * reference.square().mean().sqrt())
