"""Fast matrix products whose GPU kernels are written in Python."""

from gemmsmith.api.explaining import Explanation, explain
from gemmsmith.api.products import gemm, linear, matmul, plan
from gemmsmith.api.simulation import simulate
from gemmsmith.components.expression import maximum, minimum, relu, where
from gemmsmith.components.params import Params

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "Params",
    "explain",
    "gemm",
    "linear",
    "matmul",
    "maximum",
    "minimum",
    "plan",
    "relu",
    "simulate",
    "where",
]
