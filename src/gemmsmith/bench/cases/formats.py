"""A layer whose weight is a QuantizedWeight, against cuBLAS in bf16 and against other int4 kernels."""

from __future__ import annotations

import copy
import functools
import importlib.util
import threading
from collections.abc import Callable
from typing import Any

import torch

import gemmsmith as gs
from gemmsmith.bench.accuracy import Accuracy, tensor_core_slack
from gemmsmith.bench.cases.case import Case, Inputs, Peer
from gemmsmith.bench.cases.tensors import compare, normal, product, size_text

_OTHERS = "mxfp4", "nvfp4", "nf4", "int8", "fp8"
# The values of M, for each format and each weight's N and K
ROWS = {
    ("int4", 14336, 4096): (1, 16, 64, 256, 2048),
    **{(name, 14336, 4096): (1, 64, 2048) for name in _OTHERS},
    **{("int4", n, k): (1, 64) for n, k in ((4096, 14336), (4096, 4096), (1024, 4096), (1536, 576))},
}
_ROUNDED = "nvfp4", "nf4", "fp8"  # a product rounds these formats' scales or values to bf16


def cases() -> list[Case]:
    lock = threading.Lock()  # cases compile in threads

    @functools.cache
    def made(name: str, n: int, k: int) -> Inputs:
        keywords: dict[str, Any] = {"group": 64} if k % 128 else {}
        weight = gs.quantize(normal("bf16", n, k), format=name, **keywords)
        return weight, weight.dequantize()

    def weights(*key: Any) -> Inputs:
        """Return new copies of the quantized weight and of its dequantized values."""
        with lock:
            return copy.deepcopy(made(*key))

    return [_case(*key, m, weights) for key, rows in ROWS.items() for m in rows]


def _case(name: str, n: int, k: int, m: int, weights: Callable[..., Inputs]) -> Case:
    def check(result: Any, x: Any, weight: gs.QuantizedWeight, rounded: Any) -> Accuracy:
        """Most kernels multiply the weights as rounded to bf16, but one leaves that rounding out."""
        slack = tensor_core_slack(k) + 2**-6 * (name in _ROUNDED)
        references = (product(x, w.T, slack) for w in (rounded, weight.dequantize("float32")))
        return min((compare(result, "bf16", *y) for y in references), key=lambda y: y.wrong)

    peers = [Peer("cuBLAS bf16", torch.matmul, lambda x, _, w: (x, w.T))]
    if name == "int4" and m <= 64 and k % 128 == 0:
        peers.append(Peer("PyTorch int4", torch._weight_int4pack_mm, _for_pytorch))
    if name == "int4" and n > 4096 and importlib.util.find_spec("humming"):
        peers.append(Peer("Humming", lambda x, layer: layer(x), _for_humming, same_result=False, slow=True))
    return Case(
        suite="formats",
        name=name,
        size=size_text(m, n, k),
        dtype="bf16",
        operations=2 * m * n * k,
        bytes_read=2 * m * k + n * k // (1 if "8" in name else 2),
        make=lambda: (normal("bf16", m, k), *weights(name, n, k)),
        ours=lambda x, weight, _: gs.linear(x, weight),
        check=check,
        peers=peers,
        parameters={"m": m},
    )


def _for_pytorch(x: Any, weight: gs.QuantizedWeight, _: Any) -> Inputs:
    """PyTorch's value is `(code - 8) * scale + offset`, and a byte's first code is in its high bits."""
    parts = weight.unpacked()
    codes, scales = parts["codes"], parts["scales"]
    packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).contiguous(), 8)
    offsets = (8 - parts["zero_points"].to(scales.dtype)) * scales
    return x, packed, weight.block[1], torch.stack([scales.T, offsets.T], dim=-1).contiguous()


def _for_humming(x: Any, weight: gs.QuantizedWeight, dense: Any) -> Inputs:
    """Humming quantizes the same values again, to the same format."""
    config = {"dtype": "uint4", "group_size": weight.block[1], "has_zero_point": True}
    layer = importlib.import_module("humming.layer").HummingLayer(*weight.shape, config, torch_dtype=x.dtype)
    layer.to(x.device).load_from_unquantized(dense)
    layer.transform()
    return x, layer
