"""The backend of `torch.compile(model, backend="gemmsmith")`, which is Inductor with passes of ours.

`attention.py` and `losses.py` rewrite Dynamo's graph, before autograd sees it. `fusion.py` rewrites the
forward and the backward graph, just before Inductor lowers each.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import _inductor
from torch._inductor import config

from gemmsmith.api import cross_entropy_chunks as _registered  # noqa: F401 (cached code needs its operator)
from gemmsmith.frontends.torch.dynamo.node import product
from gemmsmith.torch.compiler.attention import as_products, simplify_attention, without_mask
from gemmsmith.torch.compiler.fusion import FusionPass
from gemmsmith.torch.compiler.losses import fuse_losses, fused_loss, rows_like
from gemmsmith.torch.compiler.returned_logits import with_logits
from gemmsmith.torch.precision import simulated_architecture

_HOOK, _CACHEABLE = "post_grad_custom_post_pass", "unsafe_marked_cacheable_functions"
# A graph that calls an unknown function would be traced again in each process. These depend only on their
# arguments and on our source, whose digest FusionPass adds to the cache's key.
_OUR_FUNCTIONS = {
    f"{x.__module__}.{x.__name__}": "" for x in (product, as_products, without_mask, fused_loss, rows_like)
}


def backend(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """Compile one of Dynamo's graphs. `mode` and `options` are Inductor's."""
    settings = dict(_inductor.list_mode_options(mode)) if mode else {}
    settings |= {name.replace("-", "_"): x for name, x in (options or {}).items()}
    settings[_HOOK] = FusionPass(simulated_architecture(), settings.get(_HOOK, getattr(config, _HOOK)))
    settings[_CACHEABLE] = settings.get(_CACHEABLE, getattr(config, _CACHEABLE)) | _OUR_FUNCTIONS
    simplify_attention(graph)
    deferrals = fuse_losses(graph, in_cuda_graph=settings.get("triton.cudagraphs", config.triton.cudagraphs))
    return with_logits(_inductor.compile(graph, list(inputs), settings), deferrals)
