"""How `gs.quantize` rounds a block of weights to each format, written once for NumPy and for a kernel.

Each scale comes from its block's least and greatest weights, and each weight gets the nearest code.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from gemmsmith.formats.fitting import range_of
from gemmsmith.formats.quantization import E2M1, NF4
from gemmsmith.lang.types import E4M3, F16, F32, I32, U8, DType

MOST_E4M3, MOST_E2M1 = 448.0, 6.0


class Arithmetic(Protocol):
    """The operations that are written differently for NumPy arrays and for a kernel's values."""

    def apply(self, name: str, *operands: Any) -> Any:
        """Apply the operation that NumPy's ufunc `name` computes."""

    def cast(self, x: Any, dtype: DType) -> Any: ...


class Block(NamedTuple):
    stored_scale: Any
    scale: Any  # in float32, with any scale of the whole tensor
    zero_point: Any = None  # in float32


def scale_dtype(format: str, dtype: DType) -> DType:
    """Return the type in which a weight of `dtype` gets its scales."""
    return {"fp8": F32, "mxfp4": U8, "nvfp4": U8}.get(format, dtype)


class Rounding(NamedTuple):
    format: str
    dtype: DType  # of the weight
    math: Arithmetic

    def _clipped(self, x: Any, least: Any, most: Any) -> Any:
        return self.math.apply("minimum", self.math.apply("maximum", x, least), most)

    def block(self, low: Any, high: Any, tensor_scale: Any) -> Block:
        """Return the scale and zero point of a block whose weights span `low <= 0 <= high`."""
        format, apply, cast = self.format, self.math.apply, self.math.cast
        peak = apply("maximum", high, -low)
        if format == "mxfp4":  # the least power of two that brings the peak below 7
            exponent = apply("maximum", (peak.view(I32) + 2**21 >> 23) - 2, 1)
            return Block(cast(exponent, U8), (exponent << 23).view(F32))
        if format == "nvfp4":
            stored = cast(self._clipped(peak / MOST_E2M1 / tensor_scale, 2.0**-9, MOST_E4M3), E4M3)
            return Block(stored.view(U8), cast(stored, F32) * tensor_scale)
        wanted = high / 15.0 - low / 15.0 if format == "int4" else peak / _PEAKS[format]
        dtype = scale_dtype(format, self.dtype)
        stored = cast(apply("maximum", wanted, 2.0 ** (-24 if dtype == F16 else -126)), dtype)
        scale = cast(stored, F32)
        if format != "int4":
            return Block(stored, scale)
        return Block(stored, scale, self._clipped(apply("rint", -low / scale), 0.0, 15.0))

    def code(self, weight: Any, block: Block) -> Any:
        format, apply, cast = self.format, self.math.apply, self.math.cast
        x = weight / block.scale
        if format == "fp8":
            return cast(self._clipped(x, -MOST_E4M3, MOST_E4M3), E4M3).view(U8)
        if format == "nf4":
            return cast(sum(cast(x > (low + high) / 2, I32) for low, high in pairwise(NF4)), U8)
        if "fp4" in format:  # a tie goes to the even code
            middles = enumerate((low + high) / 2 for low, high in pairwise(E2M1[:8]))
            size = sum(cast(abs(x) >= y if i % 2 else abs(x) > y, I32) for i, y in middles)
            return cast(size + 8 * cast(x < -E2M1[1] / 2, I32), U8)
        finite = apply("floor", range_of(self.dtype)[1] / block.scale)
        steps = self._clipped(apply("rint", x), -finite, finite)
        zero, most = (block.zero_point, 15.0) if format == "int4" else (128.0, 255.0)
        return cast(cast(self._clipped(steps + zero, 0.0, most), I32), U8)


_PEAKS = {"int8": 127.0, "fp8": MOST_E4M3, "nf4": 1.0}
