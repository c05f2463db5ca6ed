"""Free memory and timing through cuda.bindings alone, so that `gemmsmith run` needs no framework."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from cuda.bindings import driver

from gemmsmith.arrays.device_array import DeviceArray
from gemmsmith.backends.cuda.driver import check
from gemmsmith.bench.method import GRAPH_US, MOST_REPEATS, REST_S, ROUNDS


def free_bytes() -> int:
    DeviceArray.empty((1,), np.dtype(np.float32))  # makes the context current
    return int(check(driver.cuMemGetInfo()[:2]))


def time_call(call: Callable[[], object]) -> float:
    """Median GPU microseconds of a call that works on DeviceArray's stream, from a graph of repeats."""
    stream = driver.CUstream(DeviceArray.stream)
    call()  # compiles and loads outside the capture
    with ExitStack() as cleanup:
        start, end = (check(driver.cuEventCreate(0)) for _ in range(2))
        for event in (start, end):
            cleanup.callback(driver.cuEventDestroy, event)

        def replay_us(graph: Any) -> float:
            time.sleep(REST_S)
            check(driver.cuEventRecord(start, stream))
            check(driver.cuGraphLaunch(graph, stream))
            check(driver.cuEventRecord(end, stream))
            check(driver.cuEventSynchronize(end))
            return float(check(driver.cuEventElapsedTime(start, end))) * 1e3

        probe = _capture(call, 2, stream, cleanup)
        replay_us(probe)  # the first replay also uploads the graph
        repeats = max(2, min(MOST_REPEATS, int(2 * GRAPH_US / replay_us(probe))))
        graph = _capture(call, repeats, stream, cleanup)
        return statistics.median(replay_us(graph) for _ in range(ROUNDS)) / repeats


def _capture(call: Callable[[], object], repeats: int, stream: Any, cleanup: ExitStack) -> Any:
    check(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
    try:
        for _ in range(repeats):
            call()
    finally:  # a stream left capturing would refuse all later work
        ended = driver.cuStreamEndCapture(stream)
    graph = check(ended)
    cleanup.callback(driver.cuGraphDestroy, graph)
    executable = check(driver.cuGraphInstantiate(graph, 0))
    cleanup.callback(driver.cuGraphExecDestroy, executable)
    return executable
