"""gemmsmith in PyTorch: layers, and `convert`, which puts them into a model."""

from gemmsmith.frontends.torch import entry as _registered  # noqa: F401 (saved programs need the operator)
from gemmsmith.torch.accounting import Coverage, coverage
from gemmsmith.torch.converting import convert
from gemmsmith.torch.fusion_report import Fusion, FusionReport, fusions
from gemmsmith.torch.integrations import register_with_transformers
from gemmsmith.torch.layers import Linear, QuantizedLinear, SparseLinear
from gemmsmith.torch.overrides import disable, enable
from gemmsmith.torch.sharding import make_shardable

__all__ = [
    "Coverage",
    "Fusion",
    "FusionReport",
    "Linear",
    "QuantizedLinear",
    "SparseLinear",
    "convert",
    "coverage",
    "disable",
    "enable",
    "fusions",
    "make_shardable",
]

register_with_transformers()
