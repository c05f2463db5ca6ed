"""Activations in fp8: which products quantize them, and the quantization in NumPy."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from gemmsmith.core.call import Operand
from gemmsmith.formats.quantization import EXACT, Quantization
from gemmsmith.lang.types import E4M3, F32, Array, saturated

LARGEST_CODE = 448.0  # the largest finite e4m3 value
LEAST_SCALE = 2.0**-126  # the reciprocal of a smaller one could overflow


def asks_for_fp8(x: Any) -> bool:
    """Return whether a call's matrix is a weight with `activations="fp8"`."""
    form = x.encoding.kind if type(x) is Operand and x.encoding else None
    return type(form) is Quantization and form.activations == "fp8"


def with_exact_activations(x: Any) -> Any:
    """Return the same matrix, but as one whose products don't quantize their other operand."""
    if not asks_for_fp8(x):
        return x
    return x._replace(encoding=x.encoding._replace(kind=replace(x.encoding.kind, activations=EXACT)))


def quantize(x: Array, span: int) -> tuple[Array, Array]:
    """Return e4m3 codes, and a float32 scale for each `span` of the last axis.

    A scale maps its span's largest magnitude to LARGEST_CODE. If that magnitude is zero, infinite or NaN, it
    becomes the scale, and the codes are 1 or -1 for the infinities and 0 elsewhere. So wherever the exact
    product is not finite, the quantized one isn't either.
    """
    values, starts = x.astype(F32), np.arange(0, x.shape[-1], span)
    with np.errstate(all="ignore"):
        peaks = np.maximum.reduceat(abs(values), starts, axis=-1)
        scales = np.where(
            peaks == 0, peaks, np.maximum(peaks / F32.type(LARGEST_CODE), F32.type(LEAST_SCALE))
        )
        each = scales.repeat(span, axis=-1)[..., : x.shape[-1]]
        signs = np.where(np.isinf(values), np.sign(values), 0)
        return saturated(np.where((each > 0) & (each < np.inf), values / each, signs), E4M3), scales
