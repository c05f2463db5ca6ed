"""simulate: the GPU's kernels on CPU arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from gemmsmith.backends.device import MODELS
from gemmsmith.runtime.context import Context, using

if TYPE_CHECKING:
    from gemmsmith.backends.simulator import Simulator

RUNNING: list[Simulator] = []  # the active simulators of all threads
WATCHERS: list[Callable[[], None]] = []  # these are called whenever a simulation starts or ends


@contextmanager
def simulate(architecture: str = "sm_90", *, multiprocessors: int | None = None) -> Iterator[Simulator]:
    """In this thread, send CPU arrays through the kernels that this GPU would run.

    This yields the simulator, whose `launches` lists the kernels that ran. `multiprocessors` sets the number
    of SMs. With few of them, each block of a small product takes several tiles, as it would in a large one.
    """
    from gemmsmith.backends.simulator import Simulator

    if architecture not in MODELS:
        raise ValueError(f"the simulator has {', '.join(MODELS)}, not {architecture!r}")
    device = MODELS[architecture]
    if multiprocessors is not None:
        if not isinstance(multiprocessors, int) or multiprocessors < 1:
            raise ValueError(f"multiprocessors must be a whole number from 1, not {multiprocessors!r}")
        clusters = tuple(multiprocessors // size for size in range(1, len(device.clusters) + 1))
        device = replace(device, multiprocessors=multiprocessors, clusters=clusters)
    simulator = Simulator(device)
    try:
        RUNNING.append(simulator)
        _tell_watchers()
        with using(Context(simulator)):
            yield simulator
    finally:
        RUNNING.remove(simulator)
        _tell_watchers()


def _tell_watchers() -> None:
    for watcher in WATCHERS:
        watcher()
