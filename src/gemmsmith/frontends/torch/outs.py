"""Give `out=` to a way of running a call that can only return new results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith.core.call import Spec
from gemmsmith.core.reductions import output_shapes

_is_batched = torch._C._functorch.is_batchedtensor


def listed(results: Any) -> list[Any]:
    return list(results) if type(results) is tuple else [results]


def into_outs(
    compute: Callable[..., Any], spec: Spec, tensors: Sequence[Any], numbers: Sequence[Any]
) -> None:
    """Compute all the results first, since an out may be an input, and then copy them to the outs."""
    inputs, outs = tensors[: spec.outs[0]], tensors[spec.outs[0] :]
    fresh = spec._replace(outs=()).with_options(out_dtype=tuple([x.dtype for x in outs]))
    with torch._C._DisableAutocast():  # which leaves a call with `out` alone
        pairs = list(zip(outs, listed(compute(fresh, inputs, numbers)), strict=True))
    if any(out.shape != x.shape for out, x in pairs):
        output_shapes(spec.bind(tensors), checked=True)
    if any(_is_batched(x) and not _is_batched(out) for out, x in pairs):
        raise ValueError(
            "under `vmap` each sample has a result, and this `out` has room for one. Map over `out` too, or "
            "leave it out."
        )
    for out, x in pairs:
        out.copy_(x)
