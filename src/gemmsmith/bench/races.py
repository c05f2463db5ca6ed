"""The timer, as the benchmark uses it on PyTorch's tensors."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from gemmsmith.timing import timer
from gemmsmith.timing.timer import Call, Clock, Contender, Loop, Timed
from gemmsmith.timing.torch_clocks import GRAPH, captured

NEIGHBOUR_ELEMENTS = 4096

# These set the quick timing that picks a rival's fastest config.
SCREEN_US = 500  # how long one graph should take
MOST_SCREENED = 32  # calls in a graph
SCREEN_ROUNDS = 3


def race(
    contenders: Mapping[str, Sequence[Call]],
    mode: str,
    *,
    device: str = "cuda",
    clocks: Mapping[str, Clock] = {},
) -> dict[str, Timed]:
    """Time each contender, which is a list with one call for each input set.

    Each is timed in a CUDA graph, unless `clocks` has another clock for it.
    """
    if mode == "neighbours":
        counter = torch.zeros(NEIGHBOUR_ELEMENTS, device=device)

        def after_neighbour(call: Call) -> Any:
            counter.add_(1)
            return call()

        contenders = {
            name: [partial(after_neighbour, x) for x in calls] for name, calls in contenders.items()
        }
    entered = {name: Contender(clocks.get(name, GRAPH), x) for name, x in contenders.items()}
    return timer.race(entered, sustained=mode == "sustained")


def screen(
    products: Sequence[Callable[..., Any]], sets: Sequence[Sequence[Any]], l2_bytes: int
) -> list[float]:
    """Return rough microseconds for each product, from short graphs. Each must have run before."""
    # Reading this buffer flushes the L2, where a short graph's few input sets might otherwise stay.
    sweep = sets[0][0].new_zeros(l2_bytes, dtype=torch.float32)
    clock = Clock(partial(captured, pool=torch.cuda.graph_pool_handle()))

    def without_result(product: Callable[..., Any], inputs: Sequence[Any]) -> None:
        product(*inputs)  # drops the result, so that the next graph can reuse its memory

    def loop_of(product: Callable[..., Any], repeats: int) -> Loop:
        return Loop(Contender(clock, [partial(without_result, product, x) for x in sets]), repeats, graphs)

    with ExitStack() as graphs:
        # All loops have the same length, so that launching a graph costs each the same.
        probe = loop_of(products[0], 1)
        sweep.sum()
        repeats = max(1, min(MOST_SCREENED, round(SCREEN_US / probe.us())))
        loops = {i: loop_of(product, repeats) for i, product in enumerate(products)}
        times = timer.take_turns(loops, SCREEN_ROUNDS, before_turn=sweep.sum)
    return [statistics.median(samples) for samples in times.values()]


def peak_bytes(call: Call) -> int:
    """Return a call's peak memory in PyTorch's allocator, above what was allocated before it."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return int(torch.cuda.max_memory_allocated() - before)
