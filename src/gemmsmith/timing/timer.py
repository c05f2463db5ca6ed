"""The timing method: each contender becomes a loop of calls, and the loops take turns in random order.

A Clock says how a loop is run and measured, so this file needs no GPU library.
"""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple, TypeAlias, TypeVar

from gemmsmith.backends import workers

LOOP_US = 3000  # how long one loop should take
MOST_REPEATS = 200  # calls in a loop, unless there are more input sets than this
ROUNDS = 7  # each loop is timed this many times, and the median is reported
REST_S = 0.01  # the pause before each turn of a burst measurement, so that the GPU's clock recovers
# A loop is long if it takes this many times as long as both LOOP_US and the shortest loop. Long loops are
# timed last.
LONG_LOOP = 4
COOLING_S = 0.5  # the pause before the short loops and before the long ones, if there are both
LOAD_S = 0.3  # the GPU runs this long before a sustained measurement
LONGEST_WARM_UP_S = 30.0

Call: TypeAlias = Callable[[], Any]
Replay: TypeAlias = Callable[[], float]
_Key = TypeVar("_Key")


class Clock(NamedTuple):
    # `start` takes some work, and yields a function that runs it and returns the microseconds.
    start: Callable[[Call], AbstractContextManager[Replay]]
    most_repeats: int = MOST_REPEATS


class Contender(NamedTuple):
    clock: Clock
    calls: Sequence[Call]  # one for each input set


class Timed(NamedTuple):
    us: float  # the median, for one call
    last_set: int  # the input set of the loop's last call
    last_result: Any  # that call's result in the last turn


class Loop:
    """A number of calls that rotate through the input sets. It can be timed until `resources` closes."""

    def __init__(self, contender: Contender, repeats: int, resources: ExitStack) -> None:
        self.repeats, self.last_set = repeats, (repeats - 1) % len(contender.calls)
        results: list[Any] = [None]  # `work` mustn't hold `self`, or a cycle would keep the result alive
        *earlier, last = (contender.calls[i % len(contender.calls)] for i in range(repeats))

        def work() -> Any:
            for call in earlier:
                call()
            results[0] = last()
            return results[0]  # a wall clock waits for this

        self._results, self.replay = results, resources.enter_context(contender.clock.start(work))
        self.first_us = self.us()  # a graph's first replay also uploads it

    @property
    def last_result(self) -> Any:
        return self._results[0]

    def us(self) -> float:
        """Run the loop, and return the microseconds of one call."""
        return self.replay() / self.repeats


def fitted_loop(contender: Contender, resources: ExitStack) -> tuple[Loop, float]:
    """Return a loop that takes about LOOP_US and uses every input set, and its length in microseconds."""
    # The probe must live as long as the loop, which may use a workspace from the probe's memory pool.
    probe = Loop(contender, max(len(contender.calls), 2), resources)
    us = probe.us()
    repeats = min(contender.clock.most_repeats, int(LOOP_US / us))
    loop = Loop(contender, repeats, resources) if repeats > probe.repeats else probe
    return loop, us * loop.repeats


def rest() -> None:
    time.sleep(REST_S)


def take_turns(
    loops: Mapping[_Key, Loop],
    rounds: int = ROUNDS,
    *,
    before_turn: Callable[[], object] = lambda: None,
    after_round: Callable[[int], object] = lambda done: None,
) -> dict[_Key, list[float]]:
    """Return each loop's microseconds for one call, in every round."""
    times: dict[_Key, list[float]] = {key: [] for key in loops}
    shuffler = random.Random()
    for done in range(1, rounds + 1):
        for key in shuffler.sample(list(loops), len(loops)):
            before_turn()
            times[key].append(loops[key].us())
        after_round(done)
    return times


def race(contenders: Mapping[_Key, Contender], *, sustained: bool = False) -> dict[_Key, Timed]:
    """Time the contenders in turns, with rests between the turns unless the load is `sustained`."""
    with ExitStack() as resources:
        loops, lengths = {}, {}
        for key, contender in contenders.items():
            contender.calls[0]()  # compiles and loads outside the capture
            loops[key], lengths[key] = fitted_loop(contender, resources)
        if sustained:
            load_ends = time.perf_counter() + LOAD_S
            while time.perf_counter() < load_ends:
                take_turns(loops, 1)
            times = take_turns(loops)
        else:
            # A long loop would heat the GPU and slow down the next one, so long loops are timed separately.
            limit = LONG_LOOP * max(LOOP_US, min(lengths.values()))
            long = {key: loop for key, loop in loops.items() if lengths[key] > limit}
            times = {}
            for group in ({key: loop for key, loop in loops.items() if key not in long}, long):
                if long:
                    time.sleep(COOLING_S)
                times |= take_turns(group, before_turn=rest)
        return {
            key: Timed(statistics.median(times[key]), x.last_set, x.last_result) for key, x in loops.items()
        }


def warm_up(calls: Iterable[Call]) -> None:
    """Run each call, and wait for the kernels that it left to compile while a stand-in runs."""
    for call in calls:
        call()
    workers.wait(LONGEST_WARM_UP_S)
