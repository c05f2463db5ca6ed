"""Background compilation: stand-in kernels run until worker processes have compiled the planned ones."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent import futures

from gemmsmith.backends import workers
from gemmsmith.backends.cuda import binaries
from gemmsmith.backends.cuda.capture import is_capturing
from gemmsmith.backends.cuda.context import Context
from gemmsmith.backends.interface import Launch, Launcher, StandIns
from gemmsmith.lang import Program

# Kernels for other Ms are compiled ahead for only this many products. A process with more has a varying N or
# K, and may never see the same product again.
_MOST_PREPARED = 64

_prepared: set[Hashable] = set()


def bind(
    context: Context,
    launches: Sequence[Launch],
    stand_ins: StandIns,
    bind_now: Callable[[Sequence[Launch]], Launcher],
) -> Launcher:
    """Return a launcher that uses stand-ins for the kernels that aren't compiled yet.

    `bind_now` binds launches without stand-ins: it compiles whatever is missing, and waits for it.
    """
    architecture, interim, missing, must_wait = context.whole_gpu.architecture, list(launches), [], False
    for place, launch in enumerate(launches):
        if context.is_ready(launch.program):
            continue
        other = stand_ins.stand_in(place)
        is_ready = other is not None and context.is_ready(other.program)
        if other and (is_ready or launch.compiles_slowly):
            interim[place] = other
            missing.append(launch.program)
        must_wait |= not is_ready

    def needed() -> Iterator[Program]:
        yield from (x.program for x in interim if x.program not in context.functions)
        yield from (x for x in stand_ins.programs_for_other_rows() if x not in context.functions)

    if is_first := stand_ins.layer and stand_ins.layer not in _prepared and len(_prepared) < _MOST_PREPARED:
        _prepared.add(stand_ins.layer)
    if must_wait or is_first:
        # This call waits anyway, and a worker would take longer to start than these take to compile.
        binaries.compile_together(needed(), architecture, 2 * workers.limit())
    compiles = [binaries.request(x, architecture) for x in missing]
    start = bind_now(interim)
    return _switching_launcher(start, compiles, lambda: bind_now(launches)) if compiles else start


def _switching_launcher(
    interim: Launcher, compiles: Sequence[futures.Future[binaries.Binary]], bind_final: Callable[[], Launcher]
) -> Launcher:
    """Return a launcher that runs `interim` until the compiles are done, and the planned kernels after."""
    final: Launcher | None = None
    has_failed = False

    def start(values: Sequence[int | float], stream: int) -> None:
        nonlocal final, has_failed
        if final is None:
            if is_capturing(stream):  # a graph would keep the stand-in for ever
                final = bind_final()
            elif not has_failed and all(x.done() for x in compiles):
                try:
                    final = bind_final()  # this compiles any kernel that a worker failed to compile
                except RuntimeError as reason:
                    has_failed = True
                    message = f"a slower kernel that gives the same bits will stay in use, because {reason}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
        (final or interim)(values, stream)

    return start
