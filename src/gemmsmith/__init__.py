"""Fast matrix products whose GPU kernels are written in Python."""

import importlib
from typing import TYPE_CHECKING

from gemmsmith.api.grouped import grouped_matmul
from gemmsmith.api.plans import plan
from gemmsmith.api.products import gemm, linear, matmul
from gemmsmith.api.simulation import simulate
from gemmsmith.core.fragments import Fragment, TileEpilogue
from gemmsmith.core.mma_operators import MmaOperator
from gemmsmith.core.operators import Operator
from gemmsmith.core.params import Params
from gemmsmith.core.semirings import BOOLEAN, LOG_SUM_EXP, MAX_MIN, MAX_PLUS, MIN_PLUS, Semiring
from gemmsmith.expression.functions import (
    argmax,
    argmin,
    cast,
    clip,
    column,
    cos,
    erf,
    exp,
    expm1,
    gelu,
    leaky_relu,
    log,
    log1p,
    logaddexp,
    logsumexp,
    max,
    maximum,
    mean,
    min,
    minimum,
    per_group,
    relu,
    row,
    rsqrt,
    sigmoid,
    silu,
    sin,
    softplus,
    sqrt,
    sum,
    tanh,
    where,
)
from gemmsmith.formats.gathers import gather
from gemmsmith.formats.layouts import Layout
from gemmsmith.formats.structures import Diagonal, Dual, SplitComplex, Zeros

# These are loaded at their first use, to keep this import quick.
_LATER = {
    "BlockSparse": "formats.block_sparse",
    "Codebook": "api.codebook",
    "Explanation": "api.explaining",
    "NF4": "formats.quantization",
    "QuantizedWeight": "api.quantized_weight",
    "TensorMap": "api.kernel_launch",
    "einsum": "api.einsum",
    "explain": "api.explaining",
    "import_weight": "api.importing.entry",
    "launch": "api.kernel_launch",
    "linear_cross_entropy": "api.cross_entropy",
    "load": "api.storage",
    "moe": "api.experts",
    "quantize": "api.quantizing",
    "route": "api.experts",
    "save": "api.storage",
    "tensordot": "api.tensordot",
    "transpose": "api.tensordot",
    "tune": "tuning",
}

if TYPE_CHECKING:
    from gemmsmith.api.codebook import Codebook
    from gemmsmith.api.cross_entropy import linear_cross_entropy
    from gemmsmith.api.einsum import einsum
    from gemmsmith.api.experts import moe, route
    from gemmsmith.api.explaining import Explanation, explain
    from gemmsmith.api.importing.entry import import_weight
    from gemmsmith.api.kernel_launch import TensorMap, launch
    from gemmsmith.api.quantized_weight import QuantizedWeight
    from gemmsmith.api.quantizing import quantize
    from gemmsmith.api.storage import load, save
    from gemmsmith.api.tensordot import tensordot, transpose
    from gemmsmith.formats.block_sparse import BlockSparse
    from gemmsmith.formats.quantization import NF4
    from gemmsmith.tuning import tune
else:

    def __getattr__(name: str) -> object:
        if name not in _LATER:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        found = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_LATER[name]}"), name)
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LATER})


__version__ = "0.4.0"

__all__ = [
    "BOOLEAN",
    "LOG_SUM_EXP",
    "MAX_MIN",
    "MAX_PLUS",
    "MIN_PLUS",
    "NF4",
    "BlockSparse",
    "Codebook",
    "Diagonal",
    "Dual",
    "Explanation",
    "Fragment",
    "Layout",
    "MmaOperator",
    "Operator",
    "Params",
    "QuantizedWeight",
    "Semiring",
    "SplitComplex",
    "TensorMap",
    "TileEpilogue",
    "Zeros",
    "argmax",
    "argmin",
    "cast",
    "clip",
    "column",
    "cos",
    "einsum",
    "erf",
    "exp",
    "explain",
    "expm1",
    "gather",
    "gelu",
    "gemm",
    "grouped_matmul",
    "import_weight",
    "launch",
    "leaky_relu",
    "linear",
    "linear_cross_entropy",
    "load",
    "log",
    "log1p",
    "logaddexp",
    "logsumexp",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "moe",
    "per_group",
    "plan",
    "quantize",
    "relu",
    "route",
    "row",
    "rsqrt",
    "save",
    "sigmoid",
    "silu",
    "simulate",
    "sin",
    "softplus",
    "sqrt",
    "sum",
    "tanh",
    "tensordot",
    "transpose",
    "tune",
    "where",
]
