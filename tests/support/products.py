"""One product of each kind, as a function of some rows and of keywords."""

import ml_dtypes
import numpy as np

import gemmsmith as gs
from support.numbers import BF16, F16, F32, normal

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)


def _dense(dtype, **fixed):
    def make(put, n, k):
        w = put(normal((n, k), dtype, seed=1))
        return lambda x, rows, **keywords: gs.linear(x, w, **fixed, **keywords)

    return dtype, make


def _fused(put, n, k):
    gate, up, bias = put(normal((n, k), seed=1)), put(normal((n, k), seed=2)), put(normal((n,)))
    return lambda x, rows, **keywords: gs.linear(
        x, (gate, up), epilogue=lambda g, u: gs.silu(g + bias) * u, out_dtype="float32", **keywords
    )


def _scaled(put, n, k):
    steps = -(-k // 128)
    w, of_w = put(normal((n, k), E4M3, seed=1)), put(normal((-(-n // 128), steps), F32))
    of_x = normal((8192, steps), F32, seed=1)
    return lambda x, rows, **keywords: gs.linear(
        x, w, scale_a=put(of_x[rows]), scale_b=of_w, out_dtype="float32", **keywords
    )


def _quantized(bits):
    def make(put, n, k):
        w = gs.quantize(put(normal((n, k), seed=1)), bits, group=64)
        return lambda x, rows, **keywords: gs.linear(x, w, out_dtype="float32", **keywords)

    return BF16, make


def _sparse(dtype):
    def make(put, n, k):
        mask = np.random.default_rng(0).random((-(-n // 64), -(-k // 64))) < 0.7
        w = gs.BlockSparse.from_dense(put(normal((n, k), dtype, seed=1)), block=(64, 64), mask=mask)
        return lambda x, rows, **keywords: gs.linear(x, w, out_dtype="float32", **keywords)

    return dtype, make


def _grouped(put, n, k):
    """The experts are alike, so that a row may go to either."""
    experts = put(np.stack([normal((k, n), seed=1)] * 2))

    def multiply(x, rows, **keywords):
        offsets = put(np.array([len(rows) // 3, len(rows)], np.int32))
        return gs.grouped_matmul(x, experts, offsets, out_dtype="float32", **keywords)

    return multiply


# The rows' type, and what makes the function from `put`, N and K. Wide results show every bit of the sums.
PRODUCTS = {
    "bf16": _dense(BF16, out_dtype="float32"),
    "short_sums": _dense(F16, acc_dtype="float16"),
    "fp32": _dense(F32),
    "tf32": _dense(F32, precision="tf32"),
    "split": _dense(F32, precision="split"),
    "fp64": _dense(np.dtype(np.float64)),
    "fp8": _dense(E4M3, out_dtype="float32"),
    "complex": _dense(np.dtype(np.complex64)),
    "transform_a": _dense(BF16, transform_a=gs.gelu, out_dtype="float32"),
    "transform_b": _dense(BF16, transform_b=lambda w: w * 0.3, epilogue=gs.gelu),
    "fused": (BF16, _fused),
    "scaled": (E4M3, _scaled),
    "4_bits": _quantized(4),
    "8_bits": _quantized(8),
    "sparse": _sparse(BF16),
    "sparse_fp32": _sparse(F32),
    "grouped": (BF16, _grouped),
}


def tokens(m, k, dtype):
    values = normal((m, k), dtype)
    return values + 1j * normal((m, k), dtype, seed=3) if dtype.kind == "c" else values
