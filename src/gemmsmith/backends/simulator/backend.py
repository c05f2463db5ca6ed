"""The simulator as a back end: check a launch, bind its arguments, and run its clusters in turn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Launch, Launcher, Number, Region, StandIns, TensorMapSpec
from gemmsmith.backends.simulator.blocks import Cluster, Grid
from gemmsmith.backends.simulator.compiler import compile_program
from gemmsmith.backends.simulator.global_memory import Pointer, mapped_array, tensor_map_problem
from gemmsmith.backends.simulator.global_races import AccessLog
from gemmsmith.backends.simulator.reports import LaunchRecord, SimulationError
from gemmsmith.lang.machine import CHUNK_BYTES, HOPPER, WARPGROUP
from gemmsmith.lang.program import Parameter
from gemmsmith.lang.types import convert

_MOST_BLOCKS_IN_CLUSTER = 8
_KINDS: dict[str, tuple[type, ...]] = {
    "scalar": (int, float, np.generic, Number),
    "pointer": (Region,),
    "texture": (Region,),
    "tensor_map": (TensorMapSpec,),
}


class Simulator:
    """This back end runs kernels on host memory, as `device` would. `launches` gains a record for each."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.launches: list[LaunchRecord] = []

    def bind(
        self,
        launches: Sequence[Launch],
        replan: Callable[[], Launcher] | None = None,
        stand_ins: StandIns | None = None,
    ) -> Launcher:
        bound = tuple(launches)
        for launch in bound:
            _check(launch, self.device)

        def run(values: Sequence[int | float], stream: int) -> None:
            # A GPU never warns, and the lanes that a kernel doesn't use hold garbage.
            with np.errstate(all="ignore"):
                for launch in bound:
                    self.launches.append(_simulate(launch, values, self.device))

        return run


def _refusal(launch: Launch, problem: str) -> SimulationError:
    return SimulationError(f"{launch.program.name} can't be launched: {problem}")


def _check_architecture(launch: Launch, device: Device) -> None:
    generation = int(device.architecture[3:]) if device.architecture.startswith("sm_") else 0
    this = f"and the {device.name} is {device.architecture}"
    if launch.cluster > 1 and generation < HOPPER:
        raise _refusal(launch, f"a cluster of {launch.cluster} needs NVIDIA's sm_{HOPPER}, {this}")
    for step in launch.program.steps:
        name, needs = step.instruction.name, step.instruction.needs
        if needs > generation or (step.instruction.together == WARPGROUP and needs and needs != generation):
            raise SimulationError(
                f"in {launch.program.name}, `{name}` needs NVIDIA's sm_{needs}, {this}. "
                f"Simulate sm_{needs}, or write the kernel without it.",
                step.line,
            )


def _check(launch: Launch, device: Device) -> None:
    _check_architecture(launch, device)
    program = launch.program
    if program.shared_bytes > device.shared_bytes:
        raise _refusal(
            launch,
            f"it needs {program.shared_bytes:,} bytes of shared memory, and a block on the {device.name} "
            f"can have {device.shared_bytes:,}",
        )
    if not 1 <= launch.cluster <= _MOST_BLOCKS_IN_CLUSTER:
        raise _refusal(launch, f"a cluster has 1 to {_MOST_BLOCKS_IN_CLUSTER} blocks, not {launch.cluster}")
    if not 1 <= launch.blocks < 2**31 or launch.blocks % launch.cluster:
        raise _refusal(
            launch, f"{launch.blocks:,} blocks aren't one or more whole clusters of {launch.cluster}"
        )
    for parameter in program.parameters:
        argument = launch.arguments.get(parameter.name)
        if not isinstance(argument, _KINDS[parameter.kind]):
            raise _refusal(launch, f"`{parameter.name}` is a {parameter.kind}, and was given {argument!r}")
        if isinstance(argument, TensorMapSpec) and (problem := tensor_map_problem(argument)):
            raise _refusal(launch, f"`{parameter.name}` is no valid tensor map: {problem}")


def _argument(launch: Launch, parameter: Parameter, values: Sequence[int | float]) -> Any:
    name, dtype, argument = parameter.name, parameter.dtype, launch.arguments[parameter.name]
    if isinstance(argument, Region):
        return Pointer(name, dtype.itemsize, argument, int(values[argument.slot]))
    if isinstance(argument, TensorMapSpec):
        address = int(values[argument.region.slot])
        if address % CHUNK_BYTES:
            raise _refusal(
                launch, f"the tensor map `{name}` starts at {address:#x}, not at a multiple of 16 bytes"
            )
        return Pointer(name, argument.region.dtype.itemsize, argument.region, address)
    number = values[argument.slot] if isinstance(argument, Number) else argument
    if dtype.kind in "iu" and not (np.iinfo(dtype).min <= number <= np.iinfo(dtype).max and number % 1 == 0):
        raise _refusal(launch, f"`{name}` is {number}, which is not a value of {dtype}")
    return convert(np.asarray(number), dtype)[()]


def _simulate(launch: Launch, values: Sequence[int | float], device: Device) -> LaunchRecord:
    program, code = launch.program, compile_program(launch.program)
    arguments = [_argument(launch, parameter, values) for parameter in program.parameters]
    pointers = {x.name: x for x in arguments if isinstance(x, Pointer)}
    log = AccessLog(pointers, code.written if launch.blocks > 1 else ())
    for slot, parameter in enumerate(program.parameters):
        if isinstance(spec := launch.arguments[parameter.name], TensorMapSpec):
            arguments[slot] = mapped_array(arguments[slot], spec)
    slots = arguments + code.values[len(arguments) :]
    grid = Grid(program, code, slots, launch.blocks, device.warp_size, Counter(), log)
    clusters = (Cluster(grid, first, launch.cluster) for first in range(0, launch.blocks, launch.cluster))
    paused = [x for x in clusters if not x.run()]
    while paused:
        paused = [x for x in paused if not x.run()]
    log.check(program.name)
    return LaunchRecord(
        program.name, launch.blocks, program.threads, launch.cluster, program.shared_bytes, **grid.counters
    )
