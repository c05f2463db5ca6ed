"""Several weights in one call, as q, k and v are, against separate calls and against concatenated weights."""

from __future__ import annotations

from typing import Any

import torch

import gemmsmith as gs
from gemmsmith.bench.accuracy import Accuracy, tensor_core_slack
from gemmsmith.bench.cases.case import Case, Peer
from gemmsmith.bench.cases.tensors import compare, normal, product, size_text

# Each layer has K, the weights' widths, and the numbers of tokens.
LAYERS = {
    "Llama 3 8B q, k, v": (4096, (4096, 1024, 1024), (1, 16, 64, 512, 4096)),
    "Qwen2.5 7B q, k, v": (3584, (3584, 512, 512), (16, 2048)),
    "Llama 3 8B gate, up": (4096, (14336, 14336), (16,)),
}


def cases() -> list[Case]:
    return [_case(name, m, widths, k) for name, (k, widths, tokens) in LAYERS.items() for m in tokens]


def _case(name: str, m: int, widths: tuple[int, ...], k: int) -> Case:
    def check(results: Any, x: Any, *weights: Any) -> Accuracy:
        whole = torch.cat(results, dim=1) if isinstance(results, tuple) else results
        return compare(whole, "bf16", *product(x, torch.cat(weights).T, tensor_core_slack(k)))

    return Case(
        suite="widths",
        name=name,
        size=size_text(m, sum(widths), k),
        dtype="bf16",
        operations=2 * m * sum(widths) * k,
        make=lambda: tuple([normal("bf16", rows, k) for rows in (m, *widths)]),
        ours=lambda x, *weights: gs.linear(x, weights),
        check=check,
        peers=[
            Peer("ours, a call for each", lambda x, *weights: tuple([gs.linear(x, w) for w in weights])),
            Peer("cuBLAS, concatenated", torch.nn.functional.linear, lambda x, *ws: (x, torch.cat(ws))),
        ],
    )
