"""Times calls back to back and among neighbours. It is rougher than the benchmark, and far quicker."""

import time
from functools import partial

import numpy as np
import torch

POOL_BYTES = 2**31  # of random values. Operands are cut from them one after another, so none is in the L2.
LOOP_US, MOST_CALLS, ROUNDS = 100, 20, 3
LOADED_LOOP_US, REST_S = 1500, 0.008  # Two such loops and a rest load the card as the benchmark does.


class Stopwatch:
    def __init__(self):
        # As bits, these are finite and far from zero in every wider type too.
        self.pool = torch.randn(POOL_BYTES // 2, device="cuda", dtype=torch.bfloat16).view(torch.uint8)
        self.used = 0
        self.counter, self.memory = torch.zeros(4096, device="cuda"), torch.cuda.graph_pool_handle()
        torch.cuda.set_stream(torch.cuda.Stream())
        square = self._allocate(4096, torch.bfloat16).view(64, 64)
        self.counter.add_(1), square @ square  # loads their kernels
        self.neighbour = self._graph(lambda: None, MOST_CALLS)  # this also keeps the graphs' memory alive
        torch.cuda.synchronize()

    def _allocate(self, count, dtype):
        size = -(-count * dtype.itemsize // 1024) * 1024
        self.used = size + self.used * (self.used + size <= POOL_BYTES)
        return self.pool[self.used - size : self.used].view(dtype)[:count]

    def _multiply(self, function, operands):
        function(*operands(self._allocate))

    def _graph(self, call, calls):
        """The events are nodes of the graph."""
        graph, events = torch.cuda.CUDAGraph(), [torch.cuda.Event(True, external=True) for _ in range(3)]
        graph.capture_begin(pool=self.memory, capture_error_mode="relaxed")
        for _ in range(calls > 1):  # brings the kernel's code into the caches
            call()
        events[0].record()
        for has_neighbour in (False, True):
            for _ in range(calls):
                if has_neighbour:
                    self.counter.add_(1)
                call()
            events[1 + has_neighbour].record()
        graph.capture_end()
        return graph, events

    def prepare(self, operands, functions, expected_us, rng, under_load=False):
        """Compile and capture. Return a function that gives each one's microseconds for a call, both ways.

        With `under_load`, a long product runs until the clock drops, so that its use of power counts.
        """
        operands(self._allocate)  # whatever it copies from the host is copied outside the graphs
        loop_us, rest_s = (LOADED_LOOP_US, REST_S) if under_load and expected_us > LOOP_US else (LOOP_US, 0)
        calls = int(np.clip(round(loop_us / expected_us), 1, MOST_CALLS))
        graphs = [self._graph(partial(self._multiply, x, operands), calls) for x in functions]

        def run():
            (idle, neighbours), *loops = _times([self.neighbour, *graphs], rng, rest_s)
            overheads = np.array([idle, idle + (neighbours - idle) * calls / MOST_CALLS])
            return [((x - overheads) / calls).round(3).tolist() for x in loops]

        return run


def _times(graphs, rng, rest_s):
    """Return each graph's median microseconds for its two loops."""
    found = [[] for _ in graphs]
    for i in [i for _ in range(ROUNDS) for i in rng.sample(range(len(graphs)), len(graphs))]:
        graph, (start, middle, end) = graphs[i]
        graph.replay()
        end.synchronize()
        found[i].append([1e3 * start.elapsed_time(middle), 1e3 * middle.elapsed_time(end)])
        if (busy_us := sum(found[i][-1])) > 4 * LOOP_US:  # or the card would reach its power limit
            time.sleep(max(rest_s, busy_us / 1e6))
    return np.median(found, axis=1)
