"""Quantized weights whose codes are whatever their memory holds."""

import math
from functools import lru_cache

import torch

import gemmsmith as gs
from gemmsmith.api.quantized_weight import quantization_of

_MOST_SCALES = 2**25


def new(allocate, dtype, *shape):
    """`allocate` is as in `products.operands`."""
    return allocate(math.prod(shape), dtype=dtype).view(shape)


def quantized(allocate, format, *shape):
    """`format` is a QuantizedWeight's, or like "4_bits" for a Codebook, which has a stack's rows."""
    if format.endswith("_bits"):
        bits, rows, k = int(format[0]), math.prod(shape[:-1]), shape[-1]
        table, scales = new(allocate, torch.bfloat16, 2**bits), new(allocate, torch.bfloat16, rows, k // 128)
        return gs.Codebook(
            new(allocate, torch.uint8, rows, k * bits // 8), table, scales, bits=bits, group=128
        )
    small = _small(format)
    metadata = small.metadata | {"shape": shape}
    shapes = quantization_of(*list(metadata.values())[:-1]).array_shapes
    arrays = {name: new(allocate, x.dtype, *shapes[name]) for name, x in small.arrays.items()}
    if (scales := arrays["scales"]).dtype == torch.uint8:  # some bytes would make the sums infinite
        arrays["scales"] = _byte_scales(format, scales.device)[: scales.numel()].view(scales.shape)
    return gs.QuantizedWeight.from_arrays(metadata, arrays)


@lru_cache
def _small(format):
    return gs.quantize(torch.ones(128, 128, dtype=torch.bfloat16), format=format)


@lru_cache
def _byte_scales(format, device):
    return _small(format).arrays["scales"][0, 0].to(device).repeat(_MOST_SCALES)
