"""The backend of `torch.compile(model, backend="gemmsmith")`, which is Inductor with two passes of ours.

`losses.py` rewrites Dynamo's graph, before autograd sees it. `fusion.py` rewrites the forward and the
backward graph, just before Inductor lowers each.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import _inductor
from torch._inductor import config

from gemmsmith.torch.compiler.attention import simplify_attention
from gemmsmith.torch.compiler.fusion import FusionPass
from gemmsmith.torch.compiler.losses import fuse_losses
from gemmsmith.torch.compiler.returned_logits import with_logits
from gemmsmith.torch.precision import simulated_architecture

_HOOK = "post_grad_custom_post_pass"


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
    simplify_attention(graph)
    deferrals = fuse_losses(graph)
    return with_logits(_inductor.compile(graph, list(inputs), settings), deferrals)
