"""Clocks that use PyTorch's events and graphs. PyTorch's allocator has to know when a graph is captured."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from gemmsmith.timing.timer import Call, Clock, Replay

MOST_QUEUED = 24  # calls in a loop, unless there are more input sets than this
# The GPU sleeps this many cycles for each second of the host's work, which is 1.5 seconds at 2 GHz.
HEAD_START = 3e9


@cache
def _side_stream() -> Any:
    return torch.cuda.Stream()


def _gpu_us(work: Call) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


@contextmanager
def captured(work: Call, *, stream: Any = None, pool: Any = None) -> Iterator[Replay]:
    """Time a CUDA graph of the work. Graphs that share a memory pool overwrite each other's results."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    # Dead graphs' memory stays cached, and a capture can't reclaim it. `torch.cuda.graph` would empty the
    # cache every time, which is slow.
    free, total = torch.cuda.mem_get_info()
    if free < total / 2:
        torch.cuda.empty_cache()
    with torch.cuda.stream(stream or _side_stream()):
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    yield partial(_gpu_us, graph.replay)


@contextmanager
def _queued(work: Call) -> Iterator[Replay]:
    """Make the GPU wait until the work is queued, so that the host's time doesn't count."""
    host_s = 0.0

    def queue() -> None:
        nonlocal host_s
        began = time.perf_counter()
        work()
        # Keep the minimum: a call that waits for the GPU counts the sleep too, which would keep growing.
        host_s = min(time.perf_counter() - began, host_s or math.inf)

    def replay() -> float:
        torch.cuda._sleep(int(host_s * HEAD_START))
        return _gpu_us(queue)

    yield replay


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@contextmanager
def _on_the_host(wait: Callable[[Any], object], work: Call) -> Iterator[Replay]:
    def replay() -> float:
        synchronize()
        began = time.perf_counter()
        wait(work())
        return (time.perf_counter() - began) * 1e6

    yield replay


def wall_clock(wait: Callable[[Any], object]) -> Clock:
    """Return a clock that runs until `wait` returns. That function takes the last call's result."""
    return Clock(partial(_on_the_host, wait))


GRAPH = Clock(captured)
QUEUE = Clock(_queued, MOST_QUEUED)  # the GPU's time, for calls that can't be captured
WALL = wall_clock(lambda result: synchronize())  # the host's and the GPU's time together
HOST = wall_clock(lambda result: None)  # the time until the last call returns
