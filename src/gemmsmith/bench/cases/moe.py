"""Whole layers of experts, from the router's product to the combined result, against PyTorch's own."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import gemmsmith as gs
from gemmsmith.bench.accuracy import Accuracy
from gemmsmith.bench.cases import mlp
from gemmsmith.bench.cases.case import Case, Inputs, Peer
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
_CHECKED_TOKENS = 8
# As in `mlp.py`. With fp8 activations, both products' left operands are rounded to three bits of fraction.
_MOST_FP8_ERROR, _MOST_RELATIVE_FP8_ERROR = 0.5, 0.07


def cases() -> list[Case]:
    return [
        _case(name, Layer(*layer), format, tokens)
        for name, layer in LAYERS.items()
        for format in layer[-1]
        for tokens in TOKENS
    ]


def _case(name: str, layer: Layer, format: str, tokens: int) -> Case:
    (g, top, k, n, _), is_fp8 = layer, format == "fp8"

    def make() -> Inputs:
        shapes = (g, k), (g, n, k), (g, n, k), (g, k, n)
        router, *stacks = (normal("bf16", *shape).mul_(shape[-1] ** -0.5) for shape in shapes)
        if format != "bf16":
            stacks = [gs.quantize(w, format=format, activations="fp8" if is_fp8 else None) for w in stacks]
        return normal("bf16", tokens, k), router, *stacks

    # On other GPUs, PyTorch reads the offsets on the host, which a graph can't capture.
    in_graph = torch.cuda.device_count() > 0 and torch.cuda.get_device_capability()[0] in (9, 10)
    theirs = partial(_in_pytorch, top)
    # PyTorch breaks ties between logits in another way, so a few tokens go to other experts.
    peer = partial(Peer, prepare=_for_pytorch, same_result=False, in_graph=in_graph)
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


def _ours(top: int, x: Any, router: Any, gate: Any, up: Any, down: Any) -> Any:
    experts, weights = gs.route(gs.linear(x, router), top)
    return gs.moe(x, (gate, up), down, experts, weights, epilogue=lambda g, u: gs.silu(g) * u)


def _dense(w: Any) -> Any:
    return w if torch.is_tensor(w) else w.dequantize(torch.bfloat16)


def _for_pytorch(x: Any, router: Any, gate: Any, up: Any, down: Any) -> Inputs:
    return x, router, torch.cat([_dense(gate), _dense(up)], 1), _dense(down)


def _in_pytorch(top: int, x: Any, router: Any, gate_and_up: Any, down: Any) -> Any:
    """Sort the tokens and call `torch._grouped_mm`, with no wait for the host, as transformers does."""
    logits, ids = functional.linear(x, router).topk(top)
    rising, order = ids.flatten().sort()
    experts = torch.arange(len(down), device=x.device)
    offsets = torch.searchsorted(rising, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // top], gate_and_up.mT, offsets).chunk(2, -1)
    results = torch._grouped_mm(functional.silu(gate) * up, down.mT, offsets)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (results[rows].view(len(x), top, -1) * logits.softmax(-1)[..., None]).sum(1)


def _check(top: int, most_error: float, result: Any, x: Any, router: Any, *stacks: Any) -> Accuracy:
    """The experts are chosen from our own logits, since rounding those decides between close ones."""
    places = torch.linspace(0, len(x) - 1, _CHECKED_TOKENS).long().tolist()
    logits, ids = gs.linear(x, router)[places].double().sort(descending=True, stable=True)
    rows = []
    for place, weights, experts in zip(
        places, logits[:, :top].softmax(-1), ids[:, :top].tolist(), strict=True
    ):
        terms = (mlp.eager(x[place].double(), *(_dense(w[e]).double() for w in stacks)) for e in experts)
        rows.append(sum(weight * term for weight, term in zip(weights, terms, strict=True)))
    reference = torch.stack(rows)
    return compare(result[places], "bf16", reference, most_error * reference.square().mean().sqrt())
