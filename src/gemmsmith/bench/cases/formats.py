"""A layer whose weight is a QuantizedWeight, against cuBLAS in bf16 and against other int4 kernels."""

from __future__ import annotations

import copy
import functools
import importlib.util
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

import gemmsmith as gs
from gemmsmith.bench.accuracy import Accuracy, tensor_core_slack
from gemmsmith.bench.cases.case import Case, Inputs, Peer
from gemmsmith.bench.cases.tensors import compare, normal, product
from gemmsmith.formats.quantization import BITS

_OTHERS = "mxfp4", "nvfp4", "nf4", "int8", "fp8"
# The values of M, for each format and each weight's N and K
ROWS = {
    ("int4", 14336, 4096): (1, 16, 64, 256, 2048),
    **{(name, 14336, 4096): (1, 64, 2048) for name in _OTHERS},
    **{("int4", n, k): (1, 64) for n, k in ((4096, 14336), (4096, 4096), (1024, 4096), (1536, 576))},
}
_ROUNDED = "nvfp4", "nf4", "fp8"  # a product rounds these formats' scales or values to bf16


class Layer(NamedTuple):
    format: str | int  # a QuantizedWeight's, or a Codebook's bits
    n: int
    k: int
    m: int
    is_gradient: bool = False  # true for the product that gives the input's gradient, which sums over N


def cases() -> list[Case]:
    return cases_for("formats", [Layer(*key, m) for key, rows in ROWS.items() for m in rows])


def cases_for(suite: str, layers: Iterable[Layer]) -> list[Case]:
    lock = threading.Lock()  # cases compile in threads

    @functools.cache
    def made(format: str | int, n: int, k: int) -> Inputs:
        keywords: dict[str, Any] = {"format": format} if isinstance(format, str) else {"bits": format}
        weight = gs.quantize(normal("bf16", n, k), **keywords | ({"group": 64} if k % 128 else {}))
        return weight, weight.dequantize()

    def weights(layer: Layer) -> Inputs:
        """Return new copies of the right operand, quantized and dequantized."""
        with lock:
            return tuple(x if layer.is_gradient else x.T for x in copy.deepcopy(made(*layer[:3])))

    return [_case(suite, x, weights) for x in layers]


def _case(suite: str, layer: Layer, weights: Callable[[Layer], Inputs]) -> Case:
    format, n, k, m, is_gradient = layer
    (n, k), bits = (k, n) if is_gradient else (n, k), BITS[format] if isinstance(format, str) else format

    def check(result: Any, x: Any, weight: Any, rounded: Any) -> Accuracy:
        """Most kernels multiply the weights as rounded to bf16, but one leaves that rounding out."""
        slack = tensor_core_slack(k) + 2**-6 * (format in _ROUNDED)
        references = (product(x, w, slack) for w in (rounded, weight.dequantize("float32")))
        return min((compare(result, "bf16", *y) for y in references), key=lambda y: y.wrong)

    peers = [Peer("cuBLAS bf16", torch.matmul, lambda x, _, w: (x, w))]
    if is_gradient:
        peers.append(Peer("dequantize, then cuBLAS", lambda x, weight, _: x @ weight.dequantize()))
    if (suite, format) == ("formats", "int4") and m <= 64 and k % 128 == 0:
        peers.append(Peer("PyTorch int4", torch._weight_int4pack_mm, _for_pytorch))
    if (suite, format) == ("formats", "int4") and n > 4096 and importlib.util.find_spec("humming"):
        peers.append(Peer("Humming", lambda x, layer: layer(x), _for_humming, same_result=False, slow=True))
    return Case(
        suite=suite,
        name=(format if isinstance(format, str) else f"{bits} bits") + ", gradient" * is_gradient,
        size=f"{m}x{n}x{k} {'NN' if is_gradient else 'NT'}",
        dtype="bf16",
        operations=2 * m * n * k,
        bytes_read=2 * m * k + n * k * bits // 8,
        make=lambda: (normal("bf16", m, k), *weights(layer)),
        ours=lambda x, weight, _: gs.matmul(x, weight),
        check=check,
        peers=peers,
        parameters={"bits": bits, "m": m},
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
    layer = importlib.import_module("humming.layer").HummingLayer(*dense.T.shape, config, torch_dtype=x.dtype)
    layer.to(x.device).load_from_unquantized(dense.T)
    layer.transform()
    return x, layer
