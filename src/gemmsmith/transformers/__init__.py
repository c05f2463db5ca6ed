"""gemmsmith in transformers. `gemmsmith.torch` imports this package once transformers is in use."""

from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from gemmsmith.torch.experts import run_experts
from gemmsmith.transformers.loading import from_pretrained
from gemmsmith.transformers.quantizer import attach_quantizers, catch_unprepared_save

__all__ = ["attach_quantizers", "catch_unprepared_save", "from_pretrained"]

ALL_EXPERTS_FUNCTIONS.register("gemmsmith", run_experts)
