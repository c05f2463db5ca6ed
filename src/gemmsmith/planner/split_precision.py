"""The launches of `precision="split"`: a fast way on the tensor cores, and the plain product in reserve.

A check on the GPU sets a flag, and only one of the two ways runs. `halves.py` has the fast way for float32,
and `moduli.py` has that for float64.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gemmsmith.backends.device import Device
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Matrix, Problem, Result
from gemmsmith.kernels.epilogue import passes
from gemmsmith.lang import F32
from gemmsmith.planner import halves, moduli
from gemmsmith.planner.choice import NO_PINS, Choice
from gemmsmith.planner.families import hopper, mma
from gemmsmith.planner.launches import Launches


def is_worth_it(
    problem: Problem, device: Device, pins: Params, choice_for: Callable[[Problem], Choice | None]
) -> bool:
    """Return whether to plan the fast way. Params for a kernel on the tensor cores insist on it."""
    way = halves if problem.sum_dtype == F32 else moduli
    if pins.kernel not in (None, *hopper.KERNELS, *mma.KERNELS):
        return False
    if obstacle := _obstacle(problem, device) or way.obstacle(problem):
        if pins.kernel and (way is halves or pins.kernel in hopper.KERNELS):  # `mma` takes plain float64
            raise ValueError(f"params: precision='split' has no fast way {obstacle}. Leave out `kernel`.")
        return False
    if pins != NO_PINS:
        return True

    def time_of(x: Problem) -> float:
        choice = choice_for(x)
        return choice.time_us if choice else 0.0

    return bool(way.is_faster(_bare(problem), device, time_of))


def _obstacle(problem: Problem, device: Device) -> str | None:
    if problem.batch_invariant:
        return "with batch_invariant=True, since its check depends on every row"
    if passes.are_needed(problem) or any(x.storage for x in (problem.a, *problem.bs)):
        return "for a quantized operand, or for many right operands"
    return f"on {device.name}" if mma.architecture_refusal(device) else None


def _bare(problem: Problem) -> Problem:
    """Return a product of plain operands to price. Both ways pay alike for transforms and an epilogue."""

    def plain(x: Matrix) -> Matrix:
        strides = (*[0] * (len(x.shape) - 2), x.cols, 1) if x.indexing else x.strides
        return Matrix(x.slot, problem.sum_dtype, x.shape, strides, x.alignment)

    a, b, out = map(plain, (problem.a, problem.b, problem.result.out))
    return Problem(a, (b,), Result.of_sums([out]), problem.value_count, a.dtype, max_sms=problem.max_sms)


def add(
    launches: Launches,
    problem: Problem,
    device: Device,
    pins: Params,
    add_product: Callable[[Problem, Device, Params], Choice | None],
    choice_for: Callable[[Problem], Choice | None],
) -> Choice | None:
    """`add_product` adds any other problem to `launches`, and `choice_for` only prices one."""
    if not is_worth_it(problem, device, pins, choice_for):
        return add_product(replace(problem, precision=None), device, pins)

    problem = launches.packed(problem, True, True)
    if problem.sum_dtype == F32:
        (fast, flag), failed = halves.in_halves(launches, problem), 0
        with launches.only_if(flag, 1):
            choice = add_product(fast, device, pins)
    else:
        (flag, choice), failed = moduli.add(launches, problem, device, pins), 1

    start = len(launches.purposes)
    with launches.only_if(flag, failed):
        add_product(replace(problem, precision=None), device, NO_PINS)
    launches.purposes[start:] = [f"{x}, only if the check fails" for x in launches.purposes[start:]]
    return choice
