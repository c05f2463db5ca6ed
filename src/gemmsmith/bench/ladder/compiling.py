"""Compile the kernels that a run on a GPU is about to call, in parallel and into the disk cache."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from gemmsmith import backends
from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Launch, Launcher, StandIns
from gemmsmith.bench.ladder.entry import Entry
from gemmsmith.bench.shapes import Shape
from gemmsmith.ladder.tile import Tile
from gemmsmith.lang import Program
from gemmsmith.runtime.context import Context, using


class _Collector:
    """A back end that runs nothing, so the arrays that it is given are never touched."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.programs: set[Program] = set()

    def bind(
        self,
        launches: Sequence[Launch],
        replan: Callable[[], Launcher] | None = None,
        stand_ins: StandIns | None = None,
    ) -> Launcher:
        self.programs.update(launch.program for launch in launches)
        return lambda values, stream: None


def compile_ahead(device: Device, calls: Iterable[tuple[Entry, Shape, Tile, float]]) -> None:
    """Compile the kernels of these calls. Each call is given by its step, shape, params and beta."""
    collector = _Collector(device)
    with using(Context(collector)):
        for entry, shape, params, beta in calls:
            # Making this step's B would take longer than compiling its one kernel.
            if entry.step.format:
                continue
            with entry.failing_alone():
                entry.step(*entry.arrays(shape), beta=beta, params=params)
    with ThreadPoolExecutor() as pool:
        for program in collector.programs:  # one that fails will fail again, in its step's name
            pool.submit(backends.machine_code, program, device.architecture)
