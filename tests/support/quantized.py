"""QuantizedWeights with known values, worked out here from each format's definition."""

import numpy as np

import gemmsmith as gs
from gemmsmith.lang import E4M3
from support.numbers import BF16, F16, F32

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], F32)

# Each kind's format, block, type of scales, and what else it has
KINDS = {
    "int4": ("int4", (1, 128), BF16, {"zero_points"}),
    "int4_symmetric": ("int4", (1, 32), F16, set()),
    "int4_ordered": ("int4", (1, 64), F16, {"zero_points", "order"}),
    "int8": ("int8", (1, None), F32, set()),
    "int8_zero_points": ("int8", (1, 48), BF16, {"zero_points"}),
    "fp8": ("fp8", (128, 128), F32, set()),
    "fp8_tensor": ("fp8", (None, None), BF16, set()),
    "mxfp4": ("mxfp4", (1, 32), None, set()),
    "nvfp4": ("nvfp4", (1, 16), E4M3, {"tensor_scale"}),
    "nvfp4_divided": ("nvfp4", (1, 16), E4M3, {"tensor_divisor"}),
    "nf4": ("nf4", (1, 64), F32, set()),
    "nf4_nested": ("nf4", (1, 64), None, {"nested"}),
}


def quantized(target, kind, shape, *, exact=True, seed=0, block=None):
    """A weight, and its values in float32. With `exact`, they are small multiples of a half."""
    format, own_block, scale_dtype, has = KINDS[kind]
    rng, (*stack, n, k), block = np.random.default_rng(seed), shape, block or own_block
    rows, cols = (size or max(whole, 1) for size, whole in zip(block, (n, k), strict=True))
    blocks, keywords = (*stack, -(-n // rows), -(-k // cols)), {}

    def factors(size):
        return (2.0 ** rng.integers(0, 2, size) if exact else rng.uniform(0.3, 3, size)).astype(F32)

    order = np.broadcast_to(np.arange(k), (*stack, k))
    if "order" in has:
        order = keywords["order"] = rng.permuted(order, axis=-1)

    def spread(x):
        return np.take_along_axis(x[..., np.arange(n) // rows, :], order.argsort()[..., None, :] // cols, -1)

    codes = rng.integers(0, 16, shape).astype(np.uint8)
    if format == "int8":
        codes = rng.integers(-128, 128, shape).astype(np.int8)
    if format == "fp8":
        any_byte = rng.integers(0, 127, shape) + 128 * rng.integers(0, 2, shape)
        codes = E2M1[codes].astype(E4M3) if exact else any_byte.astype(np.uint8).view(E4M3)
    if format == "nf4":
        keywords["table"] = rng.permutation(16).astype(F32) - 7 if exact else np.array(gs.NF4, F32)
    values = E2M1[codes] if "fp4" in format else keywords["table"][codes] if format == "nf4" else codes
    values = values.astype(F32)
    if "zero_points" in has:
        zeros = rng.integers(*((0, 16) if format == "int4" else (-128, 128)), blocks).astype(codes.dtype)
        values, keywords["zero_points"] = values - spread(zeros), target.input(zeros)
    elif format == "int4":
        values -= 8

    if format == "mxfp4":
        scales = rng.integers(*((127, 129) if exact else (120, 133)), blocks).astype(np.uint8)
        floats = (2.0 ** (scales - 127.0)).astype(F32)
    elif "nested" in has:
        scales, count = rng.integers(0, 256, blocks).astype(np.uint8), blocks[-2] * blocks[-1]
        table, outer, offset = factors(256), factors((*stack, -(-count // 256))), factors((*stack, 1))
        floats = table[scales] * outer[..., np.arange(count) // 256].reshape(blocks) + offset[..., None]
        keywords["nested"] = table, outer, offset
    else:
        scales = factors(blocks).astype(scale_dtype)
        floats = scales.astype(F32)
    for name, combine in (("tensor_scale", np.multiply), ("tensor_divisor", np.divide)):
        if name in has:
            keywords[name] = factors((*stack, 1))
            floats = combine(floats, keywords[name][..., None])
    weight = gs.QuantizedWeight(format, target.input(codes), target.input(scales), block=block, **keywords)
    return weight, values * spread(floats)
