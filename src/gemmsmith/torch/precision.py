"""PyTorch's rules for the types and the precision of a linear layer, which our layers follow."""

from __future__ import annotations

from typing import Any

import torch

from gemmsmith.frontends.torch.autocast import ELIGIBLE
from gemmsmith.runtime.context import current

TF32_TYPES = frozenset({torch.float32, torch.complex64})
_einsum = torch._C._VariableFunctions.einsum  # without the Python of `torch.einsum`, which takes 2 µs
_HAS_FP32_PRECISION = torch.__version__ >= "2.9"


def check_mixed_types(x: Any, weight_dtype: Any) -> None:
    """Refuse an input whose type isn't the weight's, unless autocast converts both."""
    is_autocast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    if not (is_autocast and x.dtype in ELIGIBLE and weight_dtype in ELIGIBLE):
        raise TypeError(
            f"the input is {x.dtype} and the weight is {weight_dtype}. "
            "Convert one of them to the other's dtype, or use `torch.autocast`."
        )


def autocast_operands(x: Any, *weights: Any) -> list[Any]:
    """Cast a dense layer's float32 operands on a GPU as autocast does, which keeps each weight's cast.

    Python reaches that cache only through an operator that autocasts, and this einsum just returns a view.
    """
    if not (type(x) is torch.Tensor and x.is_cuda and torch.is_autocast_enabled("cuda")):
        return [x, *weights]
    operands = [x.to(dtype=torch.get_autocast_dtype("cuda")) if x.dtype is torch.float32 else x]
    for y in weights:
        is_kept = type(y) is torch.nn.Parameter and y.dtype is torch.float32
        operands.append(_einsum("...", (y,)) if is_kept else y)
    return operands


def allows_tf32(x: Any) -> bool:
    """Return whether PyTorch would multiply this float32 or complex64 input in TF32.

    A CPU keeps full precision. Under autocast, a float32 product has a 16-bit type instead.
    """
    return (
        _is_tf32_on()
        and (x.is_cuda or simulated_architecture() is not None)
        and (x.is_complex() or not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"))
    )


def _is_tf32_on() -> bool:
    # Every way to allow TF32 shows in `torch.backends.cuda.matmul.fp32_precision`, whose getter this is: the
    # attribute takes 1 µs to read. `allow_tf32` raises an error once a program has used the newer settings.
    if _HAS_FP32_PRECISION:
        return bool(torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32")
    return bool(torch.backends.cuda.matmul.allow_tf32)


def simulated_architecture() -> str | None:
    """Return the architecture of the `gs.simulate` block that this call is in, if any."""
    simulator = current.get().simulator
    return simulator.device.architecture if simulator else None


# This is `torch.compiler.assume_constant_result`, which would take a second to import Dynamo. Dynamo can't
# follow these functions, but it compiles again when the TF32 setting changes.
for _function in (_is_tf32_on, simulated_architecture):
    vars(_function)["_dynamo_marked_constant"] = True
