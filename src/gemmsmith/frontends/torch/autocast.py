"""Under autocast, operands are cast as for `torch.matmul`, and results have the unfused code's types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gemmsmith.arrays import numpy_dtype
from gemmsmith.core.arithmetic import is_fp8
from gemmsmith.core.call import Spec, formats_of, leaves
from gemmsmith.expression import autocast_dtypes
from gemmsmith.lang import BF16
from gemmsmith.lowering.entry import is_real_and_dense
from gemmsmith.planner.launches import Recipe

ELIGIBLE = torch.float32, torch.float16, torch.bfloat16


class Casts(NamedTuple):
    spec: Spec  # for the tensors after their casts
    slots: tuple[int, ...]  # of the tensors to cast
    dtype: Any

    def applied(self, tensors: Sequence[Any]) -> list[Any]:
        cast = list(tensors)
        for slot in self.slots:
            cast[slot] = cast[slot].to(self.dtype)
        return cast


def casts_for(spec: Spec, tensors: Sequence[Any]) -> Casts | None:
    """Return the casts that autocast asks for, or None if it is off or the call sets its own arithmetic."""
    like, options = tensors[0], spec.options
    if like.is_meta or not torch.is_autocast_enabled(like.device.type):
        return None
    if spec.outs or spec.operator or options.precision or options.acc_dtype is not None:
        return None
    if isinstance(options.params, Recipe) or not is_real_and_dense(spec, tensors):
        return None
    dtype = torch.get_autocast_dtype(like.device.type)
    operands = [next(leaves(x)) for x in spec.operands]
    # A Codebook's codes and routing weights stay as they are, and take the other operand's type.
    adapting = {next(leaves(x)) for x in spec.operands if any(y.takes_others_dtype for y in formats_of(x))}
    eligible = [slot for slot in operands if tensors[slot].dtype in ELIGIBLE and slot not in adapting]
    slots = tuple([slot for slot in eligible if tensors[slot].dtype != dtype])
    if options.out_dtype is not None:
        return Casts(spec, slots, dtype)
    if any(tensors[slot].dtype in ELIGIBLE for slot in operands):
        product = numpy_dtype(dtype)
    elif all(is_fp8(numpy_dtype(tensors[slot].dtype)) for slot in operands):
        product = BF16
    else:
        return Casts(spec, slots, dtype)  # autocast leaves float64 and integers alone
    expression, arrays, _ = spec.bind(tensors).epilogue
    described = tuple([(numpy_dtype(x.dtype), len(x.shape)) for x in arrays])
    results = autocast_dtypes(expression, product, described, on_cuda=like.is_cuda)
    if any(cast is None and x != product for x, cast in zip(results, expression.casts, strict=True)):
        spec = spec.with_options(out_dtype=results, autocast=True)
    return Casts(spec, slots, dtype)
