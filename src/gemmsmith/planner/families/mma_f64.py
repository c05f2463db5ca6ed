"""Float32 or complex64 operands on the mma kernel, which widens them in registers and sums them in float64.

Hopper's tensor cores multiply float64 faster than its plain cores do float32, and need far fewer loads from
shared memory for a narrow tile. The products are exact, so the error is below that of float32 sums.
"""

from __future__ import annotations

from dataclasses import replace

from gemmsmith.backends.device import Device
from gemmsmith.core.operators import is_sum_of_products
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.kernels.operands.strided import real_dtype
from gemmsmith.lang import F32, F64
from gemmsmith.planner.choice import Choice
from gemmsmith.planner.families import mma, thin
from gemmsmith.planner.launches import Launches

KERNELS: tuple[str, ...] = ("mma_f64",)
fusion = thin.fusion


def may_win(problem: Problem, device: Device) -> bool:
    return real_dtype(problem.a.dtype) == F32


def refusal(problem: Problem, device: Device) -> str | None:
    if device.architecture != "sm_90":
        return f"needs a Hopper GPU (sm_90), and {device.name} is {device.architecture}"
    is_float32 = real_dtype(problem.a.dtype) == real_dtype(problem.b.dtype) == problem.sum_dtype == F32
    if not is_float32 or problem.precision == "tf32" or not is_sum_of_products(problem.operator):
        return "takes only the ordinary product of float32 or complex64 matrices"
    if problem.batch_invariant or any(problem.scales) or problem.result.tile:
        return "takes no batch_invariant=True, no scales by blocks and no tile epilogue"
    return mma.refusal(_widened(problem), device) if problem.operator.takes_complex else None


def _widened(problem: Problem) -> Problem:
    return replace(problem, sum_dtype=F64, precision=None)


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
    return mma.add(launches, _widened(problem), device, pins, KERNELS[0])
