"""fp8 with a scale for each 128 of K, against DeepGEMM where it is installed, and against cuBLAS."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch

import gemmsmith as gs
from gemmsmith.bench import dense
from gemmsmith.bench.accuracy import Accuracy, bounds
from gemmsmith.bench.cases.case import Case, Inputs, Peer
from gemmsmith.bench.cases.tensors import compare, normal, operands, product, sample, size_text
from gemmsmith.bench.operands import random_scales, scaled
from gemmsmith.bench.shapes import Shape
from gemmsmith.core.problem import SCALE_BLOCK

WEIGHTS = (4096, 7168), (7168, 16384), (24576, 1536), (7168, 2048)  # N and K of DeepSeek-V3's layers
ROWS = 64, 4096
OTHERS = (16, 4096, 4096), (512, 4096, 4096), (1000, 6144, 2560)
LAYERS = (16, 6144, 4096), (512, 6144, 4096), (4096, 6144, 4096)


def cases() -> list[Case]:
    layers = [_case("DeepSeek-V3", m, n, k) for m in ROWS for n, k in WEIGHTS]
    return layers + [_case("other", *size) for size in OTHERS] + [_layer_case(*x) for x in LAYERS]


def _case(name: str, m: int, n: int, k: int) -> Case:
    def make() -> Inputs:
        shape = Shape(name=name, m=m, n=n, k=k, trans_b=True)
        return *operands("e4m3", m, n, k), *random_scales(
            shape, "e4m3", dense.DEVICE, by_blocks=True
        ).values()

    def check(result: Any, a: Any, b: Any, of_a: Any, of_b: Any) -> Accuracy:
        rows = sample(m)
        left, right = scaled(a.float()[rows], b, {"scale_a": of_a[rows], "scale_b": of_b})
        return compare(result[rows], "bf16", *product(left, right, bounds("e4m3", k)[0]))

    peers = [
        Peer("cuBLAS fp8, with no block scales", _cublas, _with_one_scale_each, same_result=False),
        Peer("cuBLAS fp8 blocks", _cublas, _with_scales_by_columns),
    ]
    if importlib.util.find_spec("deep_gemm"):
        peers.append(Peer("DeepGEMM", _deep_gemm, _with_scales_by_columns))
    return Case(
        suite="block_scales",
        name=name,
        size=size_text(m, n, k),
        dtype="e4m3",
        operations=2 * m * n * k,
        make=make,
        ours=lambda a, b, of_a, of_b: gs.matmul(a, b, scale_a=of_a, scale_b=of_b),
        check=check,
        peers=peers,
    )


def _layer_case(m: int, n: int, k: int) -> Case:
    """The layer takes bf16, so its time includes quantizing that."""

    def make() -> Inputs:
        codes, scales = (
            normal("e4m3", n, k),
            torch.rand(n // SCALE_BLOCK, k // SCALE_BLOCK, device=dense.DEVICE),
        )
        block = SCALE_BLOCK, SCALE_BLOCK
        return normal("bf16", m, k), gs.QuantizedWeight(
            "fp8", codes, scales + 0.5, block=block, activations="fp8"
        )

    def check(result: Any, x: Any, weight: Any) -> Accuracy:
        rows = sample(m)
        spans = x[rows].float().unflatten(1, (-1, SCALE_BLOCK))
        scales = (spans.abs().amax(-1, keepdim=True).double() / 448).float()
        rounded = (spans / scales).to(torch.float8_e4m3fn).double() * scales
        exact = product(rounded.flatten(1), weight.dequantize(torch.float32).T, bounds("e4m3", k)[0])
        return compare(result[rows], "bf16", *exact)

    return Case(
        suite="block_scales",
        name="a layer that quantizes its input",
        size=size_text(m, n, k),
        dtype="bf16",
        operations=2 * m * n * k,
        make=make,
        ours=gs.linear,
        check=check,
        peers=[Peer("cuBLAS bf16", torch.matmul, lambda x, w: (x, w.dequantize().T), same_result=False)],
    )


def _with_one_scale_each(a: Any, b: Any, of_a: Any, of_b: Any) -> Inputs:
    return a, b, of_a[0, 0].clone(), of_b[0, 0].clone()


def _with_scales_by_columns(a: Any, b: Any, of_a: Any, of_b: Any) -> Inputs:
    """These peers need column-major scales. gemmsmith reads the row-major ones."""
    return a, b, of_a.T.contiguous().T, of_b.T.contiguous().T


def _cublas(a: Any, b: Any, of_a: Any, of_b: Any) -> Any:
    return torch._scaled_mm(a, b, of_a, of_b, out_dtype=torch.bfloat16)


def _deep_gemm(a: Any, b: Any, of_a: Any, of_b: Any) -> Any:
    out = torch.empty(a.shape[0], b.shape[1], dtype=torch.bfloat16, device=a.device)
    importlib.import_module("deep_gemm").fp8_gemm_nt((a, of_a), (b.T, of_b.T), out, compiled_dims="nk")
    return out
