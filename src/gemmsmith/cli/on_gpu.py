"""Free memory and timing through cuda.bindings alone, so that `gemmsmith run` needs no framework."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import numpy as np
from cuda.bindings import driver

from gemmsmith.arrays.device_array import DeviceArray
from gemmsmith.backends.cuda.driver import check
from gemmsmith.bench.method import GRAPH_US, MOST_REPEATS, REST_S, ROUNDS
from gemmsmith.tuning.stopwatch import captured


def free_bytes() -> int:
    DeviceArray.empty((1,), np.dtype(np.float32))  # makes the context current
    return int(check(driver.cuMemGetInfo()[:2]))


def time_call(call: Callable[[], object]) -> float:
    """Median GPU microseconds of a call that works on DeviceArray's stream, from a graph of repeats."""

    def replays_us(repeats: int, rounds: int) -> list[float]:
        def work() -> None:
            for _ in range(repeats):
                call()

        times = []
        with captured(work, DeviceArray.stream) as replay:
            for _ in range(rounds):
                time.sleep(REST_S)
                times.append(replay() / repeats)
        return times

    call()  # compiles and loads outside the capture
    _, probe_us = replays_us(2, 2)  # the first replay also uploads the graph
    return statistics.median(replays_us(max(2, min(MOST_REPEATS, int(GRAPH_US / probe_us))), ROUNDS))
