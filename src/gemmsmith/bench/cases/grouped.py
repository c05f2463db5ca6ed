"""Mixture-of-experts layers, against PyTorch's grouped product."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import torch

import gemmsmith as gs
from gemmsmith.bench import dense
from gemmsmith.bench.accuracy import Accuracy, tensor_core_slack
from gemmsmith.bench.cases.case import Case, Inputs, Peer
from gemmsmith.bench.cases.tensors import compare, normal, product, size_text

# Each layer has its number of experts, the experts per token, N and K.
LAYERS = {
    "Mixtral up": (8, 2, 14336, 4096),
    "Mixtral down": (8, 2, 4096, 14336),
    "DeepSeek-V2-Lite gate and up": (64, 6, 2816, 2048),
    "DeepSeek-V2-Lite down": (64, 6, 2048, 1408),
}
TOKENS = {"training": 4096, "prefill": 512, "decoding": 32}


def cases() -> list[Case]:
    return [
        _case(f"{name}, {experts} experts, {phase}", experts, tokens * visits, n, k)
        for name, (experts, visits, n, k) in LAYERS.items()
        for phase, tokens in TOKENS.items()
    ]


def routing(experts: int, rows: int) -> list[int]:
    """Return each expert's end row. The experts' loads are log-normal, and the same on every run."""
    rng = np.random.default_rng(experts)
    popularity = rng.lognormal(sigma=0.8, size=experts)
    return [int(end) for end in rng.multinomial(rows, popularity / popularity.sum()).cumsum()]


def can_capture_peer() -> bool:
    """On other GPUs, `torch._grouped_mm` reads the offsets on the host, which a graph can't capture."""
    return torch.cuda.device_count() > 0 and torch.cuda.get_device_capability()[0] in (9, 10)


def _case(name: str, count: int, m: int, n: int, k: int) -> Case:
    ends = routing(count, m)

    def make() -> Inputs:
        offsets = torch.tensor(ends, dtype=torch.int32, device=dense.DEVICE)
        return normal("bf16", m, k), normal("bf16", count, n, k).mT, offsets

    def check(result: Any, tokens: Any, experts: Any, _: Any) -> Accuracy:
        groups = zip(itertools.pairwise([0, *ends]), experts, strict=True)
        parts = [product(tokens[start:end], expert, tensor_core_slack(k)) for (start, end), expert in groups]
        return compare(result, "bf16", *map(torch.cat, zip(*parts, strict=True)))

    return Case(
        suite="grouped",
        name=name,
        size=size_text(m, n, k),
        dtype="bf16",
        operations=2 * m * n * k,
        make=make,
        ours=gs.grouped_matmul,
        check=check,
        peers=[
            Peer("torch._grouped_mm", lambda *inputs: torch._grouped_mm(*inputs), in_graph=can_capture_peer())
        ],
    )
