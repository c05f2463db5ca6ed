"""Tensors of different types promote by `torch.promote_types`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gemmsmith.arrays import numpy_dtype
from gemmsmith.arrays.torch_tensors import native_dtype
from gemmsmith.core.call import Spec
from gemmsmith.core.mixed_types import Promotion, promotion_of
from gemmsmith.lang import DType


def promotion_for(spec: Spec, tensors: Sequence[Any]) -> Promotion | None:
    return promotion_of(spec, tuple([x.dtype for x in tensors]), _common_dtype)


def promoted(spec: Spec, tensors: list[Any]) -> tuple[Spec, list[Any]]:
    found = promotion_for(spec, tensors)
    return (
        (found.spec, found.applied(tensors, lambda x, y: x.to(native_dtype(y)))) if found else (spec, tensors)
    )


def _common_dtype(x: DType, y: DType) -> DType:
    try:
        return numpy_dtype(torch.promote_types(native_dtype(x), native_dtype(y)))
    except RuntimeError as error:  # as for fp8
        raise TypeError(error) from None
