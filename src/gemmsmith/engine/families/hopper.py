"""The kernels that use TMA and wgmma."""

from __future__ import annotations

from dataclasses import replace

from gemmsmith.backends.device import Device
from gemmsmith.components.params import Params
from gemmsmith.components.problem import Problem
from gemmsmith.engine.launches import Launches
from gemmsmith.lang import BF16, F16, F32
from gemmsmith.planning.planner import Choice, choose

KERNELS: tuple[str, ...] = ("persistent", "split_k")


def refusal(problem: Problem, device: Device) -> str | None:
    if device.architecture != "sm_90":
        return f"needs a Hopper GPU (sm_90), and {device.name} is {device.architecture}"
    if problem.a.dtype not in (F16, BF16) or problem.result.out.dtype not in (F16, BF16, F32):
        return f"doesn't multiply {problem.a.dtype} into {problem.result.out.dtype}"
    return None


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
    a, b = launches.readable(problem.a, "a"), launches.readable(problem.b, "b")
    choice = choose(replace(problem, a=a, b=b), device, pins)
    launches.add(choice.launch, "the product and its epilogue")
    return choice
