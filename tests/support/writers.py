"""Writers of other projects' quantized formats.

Each takes a matrix of [n, k], and returns its tensors as a checkpoint names them, and the values that they
stand for. OWN has ours, which follow each format's definition. PUBLISHED calls the formats' own packages.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch.nn.functional import pad

import gemmsmith as gs

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.float8_e4m3fn
GROUP = 64


class Writer(NamedTuple):
    format: str  # for `gs.import_weight`
    config: dict
    write: Callable
    keywords: dict = {}  # noqa: RUF012


def words(codes, bits):
    """Pack the last axis into int32, from the low bits up."""
    each = pad(codes.long(), (0, -codes.shape[-1] % (32 // bits))).unflatten(-1, (-1, 32 // bits))
    return (each << torch.arange(0, 32, bits)).sum(-1).int()


def integers(w, bits, group, dtype, symmetric=False):
    x, top = w.float().unflatten(1, (-1, group)), 2**bits - 1
    low, high = x.amin(2).clamp(max=0), x.amax(2).clamp(min=0)
    scales = ((2 * high.maximum(-low) if symmetric else high - low) / top).clamp(min=1e-6).to(dtype)
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    codes = ((x / scales[..., None]).round() + zeros[..., None]).clamp(0, top)
    return codes.flatten(1), scales, zeros, ((codes - zeros[..., None]) * scales[..., None]).flatten(1)


def awq(w):
    codes, scales, zeros, values = integers(w, 4, GROUP, torch.float16)
    qweight, qzeros = (
        words(x.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4) for x in (codes, zeros)
    )
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def gptq(w, bits=4, version=1, desc_act=False, symmetric=False):
    order = torch.randperm(w.shape[1]) if desc_act else torch.arange(w.shape[1])
    codes, scales, zeros, values = integers(w[:, order], bits, GROUP, torch.float16, symmetric)
    places = order.argsort()
    tensors = {
        "qweight": words(codes[:, places], bits).T,
        "qzeros": words((zeros.T - (2 - version)) % 2**bits, bits),
        "scales": scales.T,
        "g_idx": (places // GROUP).int(),
    }
    return tensors, values[:, places]


def pack_quantized(w, bits=4, symmetric=False):
    codes, scales, zeros, values = integers(w, bits, GROUP, torch.bfloat16, symmetric)
    tensors = {
        "weight_packed": words(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(w.shape),
    }
    return tensors | ({} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}), values


def scaled_bytes(w, dtype, block, name="weight_scale", scale_dtype=torch.bfloat16):
    (n, k), (rows, columns) = w.shape, (size or whole for size, whole in zip(block, w.shape, strict=True))
    blocks = (
        pad(w.float(), (0, -k % columns, 0, -n % rows)).unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    )
    top = 448 if dtype == E4M3 else 127
    scales = (blocks.abs().amax((1, 3)) / top).clamp(min=1e-8).to(scale_dtype)
    spread = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]
    codes = (w / spread).clamp(-top, top)
    codes = (codes if dtype == E4M3 else codes.round()).to(dtype)
    return {
        "weight": codes,
        name: scales.squeeze() if block == (None, None) else scales,
    }, codes.float() * spread


def e2m1(w, scales):
    x = w.float().unflatten(1, (scales.shape[1], -1)) / scales[..., None]
    sizes = torch.bucketize(x.abs().contiguous(), (E2M1[1:] + E2M1[:-1]) / 2)
    codes, values = (sizes + 8 * (x < 0)).flatten(1).byte(), E2M1[sizes].copysign(x) * scales[..., None]
    return codes[:, ::2] | codes[:, 1::2] << 4, values.flatten(1)


def mxfp4(w, as_blocks=False):
    exponents = (w.float().unflatten(1, (-1, 32)).abs().amax(2).clamp(min=1e-9) / 6).log2().ceil()
    (codes, values), scales = e2m1(w, 2**exponents), (exponents + 127).byte()
    if as_blocks:
        return {"blocks": codes.unflatten(1, (-1, 16)), "scales": scales}, values
    return {"weight_packed": codes, "weight_scale": scales}, values


def nvfp4(w, divides=False):
    peaks = w.float().unflatten(1, (-1, 16)).abs().amax(2) / 6
    factor = peaks.max() / 448
    scales = (peaks / factor).clamp(2**-9, 448).to(E4M3)
    if divides:
        codes, values = e2m1(w, scales.float() / (divisor := 1 / factor.view(1)))
        return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": divisor}, values
    codes, values = e2m1(w, scales.float() * factor)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": factor, "input_scale": factor}, values


def nf4(w, nested=False):
    x, table = w.float().reshape(-1, GROUP), torch.tensor(gs.NF4)
    state = {"quant_type": "nf4", "blocksize": GROUP, "dtype": "bfloat16", "shape": list(w.shape)}
    scales = x.abs().amax(1)
    tensors = {"weight.absmax": scales, "weight.quant_map": table}
    if nested:
        offset, levels = scales.mean(), torch.linspace(-1, 1, 256)
        outer = pad(scales - offset, (0, -len(scales) % 256)).view(-1, 256).abs().amax(1)
        spread = outer.repeat_interleave(256)[: len(scales)]
        absmax = torch.bucketize((scales - offset) / spread, levels).clamp(max=255)
        scales = levels[absmax] * spread + offset
        tensors |= {
            "weight.absmax": absmax.byte(),
            "weight.nested_absmax": outer,
            "weight.nested_quant_map": levels,
        }
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": float(offset)}
    codes = torch.bucketize(x / scales[:, None], (table[1:] + table[:-1]) / 2)
    tensors["weight"] = (codes[:, ::2] << 4 | codes[:, 1::2]).byte().view(-1, 1)
    tensors["weight.quant_state.bitsandbytes__nf4"] = torch.tensor(list(json.dumps(state).encode())).byte()
    return tensors, (table[codes] * scales[:, None]).view(w.shape)


def _gptq(bits=4, version=1, **settings):
    config = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "desc_act": "desc_act" in settings}
    config["checkpoint_format"] = "gptq" if version == 1 else "gptq_v2"
    return Writer("gptq", config, partial(gptq, bits=bits, version=version, **settings), {"version": version})


def _compressed(format, write, **group):
    groups = {"group_0": {"targets": ["Linear"], **group}}
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    return Writer("compressed-tensors", config, write)


_FP8 = {"type": "float", "num_bits": 8}
_NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
OWN = {
    "awq": Writer("awq", {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}, awq),
    "gptq": _gptq(symmetric=True),
    "gptq_desc_act": _gptq(desc_act=True),
    "gptq_v2": _gptq(version=2),
    "gptq_8": _gptq(bits=8),
    "int4": _compressed("pack-quantized", partial(pack_quantized, symmetric=True)),
    "int4_zero_points": _compressed("pack-quantized", pack_quantized),
    "int8_packed": _compressed("pack-quantized", partial(pack_quantized, bits=8)),
    "int8": _compressed("int-quantized", partial(scaled_bytes, dtype=torch.int8, block=(1, None))),
    "fp8_tensor": _compressed("float-quantized", partial(scaled_bytes, dtype=E4M3, block=(None, None))),
    "fp8_rows": _compressed(
        "float-quantized",
        partial(scaled_bytes, dtype=E4M3, block=(1, None)),
        weights=_FP8,
        input_activations=_FP8 | {"dynamic": True, "strategy": "token"},
    ),
    "fp8_blocks": Writer(
        "fp8",
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        partial(
            scaled_bytes, dtype=E4M3, block=(128, 128), name="weight_scale_inv", scale_dtype=torch.float32
        ),
    ),
    "mxfp4": _compressed("mxfp4-pack-quantized", mxfp4),
    "mxfp4_blocks": Writer("mxfp4", {"quant_method": "mxfp4"}, partial(mxfp4, as_blocks=True)),
    "nvfp4": _compressed("nvfp4-pack-quantized", partial(nvfp4, divides=True)),
    "nvfp4_modelopt": Writer("nvfp4", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4),
    "nf4": Writer("nf4", _NF4, nf4),
    "nf4_nested": Writer("nf4", _NF4, partial(nf4, nested=True)),
}


def _by_compressed_tensors(preset, format, **changes):
    package = pytest.importorskip("compressed_tensors")
    quantization = package.quantization
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = weights = scheme.weights.model_copy(update=changes)
    compressor = package.compressors.BaseCompressor.get_value_from_registry(format)

    def write(w):
        n, k = w.shape
        rows, columns = weights.block_structure or (
            n if weights.strategy == "tensor" else 1,
            weights.group_size or k,
        )
        blocks = pad(w, (0, -k % columns, 0, -n % rows)).unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        state = {"weight": w}
        if weights.strategy == "tensor_group":
            state["weight_global_scale"] = quantization.utils.generate_gparam(w.min(), w.max())
        ranges = [
            x.view(1) if weights.strategy == "tensor" else x
            for x in (blocks.amin((1, 3)), blocks.amax((1, 3)))
        ]
        scales, zeros = quantization.utils.calculate_qparams(
            *ranges, weights, state.get("weight_global_scale")
        )
        tensors = compressor.compress(
            state | {"weight_scale": scales.to(w), "weight_zero_point": zeros}, scheme
        )
        return tensors, compressor.decompress(tensors, scheme)["weight"]

    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, format=format, ignore=["lm_head"]
    )
    return Writer("compressed-tensors", config.model_dump(mode="json"), write)


def _by_bitsandbytes(nested, quant_type="nf4", blocksize=64):
    functional = pytest.importorskip("bitsandbytes.functional")

    def write(w):
        codes, state = functional.quantize_4bit(
            w.contiguous(), blocksize=blocksize, compress_statistics=nested, quant_type=quant_type
        )
        tensors = {f"weight.{name}": x for name, x in state.as_dict(packed=True).items()}
        return tensors | {"weight": codes}, functional.dequantize_4bit(codes, state)

    return Writer("nf4", _NF4, write)


PUBLISHED = {
    "W4A16": partial(_by_compressed_tensors, "W4A16", "pack-quantized", group_size=GROUP),
    "W4A16_ASYM": partial(_by_compressed_tensors, "W4A16_ASYM", "pack-quantized", group_size=GROUP),
    "W8A16": partial(_by_compressed_tensors, "W8A16", "pack-quantized", strategy="channel", group_size=None),
    "W8A8": partial(_by_compressed_tensors, "W8A8", "int-quantized"),
    "FP8": partial(_by_compressed_tensors, "FP8", "float-quantized"),
    "FP8_DYNAMIC": partial(_by_compressed_tensors, "FP8_DYNAMIC", "float-quantized"),
    "FP8_BLOCK": partial(_by_compressed_tensors, "FP8_BLOCK", "float-quantized"),
    "MXFP8A16": partial(_by_compressed_tensors, "MXFP8A16", "mxfp8-quantized"),
    "MXFP4A16": partial(_by_compressed_tensors, "MXFP4A16", "mxfp4-pack-quantized"),
    "NVFP4A16": partial(_by_compressed_tensors, "NVFP4A16", "nvfp4-pack-quantized"),
    "bitsandbytes": partial(_by_bitsandbytes, False),
    "bitsandbytes_nested": partial(_by_bitsandbytes, True),
    "bitsandbytes_fp4": partial(_by_bitsandbytes, False, "fp4"),
}


def writer_called(name):
    return OWN[name] if name in OWN else PUBLISHED[name]()
