"""The mma kernel, which GPUs other than Hopper get, against a Triton matmul held to `mma.sync` too."""

from __future__ import annotations

import os
from functools import cache, partial
from typing import Any
from unittest import mock

import gemmsmith as gs
from gemmsmith.bench import triton_cache, triton_peer
from gemmsmith.bench.accuracy import tensor_core_slack
from gemmsmith.bench.cases.case import Case, Inputs, Peer
from gemmsmith.bench.cases.tensors import compare, operands, product, sample, size_text
from gemmsmith.bench.races import race
from gemmsmith.bench.triton_cache import Variant
from gemmsmith.bench.triton_peer import Config

SIZES = [
    *((n, n, n) for n in (1024, 2048, 4096, 8192)),
    *((m, 6144, 4096) for m in (16, 64, 256, 1000)),
    (4096, 4096, 14336),
    (16384, 3072, 768),
]
# For 256 rows or more, and for fewer. Warps of 64 x 64 suit `mma.sync`.
_TALL = [
    Config(128, 256, 64, 8, 3),
    Config(256, 128, 64, 8, 3),
    Config(128, 128, 64, 4, 3),
    Config(128, 128, 32, 4, 4),
    Config(64, 128, 64, 4, 4),
    Config(64, 64, 128, 4, 4),
]
_SHORT = [
    Config(64, 64, 128, 4, 4),
    Config(64, 32, 128, 4, 6),
    Config(16, 64, 128, 4, 5),
    Config(16, 32, 256, 2, 5),
]
_MMA = gs.Params(kernel="mma")
_without_wgmma = partial(mock.patch.dict, os.environ, DISABLE_MMA_V3="1")  # Triton reads it as it compiles


def cases() -> list[Case]:
    return [_case(*size) for size in SIZES]


def _case(m: int, n: int, k: int) -> Case:
    chosen: list[Config] = []

    def prepare(a: Any, b: Any) -> Inputs:
        if not chosen:
            chosen.append(_fastest(a, b))
        return a, b, chosen[0]

    def check(result: Any, a: Any, b: Any) -> Any:
        rows = sample(m)
        return compare(result[rows], "bf16", *product(a[rows], b, tensor_core_slack(k)))

    return Case(
        suite="mma_sync",
        name="the mma kernel",
        size=size_text(m, n, k),
        dtype="bf16",
        operations=2 * m * n * k,
        make=lambda: operands("bf16", m, n, k),
        ours=lambda a, b: gs.matmul(a, b, params=_MMA),
        check=check,
        peers=[
            Peer("cuBLAS, with wgmma", lambda a, b: a @ b),
            Peer("Triton, with mma.sync", _triton, prepare, tunes=True),
        ],
    )


def _fastest(a: Any, b: Any) -> Config:
    configs = _TALL if len(a) >= 256 else _SHORT
    for config in configs:
        _triton(a, b, config)
    times = race({str(x): [partial(_triton, a, b, x)] for x in configs}, "burst")
    return min(configs, key=lambda x: times[str(x)].us)


@cache
def _kernel() -> Any:
    """Return a separate copy of the Triton kernel.

    Triton's in-memory cache doesn't distinguish kernels by the MMA instructions that they use.
    """
    import triton

    from gemmsmith.bench.triton_kernel import matmul

    a, b = operands("bf16", 256, 256, 256)  # every size has the same kernels, which workers compile together
    list(
        triton_cache.stored(
            [Variant("bfloat16", *triton_peer.arguments_of(a, b, x)) for x in {*_TALL, *_SHORT}]
        )
    )
    return triton.jit(matmul.fn, do_not_specialize=["m"])


def _triton(a: Any, b: Any, config: Config) -> Any:
    c = a.new_empty((len(a), b.shape[1]))
    with _without_wgmma():
        ptx = triton_peer.launch(_kernel(), a, b, c, config).asm["ptx"]
    if "wgmma" in ptx or "mma.sync" not in ptx:
        raise RuntimeError("this version of Triton can't be held to mma.sync")
    return c
